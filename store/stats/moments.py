"""Weighted means and deviations in float64, summed by block and merged in a fixed order."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from barstore.errors import InputError
from barstore.kernels import kernels
from barstore.store.base.units import Floats, Ints
from barstore.store.format.manifest import Stats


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
        """One for each block of rows from one start to the next. NaN cells weigh nothing."""
        blocks = _Blocks(weights, starts)
        with np.errstate(over="ignore", invalid="ignore"):
            moments = np.array([blocks.moments(values) for values in columns])
        return [cls(*block) for block in moments.transpose(2, 1, 0)]

    def merge(self, other: "RunningStats") -> "RunningStats":
        """Chan's update, which never subtracts two large sums."""
        weight = self.weight + other.weight
        share = other.weight / np.maximum(weight, 1)
        with np.errstate(over="ignore", invalid="ignore"):
            step = other.mean - self.mean
            squares = self.squares + other.squares + (step * self.weight) * (step * share)
            return RunningStats(weight, self.mean + step * share, squares)

    def finish(self, features: Sequence[str], warnings: list[str], scaled: Sequence[bool]) -> Stats:
        for name, weight, squares, own in zip(
            features, self.weight, self.squares, scaled, strict=True
        ):
            if not weight:
                raise InputError(
                    f"{name} has no value in the training windows; leave it out of --features"
                )
            if not np.isfinite(squares):
                raise InputError(
                    f"{name} has training values above 1e150, too large for a deviation; "
                    "correct them, or add it to --log1p"
                )
            if squares == 0 and own:
                warnings.append(f"{name} is constant in the training windows; its deviation is 1")
        std = np.sqrt(self.squares / self.weight)
        return Stats(self.mean, np.where(std == 0, 1.0, std))


class _Blocks:
    def __init__(self, weights: Floats, starts: Ints) -> None:
        self._weights, self._starts = weights, starts
        self._sizes = np.diff(starts, append=len(weights))
        self._totals = np.add.reduceat(weights, starts)

    def moments(self, values: Floats) -> tuple[Floats, Floats, Floats]:
        # Measured from one of its own cells, a block's squares lose nothing to the level, and
        # those of a constant are exactly 0.
        pivots = values[self._starts]
        sums, squares = np.empty((2, len(pivots)))
        kernels.deviations(values, self._weights, self._starts, sums, squares)
        if np.isnan(sums).any() and (missing := np.isnan(values)).any():
            return self._moments_without(values, missing)
        shifts = sums / np.maximum(self._totals, 1)
        return self._totals, pivots + shifts, np.maximum(squares - sums * shifts, 0)

    def _moments_without(
        self, values: Floats, missing: NDArray[np.bool_]
    ) -> tuple[Floats, Floats, Floats]:
        """A missing cell stands in as its block's first real one, at no weight."""
        places = np.where(missing, len(values), np.arange(len(values)))
        stand_ins = np.append(values, 0.0)[np.minimum.reduceat(places, self._starts)]
        values = np.where(missing, np.repeat(stand_ins, self._sizes), values)
        return _Blocks(np.where(missing, 0.0, self._weights), self._starts).moments(values)
