"""The first pass over the chunks: which windows there are, their labels and their statistics."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from barstore.errors import InputError
from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.execution.memory_budget import STAT_BARS
from barstore.pipeline.execution.workspace import Workspace
from barstore.pipeline.settings.build_options import BuildSettings, WindowSpec
from barstore.pipeline.sources.side_tables.universe import Universe
from barstore.pipeline.windows import decisions as windows
from barstore.pipeline.windows.chunks import Chunk, LoadedChunk, cut_chunks
from barstore.pipeline.windows.decisions import Mask
from barstore.pipeline.windows.labels import Labeller
from barstore.store.base.flat_files import Scratch
from barstore.store.base.sorted_arrays import group_starts, offsets_of, stepped_ranges
from barstore.store.base.units import SECOND, Floats, Ints
from barstore.store.format.index import NOT_A_TIME
from barstore.store.splits import Splitter
from barstore.store.stats.moments import RunningStats
from barstore.store.time.clock import EARLIEST, day_number

STORED_START, STORED_BARS = "\0start", "\0bars"
"""In an append, the columns in which the stored bars bring their windows along."""
LEFT_OUT = ("not_in_universe", "short_history", "long_gap", "missing_cell")


def window_record(window: WindowSpec) -> np.dtype[np.void]:
    numbers = ["time", "start", "exit_time", *(["bars"] if window.padded else [])]
    columns = dict.fromkeys(numbers, "i8") | dict.fromkeys(window.layout.labels, "f8")
    return np.dtype(list(columns.items()))


@dataclass(frozen=True, eq=False)
class Padding:
    """Rows of zeros among a chunk's kept bars."""

    before: Ints  # the kept bars that have some before them
    total: Ints  # 0, and then the zero rows up to each of those


@dataclass(frozen=True, eq=False)
class PlacedChunk:
    chunk: Chunk
    first_row: int  # in the data file
    first_flag: int  # in Survey.kept
    first_cover: int  # in Survey.cover
    padding: Padding
    windows: slice  # of Survey.windows: those decided in it


@dataclass(eq=False)
class WindowSet:
    splitter: Splitter
    stats: RunningStats
    window_counts: Ints  # per instrument
    windows: NDArray[np.void] = field(init=False)  # by instrument, then time
    window_file: Scratch = field(init=False)  # that those are mapped from
    kept: NDArray[np.uint8] = field(init=False)  # a bit per bar: is it in any window?
    cover: NDArray[np.int32] = field(init=False)  # training windows per bar, if a fit needs it
    chunks: list[PlacedChunk] = field(default_factory=list)  # those with rows to write
    rows: int = 0
    labelled: int = 0  # at the first horizon
    with_exit: int = 0  # at any
    padded: int = 0
    fitted: int = 0
    left_out: Counter[str] = field(default_factory=Counter)
    missing_cells: Counter[str] = field(default_factory=Counter)


@dataclass(eq=False)
class _Found:
    windows: NDArray[np.void]  # with starts that count from the chunk's first row
    is_new: Mask | bool  # the others are stored already, and keep their starts
    window_counts: Ints
    kept: NDArray[np.uint8]
    cover: NDArray[np.int32]
    padding: Padding
    rows: int
    padded: int
    fitted: int
    stats: list[RunningStats]
    left_out: dict[str, int]
    missing_cells: dict[str, int]


@dataclass(eq=False)
class _Growing:
    window_set: WindowSet
    windows: Scratch
    kept: Scratch
    cover: Scratch

    def absorb(self, chunk: Chunk, found: _Found) -> None:
        window_set = self.window_set
        found.windows["start"] += window_set.rows * found.is_new
        first = self.windows.append(found.windows)
        if found.rows:
            flag, cover = self.kept.append(found.kept), self.cover.append(found.cover)
            decided = slice(first, self.windows.count)
            window_set.chunks.append(
                PlacedChunk(chunk, window_set.rows, flag, cover, found.padding, decided)
            )
        own = slice(chunk.instruments.start, chunk.instruments.stop)
        window_set.window_counts[own] += found.window_counts
        window_set.rows += found.rows
        window_set.padded += found.padded
        window_set.fitted += found.fitted
        window_set.labelled += int(np.count_nonzero(~np.isnan(found.windows["label"])))
        window_set.with_exit += int(np.count_nonzero(found.windows["exit_time"] != NOT_A_TIME))
        window_set.left_out.update(found.left_out)
        window_set.missing_cells.update(found.missing_cells)
        for block in found.stats:
            window_set.stats = window_set.stats.merge(block)


