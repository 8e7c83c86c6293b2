"""Prices relative to the decision close. Windows share rows, so this is done to each batch."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from barstore.errors import SettingsError
from barstore.formatting import listed
from barstore.store.reader import Store


@dataclass(frozen=True, eq=False)
class Relative:
    close: int
    close_stats: tuple[float, float]
    # Rows of is_price, mean and std; the other features have 0, 0, 1. A tensor once on a device.
    features: NDArray[np.float64] | torch.Tensor

    @classmethod
    def of(cls, store: Store, places: list[int]) -> Self:
        if "close" not in store.features:
            raise SettingsError(
                f"relative needs close, and {store.path} lacks it; add it to --features"
            )
        close, stats = store.features.index("close"), store.stats
        changed = [
            name
            for place, name in enumerate(store.features)
            if place in (close, *places)
            and (
                name in store.manifest.settings["log1p"]
                or (stats.clip is not None and stats.clip[place] < np.inf)
            )
        ]
        if changed:
            raise SettingsError(
                f"relative needs the prices whole, and {store.path} has --log1p or --clip on "
                f"{listed(changed)}; build it with those on the other features alone"
            )
        is_price = np.isin(np.arange(len(store.features)), places)
        arrays = (is_price, np.where(is_price, stats.mean, 0), np.where(is_price, stats.std, 1))
        close_stats = float(stats.mean[close]), float(stats.std[close])
        return cls(close, close_stats, np.array(arrays, np.float64))

    def to(self, device: torch.device) -> Self:
        return replace(self, features=torch.as_tensor(self.features, device=device))

    def rescale(self, windows: torch.Tensor, mask: torch.Tensor | None) -> None:
        """In place. Padding stays 0, as do prices in a window whose close is not positive."""
        is_price, mean, std = torch.as_tensor(self.features)
        last = windows[:, -1:, self.close, None].double()
        close = last * self.close_stats[1] + self.close_stats[0]
        inverse = torch.where(close > 0, 1 / close, 0)
        scale = torch.where(is_price > 0, std * inverse, 1).float()
        shift = (is_price * (mean - close) * inverse).float()
        torch.addcmul(shift, windows, scale, out=windows)
        if mask is not None:
            windows.mul_(mask.to(windows.device, non_blocking=True)[..., None])
