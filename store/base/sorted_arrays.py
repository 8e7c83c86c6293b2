"""Array operations on many sorted stretches at once."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from barstore.store.base.units import SECOND, Ints

TimesAt = Callable[[Ints], Ints]
_SAMPLES_PER_SLICE = 256


def offsets_of(counts: NDArray[np.integer]) -> Ints:
    """Where each of these stretches begins when they are laid end to end, and the total."""
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=offsets[1:])
    return offsets


def ranges(starts: Ints, counts: Ints) -> Ints:
    """arange(start, start + count) for each pair, end to end."""
    offsets = offsets_of(counts)
    items = np.repeat(starts - offsets[:-1], counts)
    items += np.arange(len(items))
    return items


def stepped_ranges(starts: Ints, stops: Ints, step: int) -> Ints:
    """arange(start, stop, step) for each pair, end to end."""
    counts = np.maximum(stops - starts + step - 1, 0) // step
    return np.repeat(starts, counts) + step * ranges(np.zeros_like(counts), counts)


def group_starts(values: NDArray[Any]) -> Ints:
    """Where each stretch of equal values begins."""
    changed = np.ones(len(values), np.bool_)
    np.not_equal(values[1:], values[:-1], out=changed[1:])
    return np.flatnonzero(changed)


def groups(counts: Ints, most_items: int, most_members: int | None = None) -> Iterator[range]:
    """Neighbours whose counts sum to at most `most_items`; a larger one stands alone."""
    offsets, first = offsets_of(counts), 0
    while first < len(counts):
        stop = int(np.searchsorted(offsets, offsets[first] + most_items, "right")) - 1
        stop = max(min(stop, first + (most_members or len(counts))), first + 1)
        yield range(first, stop)
        first = stop


def group_order(group: NDArray[np.integer]) -> Ints:
    """A stable sort order of small non-negative numbers. numpy radix-sorts 16 bits."""
    return np.argsort(group.astype(np.uint16) if group.max() < 1 << 16 else group, kind="stable")


def time_order(times: Ints) -> Ints:
    """A stable sort order. Sorting times with their places in the low bits beats argsort."""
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
    """A stable sort order by group, then time."""
    order = time_order(times)
    return order[group_order(group[order])]


def search(times_at: TimesAt, starts: Ints, stops: Ints, time: Ints | int) -> Ints:
    """In each sorted stretch, the first place whose time is at least `time`."""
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


def time_slices(times_at: TimesAt, starts: Ints, counts: Ints, most: int) -> list[tuple[int, int]]:
    """Half-open spans of time that each hold up to about `most` items of these stretches."""
    offsets = offsets_of(counts)
    cuts = [np.iinfo(np.int64).min, np.iinfo(np.int64).max]
    if offsets[-1] > most:
        slices = int(offsets[-1] * 1.25 / most) + 1
        # At random, because a stride can fall on the same minute of every stretch.
        items = np.random.default_rng(0).integers(offsets[-1], size=slices * _SAMPLES_PER_SLICE)
        items.sort()
        owner = np.searchsorted(offsets, items, "right") - 1
        places = (starts[owner] + items - offsets[owner]).reshape(slices, -1)
        sample = np.sort(np.concatenate([times_at(some) for some in places]))
        cuts[1:1] = sorted(set(sample[_SAMPLES_PER_SLICE::_SAMPLES_PER_SLICE].tolist()))
    return list(pairwise(cuts))
