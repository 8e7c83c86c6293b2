"""Compute weighted means and standard deviations in float64.

Values are summed in blocks, and the blocks are merged in a fixed order, so that the result does not
depend on how the work is divided.
"""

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
    """The total weight, mean and weighted sum of squared deviations of each feature so far."""

    weight: Floats
    mean: Floats
    squares: Floats

    @classmethod
    def empty(cls, features: int) -> Self:
        """Return the statistics of no values."""
        return cls(*np.zeros((3, features)))

    @classmethod
    def of_blocks(cls, columns: Iterable[Floats], weights: Floats, starts: Ints) -> list[Self]:
        """Return the statistics of each block of rows, from one of `starts` to the next.

        `weights` has one value per row. NaN values are ignored.
        """
        blocks = _Blocks(weights, starts)
        with np.errstate(over="ignore", invalid="ignore"):
            moments = np.array([blocks.moments(values) for values in columns])
        return [cls(*block) for block in moments.transpose(2, 1, 0)]

    def merge(self, other: "RunningStats") -> "RunningStats":
        """Combine two statistics by Chan's formula, which never subtracts two large sums."""
        weight = self.weight + other.weight
        fraction = other.weight / np.maximum(weight, 1)
        with np.errstate(over="ignore", invalid="ignore"):
            step = other.mean - self.mean
            squares = self.squares + other.squares + (step * self.weight) * (step * fraction)
            return RunningStats(weight, self.mean + step * fraction, squares)

    def finish(self, features: Sequence[str], warnings: list[str], scaled: Sequence[bool]) -> Stats:
        """Return the means and standard deviations. Raise InputError if one cannot be computed.

        A constant feature gets a standard deviation of 1. If `scaled` is true for it, a warning is
        added to `warnings`.
        """
        per_feature = zip(features, self.weight, self.squares, scaled, strict=True)
        for name, weight, squares, is_scaled in per_feature:
            if not weight:
                raise InputError(
                    f"{name} has no value in the training windows; leave it out of --features"
                )
            if not np.isfinite(squares):
                raise InputError(
                    f"{name} has training values above 1e150, too large for a standard deviation; "
                    "correct them, or add it to --log1p"
                )
            if squares == 0 and is_scaled:
                warnings.append(
                    f"{name} is constant in the training windows; its scale is set to 1"
                )
        std = np.sqrt(self.squares / self.weight)
        return Stats(self.mean, np.where(std == 0, 1.0, std))


class _Blocks:
    """Weighted rows, divided into blocks."""

    def __init__(self, weights: Floats, starts: Ints) -> None:
        self._weights, self._starts = weights, starts
        self._sizes = np.diff(starts, append=len(weights))
        self._totals = np.add.reduceat(weights, starts)

    def moments(self, values: Floats) -> tuple[Floats, Floats, Floats]:
        """Return the weight, mean and sum of squared deviations of each block of one column.

        Distances are measured from the block's first value. So a large mean costs no precision, and
        a constant gives exactly 0.
        """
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
        """Like `moments`, with each missing value set to its block's first real one at weight 0."""
        indices = np.where(missing, len(values), np.arange(len(values)))
        substitutes = np.append(values, 0.0)[np.minimum.reduceat(indices, self._starts)]
        values = np.where(missing, np.repeat(substitutes, self._sizes), values)
        return _Blocks(np.where(missing, 0.0, self._weights), self._starts).moments(values)
