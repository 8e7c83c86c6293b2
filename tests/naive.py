"""The rules of docs/concepts.md in plain loops, as an answer that shares no code with barstore."""

import datetime as dt
import math
from collections import Counter

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose


def naive_windows(
    bars,
    *,
    features,
    log1p,
    lookback,
    min_lookback=None,
    at=None,
    every=None,
    horizon=1,
    start=None,
    end=None,
    valid_from=None,
    test_from=None,
    embargo=0,
    missing="ffill",
    max_gap=None,
):
    """Return a dict for each window, in the store's order, and the dropped windows by reason."""
    histories = {}
    for bar in bars.drop_duplicates().sort_values("date").to_dict("records"):
        if bar["close"] != 0 and (end is None or bar["date"].date() <= end):
            histories.setdefault(bar["instrument"], []).append(bar)
    calendar = sorted({bar["date"].date() for history in histories.values() for bar in history})
    boundaries = [(name, day) for name, day in (("valid", valid_from), ("test", test_from)) if day]
    windows, left_out = [], Counter()
    for instrument, history in histories.items():
        values = _feature_values(history, features, log1p, missing)
        for last, exit_ in _decisions(history, calendar, lookback, at, every, horizon).items():
            time, span = history[last]["date"], range(max(last + 1 - lookback, 0), last + 1)
            if start and time.date() < start:
                continue
            if len(span) < (min_lookback or lookback):
                left_out["short_history"] += 1
            elif max_gap and any(
                history[n]["date"] - history[n - 1]["date"] > max_gap for n in span[1:]
            ):
                left_out["long_gap"] += 1
            elif missing != "mean" and np.isnan(values[span]).any():
                left_out["missing_cell"] += 1
            else:
                prices = [history[n]["close"] for n in (last, exit_) if n is not None]
                known = len(prices) == 2 and all(0 < price < math.inf for price in prices)
                padding = np.full((lookback - len(span), len(features)), np.nan)
                exit_day = history[exit_]["date"].date() if known else None
                windows.append(
                    {
                        "time": time,
                        "instrument": instrument,
                        "label": prices[1] / prices[0] - 1 if known else math.nan,
                        "split": _split(time.date(), exit_day, boundaries, calendar, embargo),
                        "fitted": not boundaries or time.date() < boundaries[0][1],
                        "values": np.vstack([padding, values[span]]),
                        "bars": {(instrument, last - n) for n in range(lookback)},
                        "length": len(span),
                    }
                )
    return sorted(windows, key=lambda window: (window["time"], window["instrument"])), left_out


def _feature_values(history, features, log1p, missing):
    """Return one instrument's feature values before normalisation, with NaN where missing."""
    values = np.full((len(history), len(features)), np.nan)
    for row, bar in enumerate(history):
        for column, name in enumerate(features):
            if math.isfinite(value := bar[name]):
                compressed = math.copysign(math.log1p(abs(value)), value)
                values[row, column] = compressed if name in log1p else value
            elif missing == "ffill" and row:
                values[row, column] = values[row - 1, column]
    return values


def _decisions(history, calendar, lookback, at, every, horizon):
    """Return a dict from each decision bar to its exit bar, or to None if it has no exit."""
    if every:
        decisions = [n for n in range(len(history)) if (n + 1 - lookback) % every == 0]
        return {n: n + horizon if n + horizon < len(history) else None for n in decisions}
    last = {}
    for slot in at or [dt.time.max]:
        for n, bar in enumerate(history):
            if bar["date"].time() <= slot:
                last[bar["date"].date(), slot] = n
    exits = {}
    for (day, slot), n in last.items():
        later = calendar[calendar.index(day) + horizon :]
        exits.setdefault(n, last.get((later[0], slot)) if later else None)
    return exits


def _split(day, exit_day, boundaries, calendar, embargo):
    """Return the split of a window that is decided on `day`, or "purged"."""
    split = "train"
    for name, first in boundaries:
        if day >= first:
            split = name
            continue
        embargoed = [earlier for earlier in calendar if earlier < first][::-1][:embargo]
        if exit_day and (exit_day >= first or exit_day in embargoed):
            return "purged"
    return split


def assert_equals_naive(store, windows):
    """Assert that the store holds exactly these windows of `naive_windows`."""
    expected = pd.DataFrame(windows)
    for column in ("time", "instrument", "split"):
        assert store.index[column].tolist() == expected[column].tolist()
    assert store.index["date"].tolist() == expected["time"].dt.normalize().tolist()
    assert_allclose(store.index["label"], expected["label"], rtol=1e-14)
    lengths = store.index["bars"] if store.manifest.layout.padded else store.lookback
    assert (expected["length"] == lengths).all()
    assert store.manifest.report["padded"] == (expected["length"] < store.lookback).sum()
    stacked = np.stack(expected["values"])
    fitted = stacked[expected["fitted"]].reshape(-1, stacked.shape[-1])
    mean = np.nanmean(fitted, 0)
    std = np.where(np.nanmin(fitted, 0) == np.nanmax(fitted, 0), 1, np.nanstd(fitted, axis=0))
    assert_allclose(store.stats.mean, mean, rtol=1e-10, atol=1e-12)
    assert_allclose(store.stats.std, std, rtol=1e-10)
    normalised = np.nan_to_num((stacked - mean) / std)
    assert_allclose(store.windows(slice(None)), normalised, rtol=1e-6, atol=1e-9)
    assert store.manifest.rows == len(set().union(*expected["bars"]))
