"""Write the HTML report of `inspect --report`.

The chart of windows per day counts every window. The other charts use a random sample, so that
the report of a large store stays quick.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter
from numpy.typing import NDArray

from barstore.html_page import BLUE, GREEN, GREY, ORANGE, chart, write_page
from barstore.store.base.sorted_arrays import standardised_ranks
from barstore.store.format.index import SPLITS
from barstore.store.reader import Store

_COLOURS = dict(zip(SPLITS, (BLUE, ORANGE, GREEN, GREY), strict=True))
_SAMPLED_WINDOWS = 4_000  # per split, for the histograms of the features
_SAMPLED_BARS = 16  # per sampled window
_MAX_HISTOGRAMS = 40
_SAMPLED_DATES = 250  # for the rank IC
_MAX_RANKED_FEATURES, _FEATURES_PER_CHART = 160, 16
_EXAMPLE_WINDOWS = 4
_EXAMPLE_FEATURES = 6

BySplit = dict[str, NDArray[np.floating]]


def write_report(out: Path, store: Store, lines: Iterable[tuple[str, str]]) -> None:
    """Write a page to `out` with the store's warnings, the summary `lines` and the charts."""
    store.check_entries()
    title = f"The store {store.path.name}"
    write_page(out, title, store.manifest.report["warnings"], lines, _charts(store))


