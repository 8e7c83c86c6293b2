"""Match scores to a store's windows, a few dates at once and on several threads."""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from barstore.errors import InputError
from barstore.formatting import listed
from barstore.machine import cores
from barstore.store.base.units import DAY, Floats, Ints
from barstore.store.format.index import SPLITS
from barstore.store.format.label_kinds import Horizon
from barstore.store.page_cache import unmap_pages
from barstore.store.reader import Store
from barstore.store.time.clock import EARLIEST, LATEST, Clock
from barstore.store.value_table import moment_text
from barstore.train.evaluation.neutralise import Neutraliser
from barstore.train.evaluation.score_table import ScoreTable
from barstore.train.metrics import Sections
from barstore.train.settings.evaluation_options import EvaluateSpec

_Result = TypeVar("_Result")
_BYTES_PER_WINDOW = 400
"""The most memory that a thread needs for each window of a block and each table of scores."""


@dataclass(frozen=True, eq=False)
class ScoredWindows:
    """The windows of a few dates that are in the split and have a score in every table."""

    numbers: Ints
    dates: Sections  # a date may have no window left
    scores: list[Floats]  # for each table
    explained: list[NDArray[np.bool_]]  # for each table, the dates whose residuals are all 0


class WindowMatcher:
    """Goes through the windows and the scores from `--start` to `--end`, in order of time.

    After `map`, `counts` holds the number of "windows" in the split, of those "scored", and of
    those "not in the side table" of `--neutralise`. By a table's position it has its "unmatched",
    "late", "repeated" and "duplicate" scores, and by a split's name the windows "matched" and
    those "usable".
    """

    def __init__(
        self,
        store: Store,
        tables: Sequence[ScoreTable],
        spec: EvaluateSpec,
        horizon: Horizon,
        clock: Clock | None,
        neutraliser: Neutraliser | None,
    ) -> None:
        self.store, self.tables, self.labels = store, tables, store.labels(horizon)
        self.counts: Counter[Any] = Counter()
        self._clock, self._neutraliser = None if store.daily else clock, neutraliser
        self._ids = [table.ids(store.instruments) for table in tables]
        self.span = store.between(spec.start, spec.end)
        if not self.span:
            raise InputError(
                f"{store.path} has no window from --start to --end; {store.day_span}, so choose "
                "days among those"
            )
        block_bytes = tables[0].block_rows * len(tables) * _BYTES_PER_WINDOW
        self._threads = max(min(spec.threads or cores(), spec.memory // 2 // block_bytes), 1)
        self._cuts = self._choose_cuts(spec)
        self._unmap()

    def _choose_cuts(self, spec: EvaluateSpec) -> list[int]:
        """Return times between which there are few windows and few scores."""
        span, count, first, stop = self.span, len(self.store), EARLIEST, LATEST
        if spec.start:
            first = self._times([span.start])[0]
        elif any(table.retrained for table in self.tables):  # earlier windows are not its to score
            first = min(table.cuts(by_day=self.store.daily)[0] for table in self.tables)
        if spec.end and span.stop < count:
            stop = self._times([span.stop])[0]
        elif spec.end:
            stop = self._times([count - 1])[0] + (DAY if self.store.daily else 1)
        of_scores = [table.cuts(by_day=self.store.daily) for table in self.tables]
        cuts = np.unique(
            np.concatenate([self._times(span[:: self.tables[0].block_rows]), *of_scores])
        )
        if self._clock:  # both passes through the hour that repeats belong in one block
            cuts = cuts[~self._clock.is_repeated(cuts)]
        return [int(first), *cuts[(cuts > first) & (cuts < stop)].tolist(), int(stop)]

    def _times(self, numbers: Any) -> Ints:
        """Return the `date` that the scores of these windows have."""
        entries = self.store.entries
        if self.store.daily:
            return np.asarray(entries.date[numbers] * np.int64(DAY))
        return np.asarray(entries.time[numbers].view(np.int64))

    def _number(self, time: int) -> int:
        """Return the number of the first window whose score is dated `time` or later."""
        entries = self.store.entries
        if self.store.daily:
            return int(entries.date.searchsorted(np.int32(time // DAY)))
        return int(entries.time.view(np.int64).searchsorted(time))

    def _unmap(self) -> None:
        entries = self.store.entries
        columns = entries.time, entries.date, entries.instrument, entries.split
        if not self.store.table["date"].buffers()[1].is_mutable:  # else Arrow had to copy the file
            unmap_pages(*columns, *entries.labels.values())

    def likely_split(self) -> str:
        """Return the first of valid, test and train with a window among the scores' dates."""
        first = max(table.first_time for table in self.tables)
        stop = min(table.last_time for table in self.tables) + (DAY if self.store.daily else 1)
        splits = self.store.entries.split[self._number(first) : self._number(stop)]
        return first_split(lambda name: SPLITS.index(name) in splits)

    def map(self, work: Callable[[ScoredWindows], _Result], split: str) -> Iterator[_Result]:
        """Yield the result of `work` for each block that has a scored window, in order of time."""

        def run(first: int, stop: int) -> tuple[Counter[Any], list[_Result]]:
            windows = self._match(first, stop, split, counts := Counter[Any]())
            results = [work(windows)] if windows and len(windows.numbers) else []
            self._unmap()
            return counts, results

        self.counts.clear()
        pending: deque[Future[tuple[Counter[Any], list[_Result]]]] = deque()
        with ThreadPoolExecutor(self._threads) as pool:
            for first, stop in pairwise(self._cuts):
                pending.append(pool.submit(run, first, stop))
                while len(pending) > (self._threads + 1) * (stop != self._cuts[-1]):
                    counts, results = pending.popleft().result()
                    self.counts.update(counts)
                    yield from results

    def _match(
        self, first: int, stop: int, split: str, counts: Counter[Any]
    ) -> ScoredWindows | None:
        entries, part = self.store.entries, slice(self._number(first), self._number(stop))
        splits, instruments, times = (
            entries.split[part],
            entries.instrument[part],
            self._times(part),
        )
        in_split = (
            np.ones(len(splits), np.bool_) if split == "all" else splits == SPLITS.index(split)
        )
        counts["windows"] = int(np.count_nonzero(in_split))
        is_matched, is_scored, scores = np.ones_like(in_split), np.ones_like(in_split), []
        for n, (table, ids) in enumerate(zip(self.tables, self._ids, strict=True)):
            block = table.between(first, stop, by_day=self.store.daily, clock=self._clock)
            rows = block.match(times, ids.take(instruments))
            is_found = rows >= 0
            counts["unmatched", n] = len(block.values) - int(np.count_nonzero(is_found))
            counts["repeated", n], counts["duplicate", n] = block.repeats, block.duplicates
            if table.has_times:
                decided = entries.time[part][is_found].view(np.int64)
                counts["late", n] = int(np.count_nonzero(block.stamps[rows[is_found]] > decided))
            scores.append(np.append(block.values, np.nan).take(rows))
            is_matched &= is_found
            is_scored &= ~np.isnan(scores[-1])
        is_usable = is_scored & ~np.isnan(self.labels[part])
        for code, name in enumerate(SPLITS):
            counts["matched", name] = int(np.count_nonzero(is_matched & (splits == code)))
            counts["usable", name] = int(np.count_nonzero(is_usable & (splits == code)))
        counts["scored"] = int(np.count_nonzero(is_scored & in_split))
        if not counts["scored"]:
            return None
        changes = times[1:] != times[:-1]
        if not self.store.daily:  # the second pass through a repeated hour has dates of its own
            changes |= instruments[1:] <= instruments[:-1]
        dates = Sections(np.concatenate([[0], np.flatnonzero(changes) + 1, [len(times)]]))
        explained = [np.zeros(len(dates.counts), np.bool_)] * len(scores)
        if self._neutraliser:
            scores, explained = self._neutraliser.residuals(part, dates, is_scored, scores)
            is_scored &= ~np.isnan(scores[0])
            counts["not in the side table"] = counts["scored"] - int(np.sum(is_scored & in_split))
        numbers = np.arange(part.start, part.stop)
        if not (kept := is_scored & in_split).all():
            numbers, dates, scores = numbers[kept], dates.where(kept), [x[kept] for x in scores]
        return ScoredWindows(numbers, dates, scores, explained)

    def why_nothing_is_judged(self, split: str, limited: bool) -> str:
        """Explain why `map` found no window with a score and a label.

        `limited` says whether `--start` or `--end` was given.
        """
        store, counts = self.store, self.counts
        names = " and ".join(table.name for table in self.tables)
        if not (splits := [name for name in SPLITS if counts["matched", name]]):
            first, last = map(moment_text, self._times([self.span[0], self.span[-1]]))
            spans = "; and from ".join(table.describe() for table in self.tables)
            problem = f"no score in {names} matches a window of {store.path}"
            advice = "give a store built from the scored bars"
            if len(self.tables) > 1:
                problem = f"no window of {store.path} has a score in each of {names}"
                advice += ", and give the parts of one table as their folder"
            elif set(store.instruments).isdisjoint(self.tables[0].instruments):
                advice = f"spell the instruments alike, or {advice}"
            return (
                f"{problem}: the scores run from {spans}, and the windows from {first} to {last}, "
                f"with {listed(map(repr, store.instruments), 3)}; "
                + ("change --start and --end, or " if limited else "")
                + advice
            )
        if counts["scored"] and counts["scored"] == counts["not in the side table"]:
            return (
                "no score has a value in every column of --neutralise that was known on its date; "
                "check the table's dates, or choose columns with --on"
            )
        if counts["scored"]:
            return (
                f"none of the scored windows of {store.path} has a label yet; build it with bars "
                "that extend at least one horizon past the scores"
            )
        if split == "all" or split in splits:
            return f"every score in {names} for these windows is blank; check what wrote it"
        return (
            f"no score in {names} is for the {split} split of {store.path}, only for "
            f"{listed(splits)}; choose one with --split"
        )


def first_split(has_scores: Callable[[str], object]) -> str:
    """Return the first of valid, test and train that has scores, or "all"."""
    return next(filter(has_scores, ("valid", "test", "train")), "all")
