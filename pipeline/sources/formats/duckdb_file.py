"""DuckDB: a connection that keeps to its budget, and a table of a database file."""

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


def connect(memory_bytes: int, spill_folder: Path | None = None) -> Connection:
    """Single-threaded, so that rows keep their order and sums their rounding."""
    connection = duckdb.connect(
        config={
            "threads": 1,
            "async_threads": 0,
            "memory_limit": f"{memory_bytes}B",
            "temp_directory": str(spill_folder or ""),
            "enable_external_file_cache": False,
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
        }
    )
    connection.execute(
        "SET TimeZone = 'UTC'; SET enable_progress_bar = false; SET read_ahead_depth = 0;"
        "SET disable_parquet_prefetching = true; SET streaming_buffer_size = '1MB';"
        "SET python_enable_replacements = false"
    )
    return connection


def quoted(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def identifier(*parts: str) -> str:
    return ".".join('"' + part.replace('"', '""') + '"' for part in parts)


def attach(connection: Connection, path: Path, alias: str) -> None:
    connection.execute(f"ATTACH {quoted(str(path))} AS {alias} (READ_ONLY, TYPE duckdb)")


class DatabaseTable(Table):
    def __init__(self, file: File, wanted: str | None) -> None:
        self.file, self._path, self.name = file, file.path, str(file.path)
        with self._opened(Request(()).duckdb_bytes) as connection:
            found = connection.sql(
                "SELECT table_schema, table_name, table_type FROM information_schema.tables "
                "WHERE table_catalog = 'source' ORDER BY ALL"
            ).fetchall()
            schema, table, kind = self._choose(found, wanted)
            self._table, self._is_view = identifier("source", schema, table), kind == "VIEW"
            self.name = f"{file.path}, table {table}"
            self.schema = connection.sql(f"FROM {self._table} LIMIT 0").to_arrow_reader().schema
            last = "0" if self._is_view else "coalesce(max(rowid) + 1, 0)"
            query = connection.sql(f"SELECT count(*), {last} FROM {self._table}")
            [(self.rows, self._row_ids)] = query.fetchall()
        self.assumptions = (f"the table {table} is read",)

    def _choose(self, found: list[tuple[str, ...]], wanted: str | None) -> tuple[str, ...]:
        names = [table if schema == "main" else f"{schema}.{table}" for schema, table, _ in found]
        folded = [name.lower() for name in names]
        if (wanted or "bars").lower() in folded:
            return found[folded.index((wanted or "bars").lower())]
        if len(found) == 1 and not wanted:
            return found[0]
        lack = f"has no table {wanted!r}; it has" if wanted else "has these tables:"
        raise NotBarsError(f"{self.name} {lack} {listed(names)}; choose one with --table")

    def parts(self, rows: int) -> list[tuple[range | None, int]]:
        by_row_id = not self._is_view and "rowid" not in map(str.lower, self.schema.names)
        return even_parts(self._row_ids, rows) if by_row_id else [(None, self.rows)]

    def blocks(self, request: Request) -> Iterator[Block]:
        columns = ", ".join(identifier(self.schema.names[n]) for n in request.positions)
        span = request.span
        where = f"rowid >= {span.start} AND rowid < {span.stop}" if span else "true"
        with self._opened(request.duckdb_bytes) as connection:
            query = connection.sql(f"SELECT {columns} FROM {self._table} WHERE {where}")
            batches = query.to_arrow_reader(request.batch_rows)
            yield from numbered((own.columns for own in batches), request)

    @contextmanager
    def _opened(self, memory_bytes: int) -> Iterator[Connection]:
        try:
            # A scan needs little, and DuckDB would fill all that it is given with blocks it read.
            with closing(connect(min(memory_bytes, 64 << 20))) as connection:
                attach(connection, self._path, "source")
                yield connection
        except (duckdb.Error, OSError, pa.ArrowException) as error:
            raise InputError(
                f"cannot read {self.name} ({first_line(error)}); close any program that has it "
                "open for writing, or fetch it again"
            ) from None
