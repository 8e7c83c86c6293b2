"""Vectorised operations on many ranges of an array at once, such as each instrument's bars."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from barstore.store.base.units import SECOND, Floats, Ints

TimesAt = Callable[[Ints], Ints]
"""A function that returns the times at the given indices."""
_SAMPLES_PER_SLICE = 256


def offsets_of(counts: NDArray[np.integer]) -> Ints:
    """Return the start of each range when they are laid end to end, followed by the total."""
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=offsets[1:])
    return offsets


def ranges(starts: Ints, counts: Ints) -> Ints:
    """Return `arange(start, start + count)` for each pair, concatenated."""
    offsets = offsets_of(counts)
    shifts = starts - offsets[:-1]
    if len(shifts) and shifts.min() == shifts.max():  # each range begins where the last one ends
        return np.arange(shifts[0], shifts[0] + offsets[-1])
    items = np.repeat(shifts, counts)
    items += np.arange(len(items))
    return items


def stepped_ranges(starts: Ints, stops: Ints, step: int) -> Ints:
    """Return `arange(start, stop, step)` for each pair, concatenated."""
    counts = np.maximum(stops - starts + step - 1, 0) // step
    return np.repeat(starts, counts) + step * ranges(np.zeros_like(counts), counts)


def group_starts(values: NDArray[Any]) -> Ints:
    """Return the index at which each group of equal consecutive values begins."""
    changed = np.ones(len(values), np.bool_)
    np.not_equal(values[1:], values[:-1], out=changed[1:])
    return np.flatnonzero(changed)


def distinct(numbers: Ints) -> list[int]:
    """Return the distinct values of integers that lie close together, such as days, in order."""
    changes = numbers[group_starts(numbers)]
    lowest = changes.min() if len(changes) else 0
    found: list[int] = (np.flatnonzero(np.bincount(changes - lowest)) + lowest).tolist()
    return found


def groups(counts: Ints, max_total: int, max_members: int | None = None) -> Iterator[range]:
    """Yield ranges of consecutive indices whose `counts` sum to at most `max_total`.

    A range has at most `max_members` indices. A count above `max_total` gets a range of its own.
    """
    offsets, first = offsets_of(counts), 0
    while first < len(counts):
        stop = int(np.searchsorted(offsets, offsets[first] + max_total, "right")) - 1
        stop = max(min(stop, first + (max_members or len(counts))), first + 1)
        yield range(first, stop)
        first = stop


def group_order(group: NDArray[np.integer]) -> Ints:
    """Return the stable sort order of non-negative integers.

    They are narrowed to 16 bits where possible, because numpy then uses a fast radix sort.
    """
    return np.argsort(group.astype(np.uint16) if group.max() < 1 << 16 else group, kind="stable")


def _time_order(times: Ints) -> Ints:
    """Return the stable sort order of times.

    Where they fit, each time and its index are packed into one integer. Sorting those is faster
    than argsort.
    """
    bits = len(times).bit_length()
    keys: Ints = times - times.min()
    if int(keys.max()).bit_length() + bits > 63:
        seconds = keys // SECOND
        if int(seconds.max()).bit_length() + bits > 63 or (seconds * SECOND != keys).any():
            return np.argsort(times, kind="stable")
        keys = seconds
    keys <<= bits
    keys |= np.arange(len(keys))
    keys.sort()
    keys &= (1 << bits) - 1
    return keys


def key_order(group: NDArray[np.integer], times: Ints) -> Ints:
    """Return the stable sort order by group, and by time within a group."""
    order = _time_order(times)
    return order[group_order(group[order])]


def search(times_at: TimesAt, starts: Ints, stops: Ints, time: Ints | int) -> Ints:
    """Return the first index in each sorted range whose time is at least `time`, or its stop."""
    low, high = starts.copy(), stops.copy()
    wanted = np.broadcast_to(time, low.shape)
    active = np.flatnonzero(low < high)
    while len(active):
        middle = (low[active] + high[active]) >> 1
        before = times_at(middle) < wanted[active]
        low[active] = np.where(before, middle + 1, low[active])
        high[active] = np.where(before, high[active], middle)
        active = active[low[active] < high[active]]
    return low


def time_slices(times_at: TimesAt, starts: Ints, counts: Ints, limit: int) -> list[tuple[int, int]]:
    """Cut time into half-open spans that each hold at most about `limit` of the ranges' items.

    The cuts are estimated from a sample of the times.
    """
    offsets = offsets_of(counts)
    cuts = [np.iinfo(np.int64).min, np.iinfo(np.int64).max]
    if offsets[-1] > limit:
        slices = int(offsets[-1] * 1.25 / limit) + 1
        # The sample is random, because a fixed stride can hit the same minute in every range.
        items = np.random.default_rng(0).integers(offsets[-1], size=slices * _SAMPLES_PER_SLICE)
        items.sort()
        range_ids = np.searchsorted(offsets, items, "right") - 1
        indices = (starts[range_ids] + items - offsets[range_ids]).reshape(slices, -1)
        sample = np.sort(np.concatenate([times_at(part) for part in indices]))
        cuts[1:1] = sorted(set(sample[_SAMPLES_PER_SLICE::_SAMPLES_PER_SLICE].tolist()))
    return list(pairwise(cuts))


def standardised_ranks(values: NDArray[Any]) -> Floats:
    """Return ranks with mean 0 and standard deviation 1. Ties get their mean rank."""
    _, positions, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks: Floats = (np.cumsum(counts) - (counts + len(values)) / 2)[positions]
    return ranks / float(ranks.std() or 1)
