"""The first pass over the chunks: find the windows, their labels and their statistics."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from barstore.errors import InputError
from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.execution.memory_budget import STAT_BARS
from barstore.pipeline.execution.workspace import Workspace
from barstore.pipeline.sources.side_tables.universe import Universe
from barstore.pipeline.windows import decisions
from barstore.pipeline.windows.chunks import Chunk, LoadedChunk, cut_chunks
from barstore.pipeline.windows.decision_rule import DecisionRule
from barstore.pipeline.windows.decisions import Mask
from barstore.pipeline.windows.labels.labeller import Decisions, Labeller
from barstore.pipeline.windows.window_set import (
    NOT_CHOSEN,
    Padding,
    PlacedChunk,
    StoredHistory,
    WindowSet,
    WithheldLabels,
)
from barstore.store.base.flat_files import ScratchArray
from barstore.store.base.sorted_arrays import group_starts, offsets_of, stepped_ranges
from barstore.store.base.units import SECOND, Ints
from barstore.store.format.index import NOT_A_TIME
from barstore.store.stats.moments import RunningStats
from barstore.store.time.clock import EARLIEST, day_number


@dataclass(eq=False)
class _ChunkWindows:
    """One chunk's part of a `WindowSet`, with starts that count from the chunk's first row."""

    records: NDArray[np.void]
    counts: Ints
    kept: NDArray[np.uint8]
    coverage: NDArray[np.int32]
    padding: Padding
    rows: int
    padded: int
    fitted: int
    stats: list[RunningStats]
    left_out: dict[str, int]
    missing_cells: dict[str, int]
    withheld: WithheldLabels


@dataclass(eq=False)
class _Collector:
    """Joins the chunks' results, in order."""

    windows: WindowSet
    records: ScratchArray
    kept: ScratchArray
    coverage: ScratchArray

    def add(self, chunk: Chunk, found: _ChunkWindows) -> None:
        windows = self.windows
        found.records["start"] += windows.rows
        decided = slice(self.records.append(found.records), self.records.count)
        if found.rows:
            starts = (
                windows.rows,
                self.kept.append(found.kept),
                self.coverage.append(found.coverage),
            )
            windows.chunks.append(PlacedChunk(chunk, *starts, found.padding, decided))
        windows.counts[chunk.instruments.start : chunk.instruments.stop] += found.counts
        windows.rows += found.rows
        windows.padded += found.padded
        windows.fitted += found.fitted
        windows.labelled += int(np.count_nonzero(~np.isnan(found.records["label"])))
        windows.with_exit += int(np.count_nonzero(found.records["exit_time"] != NOT_A_TIME))
        windows.left_out.update(found.left_out)
        windows.missing_cells.update(found.missing_cells)
        windows.withheld.add(found.withheld.count, found.withheld.example)
        for block in found.stats:
            windows.stats = windows.stats.merge(block)