def _charts(store: Store) -> Iterator[str]:
    """Yield the HTML of each chart and heading."""
    rng, entries = np.random.default_rng(0), store.entries
    values: BySplit = {}  # (sampled bars, features)
    labels: BySplit = {}
    sample = rng.choice(len(store), min(len(store), 50 * _SAMPLED_WINDOWS), replace=False)
    for code, split in enumerate(SPLITS[:3]):  # all but the purged windows
        numbers = np.sort(sample[entries.split[sample] == code])
        labels[split] = store.labels()[numbers]
        numbers = numbers[:: len(numbers) // _SAMPLED_WINDOWS + 1, None]
        real_bars = store.lookback if entries.bars is None else entries.bars[numbers]
        bars_back = (rng.random((len(numbers), _SAMPLED_BARS)) * real_bars).astype(np.int64)
        rows = store.starts(numbers) + store.lookback - 1 - bars_back
        values[split] = store.rows[rows.ravel(), :_MAX_HISTOGRAMS]

    yield chart("Number of windows on each trading day", partial(_draw_daily_counts, store))
    if any(np.isfinite(of_split).any() for of_split in labels.values()):
        draw = partial(_draw_histogram, labels, percent=not store.settings.labels)
        yield chart("Distribution of the labels", draw)
    yield from _rank_ic_charts(store, rng)
    yield "<h1>Distribution of each feature, after normalisation</h1>"
    for column, name in enumerate(store.features[:_MAX_HISTOGRAMS]):
        feature = {split: of_split[:, column] for split, of_split in values.items()}
        yield chart(name, partial(_draw_histogram, feature))
    yield "<h1>Example windows</h1>"
    for number in sorted(sample[:_EXAMPLE_WINDOWS].tolist()):
        name = store.instruments[entries.instrument[number]]
        time, label = entries.time[number].astype("M8[s]").item(), store.labels()[number]
        label_text = "no label" if np.isnan(label) else f"label {label:.4g}"
        yield chart(f"{name} at {time}, {label_text}", partial(_draw_window, store, number))


def _rank_ic_charts(store: Store, rng: np.random.Generator) -> Iterator[str]:
    """Yield charts of the features' rank IC, the strongest first."""
    if not len(daily := _training_rank_ics(store, rng)):
        return
    yield "<h1>Rank IC of each feature at the decision bar, on the train split</h1>"
    means, errors = daily.mean(axis=0), 2 * daily.std(axis=0) / max(len(daily) - 1, 1) ** 0.5
    order = np.argsort(-abs(means), kind="stable")[:_MAX_RANKED_FEATURES]

    def draw(columns: NDArray[np.intp], axes: Axes) -> None:
        axes.barh(
            range(len(columns)), means[columns], xerr=errors[columns], color=BLUE, ecolor=GREY
        )
        axes.set_yticks(range(len(columns)), [store.features[n][:30] for n in columns])
        limit = 1.05 * (abs(means) + errors).max() or 1
        axes.set(xlim=(-limit, limit), ylim=(max(len(columns), 5) - 0.5, -0.5))
        axes.set_xlabel(f"mean of {len(daily):,} decision times, with two standard errors")

    for first in range(0, len(order), _FEATURES_PER_CHART):
        columns = order[first : first + _FEATURES_PER_CHART]
        yield chart(f"Features {first + 1} to {first + len(columns)}", partial(draw, columns))


def _training_rank_ics(store: Store, rng: np.random.Generator) -> NDArray[np.float64]:
    """Return each feature's rank correlation with the label, as (sampled cross-sections, features).

    Other splits are left out, so that choosing features by these charts cannot fit to them.
    """
    entries, found = store.entries, []
    train = int(len(store) - (entries.split[::-1] == 0).argmax())
    sample = np.sort(rng.choice(train, min(train, 50 * _SAMPLED_DATES), replace=False))
    keys = entries.date if store.daily else entries.time
    firsts = sample[np.unique(keys[sample], return_index=True)[1]]
    for window in rng.permutation(firsts)[:_SAMPLED_DATES]:
        day = entries.date[window].astype("M8[D]").item()
        numbers = np.array(store.between(day, day))
        usable = (entries.split[numbers] == 0) & np.isfinite(store.labels()[numbers])
        if len(numbers := numbers[usable & (keys[numbers] == keys[window])]) > 2:
            columns = store.rows[store.starts(numbers) + store.lookback - 1].T
            label_ranks = standardised_ranks(store.labels()[numbers])
            found.append([(standardised_ranks(x) * label_ranks).mean() for x in columns])
    return np.array(found)


def _draw_daily_counts(store: Store, axes: Axes) -> None:
    """Draw the number of windows on each day, stacked by split."""
    dates, splits = store.entries.date, store.entries.split
    days = np.arange(dates[0], dates[-1] + 2, dtype=dates.dtype)
    starts = dates.searchsorted(days)
    counts = np.zeros((len(days) - 1, len(SPLITS)), np.int64)
    for day in np.flatnonzero(np.diff(starts)):
        counts[day] = np.bincount(splits[starts[day] : starts[day + 1]], minlength=len(SPLITS))
    edges = (days.astype("M8[D]") - np.timedelta64(12, "h")).astype("M8[s]")
    tops = np.append(counts, counts[-1:], axis=0).cumsum(axis=1)
    for code, (split, colour) in reversed(list(enumerate(_COLOURS.items()))):
        if counts[:, code].any():
            axes.fill_between(edges, tops[:, code], step="post", color=colour, label=split, lw=0)
    axes.set_ylim(0)
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    _add_legend(axes)


def _draw_histogram(values: BySplit, axes: Axes, *, percent: bool = False) -> None:
    """Draw a histogram per split. The first and last bins also hold the outer 0.5% of values."""
    finite = {split: array[np.isfinite(array)].astype(float) for split, array in values.items()}
    if not len(all_values := np.concatenate(list(finite.values()))):
        return
    low, high = np.quantile(all_values, [0.005, 0.995])
    margin = max(abs(low), 1) * 0.01 * (high - low <= 1e-6 * abs(low))  # for a constant feature
    edges = np.linspace(low - margin, high + margin, 61)
    for split, array in finite.items():
        if len(array):
            fractions = np.histogram(array.clip(low, high), edges)[0] / len(array)
            axes.stairs(fractions, edges, color=_COLOURS[split], label=split)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    if percent:
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    _add_legend(axes)


def _draw_window(store: Store, number: int, axes: Axes) -> None:
    """Draw the first features of one window, each scaled to the range from 0 to 1.

    Without that scaling, prices would be flat lines, because they differ far more between
    instruments than within a window.
    """
    step = store.lookback // 2_000 + 1
    values = store.windows([number])[0, ::-step, :_EXAMPLE_FEATURES][::-1]
    values = (values - values.min(axis=0)) / np.maximum(np.ptp(values.astype(float), axis=0), 1e-30)
    bars = np.arange(1 - len(values), 1) * step
    for name, series in zip(store.features, values.T, strict=False):
        axes.plot(bars, series, linewidth=0.9, marker="." * (len(series) < 20), label=f" {name}")
    axes.set(xlabel="bars before the decision", ylabel="each feature, scaled from 0 to 1")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    _add_legend(axes)


def _add_legend(axes: Axes) -> None:
    """Add a compact legend above the chart."""
    above: dict[str, Any] = {"loc": "lower center", "bbox_to_anchor": (0.5, 1)}
    axes.legend(frameon=False, ncols=6, columnspacing=1, handlelength=1, **above)
