"""Orders of the items in an epoch.

A *slot* is a position in an epoch's order: slot 0 holds the item that comes first. An order is a
pure function from a range of slots to their items, so any part of an epoch can be computed without
the parts before it. That is how a sampler resumes, and how each rank gets only its own items.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from barstore.train.dataset.selection import Indices

Order = Callable[[range], Indices]

MAX_LISTED_ITEMS = 1 << 20
"""Larger shuffles are computed on demand: listing 16 million items takes 1.7 s and 130 MB."""
_FEISTEL_ROUNDS = 6


def in_order(slots: range) -> Indices:
    """Return the items of `slots` in the order that shuffles nothing."""
    return np.arange(slots.start, slots.stop, slots.step)


def shuffled(count: int, *seed: int) -> Order:
    """Return a random permutation of `count` items that depends only on the `seed` numbers.

    Above MAX_LISTED_ITEMS, a Feistel network with random tables permutes the smallest square
    number of values that holds all items. A result that is no item is permuted again until it is.
    """
    rng = np.random.default_rng(seed)
    if count <= MAX_LISTED_ITEMS:
        items = rng.permutation(count)
        return lambda slots: items[slots.start : slots.stop : slots.step]
    side = math.isqrt(count - 1) + 1
    tables = rng.integers(side, size=(_FEISTEL_ROUNDS, side))
    modulo_side = np.tile(np.arange(side), 2)  # a look-up is quicker than a remainder

    def permute(values: Indices) -> Indices:
        high, low = np.divmod(values, side)
        for table in tables:
            high, low = low, modulo_side[high + table[low]]
        permuted: Indices = high * side + low
        if len(outside := np.flatnonzero(permuted >= count)):
            permuted[outside] = permute(permuted[outside])
        return permuted

    return lambda slots: permute(in_order(slots))


def drawn(cumulative: NDArray[np.float64], seed: int, epoch: int) -> Order:
    """Return an order that draws items with replacement, by their `cumulative` probabilities."""

    def draw(slots: range) -> Indices:
        bits = np.random.PCG64([seed, epoch]).advance(slots.start)
        uniform = np.random.Generator(bits).random(slots[-1] + 1 - slots.start)
        return cumulative.searchsorted(uniform[:: slots.step], "right")

    return draw
