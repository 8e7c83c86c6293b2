"""Work out how many threads, and how many rows at a time, fit within --memory."""

import math
from dataclasses import dataclass, replace
from typing import Self

from barstore.errors import SettingsError
from barstore.formatting import counted, size
from barstore.machine import cores
from barstore.pipeline.settings.build_options import Resources

MB = 1_000_000

STAT_BARS = 8192
"""Statistics are summed over blocks of this many bars of one instrument. No chunk splits a block,
so the sums do not depend on the chunk size. Changing this number changes every fingerprint."""

# Measured on Linux and rounded up; scripts/bench_limits.py checks them.
_PROCESS_BYTES = 90 * MB  # the interpreter, the libraries, and lists such as the instruments
_PANDAS_BYTES = 60 * MB
_FILE_BYTES = 3_000
_READER_BYTES = 24 * MB  # a DuckDB connection, and what the allocator keeps free in its thread
_COLUMN_BYTES = 3 * MB  # a Parquet page and its dictionary, compressed and uncompressed
_MIN_PAGE_BYTES = 42 * MB  # for all columns; this also covers a block of text
_ROW_BYTES = 200  # sort orders, masks and index entries
_VALUE_BYTES = 24  # two copies of a spilled value, and its float32

_CACHED_ROWS = 1 << 17  # larger chunks overflow the CPU cache; smaller ones wait for the GIL
_MIN_THREAD_ROWS = 1 << 16  # another thread is worth its memory only if it can hold this many
_MAX_RUN_ROWS = 1 << 18
_MAX_BATCH_ROWS = 1 << 15


@dataclass(frozen=True, kw_only=True)
class Budget:
    """The number of threads, and the row limits that keep them within --memory."""

    threads: int
    duckdb_bytes: int
    """The memory limit of each thread's DuckDB connection."""
    batch_rows: int
    """The rows in one Arrow batch from the scan."""
    run_rows: int
    """The rows that are grouped by instrument and spilled to disk together."""
    chunk_rows: int
    """The bars that one task sorts, searches for windows or indexes."""
    chunk_instruments: int | None
    """The most instruments in one chunk, if --chunk-size sets a limit."""
    peak_bytes: int
    """The estimated peak memory of the process."""

    @property
    def max_instrument_rows(self) -> int:
        """The most bars of one instrument that are handled at once. More are split by time."""
        return max(self.run_rows, self.chunk_rows)

    def limited_to(self, rows: int) -> Self:
        """Return a copy in which no batch, spill run or chunk holds more than `rows` rows."""
        return replace(
            self,
            batch_rows=min(self.batch_rows, rows // 4),
            run_rows=min(self.run_rows, rows),
            chunk_rows=min(self.chunk_rows, rows),
        )


def query_bytes(resources: Resources) -> int:
    """Return DuckDB's memory limit for --sql. DuckDB uses about 50% more than its limit."""
    return max((resources.memory - _PROCESS_BYTES - _PANDAS_BYTES) // 2, 32 * MB)


def plan_budget(
    resources: Resources,
    *,
    files: int,
    total_rows: int,
    columns: int,
    lookback: int,
    with_pandas: bool,
    decoding_bytes: float = math.inf,
) -> Budget:
    """Divide --memory among as many threads as fit, or raise SettingsError if not even one does.

    Each thread needs room for two lookbacks beside its chunk, because a part of a long instrument
    is read with a margin on each side. `decoding_bytes` is the largest of the tables'.
    """
    shared_bytes = _PROCESS_BYTES + files * _FILE_BYTES + with_pandas * _PANDAS_BYTES
    row_bytes = _ROW_BYTES + columns * _VALUE_BYTES
    page_bytes = int(min((columns + 2) * _COLUMN_BYTES, max(decoding_bytes, _MIN_PAGE_BYTES)))
    thread_bytes = _READER_BYTES + page_bytes + 2 * lookback * row_bytes
    if resources.memory < (min_bytes := shared_bytes + thread_bytes + STAT_BARS * row_bytes):
        raise SettingsError(
            f"--memory {size(resources.memory)} is too small for {counted(columns, 'column')} in "
            f"{counted(files, 'file')} at lookback {lookback:,}; give at least "
            f"--memory {math.ceil(min_bytes / MB)}MB"
        )
    spare_bytes = resources.memory - shared_bytes
    max_threads = spare_bytes // (thread_bytes + _MIN_THREAD_ROWS * row_bytes)
    threads = max(min(resources.threads or cores(), max_threads), 1)
    max_rows = (spare_bytes // threads - thread_bytes) // row_bytes // STAT_BARS * STAT_BARS
    fastest_rows = max(_CACHED_ROWS, math.ceil(8 * lookback / STAT_BARS) * STAT_BARS)
    chunk_rows = max_rows if resources.chunk_size else min(max_rows, fastest_rows)
    run_rows = min(max_rows, _MAX_RUN_ROWS)
    rows_in_memory = min(threads * max(chunk_rows, run_rows), total_rows)
    return Budget(
        threads=threads,
        duckdb_bytes=spare_bytes // threads - run_rows * row_bytes // 2,
        batch_rows=min(_MAX_BATCH_ROWS, max_rows // 4),
        run_rows=run_rows,
        chunk_rows=chunk_rows,
        chunk_instruments=resources.chunk_size,
        peak_bytes=shared_bytes + threads * thread_bytes + rows_in_memory * row_bytes,
    )
