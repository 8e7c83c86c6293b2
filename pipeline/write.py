"""The second pass: normalised rows into the data file, and windows into the index by time."""

from collections import Counter
from contextlib import closing
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from barstore.pipeline.arrays import offsets_of, ranges, search, time_order, time_slices
from barstore.pipeline.chunks import LoadedChunk
from barstore.pipeline.clock import DAY, Ints
from barstore.pipeline.labels import NOT_A_TIME
from barstore.pipeline.market import Market
from barstore.pipeline.settings import WindowSpec
from barstore.pipeline.survey import PlacedChunk, Survey
from barstore.pipeline.workspace import Workspace
from barstore.store.files import ArrayFile
from barstore.store.index import SPLITS, Entries, IndexWriter
from barstore.store.manifest import ROW_TYPE, Stats


def normalised_rows(
    loaded: LoadedChunk, wanted: Ints, stats: Stats
) -> tuple[NDArray[np.float32], int]:
    """The float64 answer rounded once, and how many cells were too large for float32."""
    # Padded, since columns that lie a power of two apart evict each other from the cache.
    columns = np.empty((len(stats.mean), len(wanted) + 16), ROW_TYPE)[:, : len(wanted)]
    with np.errstate(over="ignore"):
        for feature, values in enumerate(loaded.values(wanted)):
            values -= stats.mean[feature]
            np.divide(values, stats.std[feature], out=columns[feature])
    rows = np.ascontiguousarray(columns.T)
    if np.isfinite(rows).all():
        return rows, 0
    clipped = int(np.count_nonzero(np.isinf(rows)))
    return np.nan_to_num(rows, copy=False), clipped  # a NaN is left only by --missing mean


def write_rows(
    space: Workspace, path: Path, market: Market, window: WindowSpec, survey: Survey, stats: Stats
) -> int:
    """Uses up the market's bars, and returns the number of cells that were clipped."""
    row_bytes = len(stats.mean) * ROW_TYPE.itemsize

    def write(placed: PlacedChunk) -> int:
        loaded = LoadedChunk(market, window, placed.chunk)
        kept = np.unpackbits(survey.kept[placed.first_flag :], count=placed.chunk.rows)
        wanted = np.flatnonzero(kept.view(np.bool_)) + loaded.own.start
        rows, clipped = normalised_rows(loaded, wanted, stats)
        # Padding is left as the zeros that a new file holds.
        bounds = pairwise([0, *placed.padding.before.tolist(), len(rows)])
        for (first, stop), zeros in zip(bounds, placed.padding.total.tolist(), strict=True):
            data.write((placed.first_row + zeros + first) * row_bytes, rows[first:stop])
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
    present = np.flatnonzero(survey.window_counts)
    counts = survey.window_counts[present]
    offsets, clock = offsets_of(counts), market.columns.clock

    def times_at(places: Ints) -> Ints:
        return survey.windows["time"][places]

    def write(span: tuple[int, int]) -> Ints:
        starts = search(times_at, offsets[:-1], offsets[1:], span[0])
        sizes = search(times_at, starts, offsets[1:], span[1]) - starts
        if not sizes.any():
            return np.zeros(len(SPLITS), np.int64)
        found = survey.windows.take(ranges(starts, sizes))
        order = time_order(found["time"])
        found = found.take(order)
        times, exits = found["time"].copy(), found["exit_time"].copy()
        split = survey.splitter.split(times, exits)
        local, known = clock.local(times), exits != NOT_A_TIME
        exits[known] = clock.local(exits[known])
        entries = Entries(
            start=found["start"].copy(),
            time=local.view("M8[us]"),
            date=(local // DAY).astype(np.int32),
            instrument=np.repeat(np.arange(len(counts), dtype=np.int32), sizes)[order],
            label=found["label"].copy(),
            exit_time=exits.view("M8[us]"),
            split=split,
            bars=found["bars"].astype(np.int32) if window.padded else None,
        )
        writer.write(int((starts - offsets[:-1]).sum()), entries)
        return np.bincount(split, minlength=len(SPLITS))

    total = len(survey.windows)
    names = [market.bars.instruments[n] for n in present]
    spans = time_slices(times_at, offsets[:-1], counts, space.budget.chunk_rows)
    with closing(IndexWriter(path, total, survey.labelled, names, padded=window.padded)) as writer:
        splits = np.sum(list(space.run("index", write, spans, lambda _: total // len(spans))), 0)
        writer.finish()
    return Counter(dict(zip(SPLITS, splits.tolist(), strict=True)))
