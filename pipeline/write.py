"""The second pass: normalised rows into the data file, and windows into the index by time."""

from collections import Counter
from contextlib import closing
from pathlib import Path

import numpy as np

from barstore.pipeline.clock import Ints
from barstore.pipeline.market import Market
from barstore.pipeline.results import TimeOrder, chunk_rows
from barstore.pipeline.settings import WindowSpec
from barstore.pipeline.survey import PlacedChunk, Survey
from barstore.pipeline.workspace import Workspace
from barstore.store.files import ArrayFile
from barstore.store.index import NOT_A_TIME, SPLITS, Entries, IndexWriter
from barstore.store.manifest import ROW_TYPE, Stats


def write_rows(
    space: Workspace, path: Path, market: Market, window: WindowSpec, survey: Survey, stats: Stats
) -> int:
    """Uses up the market's bars, and returns the number of cells that were clipped."""
    row_bytes = len(stats.mean) * ROW_TYPE.itemsize

    def write(placed: PlacedChunk) -> int:
        rows, clipped = chunk_rows(market, window, survey, placed, stats)
        data.write(placed.first_row * row_bytes, rows)
        return clipped

    with path.open("wb") as file:
        data = ArrayFile(file)
        data.reserve(survey.rows * row_bytes)
        with data.syncing():
            results = space.run("write", write, survey.chunks, lambda own: own.chunk.rows)
            clipped = 0
            for placed, count in zip(survey.chunks, results, strict=True):
                market.bars.spill.discard_before(placed.chunk.instruments[-1])
                clipped += count
    return clipped


def write_index(
    space: Workspace, path: Path, market: Market, window: WindowSpec, survey: Survey
) -> Counter[str]:
    """Returns the number of windows in each split."""
    order, clock = TimeOrder(market, survey, space.budget.chunk_rows), market.columns.clock
    layout = window.layout

    def write(span: tuple[int, int]) -> Ints:
        stretch = order.stretch(span)
        found = survey.windows.take(stretch.places)
        times, exits = found["time"].copy(), found["exit_time"].copy()
        split = survey.splitter.split(times, exits)
        local, known = clock.local(times), exits != NOT_A_TIME
        exits[known] = clock.local(exits[known])
        entries = Entries(
            start=found["start"].copy(),
            time=local.view("M8[us]"),
            date=market.bars.days.of_local(local).astype(np.int32),
            instrument=stretch.instruments,
            labels={name: found[name].copy() for name in layout.labels},
            exit_time=exits.view("M8[us]"),
            split=split,
            bars=found["bars"].astype(np.int32) if window.padded else None,
        )
        writer.write(stretch.first, entries)
        return np.bincount(split, minlength=len(SPLITS))

    total = len(survey.windows)
    spans = order.spans
    with closing(IndexWriter(path, total, survey.with_exit, order.instruments, layout)) as writer:
        splits = np.sum(list(space.run("index", write, spans, lambda _: total // len(spans))), 0)
        writer.finish()
    return Counter(dict(zip(SPLITS, splits.tolist(), strict=True)))
