"""Find features that predict the future too well to be honest.

Rebuilding from truncated bars cannot reveal a leak that is already in the source files. This check
can, if the leak is strong.
"""

from collections.abc import Iterator
from math import ceil

import numpy as np

from barstore.formatting import counted
from barstore.pipeline.audit.findings import Check, Finding, finding, source_values
from barstore.store.base.sorted_arrays import standardised_ranks
from barstore.store.base.units import Floats, Ints
from barstore.store.format.label_kinds import Horizon
from barstore.store.reader import Store
from barstore.store.tail import local_days

_MAX_CORRELATION = 0.5  # real signals stay below 0.1
_MAX_BOUNCE = 0.8  # a close that only bounces between bid and ask gives about 0.7
_MIN_STANDARD_ERRORS = 6  # a price level is biased by 1.5 of them, as it is the return's divisor
_MAX_CHANCE = 0.999  # chance does not reach this correlation, however much the labels overlap
_MIN_RANKED = 10  # independent observations; the ranks of fewer can agree by chance
_MIN_RETURNS = 5  # different values, which so few observations need
_MIN_WINDOWS, _MAX_WINDOWS = 30, 20_000
_MAX_VALUES = 1 << 22  # windows times features, which limits memory


def check_features(store: Store, rng: np.random.Generator) -> Check:
    """Correlate each feature with the labels and the next day's return, on a sample of windows."""
    size = min(_MAX_WINDOWS, _MAX_VALUES // len(store.features), len(store))
    sample = np.sort(rng.choice(len(store), size, replace=False))
    futures = [
        ("the label", sample, store.labels(horizon)[sample], horizon) for horizon in store.horizons
    ]
    if "close" in store.features:
        futures.append(("the next day's return", *_next_day_returns(store, size, rng), 0))
    findings, strongest = dict[str, Finding](), list[tuple[float, float, int]]()
    for future, windows, returns, horizon in futures:
        windows, returns = windows[np.isfinite(returns)], returns[np.isfinite(returns)]
        if len(windows) < _MIN_WINDOWS:
            continue
        return_ranks, periods = standardised_ranks(returns), _periods(store, windows, horizon)
        pairs = len(np.unique(periods * len(store.instruments) + store.entries.instrument[windows]))
        # The more returns are exactly 0, the more of the others are only that bounce.
        unchanged = 0 if horizon and store.settings.labels else float(np.mean(returns == 0))
        lowest_limit = min(_MAX_CORRELATION + unchanged, _MAX_BOUNCE)
        for feature, description, values in _predictors(store, windows):
            products = (ranks := standardised_ranks(values)) * return_ranks
            # Instruments count separately only as far as they do not move together.
            shared = _shared_variance(ranks, periods) * _shared_variance(return_ranks, periods)
            independent = 1 / (shared / (periods.max() + 1) + (1 - shared) / pairs)
            correlation, limit = float(products.mean()), max(_chance(independent), lowest_limit)
            strongest.append((abs(correlation), limit, len(windows)))
            if abs(correlation) > limit and (
                independent >= _MIN_RANKED or _is_linear(values, returns, limit)
            ):
                problem = (
                    f"{description} has a rank correlation of {correlation:.2f} with {future}, "
                    "which is too good to be true; see for example {window}"
                )
                example = int(windows[(products * correlation).argmax()])
                findings.setdefault(feature, finding(store, problem, feature, example))
    if not strongest:
        return Check(f"fewer than {_MIN_WINDOWS} windows have a label", skipped=True)
    correlation, limit, tested = max(strongest)
    summary = (
        f"the strongest rank correlation with a future return is {correlation:.2f}, in "
        f"{counted(tested, 'window')}; above {limit:.3g} it counts as a leak"
    )
    return Check(summary, list(findings.values()))


def _periods(store: Store, windows: Ints, horizon: Horizon) -> Ints:
    """Number the periods of one horizon in which the windows lie. A horizon of 0 is the next day.

    The returns of one instrument and period overlap, so they are one observation.
    """
    if isinstance(horizon, str) or (horizon and store.settings.horizon_in_bars):
        decisions = ceil(store.overlap(horizon, len(store.settings.at or ()) or 1))
        periods = windows // (decisions * len(store.instruments))
    else:
        days = local_days(store).calendar.searchsorted(store.entries.date[windows])
        periods = days // max(horizon, 1)
    return np.unique(periods, return_inverse=True)[1]


def _shared_variance(ranks: Floats, periods: Ints) -> float:
    """Return the share of the variance of standardised ranks that their period explains."""
    return float((np.bincount(periods, ranks) ** 2 / np.bincount(periods)).sum() / len(ranks))


def _chance(independent: float) -> float:
    """Return the correlation that so many observations do not reach by chance (by Fisher's z)."""
    chance = np.tanh(_MIN_STANDARD_ERRORS / max(independent - 3, 1) ** 0.5)
    return min(float(chance), _MAX_CHANCE)


def _is_linear(values: Floats, returns: Floats, limit: float) -> bool:
    """Return whether the values themselves, and not only their ranks, correlate above `limit`."""
    return (
        len(np.unique(returns)) >= _MIN_RETURNS and abs(np.corrcoef(values, returns)[0, 1]) > limit
    )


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
    """Return about `size` windows that end a day, and the return to the next day's last."""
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
            returns.append(next_closes[in_tomorrow] / closes[in_today] - 1)
    return np.concatenate(windows), np.concatenate(returns)
