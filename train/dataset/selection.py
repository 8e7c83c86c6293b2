"""Choose which of a store's windows a Dataset holds.

A *window number* is a row of the store's index. An *item* is an index into a Dataset.
"""

import datetime as dt
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from barstore.store.base.units import DAY, Ints
from barstore.store.format.index import SPLITS
from barstore.store.format.label_kinds import Horizon
from barstore.store.reader import Store
from barstore.store.stats.refit_stats import fitted_until
from barstore.store.tail import local_days
from barstore.store.time.clock import day_text

Indices = NDArray[np.intp]
"""An array of window numbers or of items."""

_WINDOWS_AT_ONCE = 1 << 20
_PART_WINDOWS = 1 << 18


class WindowSelection:
    """Maps a Dataset's items to the store's window numbers.

    It is made from ranges of consecutive windows, each given by its first number and its size. A
    split is a few long ranges, so only their bounds are kept: one number per window would take
    130 MB in every spawned worker of a store of 16 million windows. If the ranges are short, one
    offset per item is kept instead, which needs no search.
    """

    def __init__(self, firsts: Indices, sizes: Indices) -> None:
        ends = np.cumsum(sizes)
        offsets = firsts - (ends - sizes)  # window number minus item, in each range
        self._count = int(sizes.sum())
        self._ends = ends if 8 * len(ends) <= self._count else None
        self._offsets = np.repeat(offsets, sizes) if self._ends is None else offsets

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, items: Indices) -> Indices:
        """Return the window numbers of `items`, which must be from 0 to `len(self) - 1`."""
        ranges = items if self._ends is None else self._ends.searchsorted(items, "right")
        return items + self._offsets[ranges]

    def numbers(self) -> Indices:
        """Return the window number of every item."""
        return self[np.arange(self._count)]

    @cached_property
    def digest(self) -> str:
        """A hash of the selected windows and their order. A sampler's saved state holds it."""
        ends = b"" if self._ends is None else self._ends.data
        return xxhash.xxh3_64_hexdigest(self._offsets.data, xxhash.xxh3_64_intdigest(ends))


@dataclass(frozen=True, kw_only=True, eq=False)
class WindowFilter:
    """The conditions that a window must meet to be selected. The defaults select every window."""

    split: str = "all"
    start: dt.date | None = None
    end: dt.date | None = None
    instruments: NDArray[np.uint8] | None = None
    """One bit for each instrument of the store, as `np.packbits` packs them."""
    labelled_at: Sequence[Horizon] = ()
    """The window must have a label at one of these horizons, if there are any."""
    exit_before: int | None = None
    """The label must end before this local time."""

    def select(self, store: Store, contexts: Collection[NDArray[Any]] = ()) -> WindowSelection:
        """Return the windows of `store` that meet every condition, in the store's order.

        `contexts` has each context's window for every window of the store, and none may be -1.
        """
        span, entries = store.between(self.start, self.end), store.entries
        edges = [np.empty(0, np.intp)]
        for first in span[::_WINDOWS_AT_ONCE]:
            part = slice(first, min(first + _WINDOWS_AT_ONCE, span.stop))
            chosen = np.ones(part.stop - first, np.bool_)
            if self.split != "all":
                chosen &= entries.split[part] == SPLITS.index(self.split)
            if self.labelled_at:
                chosen &= ~np.all([np.isnan(store.labels(h)[part]) for h in self.labelled_at], 0)
            if self.instruments is not None:
                chosen &= np.unpackbits(self.instruments).view(np.bool_)[entries.instrument[part]]
            if self.exit_before is not None:
                chosen &= entries.exit_time[part].view(np.int64) < self.exit_before
            for numbers in contexts:
                chosen &= numbers[part] >= 0
            edges.append(first + np.flatnonzero(np.diff(chosen, prepend=False, append=False)))
        firsts, stops = np.concatenate(edges).reshape(-1, 2).T
        return WindowSelection(firsts, stops - firsts)


def why_empty(store: Store, wanted: WindowFilter) -> str:
    """Return the error message for a filter that selects nothing, naming the likely cause."""
    where = "" if wanted.split == "all" else f" in its {wanted.split} split"
    problem = f"{store.path} has no {'labelled window' if wanted.labelled_at else 'window'}{where}"
    if wanted.labelled_at and len(replace(wanted, labelled_at=()).select(store)):
        label = store.settings.describe_label(wanted.labelled_at[0])
        advice = "check its close column and --horizon, or pass labelled=False"
        return f"{problem} (a label is {label}); {advice}"
    if not len(WindowFilter(split=wanted.split).select(store)):
        flag = "--test-from" if wanted.split == "test" else "--valid-from"
        return f"{problem}; see `barstore inspect`, and check the build's {flag}"
    if len(replace(wanted, instruments=None).select(store)):
        return f"{problem} for these instruments; choose others, or other days"
    days = f"from {wanted.start or 'its start'} to {wanted.end or 'its end'}"
    return f"{problem} {days}; {store.day_span}"


def cross_sections(store: Store, numbers: Indices, *, by_time: bool = False) -> Ints:
    """Return a key for each window, which is equal for windows that are compared with each other.

    Those share their decision time, or in a daily store without `by_time`, their trading day. The
    keys never fall in the store's order. Local times do when summer time ends, so a day is added
    from each window that is out of the order of local time and instrument.
    """
    if store.daily and not by_time:
        return store.entries.date[numbers].astype(np.int64)
    times, ids = store.entries.time.view(np.int64), store.entries.instrument
    keys = times[numbers]
    for first in range(numbers.min(initial=len(store)), numbers.max(initial=0), _WINDOWS_AT_ONCE):
        part = slice(first, first + _WINDOWS_AT_ONCE + 1)
        for before in first + np.flatnonzero(np.diff(times[part]) < (np.diff(ids[part]) <= 0)):
            keys[numbers > before] += DAY
    return keys


def in_parts(store: Store, windows: WindowSelection) -> Iterator[Indices]:
    """Yield the numbers of ordered `windows`, in parts of bounded size that never split a date."""
    first, size = 0, _PART_WINDOWS
    while first < len(windows):
        numbers = windows[np.arange(first, min(first + size, len(windows)))]
        if first + size < len(windows):
            dates = cross_sections(store, numbers)
            numbers = numbers[: dates.searchsorted(dates[-1])]
        if len(numbers):
            yield numbers
        first, size = first + len(numbers), size if len(numbers) else 2 * size


def last_day_used(store: Store, numbers: Indices, *, with_stats: bool = True) -> str:
    """Return the last trading day that these windows, their labels or the statistics depend on."""
    fitted = np.datetime64((with_stats and fitted_until(store)) or "NaT", "us")
    times = np.append(store.entries.exit_time[numbers], fitted).view(np.int64)
    day = local_days(store).rule.periods(times.max(keepdims=True))[0]  # NaT is the least integer
    return day_text(store.entries.date[numbers].max(initial=day))
