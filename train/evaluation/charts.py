"""Draw the charts and lay out the tables that the reports of `evaluate` and `backtest` share."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter
from numpy.typing import ArrayLike, NDArray

from barstore.html_page import BLUE, GREEN, GREY, ORANGE, chart, table
from barstore.train.evaluation.summary import text

Dates = NDArray[np.datetime64]

_COLOURS = (BLUE, ORANGE, GREY, GREEN, "#7b4fa3")
_DASHES = ("-", "--", ":", "-.")  # so that the lines differ in black and white too
_ROWS_LISTED = 5


def summed(values: ArrayLike) -> NDArray[np.float64]:
    """Return the running sum of values, of which some may be None."""
    return np.nancumsum(np.array(values, float))


def lines(
    title: str,
    caption: str,
    dates: Dates,
    series: Mapping[str, ArrayLike],
    unit: str,
    retrained: ArrayLike = (),
) -> str:
    """Return a chart with a line for each of `series`. A `unit` that ends in % is a fraction."""

    def draw(axes: Axes) -> None:
        for n, (name, values) in enumerate(series.items()):
            look = 2 if name == "benchmark" else n  # the same in every chart
            style: Any = {"color": _COLOURS[look % len(_COLOURS)]}
            style["ls"] = _DASHES[look % len(_DASHES)]
            marker = "." if len(dates) < 20 else ""
            axes.plot(dates, np.array(values, float), label=name, marker=marker, lw=1.3, **style)
        marks = np.array(retrained, "M8[D]")
        marks = marks[(marks >= dates[0].astype("M8[D]")) & (marks <= dates[-1])]
        for n, mark in enumerate(marks):
            axes.axvline(mark, color=GREY, lw=0.5, zorder=0, label=None if n else "retrained")
        locator: Any = axes.xaxis.get_major_locator()
        locator.minticks, locator.maxticks = 3, dict.fromkeys(locator.maxticks, 7)
        _label_axes(axes, "date", unit)
        if len(series) > 1 or len(marks):
            _legend(axes, *axes.get_legend_handles_labels())

    return chart(title, draw, caption)


def bars(title: str, caption: str, heights: Mapping[Any, Any], across: str, unit: str) -> str:
    """Return a chart with a bar for each of `heights`."""

    def draw(axes: Axes) -> None:
        values = np.nan_to_num(np.array(list(heights.values()), float))
        axes.bar(range(len(values)), values, tick_label=list(map(str, heights)), color=BLUE)
        _label_axes(axes, across, unit)

    return chart(title, draw, caption)


def deciles(means: Sequence[Any], caption: str, unit: str) -> str:
    """Return the chart of each decile's mean."""
    across = "decile, from the lowest scores to the highest"
    return bars("Score deciles", caption, dict(enumerate(means, 1)), across, unit)


def drawdown(dates: Dates, falls: Mapping[str, ArrayLike]) -> str:
    """Return the chart of how far some curves are below their peaks."""
    return lines("Drawdown", "The fall from the highest value so far.", dates, falls, "drawdown %")


def turnover(dates: Dates, values: ArrayLike, caption: str) -> str:
    """Return the chart of turnover, averaged so that the line has about fifty points."""
    values, step = np.array(values, float), max(len(dates) // 50, 1)
    known, starts = ~np.isnan(values), np.arange(0, len(dates), step)
    counts = np.add.reduceat(known.astype(float), starts)
    means = np.add.reduceat(np.nan_to_num(values), starts) / np.where(counts, counts, np.nan)
    caption += f" Means of {step:,} dates." * (step > 1)
    return lines("Turnover", caption, dates[starts], {"turnover": means}, "turnover %")


def learning_curve(history: Sequence[Mapping[str, Any]]) -> str:
    """Return the chart of a run's losses and validation rank IC."""
    return chart("Learning curve", partial(_draw_learning_curve, history))


def _draw_learning_curve(history: Sequence[Mapping[str, Any]], axes: Axes) -> None:
    epochs, drawn = [record["epoch"] for record in history], []
    for key, label, colour, dashes in (
        ("loss", "train loss", GREY, ":"),
        ("valid_loss", "validation loss", ORANGE, "--"),
        ("rank_ic", "validation rank IC", BLUE, "-"),
    ):
        if not np.isnan(values := np.array([record.get(key) for record in history], float)).all():
            side = axes.twinx() if key == "rank_ic" else axes
            side.spines["top"].set_visible(False)
            side.set_ylabel("rank IC" if key == "rank_ic" else "loss")
            drawn += side.plot(epochs, values, marker=".", label=label, color=colour, ls=dashes)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set_xlabel("epoch")
    _legend(axes, drawn, [line.get_label() for line in drawn])


def _label_axes(axes: Axes, across: str, unit: str) -> None:
    axes.axhline(0, color=GREY, linewidth=0.6)
    axes.set(xlabel=across, ylabel=unit.removesuffix(" %"))
    if unit.endswith(" %"):
        axes.yaxis.set_major_formatter(PercentFormatter(1))


def _legend(axes: Axes, handles: Sequence[Any], labels: Sequence[Any]) -> None:
    """Put a legend above the chart, in as many columns as fit."""
    columns = max(52 // (max(map(len, labels), default=0) + 5), 1)
    place: Any = {"loc": "lower left", "bbox_to_anchor": (0, 1), "borderaxespad": 0}
    axes.legend(handles, labels, ncols=columns, columnspacing=1, handlelength=1.6, **place)


def months(names: Sequence[str], columns: Mapping[str, tuple[Sequence[Any], str]]) -> Iterator[str]:
    """Yield a table for each year. `columns` has each one's values by month, and their format."""
    yield "<h1>By month</h1>"
    for year, numbers in groupby(range(len(names)), lambda n: names[n][:4]):
        rows = [[names[n], *(text(v[n], form) for v, form in columns.values())] for n in numbers]
        yield table(year, [["month", *columns], *rows])


def worst(noun: str, caption: str, names: Sequence[str], columns: Mapping[str, Any]) -> str:
    """Return a table of the `names` that lost most in the first of `columns`, which are returns."""
    values = np.array(list(columns.values()), float).reshape(len(columns), -1)
    lowest = [n for n in values[0].argsort(kind="stable")[:_ROWS_LISTED] if values[0, n] < 0]
    rows = [[names[n], *(f"{value:.2%}" for value in values[:, n])] for n in lowest]
    return table(f"Worst {noun}s", [[noun, *columns], *rows], caption if rows else "None lost.")