class WindowFinder:
    """Searches the bars for windows. With `fit`, it also sums the training statistics."""

    def __init__(
        self,
        market: MarketData,
        history: StoredHistory,
        labeller: Labeller | None,
        universe: Universe | None,
        *,
        fit: bool,
    ) -> None:
        self._market, self._history, self._labeller, self._fit = market, history, labeller, fit
        self._window = window = market.window
        integers = ["time", "start", "exit_time", *(["bars"] if window.padded else [])]
        fields = dict.fromkeys(integers, "i8") | dict.fromkeys(window.layout.labels, "f8")
        self._record = np.dtype(list(fields.items()))
        self._keep_coverage = fit and bool({"robust", "minmax"} & {*window.normalisers.values()})
        self._universe = universe and (universe, universe.ids(market.bars.instruments))
        days, start = market.bars.days, market.settings.read.start
        self._rule, self._splitter = DecisionRule(market), market.splitter()
        self._start = days.begins(day_number(start)) if start else EARLIEST

    def find(self, workspace: Workspace) -> WindowSet:
        """Return the windows of all chunks."""
        chunks = list(cut_chunks(self._market, workspace.budget))
        stats = RunningStats.empty(len(self._window.features or ()))
        counts = np.zeros_like(self._market.bars.counts)
        files = map(workspace.scratch, (self._record, np.dtype("u1"), np.dtype("i4")))
        result = _Collector(WindowSet(self._history, stats, counts, self._history.rows), *files)
        result = workspace.fold(
            "windows", self._search, chunks, lambda chunk: chunk.rows, result, _Collector.add
        )
        windows = result.windows
        windows.missing_cells.update(self._market.missing_features)
        windows.records, windows.record_file = result.records.mapped(), result.records
        windows.kept, windows.coverage = result.kept.mapped(), result.coverage.mapped()
        return windows

    def _search(self, chunk: Chunk) -> _ChunkWindows:
        loaded, lookback = LoadedChunk(self._market, chunk), self._window.lookback
        inner, offsets, times = loaded.inner, loaded.offsets, loaded.times
        ends, slots = self._rule.find(loaded, self._history.omitted_bars[loaded.instruments])
        counts = np.diff(np.searchsorted(ends, offsets))
        owner, end_times = np.repeat(np.arange(len(counts)), counts), times[ends]
        lengths = np.minimum(ends + 1 - offsets[owner], lookback)
        is_inner = (ends >= inner.start) & (ends < inner.stop)
        is_stored = end_times < np.repeat(self._history.first_new_time[loaded.instruments], counts)

        # A decision gets a window unless there is a reason to leave it out.
        unusable, missing_cells = self._missing(loaded)
        good, left_out = (end_times >= self._start) & ~is_stored, {}
        for reason, applies in self._exclusions(loaded, ends, lengths, owner, unusable).items():
            left_out[reason] = int(np.count_nonzero(good & applies & is_inner))
            good &= ~applies

        # The data file keeps the rows that are in a window, and zeros before short windows.
        good_windows = ends[good], lengths[good]
        coverage = decisions.coverage(*good_windows, len(times))[inner]
        kept_rows = np.flatnonzero(kept := coverage > 0)
        padded_rows, zeros = decisions.padding(*good_windows, lookback)
        if chunk.first_bar:  # the instrument's first part holds its padding
            padded_rows, zeros = padded_rows[:0], zeros[:0]
        padding = Padding(np.searchsorted(kept_rows, padded_rows), offsets_of(zeros))
        fitted = good & self._splitter.fitted(end_times)
        if not np.array_equal(fitted, good):
            coverage = decisions.coverage(ends[fitted], lengths[fitted], len(times))[inner]

        chosen = np.flatnonzero((good | is_stored) & is_inner)
        ends, lengths, owner = ends[chosen], lengths[chosen], owner[chosen]
        records, withheld = np.empty(len(chosen), self._record), WithheldLabels()
        records["time"] = end_times[chosen]
        # Negative where a window begins in the previous part, whose rows lie just before these.
        records["start"] = _kept_before(kept, kept_rows, ends - inner.start) - (lookback - 1)
        if self._window.padded:
            records["start"] += padding.total[np.searchsorted(padded_rows, ends, "right")]
            records["bars"] = lengths
        if self._labeller is None:
            records["label"], records["exit_time"] = np.nan, NOT_A_TIME
        else:
            instruments, new_from = chunk.instruments.start + owner, self._history.first_new_time
            to_label = Decisions(loaded, ends, instruments, slots[chosen], new_from, withheld)
            labels, records["exit_time"] = self._labeller.labels(to_label)
            for name, values in zip(self._window.layout.labels, labels, strict=True):
                records[name] = values
        return _ChunkWindows(
            records=records,
            counts=np.bincount(owner, minlength=len(counts)),
            kept=np.packbits(kept),
            coverage=coverage if self._keep_coverage else np.empty(0, np.int32),
            padding=padding,
            rows=len(kept_rows) + int(padding.total[-1]),
            padded=int(np.count_nonzero(lengths < lookback)),
            fitted=int(np.count_nonzero(fitted & is_inner)),
            stats=_block_stats(loaded, coverage) if self._fit else [],
            left_out=left_out,
            missing_cells=missing_cells,
            withheld=withheld,
        )

    def _exclusions(
        self, loaded: LoadedChunk, ends: Ints, lengths: Ints, owner: Ints, unusable: Mask | None
    ) -> dict[str, Mask]:
        """Return, for each reason in `LEFT_OUT`, the decisions that it applies to."""
        times, days, excluded = loaded.times, self._market.bars.days, {}
        if self._universe:
            (universe, ids), dates = self._universe, days.of_local(days.clock.local(times[ends]))
            excluded["not_in_universe"] = ~universe.holds(ids[loaded.instruments][owner], dates)
        excluded["short_history"] = lengths < self._window.fewest_bars
        if max_gap := self._window.max_gap:
            gaps = np.diff(times, prepend=times[0]) > max_gap.total_seconds() * SECOND
            excluded["long_gap"] = decisions.holds_any(gaps, ends, lengths - 1)
        if unusable is not None:
            excluded["missing_cell"] = decisions.holds_any(unusable, ends, lengths)
        if self._window.where and (rows := self._market.rows):
            excluded[NOT_CHOSEN] = rows.rejected(loaded.rows.subset(ends))
        return excluded

    def _missing(self, loaded: LoadedChunk) -> tuple[Mask | None, dict[str, int]]:
        """Return the rows that no window may contain, and each feature's new missing values."""
        market, policy, unusable, counts = self._market, self._window.missing, None, {}
        if market.rows:  # they are filled, counted and checked already
            return None if policy == "mean" else market.rows.incomplete(loaded.rows), {}
        if columns := [column for column in loaded.features if market.missing[column]]:
            is_new = loaded.at_or_after(self._history.first_new_time)
        for column in columns:
            name, values = market.columns.values[column], loaded.rows.column(column)
            missing = np.isnan(values)
            counts[name] = int(np.count_nonzero((missing & is_new)[loaded.inner]))
            if policy == "error" and missing.any():
                instrument, time = market.describe_bar(loaded.bars[missing.argmax()])
                raise InputError(
                    f"{instrument} has no {name} at {time}, and --missing is error; "
                    "correct that bar, or use --missing ffill, drop or mean"
                )
            if policy != "mean" and missing.any():
                missing = np.isnan(loaded.filled(column, values))
                unusable = missing if unusable is None else unusable | missing
        return unusable, counts


def _kept_before(kept: Mask, kept_rows: Ints, rows: Ints) -> Ints:
    """Count the kept rows before each of `rows`, by the method that is quickest for them."""
    if len(kept_rows) == len(kept):
        return rows
    if 16 * len(rows) < len(kept):
        return np.searchsorted(kept_rows, rows)
    return offsets_of(kept.view(np.uint8))[rows]


def _block_stats(loaded: LoadedChunk, coverage: NDArray[np.int32]) -> list[RunningStats]:
    """Sum each block of bars, counting a row once for every training window that contains it."""
    if not len(rows := np.flatnonzero(coverage > 0)):
        return []
    offsets = np.clip(loaded.offsets - loaded.inner.start, 0, len(coverage))
    starts = np.searchsorted(rows, stepped_ranges(offsets[:-1], offsets[1:], STAT_BARS))
    starts = starts[group_starts(starts)]
    values, weights = loaded.values(rows + loaded.inner.start), coverage[rows].astype(np.float64)
    return RunningStats.of_blocks(values, weights, starts[starts < len(rows)])
