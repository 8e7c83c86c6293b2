"""Which of a store's windows a Dataset holds."""

import datetime as dt
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from barstore.store.format.index import SPLITS
from barstore.store.reader import Store

Numbers = NDArray[np.intp]

_WINDOWS_AT_ONCE = 1 << 20


class WindowSelection:
    """Maps a Dataset's items to the store's window numbers.

    A split is a few long runs of consecutive windows, and is kept as such: a number per window
    would be 130 MB in every spawned worker of a 16-million-window store.
    """

    def __init__(self, firsts: Numbers, sizes: Numbers) -> None:
        ends = np.cumsum(sizes)
        skips = firsts - (ends - sizes)
        self._count = int(sizes.sum())
        self._ends = ends if 8 * len(ends) <= self._count else None
        if self._ends is None:  # short runs: a skip per item is as small, and needs no search
            skips = np.repeat(skips, sizes)
        self._skips = skips

    @classmethod
    def of(cls, numbers: Numbers) -> Self:
        return cls(numbers, np.ones_like(numbers))

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, items: Numbers) -> Numbers:
        """`items` must lie from 0 to the length."""
        runs = items if self._ends is None else self._ends.searchsorted(items, "right")
        return items + self._skips[runs]

    def numbers(self) -> Numbers:
        return self[np.arange(self._count)]

    @cached_property
    def digest(self) -> str:
        ends = b"" if self._ends is None else self._ends.data
        return xxhash.xxh3_64_hexdigest(self._skips.data, xxhash.xxh3_64_intdigest(ends))


@dataclass(frozen=True, kw_only=True, eq=False)
class Filter:
    split: str = "all"
    start: dt.date | None = None
    end: dt.date | None = None
    instruments: NDArray[np.uint8] | None = None  # a bit for each of the store's
    labelled: bool = False
    horizon: int | None = None
    exit_before: int | None = None  # a local time

    def select(self, store: Store) -> WindowSelection:
        span, entries = store.between(self.start, self.end), store.entries
        edges = [np.empty(0, np.intp)]
        for first in span[::_WINDOWS_AT_ONCE]:
            piece = slice(first, min(first + _WINDOWS_AT_ONCE, span.stop))
            chosen = np.ones(piece.stop - first, np.bool_)
            if self.split != "all":
                chosen &= entries.split[piece] == SPLITS.index(self.split)
            if self.labelled:
                chosen &= ~np.isnan(store.labels(self.horizon)[piece])
            if self.instruments is not None:
                chosen &= np.unpackbits(self.instruments).view(np.bool_)[entries.instrument[piece]]
            if self.exit_before is not None:
                chosen &= entries.exit_time[piece].view(np.int64) < self.exit_before
            edges.append(first + np.flatnonzero(np.diff(chosen, prepend=False, append=False)))
        firsts, stops = np.concatenate(edges).reshape(-1, 2).T
        return WindowSelection(firsts, stops - firsts)
