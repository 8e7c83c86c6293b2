"""Write the result of an evaluation as an HTML page with charts."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from barstore.html_page import BLUE, GREY, ORANGE, chart, write_page
from barstore.train.evaluation.summary import summary_rows

_Record = Mapping[str, Any]

_NO_HISTORY = "<section><h2>Learning curve</h2><p>Add --run RUN to draw this chart.</p></section>"


def write_report(out: Path, result: _Record, history: Sequence[_Record]) -> None:
    """Write the result of `evaluate` to `out`. `history` holds the run's epochs, if known."""
    charts = [
        chart("Cumulative IC", partial(_draw_cumulative_ic, result["by_date"])),
        chart("Mean label by score decile", partial(_draw_deciles, result["deciles"])),
        chart("Cumulative long-short return", partial(_draw_long_short, result["by_date"])),
        chart("Learning curve", partial(_draw_learning_curve, history)) if history else _NO_HISTORY,
    ]
    rows = [("scores", result["scores"]), ("store", result["store"]), *summary_rows(result)]
    title = f"{Path(result['scores']).name} on the {result['split']} split"
    write_page(out, title, result["warnings"], rows, charts)


def _plot_by_date(axes: Axes, by_date: _Record, values: Any, label: str, colour: str) -> None:
    dates = np.array(by_date["date"], "M8[s]")
    axes.plot(dates, values, marker="." if len(dates) < 20 else "", label=label, color=colour)
    axes.axhline(0, color=GREY, linewidth=0.6)


def _draw_cumulative_ic(by_date: _Record, axes: Axes) -> None:
    for key, label, colour in (("ic", "IC", ORANGE), ("rank_ic", "rank IC", BLUE)):
        _plot_by_date(axes, by_date, np.nancumsum(np.array(by_date[key], float)), label, colour)
    axes.legend(frameon=False)


def _draw_deciles(means: Sequence[float | None], axes: Axes) -> None:
    deciles = range(1, len(means) + 1)
    axes.bar(deciles, np.nan_to_num(np.array(means, float)), color=BLUE)
    axes.axhline(0, color=GREY, linewidth=0.6)
    axes.set(xticks=deciles, xlabel="decile, from the lowest scores to the highest")
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _draw_long_short(by_date: _Record, axes: Axes) -> None:
    _plot_by_date(axes, by_date, np.array(by_date["curve"], float), "long-short", BLUE)
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _draw_learning_curve(history: Sequence[_Record], axes: Axes) -> None:
    epochs, lines = [record["epoch"] for record in history], []
    for key, label, colour in (
        ("loss", "train loss", GREY),
        ("valid_loss", "validation loss", ORANGE),
        ("rank_ic", "validation rank IC (right)", BLUE),
    ):
        if not np.isnan(values := np.array([record.get(key) for record in history], float)).all():
            side = axes.twinx() if key == "rank_ic" else axes
            side.spines["top"].set_visible(False)
            lines += side.plot(epochs, values, marker=".", label=label, color=colour)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set_xlabel("epoch")
    axes.legend(handles=lines, frameon=False, ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1))
