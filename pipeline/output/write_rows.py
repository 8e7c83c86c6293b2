"""Write windows.f32, the data file of normalised rows."""

from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

from barstore.formatting import counted
from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.execution.workspace import Workspace
from barstore.pipeline.windows.normalised_rows import normalised_rows
from barstore.pipeline.windows.window_set import PlacedChunk, WindowSet
from barstore.store.base import flat_files
from barstore.store.base.flat_files import ArrayFile, block_digest
from barstore.store.format.manifest import ROW_TYPE, Stats


def reserve_rows(path: Path, rows: int, features: int) -> None:
    """Create the data file and allocate its disk space, so that a full disk is noticed early."""
    path.touch()
    with path.open("r+b") as file:
        ArrayFile(file).reserve(rows * features * ROW_TYPE.itemsize)


def write_rows(
    workspace: Workspace, path: Path, market: MarketData, windows: WindowSet, stats: Stats
) -> int:
    """Write the new rows to `path`, and return how many values were too large for float32.

    The market's bars are freed on the way, and cannot be read afterwards.
    """
    row_bytes = len(stats.mean) * ROW_TYPE.itemsize

    def write(placed: PlacedChunk) -> int:
        rows, overflows = normalised_rows(market, windows, stats, placed)
        data.write((placed.first_row - windows.history.rows) * row_bytes, rows)
        return overflows

    with path.open("r+b") as file:
        data = ArrayFile(file)
        totals = workspace.fold(
            "write",
            write,
            windows.chunks,
            lambda placed: placed.chunk.rows,
            Counter[str](),
            lambda totals, _, overflows: totals.update(overflows=overflows),
            on_saved=lambda placed: market.release_before(placed.chunk.instruments[-1]),
        )
    warn_of_overflows(workspace, totals["overflows"])
    return totals["overflows"]


def warn_of_overflows(workspace: Workspace, count: int) -> None:
    """Add a warning if any normalised value was too large for float32."""
    if count:
        message = f"{counted(count, 'value')} beyond float32 were set to its limit"
        workspace.diagnostics.warnings.append(message)


def data_checksums(workspace: Workspace, path: Path) -> dict[str, Any]:
    """Return a file's entry in the manifest, computing its block checksums in parallel."""
    entry: dict[str, Any] = {"bytes": path.stat().st_size, "block_bytes": flat_files.BLOCK_BYTES}
    blocks = range(-(-entry["bytes"] // flat_files.BLOCK_BYTES))
    digest = partial(block_digest, path, entry=entry)
    return entry | {"xxh3_64": list(workspace.run("checksums", digest, blocks, lambda _: 1))}
