"""Transform labels into the targets that a model is trained on."""

import math
import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from barstore.errors import BarstoreWarning, InputError, SettingsError
from barstore.store.format.label_kinds import Horizon
from barstore.store.reader import Store
from barstore.train.dataset.selection import WindowSelection, cross_sections, in_parts

if TYPE_CHECKING:
    import pandas as pd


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
        """Return the target of each label, or NaN for a missing one. No date may be incomplete."""
        import pandas as pd

        known, targets = ~np.isnan(labels), np.full(len(labels), np.nan, np.float32)
        clipped = pd.Series(labels[known]).clip(self.low, self.high)
        targets[known] = self._apply_method(clipped, dates[known])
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

    def column(
        self, store: Store, windows: WindowSelection, horizon: Horizon
    ) -> NDArray[np.float32]:
        """Return a target for every window of the store. Only those of `windows` are computed."""
        targets = np.zeros(len(store), np.float32)
        for numbers in in_parts(store, windows):
            labels = store.labels(horizon)[numbers]
            targets[numbers] = self.transform(labels, cross_sections(store, numbers))
        return targets


def fit_target(
    store: Store,
    windows: WindowSelection,
    horizon: Horizon,
    method: str,
    percentiles: tuple[float, ...],
) -> Target:
    """Return the target of this `method`, fitted on the labels of the training `windows`."""
    if method in ("rank", "sign"):
        return Target(method=method)
    parts = (store.labels(horizon)[numbers] for numbers in in_parts(store, windows))
    labels = np.concatenate([np.empty(0), *(part[~np.isnan(part)] for part in parts)])
    if not len(labels):
        raise InputError(
            f"the target {method} is fitted on training labels, and {store.path} has none at "
            f"horizon {horizon}; give it more training days"
        )
    return Target.fit(labels, method, percentiles)


def require_cross_section(store: Store, windows: WindowSelection, option: str) -> None:
    """Raise unless two of the `windows` share a date, as this `option` and its value need."""
    dates = (cross_sections(store, numbers) for numbers in in_parts(store, windows))
    if not any((part[1:] == part[:-1]).any() for part in dates):
        raise SettingsError(
            f"{option} needs at least two instruments per date, but {store.path} has only one; "
            f"leave out {option.split()[0]}"
        )
