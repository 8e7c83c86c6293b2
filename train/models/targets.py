"""What the model is taught in place of the raw label."""

import math
import warnings
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from barstore.errors import BarstoreWarning
from barstore.train.metrics import whole_dates

Floats = NDArray[np.floating]


@dataclass(frozen=True, kw_only=True)
class Target:
    """Raw returns are too small to learn, and too wild. A score is `output * std + mean`."""

    method: str = "scale"
    low: float | None = None
    high: float | None = None
    mean: float = 0.0
    std: float = 1.0

    @classmethod
    def fit(cls, labels: Floats, method: str, percentiles: tuple[float, ...]) -> Self:
        low = high = None
        if percentiles and method != "rank":
            low, high = np.percentile(labels, percentiles).tolist()
            if low == high and labels.min() < labels.max():
                message = f"clipping would make every label {low:g}, so they are left unclipped"
                warnings.warn(message, BarstoreWarning, stacklevel=4)
                low = high = None
        if method != "scale":
            return cls(method=method, low=low, high=high)
        clipped = pd.Series(labels).clip(low, high)
        std = float(clipped.std(ddof=0)) if clipped.min() < clipped.max() else 1.0
        return cls(low=low, high=high, mean=float(clipped.mean()), std=std)

    def of(self, labels: Floats, dates: NDArray[Any]) -> NDArray[np.float32]:
        """`dates` are the windows' score dates, in the store's order."""
        targets = np.empty(len(labels), np.float32)
        for piece in whole_dates(dates):
            targets[piece] = self._treated(
                pd.Series(labels[piece]).clip(self.low, self.high), dates[piece]
            )
        return targets

    def _treated(self, labels: "pd.Series[float]", dates: NDArray[Any]) -> "pd.Series[float]":
        by_date = labels.groupby(dates)
        if self.method == "rank":  # centred, with a deviation near 1
            return ((by_date.rank() - 0.5) / by_date.transform("size") - 0.5) * math.sqrt(12)
        if self.method == "zscore":
            varies = by_date.transform("max") > by_date.transform("min")
            spread = by_date.transform("std", ddof=0)
            return ((labels - by_date.transform("mean")) / spread).where(varies, 0.0)
        return (labels - self.mean) / self.std
