"""Weights for a WeightedSampler: one for each item of a dataset."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from barstore.errors import SettingsError
from barstore.options import number, parsed
from barstore.train.dataset.window_dataset import Windows, as_windows

Weights = NDArray[np.float64]


def recency_weights(dataset: Windows, half_life: float) -> Weights:
    """1 on the dataset's last day, and half as much for every `half_life` trading days before."""
    half_life = parsed("half_life", half_life, number(0.01, 1e6))
    windows = as_windows(dataset)
    dates = windows.store.entries.date
    # The store's days, not the dataset's: a thin subset does not make the past more recent.
    every_day = np.arange(dates[0], dates[-1] + 2, dtype=dates.dtype)
    traded = np.cumsum(np.diff(dates.searchsorted(every_day)) > 0, dtype=np.int32)
    days = np.concatenate([traded[own - dates[0]] for own in windows.pieces(dates)])
    weights: Weights = np.exp2(np.arange(-days.max(), 1) / half_life)[days]
    return weights


def balanced_weights(dataset: Windows, edges: Sequence[float] = (0.0,)) -> Weights:
    """Makes each class of labels equally likely. A label on an edge is in the class below it.

    The default has two classes: up, and flat or down. A window without a label weighs nothing.
    """
    bounds = parsed("edges", edges, _rising)
    windows = as_windows(dataset)
    classes = np.concatenate(
        [
            np.where(np.isnan(labels), 0, 1 + bounds.searchsorted(labels))
            for labels in windows.pieces(windows.label_column)
        ]
    )
    by_class = 1 / np.maximum(np.bincount(classes), 1)
    by_class[0] = 0
    weights: Weights = by_class[classes]
    return weights


def _rising(value: ArrayLike) -> Weights:
    try:
        edges = np.array(value, np.float64, ndmin=1)
    except (TypeError, ValueError):
        edges = np.empty(0)
    if edges.ndim > 1 or not len(edges) or not (np.diff(edges, prepend=-np.inf) > 0).all():
        raise ValueError("rising numbers such as [-0.01, 0.01]")
    return edges


def running_shares(weights: ArrayLike, count: int) -> Weights:
    """In float64, which still tells neighbours apart where float32 stops, at 2**24 items."""
    try:
        totals = np.asarray(weights).astype(np.float64, casting="same_kind")
    except (TypeError, ValueError) as error:
        raise SettingsError(f"weights must be numbers, one for each window ({error})") from None
    if totals.shape != (count,):
        raise SettingsError(
            f"weights have the shape {totals.shape}, and the dataset has {count:,} windows; give "
            "one for each. Those for all of `store.index` are cut with weights[dataset.indices]"
        )
    if len(bad := np.flatnonzero(~((totals >= 0) & (totals < np.inf)))):
        raise SettingsError(f"weight {bad[0]} is {totals[bad[0]]}; make each finite and at least 0")
    if not (largest := totals.max()):
        raise SettingsError("every weight is 0; make at least one positive")
    totals /= largest
    np.cumsum(totals, out=totals)
    totals /= totals[-1]
    return totals
