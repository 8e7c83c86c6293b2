"""Rescale gathered windows: to relative prices, or to the statistics of a walk-forward fold.

Overlapping windows share their rows in the store, so these changes cannot be stored. They are made
to each batch. A rescaler holds numpy arrays, and a gatherer moves `coefficients` to its device.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from barstore.errors import SettingsError
from barstore.formatting import listed
from barstore.store.format.manifest import Stats
from barstore.store.reader import Store
from barstore.store.stats.refit_stats import Renormaliser


@dataclass(frozen=True, eq=False)
class RelativePrices:
    """Turns the stored prices of each window into `price / close(decision) - 1`."""

    coefficients: NDArray[np.float64] | torch.Tensor
    """Three rows of one number per feature: is_price, mean and std. Other features have 0, 0, 1."""
    close_column: int
    close_mean: float
    close_std: float

    @classmethod
    def of(cls, store: Store, price_columns: list[int]) -> Self:
        """Return the rescaler for these columns. Raise if their prices cannot be recovered."""
        if "close" not in store.features:
            raise SettingsError(
                f"relative needs close, and {store.path} lacks it; add it to --features"
            )
        close, stats = store.features.index("close"), store.stats
        is_changed = np.isin(store.features, store.settings.log1p)
        if stats.clip is not None:
            is_changed |= stats.clip < np.inf
        needed = sorted({close, *price_columns})
        if changed := [store.features[column] for column in needed if is_changed[column]]:
            raise SettingsError(
                f"relative needs the original prices, but {store.path} has --log1p or --clip on "
                f"{listed(changed)}; build it with those flags on other features only"
            )
        is_price = np.isin(np.arange(len(store.features)), price_columns)
        rows = (is_price, np.where(is_price, stats.mean, 0), np.where(is_price, stats.std, 1))
        return cls(np.array(rows), close, float(stats.mean[close]), float(stats.std[close]))

    def rescale(self, windows: torch.Tensor) -> None:
        """Change `windows` in place. The prices become 0 where the close is not positive."""
        is_price, mean, std = torch.as_tensor(self.coefficients)
        close = windows[:, -1:, self.close_column, None].double() * self.close_std + self.close_mean
        inverse = torch.where(close > 0, 1 / close, 0)
        scale = torch.where(is_price > 0, std * inverse, 1).float()
        shift = (is_price * (mean - close) * inverse).float()
        torch.addcmul(shift, windows, scale, out=windows)


@dataclass(frozen=True, eq=False)
class OtherStats:
    """Turns windows normalised by the store's statistics into windows normalised by others."""

    coefficients: NDArray[np.float32] | torch.Tensor
    """Four rows of one number per feature: the scale, the shift, and the value that stands for a
    missing one (`--missing mean`) before and after. The third is NaN where there is none."""
    has_missing: bool

    @classmethod
    def of(cls, store: Store, stats: Stats, relative: RelativePrices | None) -> Self:
        """Return the rescaler to `stats`. It leaves `relative` prices alone: they need none."""
        change = Renormaliser.of(store, stats)
        rows = np.array([change.scale, change.shift, change.old_fills, change.new_fills], "f4")
        if relative is not None:
            rows[:, np.asarray(relative.coefficients[0]) > 0] = np.c_[[1, 0, np.nan, 0]]
        return cls(rows, not np.isnan(rows[2]).all())

    def rescale(self, windows: torch.Tensor) -> None:
        """Change `windows` in place."""
        scale, shift, old_missing, new_missing = torch.as_tensor(self.coefficients)
        is_missing = windows == old_missing if self.has_missing else None
        torch.addcmul(shift, windows, scale, out=windows)
        if is_missing is not None:
            torch.where(is_missing, new_missing, windows, out=windows)


Rescaler = RelativePrices | OtherStats
