"""How many threads and how many rows at a time fit in --memory."""

import math
from dataclasses import dataclass, replace
from typing import Self

from barstore.errors import SettingsError
from barstore.formatting import counted, size
from barstore.machine import cores
from barstore.pipeline.settings.build_options import Resources

MB = 1_000_000

STAT_BARS = 8192
"""Statistics are summed over blocks of this many bars of one instrument, and no chunk cuts a
block, so the sums do not depend on the chunks. Changing it changes every fingerprint."""

# Measured on Linux and rounded up; scripts/bench_limits.py checks them.
_PROCESS_BYTES = 90 * MB  # the interpreter, the libraries, and lists such as the instruments
_PANDAS_BYTES = 60 * MB
_FILE_BYTES = 3_000
_READER_BYTES = 24 * MB  # a DuckDB connection, and the allocator's slack in its thread
_COLUMN_BYTES = 3 * MB  # a Parquet page and its dictionary, packed and unpacked
_ROW_BYTES = 200  # sort orders, masks and index entries
_CELL_BYTES = 24  # a spilled cell twice, and its float32

_CACHED_ROWS = 1 << 17  # larger chunks leave the processor's cache; smaller ones wait on the GIL
_THREAD_ROWS = 1 << 16  # another thread is worth its memory only if it can hold this many
_MOST_RUN_ROWS = 1 << 18
_BATCH_ROWS = 1 << 15


@dataclass(frozen=True, kw_only=True)
class Budget:
    threads: int
    duckdb_bytes: int
    """Of each thread's connection."""
    batch_rows: int
    """In an Arrow batch from the scan."""
    run_rows: int
    """Grouped by instrument and spilled at once."""
    chunk_rows: int
    """Bars that one task sorts, windows or indexes."""
    chunk_instruments: int | None
    peak_bytes: int

    @property
    def whole_rows(self) -> int:
        """An instrument with more bars than this is cut by time."""
        return max(self.run_rows, self.chunk_rows)

    def narrowed(self, rows: int) -> Self:
        """Holding at most this many rows in each place."""
        return replace(
            self,
            batch_rows=min(self.batch_rows, rows // 4),
            run_rows=min(self.run_rows, rows),
            chunk_rows=min(self.chunk_rows, rows),
        )


def query_bytes(resources: Resources) -> int:
    """For DuckDB's buffers under --sql. It takes about half as much again outside them."""
    return max((resources.memory - _PROCESS_BYTES - _PANDAS_BYTES) // 2, 32 * MB)


def plan_budget(
    resources: Resources,
    *,
    files: int,
    total_rows: int,
    columns: int,
    lookback: int,
    with_pandas: bool,
) -> Budget:
    shared = _PROCESS_BYTES + files * _FILE_BYTES + with_pandas * _PANDAS_BYTES
    row_bytes = _ROW_BYTES + columns * _CELL_BYTES
    reader = _READER_BYTES + (columns + 2) * _COLUMN_BYTES
    per_thread = reader + 2 * lookback * row_bytes  # a cut instrument is read with both margins
    least = shared + per_thread + STAT_BARS * row_bytes
    if resources.memory < least:
        raise SettingsError(
            f"--memory {size(resources.memory)} is too small for {counted(columns, 'column')} in "
            f"{counted(files, 'file')} at lookback {lookback:,}; give at least "
            f"--memory {math.ceil(least / MB)}MB"
        )
    spare = resources.memory - shared
    threads = min(resources.threads or cores(), spare // (per_thread + _THREAD_ROWS * row_bytes))
    threads = max(threads, 1)
    rows = (spare // threads - per_thread) // row_bytes // STAT_BARS * STAT_BARS
    wanted = max(_CACHED_ROWS, math.ceil(8 * lookback / STAT_BARS) * STAT_BARS)
    chunk_rows = rows if resources.chunk_size else min(rows, wanted)
    run_rows = min(rows, _MOST_RUN_ROWS)
    held_rows = min(threads * max(chunk_rows, run_rows), total_rows)
    return Budget(
        threads=threads,
        duckdb_bytes=spare // threads - run_rows * row_bytes // 2,
        batch_rows=min(_BATCH_ROWS, rows // 4),
        run_rows=run_rows,
        chunk_rows=chunk_rows,
        chunk_instruments=resources.chunk_size,
        peak_bytes=shared + threads * per_thread + held_rows * row_bytes,
    )
