"""Write index.arrow, which has one entry for each window."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.execution.workspace import Workspace
from barstore.pipeline.settings.build_options import WindowSpec
from barstore.pipeline.windows.time_order import TimeOrder
from barstore.pipeline.windows.window_set import WindowSet
from barstore.store.base.units import Ints
from barstore.store.format.index import NOT_A_TIME, SPLITS, Entries, IndexWriter

IndexPart = Callable[[], tuple[int, Entries]]
"""Computes consecutive entries, and returns them after the number of the first."""


class IndexContent(NamedTuple):
    """An index that is ready to be written, one part at a time."""

    parts: list[IndexPart]
    instruments: list[str]
    total: int  # entries
    with_exit: int  # entries that have an exit time


def index_of(market: MarketData, windows: WindowSet, order: TimeOrder, before: int) -> IndexContent:
    """Return the index of the windows in `order`, numbered to follow `before` other entries."""
    days, layout, splitter = market.bars.days, market.window.layout, market.splitter()

    def part(span: tuple[int, int]) -> tuple[int, Entries]:
        first, fields, _, instruments = order.windows_in(span)
        times, exits = fields["time"], fields["exit_time"]
        split = splitter.split(times, exits)
        local = days.clock.local(times)
        if days.clock.zone:
            known = exits != NOT_A_TIME
            exits[known] = days.clock.local(exits[known])
        return before + first, Entries(
            start=fields["start"],
            time=local.view("M8[us]"),
            date=days.of_local(local).astype(np.int32),
            instrument=instruments,
            labels={name: fields[name] for name in layout.labels},
            exit_time=exits.view("M8[us]"),
            split=split,
            bars=fields["bars"].astype(np.int32) if layout.padded else None,
        )

    parts: list[IndexPart] = [partial(part, span) for span in order.spans]
    return IndexContent(parts, order.instruments, before + order.count, windows.with_exit)


def write_index(
    workspace: Workspace, path: Path, index: IndexContent, window: WindowSpec
) -> dict[str, Any]:
    """Write the index, and return the report's counts of labelled, padded and split windows."""

    def write(part: IndexPart) -> Ints:
        first, entries = part()
        writer.write(first, entries)
        padded = 0 if entries.bars is None else np.count_nonzero(entries.bars < window.lookback)
        labelled = np.count_nonzero(~np.isnan(entries.labels["label"]))
        return np.array([labelled, padded, *np.bincount(entries.split, minlength=len(SPLITS))])

    path.unlink(missing_ok=True)
    parts, instruments, total, with_exit = index
    with closing(IndexWriter(path, total, with_exit, instruments, window.layout)) as writer:
        counts = workspace.run("index", write, parts, lambda _: total // len(parts), local=True)
        labelled, padded, *by_split = np.sum(list(counts), 0).tolist()
        writer.finish()
    splits = dict(zip(SPLITS, by_split, strict=True))
    return {"labelled": labelled, "padded": padded, "splits": splits}
