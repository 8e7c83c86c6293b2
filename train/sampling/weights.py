"""Weights for a WeightedSampler: one for each item of a dataset."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from barstore.errors import SettingsError
from barstore.options import number, parsed
from barstore.train.dataset.window_dataset import DatasetOrSubset, as_window_dataset


def recency_weights(dataset: DatasetOrSubset, half_life: float) -> NDArray[np.float64]:
    """Return weights that are 1 on the dataset's last day and halve every `half_life` days before.

    The days counted are the store's trading days, also where the dataset has no window.
    """
    half_life = parsed("half_life", half_life, number(0.01, 1e6))
    dataset = as_window_dataset(dataset)
    dates = dataset.store.entries.date
    calendar_days = np.arange(dates[0], dates[-1] + 2, dtype=dates.dtype)
    trading_day = np.cumsum(np.diff(dates.searchsorted(calendar_days)) > 0, dtype=np.int32)
    days = np.concatenate([trading_day[part - dates[0]] for part in dataset.values_in_parts(dates)])
    return np.asarray(np.exp2(np.arange(-days.max(), 1) / half_life)[days])


def balanced_weights(
    dataset: DatasetOrSubset, edges: Sequence[float] = (0.0,)
) -> NDArray[np.float64]:
    """Return weights that make each class of labels equally likely.

    `edges` separate the classes, and a label on an edge is in the lower class. The default gives
    two classes: up, and flat or down. A window without a label gets the weight 0. Of several
    horizons, the first decides.
    """
    bounds = parsed("edges", edges, _parse_edges)
    dataset = as_window_dataset(dataset)
    parts = dataset.values_in_parts(dataset.store.labels(dataset.horizons[0]))
    classes = np.concatenate([np.where(np.isnan(y), 0, 1 + bounds.searchsorted(y)) for y in parts])
    by_class = 1 / np.maximum(np.bincount(classes), 1)
    by_class[0] = 0
    return np.asarray(by_class[classes])


def _parse_edges(value: ArrayLike) -> NDArray[np.float64]:
    try:
        edges = np.array(value, np.float64, ndmin=1)
    except (TypeError, ValueError):
        edges = np.empty(0)
    if edges.ndim > 1 or not len(edges) or not (np.diff(edges, prepend=-np.inf) > 0).all():
        raise ValueError("rising numbers such as [-0.01, 0.01]")
    return edges


def cumulative_probabilities(weights: ArrayLike, count: int) -> NDArray[np.float64]:
    """Check the weights of `count` items, and return their running sums, scaled to end in 1.

    The sums are float64, because float32 cannot tell neighbours apart beyond 2**24 items.
    """
    try:
        sums = np.asarray(weights).astype(np.float64, casting="same_kind")
    except (TypeError, ValueError) as error:
        raise SettingsError(f"weights must be numbers, one for each window ({error})") from None
    if sums.shape != (count,):
        raise SettingsError(
            f"weights have the shape {sums.shape}, and the dataset has {count:,} windows; give one "
            "for each. If you have one for each row of store.index, pass weights[dataset.indices]"
        )
    if len(bad := np.flatnonzero(~((sums >= 0) & (sums < np.inf)))):
        raise SettingsError(f"weight {bad[0]} is {sums[bad[0]]}; make each finite and at least 0")
    if not (largest := sums.max()):
        raise SettingsError("every weight is 0; make at least one positive")
    sums /= largest  # so that the sum cannot overflow
    np.cumsum(sums, out=sums)
    sums /= sums[-1]
    return sums
