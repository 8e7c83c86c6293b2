"""Orders: pure functions from places in an epoch to items, so any stretch can be had at once."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from barstore.train.dataset.selection import Numbers

Order = Callable[[range], Numbers]

LISTED_UP_TO = 1 << 20
"""Larger shuffles are computed on demand: listing 16 million items takes 1.7 s and 130 MB."""
_ROUNDS = 6


def in_order(places: range) -> Numbers:
    return np.arange(places.start, places.stop, places.step)


def shuffled(count: int, *key: int) -> Order:
    rng = np.random.default_rng(key)
    if count <= LISTED_UP_TO:
        listing = rng.permutation(count)
        return lambda places: listing[places.start : places.stop : places.step]
    # A Feistel network with random tables permutes a square just large enough for the items.
    side = math.isqrt(count - 1) + 1
    tables = rng.integers(side, size=(_ROUNDS, side))
    wrapped = np.tile(np.arange(side), 2)  # a look-up is quicker than a remainder

    def permute(values: Numbers) -> Numbers:
        high, low = np.divmod(values, side)
        for table in tables:
            high, low = low, wrapped[high + table[low]]
        permuted: Numbers = high * side + low
        if len(outside := np.flatnonzero(permuted >= count)):
            permuted[outside] = permute(permuted[outside])  # follow its cycle back inside
        return permuted

    return lambda places: permute(in_order(places))


def drawn(totals: NDArray[np.float64], seed: int, epoch: int) -> Order:
    """Draws with replacement. `totals` are the running sums of the weights, ending in 1."""

    def draw(places: range) -> Numbers:
        bits = np.random.PCG64([seed, epoch]).advance(places.start)
        uniform = np.random.Generator(bits).random(places[-1] + 1 - places.start)
        return totals.searchsorted(uniform[:: places.step], "right")

    return draw
