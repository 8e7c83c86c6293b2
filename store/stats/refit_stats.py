"""Statistics of some of a store's windows, from its rows alone, and the rows under those."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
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
CELLS_AT_ONCE = 1 << 19
"""Sums are taken over blocks of this many, so changing it changes a refitted fingerprint."""

_WINDOWS_AT_ONCE = 1 << 18
_ROUNDING = 2.0**-24

Map = Callable[[Callable[[int], Any], range], Iterable[Any]]


def fitted_until(store: Store) -> str | None:
    """None where nothing says, as for statistics from a store of an earlier format."""
    settings, report = store.manifest.settings, store.manifest.report
    if "fitted_until" in report or settings.get("stats_from"):
        return report.get("fitted_until")
    boundary = settings.get("valid_from") or settings.get("test_from")
    day = np.datetime64(boundary) if boundary else np.datetime64(report["last_day"]) + 1
    return str(day - np.timedelta64(1, "us")).replace("T", " ")


def check_recoverable(store: Store) -> None:
    if store.stats.clip is not None or store.manifest.report["clipped_cells"]:
        raise InputError(
            f"{store.path} is clipped, so other statistics need the values that it has lost; "
            "build it again from the sources, or without --clip"
        )


@contextmanager
def coverage(store: Store, windows: range, folder: Path | None) -> Iterator[NDArray[np.int32]]:
    """In how many of these windows each row is, as a bar. Kept on disk."""
    with ExitStack() as open_files:
        (scratch := unnamed_scratch(folder, np.int32, open_files)).reserve(len(store.rows) + 1)
        cover, bars = scratch.mapped(writable=True), store.entries.bars
        for first in windows[::_WINDOWS_AT_ONCE]:
            numbers = np.arange(first, min(first + _WINDOWS_AT_ONCE, windows.stop))
            stops = store.starts(numbers) + store.lookback
            np.add.at(
                cover, stops - (store.lookback if bars is None else bars[numbers]), np.int32(1)
            )
            np.subtract.at(cover, stops, np.int32(1))
        for first in range(0, len(cover), CELLS_AT_ONCE):
            some = cover[max(first - 1, 0) : first + CELLS_AT_ONCE]
            np.cumsum(some, out=some)
        yield cover[:-1]


def block_rows(store: Store) -> int:
    return CELLS_AT_ONCE // len(store.features) + 1


def refitted(store: Store, cover: NDArray[np.int32], warnings: list[str], map: Map = map) -> Stats:
    """Of the store's own normalisers."""
    size, old, blanks = block_rows(store), store.stats, blanks_of(store)

    def each(names: tuple[str, ...], work: normalisers.Work) -> Iterable[Any]:
        def on_block(first: int) -> Any:
            if not len(rows := np.flatnonzero(cover[first : first + size])):
                return {}
            cells = store.rows[first : first + size].take(rows, axis=0)

            def column(n: int) -> Floats:
                values = cells[:, n] * old.std[n] + old.mean[n]
                return (
                    np.where(cells[:, n] == blanks[n], np.nan, values)
                    if blanks[n] == blanks[n]
                    else values
                )

            columns = (column(store.features.index(name)) for name in names)
            return work(columns, cover[first + rows].astype(np.float64))

        return map(on_block, range(0, len(cover), size))

    running, whole = RunningStats.empty(len(store.features)), np.zeros(1, np.int64)
    for found in each(tuple(store.features), partial(RunningStats.of_blocks, starts=whole)):
        running = running.merge(found[0]) if found else running
    methods = by_feature(store.features, store.manifest.settings.get("normalise"), "zscore")
    stats = normalisers.fit(methods, [np.inf] * len(methods), running, each, warnings)
    # A stored value is off by up to a rounding of its distance from the old centre.
    error = (
        _ROUNDING
        * (abs(stats.mean - old.mean) + np.sqrt(running.squares / running.weight))
        / stats.std
    )
    error[(stats.mean == old.mean) & (stats.std == old.std)] = 0
    if (error > TOLERANCE / 4).any():
        raise InputError(
            f"{store.features[error.argmax()]} varies so little in these windows, beside its "
            f"distance from the centre of {store.path}, that float32 has lost the detail; build "
            "from the sources instead"
        )
    return stats


def blanks_of(store: Store) -> NDArray[np.float32]:
    """By feature, the stored value of a cell that --missing mean filled; or NaN, if none was."""
    stats, counts = store.stats, store.manifest.report["missing_cells"]
    filled = [
        store.manifest.settings["missing"] == "mean" and counts.get(own) for own in store.features
    ]
    return np.where(
        list(map(bool, filled)), (stats.moments[0] - stats.mean) / stats.std, np.nan
    ).astype(ROW_TYPE)


@dataclass(frozen=True, eq=False)
class Renormaliser:
    """A stored x is `x * scale + shift` under the new statistics; a blank is the new blank."""

    scale: Floats
    shift: Floats
    old_blanks: NDArray[np.float32]
    new_blanks: Floats

    @classmethod
    def of(cls, store: Store, new: Stats) -> Self:
        old, blanks = store.stats, (new.moments[0] - new.mean) / new.std
        return cls(old.std / new.std, (old.mean - new.mean) / new.std, blanks_of(store), blanks)

    def rows(self, old: NDArray[np.float32]) -> NDArray[np.float32]:
        new = old * self.scale + self.shift
        if not np.isnan(self.old_blanks).all():
            new = np.where(old == self.old_blanks, self.new_blanks, new)
        most = np.finfo(ROW_TYPE).max
        return np.clip(new, -most, most, out=new).astype(ROW_TYPE)
