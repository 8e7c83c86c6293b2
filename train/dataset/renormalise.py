"""Windows under other statistics than their store's. This is done to each batch."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from barstore.store.format.manifest import Stats
from barstore.store.reader import Store
from barstore.store.stats.refit_stats import Renormaliser
from barstore.train.dataset.relative_prices import Relative


@dataclass(frozen=True, eq=False)
class Refitted:
    features: NDArray[np.float32] | torch.Tensor  # rows of scale, shift, old blank and new blank
    has_blanks: bool
    relative: Relative | None  # whose prices need no statistics

    @classmethod
    def of(cls, store: Store, stats: Stats, relative: Relative | None) -> Self:
        own = Renormaliser.of(store, stats)
        features = np.array([own.scale, own.shift, own.old_blanks, own.new_blanks], np.float32)
        if relative is not None:
            features[:, np.asarray(relative.features[0]) > 0] = np.c_[[1, 0, np.nan, 0]]
        return cls(features, not np.isnan(features[2]).all(), relative)

    def to(self, device: torch.device) -> Self:
        features = torch.as_tensor(self.features, device=device)
        return replace(self, features=features, relative=self.relative and self.relative.to(device))

    def rescale(self, windows: torch.Tensor, mask: torch.Tensor | None) -> None:
        """In place. Padding stays 0."""
        scale, shift, old_blank, new_blank = torch.as_tensor(self.features)
        if self.relative is not None:
            self.relative.rescale(windows, None)
        blank = windows == old_blank if self.has_blanks else None
        torch.addcmul(shift, windows, scale, out=windows)
        if blank is not None:
            torch.where(blank, new_blank, windows, out=windows)
        if mask is not None:
            windows.mul_(mask.to(windows.device, non_blocking=True)[..., None])


Rescaler = Relative | Refitted
