"""Weighted means and deviations in float64, summed by block and merged in a fixed order."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from barstore.errors import InputError
from barstore.pipeline.clock import Floats, Ints
from barstore.store.manifest import Stats


@dataclass(frozen=True, eq=False)
class RunningStats:
    """Per feature: the weight seen, its mean, and the weighted squared distance from that."""

    weight: Floats
    mean: Floats
    squares: Floats

    @classmethod
    def empty(cls, features: int) -> Self:
        return cls(*np.zeros((3, features)))

    @classmethod
    def of_blocks(cls, columns: Iterable[Floats], weights: Floats, starts: Ints) -> list[Self]:
        """One for each block of rows from one start to the next. NaN cells weigh nothing.

        The columns are used up.
        """
        totals = np.add.reduceat(weights, starts)
        with np.errstate(over="ignore", invalid="ignore"):
            moments = np.array([_moments(values, weights, totals, starts) for values in columns])
        return [cls(*block) for block in moments.transpose(2, 1, 0)]

    def merge(self, other: "RunningStats") -> "RunningStats":
        """Chan's update, which never subtracts two large sums."""
        weight = self.weight + other.weight
        share = other.weight / np.maximum(weight, 1)
        with np.errstate(over="ignore", invalid="ignore"):
            step = other.mean - self.mean
            squares = self.squares + other.squares + (step * self.weight) * (step * share)
            return RunningStats(weight, self.mean + step * share, squares)

    def finish(self, features: Sequence[str], warnings: list[str]) -> Stats:
        for name, weight, squares in zip(features, self.weight, self.squares, strict=True):
            if not weight:
                raise InputError(
                    f"{name} has no value in the training windows; leave it out of --features"
                )
            if not np.isfinite(squares):
                raise InputError(
                    f"{name} has training values above 1e150, too large for a deviation; "
                    "correct them, or add it to --log1p"
                )
            if squares == 0:
                warnings.append(f"{name} is constant in the training windows; its deviation is 1")
        std = np.sqrt(self.squares / self.weight)
        return Stats(self.mean, np.where(std == 0, 1.0, std))


def _moments(
    values: Floats, weights: Floats, totals: Floats, starts: Ints
) -> tuple[Floats, Floats, Floats]:
    # Measured from one of its own cells, a block's squares lose nothing to the level, and
    # those of a constant are exactly 0.
    sizes = np.diff(starts, append=len(values))
    if np.isnan(values.min()):
        missing = np.isnan(values)
        weights = np.where(missing, 0.0, weights)
        totals = np.add.reduceat(weights, starts)
        places = np.where(missing, len(values) - 1, np.arange(len(values)))
        pivots = np.where(totals > 0, values[np.minimum.reduceat(places, starts)], 0.0)
        values -= np.repeat(pivots, sizes)
        values[missing] = 0
    else:
        pivots = values[starts]
        values -= np.repeat(pivots, sizes)
    weighted = values * weights
    sums = np.add.reduceat(weighted, starts)
    weighted *= values
    shifts = sums / np.maximum(totals, 1)
    return totals, pivots + shifts, np.maximum(np.add.reduceat(weighted, starts) - sums * shifts, 0)
