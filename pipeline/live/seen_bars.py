"""Tell new bars from repeated, changed and late ones."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from barstore.errors import InputError
from barstore.pipeline.bars.rewrite import BarBlock
from barstore.pipeline.live.instrument_arrays import InstrumentArrays
from barstore.store.base.sorted_arrays import group_starts, key_order, ranges, search

REMEMBERED_BARS = 512
"""A repeat is recognised among this many of each instrument's last bars."""
_MIXER = np.uint64(0x9E3779B97F4A7C15)

Describe = Callable[[int, int], str]
"""Returns an instrument's name and a time as text, from their numbers."""


def take(bars: BarBlock, rows: NDArray[np.integer]) -> BarBlock:
    """Return the bars at these positions."""
    return BarBlock(bars.owner[rows], bars.times[rows], [column[rows] for column in bars.values])


def without_duplicates(bars: BarBlock, policy: str, describe: Describe) -> BarBlock:
    """Sort the bars by instrument and time, and apply the --duplicates `policy`."""
    bars = take(bars, key_order(bars.owner, bars.times))
    repeats = (np.diff(bars.times) == 0) & (np.diff(bars.owner) == 0)
    if not repeats.any():
        return bars
    if policy == "error" and (differs := repeats & (np.diff(_hashes(bars)) != 0)).any():
        row = differs.argmax()
        raise InputError(
            f"{describe(bars.owner[row], bars.times[row])} has conflicting duplicates; remove one, "
            "or give the scorer --duplicates first or --duplicates last"
        )
    return bars.where(np.append(~repeats, True) if policy == "last" else np.append(True, ~repeats))


class SeenBars(InstrumentArrays):
    """The time and a hash of each instrument's last bars, in a ring."""

    def __init__(self, instruments: int) -> None:
        self.counts = np.zeros(instruments, np.int64)
        self.times = np.zeros((instruments, REMEMBERED_BARS), np.int64)
        self.hashes = np.zeros((instruments, REMEMBERED_BARS), np.uint32)

    def check_repeated(self, bars: BarBlock, describe: Describe, latest: str) -> None:
        """Raise unless each of these bars has been seen with the same values."""
        owner, stops = bars.owner, self.counts[bars.owner]
        base = owner * (stride := (stops.max() // REMEMBERED_BARS + 1) * REMEMBERED_BARS)
        at = search(
            lambda keys: self.times[keys // stride, keys % REMEMBERED_BARS],
            base + np.maximum(stops - REMEMBERED_BARS, 0),
            base + stops,
            bars.times,
        )
        slots = at % REMEMBERED_BARS
        if (unseen := (at == base + stops) | (self.times[owner, slots] != bars.times)).any():
            row = unseen.argmax()
            raise InputError(
                f"the bar of {describe(owner[row], bars.times[row])} is too old: the scorer has "
                f"bars up to {latest}, and all bars of one timestamp must come together; leave it "
                "out, or make a new scorer from a history that has it"
            )
        if (changed := self.hashes[owner, slots] != _hashes(bars)).any():
            row = changed.argmax()
            raise InputError(
                f"the bar of {describe(owner[row], bars.times[row])} has changed since the scorer "
                "got it; leave it out, or make a new scorer from the corrected history"
            )

    def add(self, bars: BarBlock) -> None:
        """Remember bars that are later than all before them."""
        starts = group_starts(bars.owner)
        owners, counts = bars.owner[starts], np.diff(starts, append=len(bars.owner))
        numbers = ranges(self.counts[owners], counts)
        self.counts[owners] += counts
        kept = numbers >= self.counts[bars.owner] - REMEMBERED_BARS
        places = bars.owner[kept], numbers[kept] % REMEMBERED_BARS
        self.times[places], self.hashes[places] = bars.times[kept], _hashes(bars)[kept]


def _hashes(bars: BarBlock) -> NDArray[np.uint32]:
    mixed = np.zeros(len(bars.times), np.uint64)
    for column in bars.values:
        mixed ^= np.where(np.isnan(column), np.nan, column + 0.0).view(np.uint64)
        mixed = (mixed ^ mixed >> np.uint64(29)) * _MIXER
    return (mixed >> np.uint64(32)).astype(np.uint32)
