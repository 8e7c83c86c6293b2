"""Fit new statistics on some of a store's windows, and convert its rows to them.

The original values are recovered from the stored rows, so the sources are not needed.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from barstore.errors import InputError
from barstore.store.base.flat_files import unnamed_scratch
from barstore.store.base.units import Floats
from barstore.store.format.index_layout import by_feature
from barstore.store.format.manifest import ROW_TYPE, Stats
from barstore.store.reader import Store
from barstore.store.stats import normalisers
from barstore.store.stats.moments import RunningStats

TOLERANCE = 1e-4
"""The most that a refitted value may differ from a new build's, in normalised units."""
CELLS_AT_ONCE = 1 << 19
"""Values per block of a sum. Changing it changes the rounding, and so a refit's fingerprint."""

_WINDOWS_AT_ONCE = 1 << 18
_FLOAT32_ROUNDING = 2.0**-24

Map = Callable[[Callable[[int], Any], range], Iterable[Any]]


def fitted_until(store: Store) -> str | None:
    """Return the local time after which no bar was used for the statistics.

    Return None if it is not recorded, as when the statistics came from a store of an older format.
    """
    settings, report = store.settings, store.manifest.report
    if "fitted_until" in report or settings.stats_from:
        return report.get("fitted_until")
    boundary = settings.valid_from or settings.test_from
    day = np.datetime64(boundary) if boundary else np.datetime64(report["last_day"]) + 1
    return str(day - np.timedelta64(1, "us")).replace("T", " ")


def is_clipped(store: Store) -> bool:
    """Return whether some of the store's original values are lost."""
    return store.stats.clip is not None or bool(store.manifest.report["clipped_cells"])


def check_recoverable(store: Store) -> None:
    """Raise InputError if the store is clipped, so that no new statistics can be fitted."""
    if is_clipped(store):
        raise InputError(
            f"{store.path} is clipped, so it has lost values that new statistics need; "
            "build it again from the sources, or without --clip"
        )


@contextmanager
def coverage(
    store: Store, windows: range | NDArray[np.intp], folder: Path | None
) -> Iterator[NDArray[np.int32]]:
    """Yield, for each row of the store, the number of `windows` that contain it.

    Padding counts as 0. The array is kept in a scratch file in `folder`.
    """
    with ExitStack() as open_files:
        (scratch := unnamed_scratch(folder, np.int32, open_files)).reserve(len(store.rows) + 1)
        cover, bars = scratch.mapped(writable=True), store.entries.bars
        for first in range(0, len(windows), _WINDOWS_AT_ONCE):
            part = windows[first : first + _WINDOWS_AT_ONCE]
            numbers = np.arange(part.start, part.stop) if isinstance(part, range) else part
            stops = store.starts(numbers) + store.lookback
            lengths = store.lookback if bars is None else bars[numbers]
            np.add.at(cover, stops - lengths, np.int32(1))
            np.subtract.at(cover, stops, np.int32(1))
        for first in range(0, len(cover), CELLS_AT_ONCE):
            part = cover[max(first - 1, 0) : first + CELLS_AT_ONCE]
            np.cumsum(part, out=part)
        yield cover[:-1]


def block_rows(store: Store) -> int:
    """Return the number of rows to process at once."""
    return CELLS_AT_ONCE // len(store.features) + 1


def fit_from_rows(
    store: Store, cover: NDArray[np.int32], warnings: list[str], map: Map = map
) -> Stats:
    """Return statistics fitted with the store's normalisers on rows weighted by `cover`.

    Raise InputError if rounding to float32 has lost too much detail for the new statistics.
    """
    size, old, fills = block_rows(store), store.stats, _fill_values(store)

    def each(names: tuple[str, ...], work: normalisers.Work) -> Iterable[Any]:
        def on_block(first: int) -> Any:
            if not len(rows := np.flatnonzero(cover[first : first + size])):
                return {}
            stored = store.rows[first : first + size].take(rows, axis=0)

            def column(n: int) -> Floats:
                values: Floats = stored[:, n] * old.std[n] + old.mean[n]
                if not np.isnan(fills[n]):
                    values[stored[:, n] == fills[n]] = np.nan
                return values

            columns = (column(store.features.index(name)) for name in names)
            return work(columns, cover[first + rows].astype(np.float64))

        return map(on_block, range(0, len(cover), size))

    running, one_block = RunningStats.empty(len(store.features)), np.zeros(1, np.int64)
    for found in each(tuple(store.features), partial(RunningStats.of_blocks, starts=one_block)):
        running = running.merge(found[0]) if found else running
    methods = by_feature(store.features, store.settings.normalise, "zscore")
    stats = normalisers.fit(methods, [np.inf] * len(methods), running, each, warnings)
    # A stored value's rounding error is proportional to its distance from the old centre.
    distance = abs(stats.mean - old.mean) + np.sqrt(running.squares / running.weight)
    error = _FLOAT32_ROUNDING * distance / stats.std
    error[(stats.mean == old.mean) & (stats.std == old.std)] = 0
    if (error > TOLERANCE / 4).any():
        raise InputError(
            f"{store.features[error.argmax()]} varies so little in these windows, compared with "
            f"its distance from the centre of {store.path}, that float32 has lost the detail; "
            "build from the sources instead"
        )
    return stats


def _fill_values(store: Store) -> NDArray[np.float32]:
    """Return the value that `--missing mean` stored in each feature, or NaN if it filled none."""
    counts = store.manifest.report["missing_cells"] if store.settings.missing == "mean" else {}
    filled = [bool(counts.get(name)) for name in store.features]
    return np.where(filled, _stored_means(store.stats), np.nan).astype(ROW_TYPE)


def _stored_means(stats: Stats) -> Floats:
    """Return each feature's true mean as a normalised value."""
    return (stats.moments[0] - stats.mean) / stats.std


@dataclass(frozen=True, eq=False)
class Renormaliser:
    """Converts stored values to new statistics, as `x * scale + shift`.

    A value that `--missing mean` filled in becomes the new mean instead.
    """

    scale: Floats
    shift: Floats
    old_fills: NDArray[np.float32]
    new_fills: Floats

    @classmethod
    def of(cls, store: Store, new: Stats) -> Self:
        """Return the conversion from the store's statistics to `new`."""
        return replace(cls.between(store.stats, new, False), old_fills=_fill_values(store))

    @classmethod
    def between(cls, old: Stats, new: Stats, fills_missing: bool) -> Self:
        """Return the conversion from `old` to `new`. `fills_missing` stands for --missing mean."""
        old_fills = np.where(fills_missing, _stored_means(old), np.nan).astype(ROW_TYPE)
        return cls(
            old.std / new.std, (old.mean - new.mean) / new.std, old_fills, _stored_means(new)
        )

    def rows(self, old: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return converted rows, limited to the range of float32."""
        new = old * self.scale + self.shift
        if not np.isnan(self.old_fills).all():
            new = np.where(old == self.old_fills, self.new_fills, new)
        largest = np.finfo(ROW_TYPE).max
        return np.clip(new, -largest, largest, out=new).astype(ROW_TYPE)
