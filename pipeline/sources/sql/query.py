"""Check the query of `--sql`, and run it once. Its result is read like any Parquet file."""

import glob
import re
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

import duckdb

from barstore.errors import InputError, SettingsError
from barstore.formatting import first_line, listed
from barstore.pipeline.sources.find_files import local_file
from barstore.pipeline.sources.formats.duckdb_file import attach, connect, quoted
from barstore.pipeline.sources.formats.parquet import ParquetTable
from barstore.pipeline.sources.parsing.column_names import SPELLINGS


def check_query(query: str) -> None:
    """Raise unless the query is exactly one valid SELECT statement."""
    with closing(connect(32 << 20)) as connection:
        try:
            kinds = [statement.type for statement in connection.extract_statements(query)]
        except duckdb.Error as error:
            raise SettingsError(f"--sql is not valid ({first_line(error)}); correct it") from None
    if kinds != [duckdb.StatementType.SELECT]:
        raise SettingsError("--sql must be one SELECT and nothing else; WITH can name its steps")


def uses_history(query: str | None) -> bool:
    """Return whether a row of the result may depend on more than one bar."""
    across_rows = re.search(r"(?i)\b(over|group\s+by|qualify)\b", query or "")
    return bool(across_rows) or len(re.findall(r"(?i)\bbars\b(?!\.)", query or "")) > 1


def derived_from_history(query: str | None, values: Iterable[str]) -> frozenset[str]:
    """Return the columns that may depend on earlier bars. Prices and volumes are assumed not to."""
    return frozenset(values).difference(SPELLINGS) if uses_history(query) else frozenset()


def run_query(
    sql: str,
    view_file: Path | None,
    databases: list[Path],
    folder: Path,
    *,
    zone: str | None,
    memory_bytes: int,
    replayed: bool,
) -> ParquetTable:
    """Run the query, with `view_file` as the view `bars`, and write its result in `folder`.

    A query that is `replayed` from a run or a store may not be the user's, so it can read nothing
    but the sources.
    """
    result = folder / "result.parquet"
    with closing(connect(memory_bytes, folder / "spill")) as connection:
        try:
            if zone and zone[0] not in "+-":
                connection.execute(f"SET TimeZone = {quoted(zone)}")
            if view_file:
                path = quoted(glob.escape(str(view_file)))
                rows = f"read_parquet({path}, hive_partitioning = false)"
                connection.execute(f"CREATE VIEW bars AS FROM {rows}")
            aliases = [f"source{number}" for number in range(len(databases))]
            for database, alias in zip(databases, aliases, strict=True):
                attach(connection, database, alias)
            connection.execute(f"SET search_path = {quoted(','.join(['memory', *aliases]))}")
            if replayed:
                connection.execute(
                    f"SET allowed_directories = [{quoted(str(folder))}]; "
                    "SET enable_external_access = false; SET lock_configuration = true"
                )
            query = connection.sql(sql)
            folded = [name.lower() for name in query.columns]
            if twice := {name for name in folded if folded.count(name) > 1}:
                raise SettingsError(
                    f"--sql gives two columns named {listed(twice)}; use SELECT * REPLACE (...)"
                )
            query.write_parquet(str(result), row_group_size=1 << 16)
        except duckdb.Error as error:
            columns = connection.sql("FROM bars").columns if view_file else []
            raise _query_error(error, columns, replayed=replayed) from None
    table = ParquetTable(local_file(result))
    table.name, table.file = "the result of --sql", None
    return table


def _query_error(error: duckdb.Error, columns: list[str], *, replayed: bool) -> Exception:
    """Return the error to show for a failed query. `columns` are those of the view."""
    reason = first_line(error)
    if replayed and isinstance(error, duckdb.PermissionException):
        return SettingsError(
            f"the stored --sql reads more than the sources ({reason}); if you trust it, give it "
            "again with --sql"
        )
    if isinstance(error, duckdb.OutOfMemoryException):
        return SettingsError(f"--sql needs more than --memory allows ({reason}); raise it")
    return InputError(
        f"--sql failed ({reason}); correct it. The view bars has {listed(columns, 40)}"
    )
