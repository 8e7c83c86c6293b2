"""A store as an HTML page. All but the coverage is drawn from a sample of its windows."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter
from numpy.typing import NDArray

from barstore.html_page import BLUE, GREEN, GREY, ORANGE, chart, write_page
from barstore.store.format.index import SPLITS
from barstore.store.reader import Store

_COLOURS = dict(zip(SPLITS, (BLUE, ORANGE, GREEN, GREY), strict=True))
_SAMPLE_WINDOWS = 4_000
_BARS_OF_EACH = 16
_MOST_FEATURES = 40
_WINDOWS_DRAWN = 4
_LINES_DRAWN = 6

BySplit = dict[str, NDArray[np.floating]]


def write_report(out: Path, store: Store, lines: Iterable[tuple[str, str]]) -> None:
    store.check_entries()
    title = f"The store {store.path.name}"
    write_page(out, title, store.manifest.report["warnings"], lines, _charts(store))


def _charts(store: Store) -> Iterator[str]:
    rng, entries = np.random.default_rng(0), store.entries
    cells: BySplit = {}
    labels: BySplit = {}
    drawn = rng.choice(len(store), min(len(store), 50 * _SAMPLE_WINDOWS), replace=False)
    for code, split in enumerate(SPLITS[:3]):
        numbers = np.sort(drawn[entries.split[drawn] == code])
        labels[split] = store.labels()[numbers]
        numbers = numbers[:: len(numbers) // _SAMPLE_WINDOWS + 1, None]
        real = store.lookback if entries.bars is None else entries.bars[numbers]
        back = (rng.random((len(numbers), _BARS_OF_EACH)) * real).astype(np.int64)
        rows = store.starts(numbers) + store.lookback - 1 - back
        cells[split] = store.rows[rows.ravel(), :_MOST_FEATURES]

    yield chart("Coverage: windows by trading day", partial(_coverage, store))
    if any(np.isfinite(own).any() for own in labels.values()):
        percent = not store.manifest.settings.get("labels")
        yield chart("Labels", partial(_histogram, labels, percent=percent))
    yield "<h1>Features, as stored</h1>"
    for place, name in enumerate(store.features[:_MOST_FEATURES]):
        yield chart(
            name, partial(_histogram, {split: own[:, place] for split, own in cells.items()})
        )
    yield "<h1>A few windows</h1>"
    for number in sorted(drawn[:_WINDOWS_DRAWN].tolist()):
        name = store.instruments[entries.instrument[number]]
        time, label = entries.time[number].astype("M8[s]").item(), store.labels()[number]
        known = "no label" if np.isnan(label) else f"label {label:.4g}"
        yield chart(f"{name} at {time}, {known}", partial(_window, store, number))


def _coverage(store: Store, axes: Axes) -> None:
    dates, splits = store.entries.date, store.entries.split
    days = np.arange(dates[0], dates[-1] + 2, dtype=dates.dtype)
    firsts = dates.searchsorted(days)
    counts = np.zeros((len(days) - 1, len(SPLITS)), np.int64)
    for day in np.flatnonzero(np.diff(firsts)):
        counts[day] = np.bincount(splits[firsts[day] : firsts[day + 1]], minlength=len(SPLITS))
    edges = (days.astype("M8[D]") - np.timedelta64(12, "h")).astype("M8[s]")
    tops = np.append(counts, counts[-1:], axis=0).cumsum(axis=1)
    for code, (split, colour) in reversed(list(enumerate(_COLOURS.items()))):
        if counts[:, code].any():
            axes.fill_between(edges, tops[:, code], step="post", color=colour, label=split, lw=0)
    axes.set_ylim(0)
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    _legend(axes)


def _histogram(values: BySplit, axes: Axes, *, percent: bool = False) -> None:
    """The outermost bins also hold the half percent that lies beyond each."""
    finite = {split: own[np.isfinite(own)].astype(float) for split, own in values.items()}
    if not len(everything := np.concatenate(list(finite.values()))):
        return
    low, high = np.quantile(everything, [0.005, 0.995])
    margin = max(abs(low), 1) * 0.01 * (high - low <= 1e-6 * abs(low))
    edges = np.linspace(low - margin, high + margin, 61)
    for split, own in finite.items():
        if len(own):
            shares = np.histogram(own.clip(low, high), edges)[0] / len(own)
            axes.stairs(shares, edges, color=_COLOURS[split], label=split)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    if percent:
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    _legend(axes)


def _window(store: Store, number: int, axes: Axes) -> None:
    step = store.lookback // 2_000 + 1
    values = store.windows([number])[0, ::-step, :_LINES_DRAWN][::-1]
    # As stored, prices would be flat lines: they differ far more between instruments.
    values = (values - values.min(axis=0)) / np.maximum(np.ptp(values.astype(float), axis=0), 1e-30)
    bars = np.arange(1 - len(values), 1) * step
    for name, own in zip(store.features, values.T, strict=False):
        axes.plot(bars, own, linewidth=0.9, marker="." * (len(own) < 20), label=f" {name}")
    axes.set(xlabel="bars before the decision", ylabel="each from its lowest to its highest")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    _legend(axes)


def _legend(axes: Axes) -> None:
    axes.legend(
        frameon=False,
        ncols=6,
        loc="lower center",
        bbox_to_anchor=(0.5, 1),
        columnspacing=1,
        handlelength=1,
    )
