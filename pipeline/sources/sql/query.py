"""Check the query of `--sql`, and run it once. Its result is read like any Parquet file."""

import glob
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from barstore.errors import InputError, SettingsError
from barstore.formatting import first_line, listed
from barstore.pipeline.sources.find_files import head, local_file
from barstore.pipeline.sources.formats.duckdb_file import (
    Connection,
    attach,
    connect,
    identifier,
    quoted,
)
from barstore.pipeline.sources.formats.parquet import ParquetTable
from barstore.pipeline.sources.parsing.column_names import SPELLINGS
from barstore.pipeline.sources.sql import parse_tree
from barstore.pipeline.sources.table import Request

_STAND_IN = "barstore_empty_bars"
_OTHER_OPTIMIZERS = """SELECT string_agg(name, ',') FROM duckdb_optimizers()
    WHERE name NOT IN ('unused_columns', 'cte_inlining')"""
"""These are turned off to plan on an empty table, or they would find that nothing need be read."""
_UNHASHED_IN_STORES = re.compile(r"(?is)\b(over|group\s+by|qualify)\b|(\bbars\b(?!\.).*){2}")
"""The bar hashes in existing stores leave out the derived columns of a query with these words, even
in a comment. New hashes must do the same, or `append` would find that every bar has changed."""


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
    return bool(query and parse_tree.combines_rows(query))


def derived_from_history(query: str | None, values: Iterable[str]) -> frozenset[str]:
    """Return the columns that may depend on earlier bars. Prices and volumes are assumed not to."""
    is_derived = uses_history(query) or _UNHASHED_IN_STORES.search(query or "")
    return frozenset(values).difference(SPELLINGS) if is_derived else frozenset()


@dataclass
class Query:
    """The query of `--sql`, with scratch files in `folder`.

    A query that is `replayed` from a run or a store may not be the user's, so it can read nothing
    but the sources.
    """

    sql: str
    databases: list[Path]
    folder: Path
    memory_bytes: int
    replayed: bool
    _columns: dict[str, str] = field(default_factory=dict)  # the view's, with the SQL of each

    def needed_columns(self, schema: pa.Schema, always: set[int]) -> dict[int, pa.Field]:
        """Return the columns to write for a view with this schema, by position, in order.

        They are those that DuckDB's plan reads, and those in `always`. The view keeps the others
        as NULL, so that every name and position in the query means what it would with all of them.
        """
        pq.write_table(schema.empty_table(), empty := self.folder / "columns.parquet")
        with self._connected() as connection:
            bars = connection.sql(f"FROM {_read_parquet(empty)}")
            names = bars.columns  # DuckDB has renamed any that differ only in case
            self._columns = dict(zip(names, (f"NULL::{t}" for t in bars.types), strict=True))
            numbered = ", ".join(f"c{n}" for n in range(len(names)))
            connection.execute(
                f"CREATE TABLE {_STAND_IN}({numbered}) AS FROM {_read_parquet(empty)}; "
                f"CREATE VIEW bars({', '.join(map(identifier, names))}) AS FROM {_STAND_IN}"
            )
            others = connection.sql(_OTHER_OPTIMIZERS).fetchall()[0][0]
            connection.execute(f"SET disabled_optimizers = {quoted(others)}")
            plan = json.loads(self._bind(connection).explain(format="json"))
        scans = (node for node in parse_tree.nodes_of(plan) if _STAND_IN in node.get("Table", ""))
        read = {int(n) for scan in scans for n in re.findall(r"\bc(\d+)\b", str(scan))}
        needed = {n: schema.field(n).with_name(names[n]) for n in sorted(read | always)}
        self._columns |= {names[n]: identifier(names[n]) for n in needed}
        return needed

    def run(self, view_file: Path | None, zone: str | None) -> ParquetTable:
        """Run the query, with the rows of `view_file` as the view `bars`, and return its result."""
        result = self.folder / "result.parquet"
        columns = ", ".join(f"{sql} AS {identifier(name)}" for name, sql in self._columns.items())
        with self._connected() as connection:
            if zone and zone[0] not in "+-":
                connection.execute(f"SET TimeZone = {quoted(zone)}")
            if view_file:
                rows = _read_parquet(view_file)
                connection.execute(f"CREATE VIEW bars AS SELECT {columns} FROM {rows}")
            query = self._bind(connection)
            folded = [name.lower() for name in query.columns]
            if twice := {name for name in folded if folded.count(name) > 1}:
                raise SettingsError(
                    f"--sql gives two columns named {listed(twice)}; use SELECT * REPLACE (...)"
                )
            if not self.replayed:
                _verify_checksums(parse_tree.tables_named(self.sql))
            query.write_parquet(str(result), row_group_size=1 << 16)
        table = ParquetTable(local_file(result))
        table.name, table.file = "the result of --sql", None
        return table

    def _bind(self, connection: Connection) -> duckdb.DuckDBPyRelation:
        """Return the query, not yet run. Binding opens files, so access is limited before it."""
        aliases = [f"source{number}" for number in range(len(self.databases))]
        for database, alias in zip(self.databases, aliases, strict=True):
            attach(connection, database, alias)
        connection.execute(f"SET search_path = {quoted(','.join(['memory', *aliases]))}")
        if self.replayed:
            connection.execute(
                f"SET allowed_directories = [{quoted(str(self.folder))}]; "
                "SET enable_external_access = false; SET lock_configuration = true"
            )
        return connection.sql(self.sql)

    @contextmanager
    def _connected(self) -> Iterator[Connection]:
        with closing(connect(self.memory_bytes, self.folder / "spill")) as connection:
            try:
                yield connection
            except duckdb.Error as error:
                raise _query_error(error, list(self._columns), replayed=self.replayed) from None


def _verify_checksums(patterns: list[str]) -> None:
    """Verify the Parquet files that a query reads itself, because DuckDB ignores checksums."""
    for pattern in patterns:
        for path in map(Path, glob.glob(os.path.expanduser(pattern), recursive=True)):  # noqa: PTH111, PTH207
            if path.is_file() and head(file := local_file(path)).startswith(b"PAR1"):
                table = ParquetTable(file)
                table.verify(Request(tuple(range(len(table.schema)))))


def _read_parquet(path: Path) -> str:
    return f"read_parquet({quoted(glob.escape(str(path)))}, hive_partitioning = false)"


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
