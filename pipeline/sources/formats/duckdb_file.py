"""Read a table of a DuckDB database file, and open DuckDB connections with a memory limit."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import duckdb
import pyarrow as pa

from barstore.errors import InputError
from barstore.formatting import first_line, listed
from barstore.pipeline.sources.table import (
    Block,
    File,
    NotBarsError,
    Request,
    Table,
    even_parts,
    numbered,
)

Connection = duckdb.DuckDBPyConnection

_SCAN_BYTES = 64 << 20
"""The memory limit of a scan. It needs little, but DuckDB caches blocks up to any limit."""


def connect(memory_bytes: int, spill_folder: Path | None = None) -> Connection:
    """Open an in-memory DuckDB connection that uses at most `memory_bytes`.

    It has one thread, so that rows keep their order and sums are always rounded the same way.
    """
    config: dict[str, str | bool | int | float | list[str]] = {
        "threads": 1,
        "async_threads": 0,
        "memory_limit": f"{memory_bytes}B",
        "temp_directory": str(spill_folder or ""),
        "enable_external_file_cache": False,
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
    }
    return duckdb.connect(config=config).execute(
        "SET TimeZone = 'UTC'; SET enable_progress_bar = false; SET read_ahead_depth = 0;"
        "SET disable_parquet_prefetching = true; SET streaming_buffer_size = '1MB';"
        "SET python_enable_replacements = false"
    )


def quoted(text: str) -> str:
    """Return `text` as an SQL string literal."""
    return "'" + text.replace("'", "''") + "'"


def identifier(*parts: str) -> str:
    """Return a quoted SQL name, such as "schema"."table"."""
    return ".".join('"' + part.replace('"', '""') + '"' for part in parts)


def attach(connection: Connection, path: Path, alias: str) -> None:
    """Attach the database file at `path`, read-only, under the name `alias`."""
    connection.execute(f"ATTACH {quoted(str(path))} AS {alias} (READ_ONLY, TYPE duckdb)")


class DatabaseTable(Table):
    """A table or view of a DuckDB file: the one requested, the one named bars, or the only one."""

    file: File

    def __init__(self, file: File, requested: str | None) -> None:
        self.file, self.name = file, str(file.path)
        with self._opened(_SCAN_BYTES) as connection:
            tables = connection.sql(
                "SELECT table_schema, table_name, table_type FROM information_schema.tables "
                "WHERE table_catalog = 'source' ORDER BY ALL"
            ).fetchall()
            schema, table, kind = self._choose(tables, requested)
            self._table, self._is_view = identifier("source", schema, table), kind == "VIEW"
            self.name = f"{file.path}, table {table}"
            self.schema = connection.sql(f"FROM {self._table} LIMIT 0").to_arrow_reader().schema
            row_id_stop = "0" if self._is_view else "coalesce(max(rowid) + 1, 0)"
            query = connection.sql(f"SELECT count(*), {row_id_stop} FROM {self._table}")
            [(self.rows, self._row_id_stop)] = query.fetchall()
        self.assumptions = (f"the table {table} is read",)

    def _choose(self, tables: list[tuple[str, ...]], requested: str | None) -> tuple[str, ...]:
        names = [table if schema == "main" else f"{schema}.{table}" for schema, table, _ in tables]
        for name, table in zip(names, tables, strict=True):
            if name.lower() == (requested or "bars").lower() or (len(names) == 1 and not requested):
                return table
        problem = f"has no table {requested!r}; it has" if requested else "has these tables:"
        raise NotBarsError(f"{self.name} {problem} {listed(names)}; choose one with --table")

    def parts(self, rows: int) -> list[tuple[range | None, int]]:
        """Split the table into ranges of row ids, unless it is a view or a column hides them."""
        has_row_ids = not self._is_view and "rowid" not in map(str.lower, self.schema.names)
        return even_parts(self._row_id_stop, rows) if has_row_ids else [(None, self.rows)]

    def blocks(self, request: Request) -> Iterator[Block]:
        """Yield the requested columns, through a connection that is opened for this call."""
        columns = ", ".join(identifier(self.schema.names[n]) for n in request.positions)
        span = request.span
        where = f"rowid >= {span.start} AND rowid < {span.stop}" if span else "true"
        with self._opened(min(request.duckdb_bytes, _SCAN_BYTES)) as connection:
            query = connection.sql(f"SELECT {columns} FROM {self._table} WHERE {where}")
            batches = query.to_arrow_reader(request.batch_rows)
            yield from numbered((batch.columns for batch in batches), request)

    @contextmanager
    def _opened(self, memory_bytes: int) -> Iterator[Connection]:
        try:
            with closing(connect(memory_bytes)) as connection:
                attach(connection, self.file.path, "source")
                yield connection
        except (duckdb.Error, OSError, pa.ArrowException) as error:
            raise InputError(
                f"cannot read {self.name} ({first_line(error)}); close any program that has it "
                "open for writing, or fetch it again"
            ) from None
