"""The second pass: normalised rows into the data file, and windows into the index by time."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.execution.workspace import Workspace
from barstore.pipeline.settings.build_options import WindowSpec
from barstore.pipeline.windows.find_windows import PlacedChunk, WindowSet
from barstore.pipeline.windows.normalised_rows import chunk_rows
from barstore.pipeline.windows.time_order import TimeOrder
from barstore.store.base import flat_files
from barstore.store.base.flat_files import ArrayFile, block_digest
from barstore.store.base.units import Ints
from barstore.store.format.index import NOT_A_TIME, SPLITS, Entries, IndexWriter
from barstore.store.format.index_layout import IndexLayout
from barstore.store.format.manifest import ROW_TYPE, Stats

IndexPiece = Callable[[], tuple[int, Entries]]
"""Makes some entries, and says where the first belongs."""


@dataclass
class _Clipped:
    cells: int = 0

    def absorb(self, _: PlacedChunk, cells: int) -> None:
        self.cells += cells


def reserve_rows(path: Path, rows: int, features: int) -> None:
    path.touch()
    with path.open("r+b") as file:
        ArrayFile(file).reserve(rows * features * ROW_TYPE.itemsize)


def write_rows(
    space: Workspace,
    path: Path,
    market: MarketData,
    window: WindowSpec,
    window_set: WindowSet,
    stats: Stats,
    first_row: int = 0,
) -> int:
    """Uses up the market's bars, and returns the number of cells that were clipped."""
    row_bytes = len(stats.mean) * ROW_TYPE.itemsize

    def write(_: _Clipped, placed: PlacedChunk) -> int:
        rows, clipped = chunk_rows(market, window, window_set, placed, stats)
        data.write((placed.first_row - first_row) * row_bytes, rows)
        return clipped

    def free(placed: PlacedChunk) -> None:
        market.bars.spill.discard_before(placed.chunk.instruments[-1])

    with path.open("r+b") as file, (data := ArrayFile(file)).syncing():
        return space.fold(
            "write",
            write,
            window_set.chunks,
            lambda own: own.chunk.rows,
            _Clipped(),
            _Clipped.absorb,
            settled=free,
        ).cells


def data_checksums(space: Workspace, path: Path) -> dict[str, Any]:
    """As `checksums`, by the workspace's executor."""
    entry: dict[str, Any] = {"bytes": path.stat().st_size, "block_bytes": flat_files.BLOCK_BYTES}
    blocks = range(-(-entry["bytes"] // flat_files.BLOCK_BYTES))
    digests = space.run("checksums", partial(block_digest, path, entry=entry), blocks, lambda _: 1)
    return entry | {"xxh3_64": list(digests)}


def index_pieces(
    market: MarketData,
    window_set: WindowSet,
    order: TimeOrder,
    layout: IndexLayout,
    before: int = 0,
) -> list[IndexPiece]:
    """The survey's windows, which follow `before` others."""
    days = market.bars.days

    def piece(span: tuple[int, int]) -> tuple[int, Entries]:
        stretch = order.stretch(span)
        found = window_set.windows.take(stretch.places)
        times, exits = found["time"].copy(), found["exit_time"].copy()
        split = window_set.splitter.split(times, exits)
        local, known = days.clock.local(times), exits != NOT_A_TIME
        exits[known] = days.clock.local(exits[known])
        return before + stretch.first, Entries(
            start=found["start"].copy(),
            time=local.view("M8[us]"),
            date=days.of_local(local).astype(np.int32),
            instrument=stretch.instruments,
            labels={name: found[name].copy() for name in layout.labels},
            exit_time=exits.view("M8[us]"),
            split=split,
            bars=found["bars"].astype(np.int32) if layout.padded else None,
        )

    return [partial(piece, span) for span in order.spans]


def write_index(
    space: Workspace,
    path: Path,
    pieces: Sequence[IndexPiece],
    instruments: Sequence[str],
    window: WindowSpec,
    *,
    total: int,
    with_exit: int,
) -> dict[str, Any]:
    """Returns its counts for the report."""

    def write(piece: IndexPiece) -> Ints:
        first, entries = piece()
        writer.write(first, entries)
        padded = 0 if entries.bars is None else np.count_nonzero(entries.bars < window.lookback)
        labelled = np.count_nonzero(~np.isnan(entries.labels["label"]))
        return np.array([labelled, padded, *np.bincount(entries.split, minlength=len(SPLITS))])

    path.unlink(missing_ok=True)
    with closing(IndexWriter(path, total, with_exit, instruments, window.layout)) as writer:
        counts = np.sum(
            list(space.run("index", write, pieces, lambda _: total // len(pieces), local=True)), 0
        )
        writer.finish()
    labelled, padded, *splits = counts.tolist()
    return {
        "labelled": labelled,
        "padded": padded,
        "splits": dict(zip(SPLITS, splits, strict=True)),
    }
