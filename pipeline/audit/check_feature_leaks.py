"""Find features that predict the future too well to be honest.

Rebuilding from truncated bars cannot reveal a leak that is already in the source files. This check
can, if the leak is strong.
"""

from collections.abc import Iterator

import numpy as np

from barstore.formatting import counted
from barstore.pipeline.audit.findings import Check, Finding, finding, source_values
from barstore.store.base.units import Floats, Ints
from barstore.store.reader import Store
from barstore.store.tail import local_days

_MAX_CORRELATION = 0.5  # real signals stay below 0.1, and bid-ask bounce below 0.4
_MIN_STANDARD_ERRORS = 5
_MIN_WINDOWS, _MAX_WINDOWS = 30, 20_000
_MAX_VALUES = 1 << 22  # windows times features, which limits memory


def check_features(store: Store, rng: np.random.Generator) -> Check:
    """Correlate each feature with the labels and the next day's return, on a sample of windows."""
    size = min(_MAX_WINDOWS, _MAX_VALUES // len(store.features), len(store))
    sample = np.sort(rng.choice(len(store), size, replace=False))
    futures = [("the label", sample, store.labels(horizon)[sample]) for horizon in store.horizons]
    if "close" in store.features:
        futures.append(("the next day's return", *_next_day_returns(store, size, rng)))
    findings, strongest, tested = dict[str, Finding](), 0.0, 0
    for future, windows, returns in futures:
        windows, returns = windows[np.isfinite(returns)], returns[np.isfinite(returns)]
        if len(windows) < _MIN_WINDOWS:
            continue
        tested, return_ranks = max(tested, len(windows)), _standardised_ranks(returns)
        for feature, description, values in _predictors(store, windows):
            products = _standardised_ranks(values) * return_ranks
            strongest = max(strongest, abs(correlation := float(products.mean())))
            if abs(correlation) > max(_MAX_CORRELATION, _MIN_STANDARD_ERRORS / len(windows) ** 0.5):
                problem = (
                    f"{description} has a rank correlation of {correlation:.2f} with {future}, "
                    "which is too good to be true; see for example {window}"
                )
                example = int(windows[(products * correlation).argmax()])
                findings.setdefault(feature, finding(store, problem, feature, example))
    if not tested:
        return Check(f"fewer than {_MIN_WINDOWS} windows have a label", skipped=True)
    summary = f"the strongest rank correlation with a future return is {strongest:.2f}"
    return Check(f"{summary}, in {counted(tested, 'window')}", list(findings.values()))


def _decision_bars(store: Store, windows: Ints) -> Floats:
    """Return the last bar of each window, in the units of the sources."""
    return source_values(store, store.rows[store.starts(windows) + store.lookback - 1])


def _predictors(store: Store, windows: Ints) -> Iterator[tuple[str, str, Floats]]:
    """Yield the name, a description and the values of each feature, and of its ratio to the close.

    A leaked future price predicts the return only through that ratio. The ratio is rounded, so that
    float32 noise does not break its ties.
    """
    columns = dict(zip(store.features, _decision_bars(store, windows).T, strict=True))
    for name, values in columns.items():
        yield name, name, values
        if "close" in columns and name != "close":
            with np.errstate(all="ignore"):
                ratios = np.nan_to_num(values / columns["close"]).round(5)
            yield name, f"{name} / close", ratios


def _next_day_returns(store: Store, size: int, rng: np.random.Generator) -> tuple[Ints, Floats]:
    """Return about `size` windows that end a day, and the gross return to the next day's last."""
    days = local_days(store).calendar.astype("M8[D]").tolist()

    def last_windows(day: int) -> tuple[Ints, Ints, Floats]:
        span = store.between(days[day], days[day])
        latest_first = store.entries.instrument[span.start : span.stop][::-1].astype(np.int64)
        instruments, from_end = np.unique(latest_first, return_index=True)
        last = span.stop - 1 - from_end
        return instruments, last, _decision_bars(store, last)[:, store.features.index("close")]

    windows, returns = [np.empty(0, np.int64)], [np.empty(0)]
    for day in rng.permutation(len(days) - 1)[: size // len(store.instruments) + 1]:
        (today, last, closes), (tomorrow, _, next_closes) = map(last_windows, (day, day + 1))
        _, in_today, in_tomorrow = np.intersect1d(today, tomorrow, return_indices=True)
        windows.append(last[in_today])
        with np.errstate(all="ignore"):
            returns.append(next_closes[in_tomorrow] / closes[in_today])
    return np.concatenate(windows), np.concatenate(returns)


def _standardised_ranks(values: Floats) -> Floats:
    """Return ranks with mean 0 and standard deviation 1. Ties get their mean rank."""
    _, positions, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks: Floats = (np.cumsum(counts) - (counts + len(values)) / 2)[positions]
    return ranks / float(ranks.std() or 1)