class WindowFinder:
    def __init__(
        self,
        market: MarketData,
        settings: BuildSettings,
        labeller: Labeller | None,
        universe: Universe | None,
        *,
        fit: bool,
    ) -> None:
        self._labeller, self._record = labeller, window_record(settings.window)
        self._label_names = settings.window.layout.labels
        self._market, self._window, self._fit = market, settings.window, fit
        self._refit = fit and not {"robust", "minmax"}.isdisjoint(self._window.normalisers.values())
        self._universe = universe and (universe, universe.ids(market.bars.instruments))
        days = market.bars.days
        self._deadlines = days.deadlines(settings.window.at or ())
        self._splitter = Splitter.of(settings.split.boundaries, settings.split.embargo, days)
        start = settings.read.start
        self._start = days.begins(day_number(start)) if start else EARLIEST

    def window_set(self, space: Workspace, first_row: int) -> WindowSet:
        """The new rows will follow `first_row` others."""
        chunks = cut_chunks(space, self._market, self._window)
        stats = RunningStats.empty(len(self._window.features or ()))
        window_set = WindowSet(
            self._splitter, stats, np.zeros_like(self._market.bars.counts), rows=first_row
        )
        growing = _Growing(
            window_set,
            space.scratch(self._record),
            space.scratch(np.uint8),
            space.scratch(np.int32),
        )
        growing = space.fold(
            "windows",
            lambda _, own: self._window_set(own),
            chunks,
            lambda own: own.rows,
            growing,
            _Growing.absorb,
        )
        window_set = growing.window_set
        window_set.windows, window_set.kept = growing.windows.mapped(), growing.kept.mapped()
        window_set.cover, window_set.window_file = growing.cover.mapped(), growing.windows
        return window_set

    def _window_set(self, chunk: Chunk) -> _Found:
        loaded, lookback = LoadedChunk(self._market, self._window, chunk), self._window.lookback
        own, offsets, times = loaded.own, loaded.offsets, loaded.times
        stored = None  # by row: NaN for a new bar, the start of a stored window, or else -1
        if (column := self._market.columns.place(STORED_START)) is not None:
            stored = loaded.rows.column(column)
        ends, slots = self._decisions(loaded, chunk, stored)
        owner = np.repeat(np.arange(len(offsets) - 1), np.diff(np.searchsorted(ends, offsets)))
        is_own = (ends >= own.start) & (ends < own.stop)

        unusable, missing_cells = self._missing(loaded, chunk, stored)
        lengths = np.minimum(ends + 1 - offsets[owner], lookback)
        faults = {}
        if self._universe:
            (universe, ids), days = self._universe, self._market.bars.days
            dates = days.of_local(days.clock.local(times[ends]))
            faults["not_in_universe"] = ~universe.holds(ids[chunk.instruments.start + owner], dates)
        faults["short_history"] = lengths < self._window.fewest_bars
        if gap := self._window.max_gap:
            pauses = np.diff(times, prepend=times[0]) > gap.total_seconds() * SECOND
            faults["long_gap"] = windows.holds_any(pauses, ends, lengths - 1)
        if unusable is not None:
            faults["missing_cell"] = windows.holds_any(unusable, ends, lengths)
        good, left_out = times[ends] >= self._start, {}
        if stored is not None:
            good &= np.isnan(stored[ends])
        for reason, fault in faults.items():
            left_out[reason] = int(np.count_nonzero(good & fault & is_own))
            good &= ~fault

        good_windows = ends[good], lengths[good]
        cover = windows.coverage(*good_windows, len(times))[own]
        kept = cover > 0
        kept_rows = np.flatnonzero(kept)
        first_rows, zeros = windows.padding(*good_windows, lookback)
        if chunk.first_bar:  # the instrument's first stretch holds its padding
            first_rows, zeros = first_rows[:0], zeros[:0]
        padding = Padding(np.searchsorted(kept_rows, first_rows), offsets_of(zeros))
        fitted = good & self._splitter.fitted(times[ends])
        if not np.array_equal(fitted, good):
            cover = windows.coverage(ends[fitted], lengths[fitted], len(times))[own]
        mine = np.flatnonzero((good if stored is None else good | (stored[ends] >= 0)) & is_own)
        ends, lengths, owner = ends[mine], lengths[mine], owner[mine]
        found = np.empty(len(mine), self._record)
        found["time"] = times[ends]
        # Negative where a window begins in the stretch before, whose rows lie just before these.
        found["start"] = _kept_before(kept, kept_rows, ends - own.start) - (lookback - 1)
        if self._window.padded:
            found["start"] += padding.total[np.searchsorted(first_rows, ends, "right")]
            found["bars"] = lengths
        if stored is not None:
            old = np.flatnonzero(~good[mine])
            found["start"][old] = stored[ends[old]]
            if self._window.padded:
                found["bars"][old] = loaded.rows.column(
                    self._market.columns.values.index(STORED_BARS)
                )[ends[old]]
        if self._labeller is None:
            found["label"], found["exit_time"] = np.nan, NOT_A_TIME
        else:
            labels, found["exit_time"] = self._labeller.labels(loaded, ends, owner, slots[mine])
            for name, values in zip(self._label_names, labels, strict=True):
                found[name] = values
        return _Found(
            windows=found,
            is_new=stored is None or good[mine],
            window_counts=np.bincount(owner, minlength=len(chunk.instruments)),
            kept=np.packbits(kept),
            cover=cover if self._refit else np.empty(0, np.int32),
            padding=padding,
            rows=len(kept_rows) + int(padding.total[-1]),
            padded=int(np.count_nonzero(lengths < lookback)),
            fitted=int(np.count_nonzero(fitted & is_own)),
            stats=_block_stats(loaded, cover) if self._fit else [],
            left_out=left_out,
            missing_cells=missing_cells,
        )

    def _decisions(
        self, loaded: LoadedChunk, chunk: Chunk, stored: Floats | None
    ) -> tuple[Ints, Ints]:
        if not (every := self._window.every):
            return windows.daily_decisions(loaded.times, loaded.offsets, self._deadlines)
        earlier = self._market.earlier
        first = chunk.first_loaded + (0 if earlier is None else earlier[chunk.instruments])
        ends = windows.every_decisions(loaded.offsets, first, self._window.lookback, every)
        return ends, np.zeros_like(ends)

    def _missing(
        self, loaded: LoadedChunk, chunk: Chunk, stored: Floats | None
    ) -> tuple[Mask | None, dict[str, int]]:
        """The rows that no window may hold, and how many cells of each feature are missing."""
        market, policy = self._market, self._window.missing
        unusable, counts = None, {}
        for column in loaded.features:
            if not market.missing[column]:
                continue
            name, values = market.columns.values[column], loaded.rows.column(column)
            missing = np.isnan(values)
            new = missing if stored is None else missing & np.isnan(stored)
            counts[name] = int(np.count_nonzero(new[loaded.own]))
            if policy == "error" and missing.any():
                row = int(missing.argmax())
                owner = chunk.instruments[int(np.searchsorted(loaded.offsets, row, "right")) - 1]
                raise InputError(
                    f"{market.bars.instruments[owner]} has no {name} at "
                    f"{market.columns.clock.text(int(loaded.times[row]))}, and --missing is error; "
                    "correct that bar, or use --missing ffill, drop or mean"
                )
            if policy != "mean" and missing.any():
                missing = np.isnan(loaded.filled(column, values))
                unusable = missing if unusable is None else unusable | missing
        return unusable, counts


def _kept_before(kept: Mask, kept_rows: Ints, rows: Ints) -> Ints:
    if len(kept_rows) == len(kept):
        return rows
    if 16 * len(rows) < len(kept):
        return np.searchsorted(kept_rows, rows)
    return offsets_of(kept.view(np.uint8))[rows]


def _block_stats(loaded: LoadedChunk, cover: NDArray[np.int32]) -> list[RunningStats]:
    """Each own row counts once for every training window that it is in."""
    rows = np.flatnonzero(cover > 0)
    if not len(rows):
        return []
    offsets = np.clip(loaded.offsets - loaded.own.start, 0, len(cover))
    starts = np.searchsorted(rows, stepped_ranges(offsets[:-1], offsets[1:], STAT_BARS))
    starts = starts[group_starts(starts)]
    weights = cover[rows].astype(np.float64)
    values = loaded.values(rows + loaded.own.start)
    return RunningStats.of_blocks(values, weights, starts[starts < len(rows)])
