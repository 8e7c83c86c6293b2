"""Features that predict too well to be true. No cut can show a leak that the sources hold."""

from collections.abc import Iterator

import numpy as np

from barstore.formatting import counted
from barstore.pipeline.audit.findings import Check, Finding, finding
from barstore.store.base.units import Floats, Ints
from barstore.store.reader import Store
from barstore.store.tail import local_days

TOO_GOOD = 0.5
"""A rank correlation. Real signals stay below 0.1, and the bounce between bid and ask below 0.4."""

_CELLS = 1 << 22
_SAMPLE = 20_000
_FEWEST = 30
_SURE = 5  # standard errors


def check_features(store: Store, rng: np.random.Generator) -> Check:
    size = min(_SAMPLE, _CELLS // len(store.features), len(store))
    sample = np.sort(rng.choice(len(store), size, replace=False))
    targets = [("the label", sample, store.labels(own)[sample]) for own in store.horizons]
    if "close" in store.features:
        targets.append(("the next day's return", *_next_days(store, size, rng)))
    found, best, most = dict[str, Finding](), 0.0, 0
    for target, numbers, values in targets:
        numbers, values = numbers[np.isfinite(values)], values[np.isfinite(values)]
        if len(numbers) < _FEWEST:
            continue
        most, wanted = max(most, len(numbers)), _standard_ranks(values)
        for feature, name, own in _candidates(store, numbers):
            products = _standard_ranks(own) * wanted
            best = max(best, abs(fit := float(products.mean())))
            if abs(fit) > max(TOO_GOOD, _SURE / len(numbers) ** 0.5):
                problem = (
                    f"{name} has a rank correlation of {fit:.2f} with {target}, which is too good "
                    "to be true, as in {window}"
                )
                example = int(numbers[(products * fit).argmax()])
                found.setdefault(feature, finding(store, problem, feature, example))
    if not most:
        return Check(f"fewer than {_FEWEST} windows have a label", skipped=True)
    summary = f"the best rank correlation with the future is {best:.2f}"
    return Check(f"{summary}, in {counted(most, 'window')}", list(found.values()))


def _last_bars(store: Store, numbers: Ints) -> Floats:
    """Each window's decision bar, as the sources had it."""
    rows = store.rows[store.starts(numbers) + store.lookback - 1]
    values: Floats = rows * store.stats.std + store.stats.mean
    compressed = np.isin(store.features, store.manifest.settings["log1p"])
    with np.errstate(over="ignore"):
        return np.where(compressed, np.sign(values) * np.expm1(abs(values)), values)


def _candidates(store: Store, numbers: Ints) -> Iterator[tuple[str, str, Floats]]:
    """A future price shows only beside the present one."""
    bars = dict(zip(store.features, _last_bars(store, numbers).T, strict=True))
    for name, values in bars.items():
        yield name, name, values
        if "close" in bars and name != "close":
            with np.errstate(all="ignore"):  # rounded, or float32's noise would break the ties
                ratios = np.nan_to_num(values / bars["close"]).round(5)
            yield name, f"{name} / close", ratios


def _next_days(store: Store, size: int, rng: np.random.Generator) -> tuple[Ints, Floats]:
    """Instruments' last windows of some days, and the returns to those of the next days."""
    days = local_days(store).calendar.astype("M8[D]").tolist()

    def closes(day: int) -> tuple[Ints, Ints, Floats]:
        span = store.between(days[day], days[day])
        backwards = store.entries.instrument[span.start : span.stop][::-1].astype(np.int64)
        owners, places = np.unique(backwards, return_index=True)
        numbers = span.stop - 1 - places
        return owners, numbers, _last_bars(store, numbers)[:, store.features.index("close")]

    numbers, returns = [np.empty(0, np.int64)], [np.empty(0)]
    for day in rng.permutation(len(days) - 1)[: size // len(store.instruments) + 1]:
        (ours, own, before), (theirs, _, after) = closes(day), closes(day + 1)
        _, today, tomorrow = np.intersect1d(ours, theirs, return_indices=True)
        numbers.append(own[today])
        with np.errstate(all="ignore"):
            returns.append(after[tomorrow] / before[today])
    return np.concatenate(numbers), np.concatenate(returns)


def _standard_ranks(values: Floats) -> Floats:
    """Ties share their mean rank."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks = (np.cumsum(counts) - (counts + len(values)) / 2)[places]
    scaled: Floats = ranks / (ranks.std() or 1)
    return scaled
