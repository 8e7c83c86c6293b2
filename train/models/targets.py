"""Transform labels into the targets that a model is trained on."""

import math
import warnings
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from barstore.errors import BarstoreWarning
from barstore.train.metrics import date_slices


@dataclass(frozen=True, kw_only=True)
class Target:
    """The transformation from labels to targets, fitted on the train split and saved in the run.

    Raw returns are hard to learn, because they are small and have large outliers. So labels are
    clipped between `low` and `high`, and then transformed by `method`, the value of --target.
    A score is `output * std + mean`, which undoes the method "scale".
    """

    method: str = "scale"
    low: float | None = None
    high: float | None = None
    mean: float = 0.0
    std: float = 1.0

    @classmethod
    def fit(cls, labels: NDArray[np.floating], method: str, percentiles: tuple[float, ...]) -> Self:
        """Fit to the training labels, clipped at two `percentiles`, or unclipped if none."""
        low = high = None
        if percentiles and method not in ("rank", "sign"):
            low, high = np.percentile(labels, percentiles).tolist()
            if low == high and labels.min() < labels.max():
                message = f"clipping would make every label {low:g}, so they are left unclipped"
                warnings.warn(message, BarstoreWarning, stacklevel=4)
                low = high = None
        if method != "scale":
            return cls(method=method, low=low, high=high)
        values = np.clip(labels, low, high) if low is not None else labels.copy()
        mean, varies = float(values.mean()), values.min() < values.max()
        values -= mean  # in place, because there may be millions
        std = math.sqrt(np.square(values, out=values).mean()) if varies else 1.0
        return cls(low=low, high=high, mean=mean, std=std)

    def transform(self, labels: NDArray[np.floating], dates: NDArray[Any]) -> NDArray[np.float32]:
        """Return the target of each label. `dates` are the score dates, in the store's order."""
        targets = np.empty(len(labels), np.float32)
        for part in date_slices(dates):
            clipped = pd.Series(labels[part]).clip(self.low, self.high)
            targets[part] = self._apply_method(clipped, dates[part])
        return targets

    def _apply_method(self, labels: "pd.Series[float]", dates: NDArray[Any]) -> "pd.Series[float]":
        if self.method == "sign":
            return (labels > 0).astype(float) - (labels < 0)
        by_date = labels.groupby(dates)
        if self.method == "rank":  # mean 0, and a standard deviation near 1
            return ((by_date.rank() - 0.5) / by_date.transform("size") - 0.5) * math.sqrt(12)
        if self.method == "zscore":
            varies = by_date.transform("max") > by_date.transform("min")
            std = by_date.transform("std", ddof=0)
            return ((labels - by_date.transform("mean")) / std).where(varies, 0.0)
        return (labels - self.mean) / self.std
