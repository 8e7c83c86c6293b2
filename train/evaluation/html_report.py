"""An evaluation as an HTML page."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from barstore.html_page import BLUE, GREY, ORANGE, chart, write_page
from barstore.train.evaluation.summary import findings

Facts = Mapping[str, Any]


def write_report(out: Path, facts: Facts, history: Sequence[Facts]) -> None:
    charts = [
        chart("Cumulative IC", lambda axes: _cumulative_ic(axes, facts["by_date"])),
        chart("Mean label by decile of score", lambda axes: _deciles(axes, facts["deciles"])),
        chart("Top decile less bottom, summed", lambda axes: _curve(axes, facts["by_date"])),
        chart("Learning curve", lambda axes: _learning(axes, history))
        if history
        else "<section><h2>Learning curve</h2><p>Give --run to draw it.</p></section>",
    ]
    rows = [("scores", facts["scores"]), ("store", facts["store"]), *findings(facts)]
    title = f"{Path(facts['scores']).name} on the {facts['split']} split"
    write_page(out, title, facts["warnings"], rows, charts)


def _over_time(axes: Axes, by_date: Facts, values: Any, **look: Any) -> None:
    dates = np.array(by_date["date"], "M8[s]")
    axes.plot(dates, values, marker="." if len(dates) < 20 else "", **look)
    axes.axhline(0, color=GREY, linewidth=0.6)


def _cumulative_ic(axes: Axes, by_date: Facts) -> None:
    for key, name, colour in (("ic", "IC", ORANGE), ("rank_ic", "rank IC", BLUE)):
        _over_time(
            axes, by_date, np.nancumsum(np.array(by_date[key], float)), label=name, color=colour
        )
    axes.legend(frameon=False)


def _deciles(axes: Axes, means: Sequence[float | None]) -> None:
    places = range(1, len(means) + 1)
    axes.bar(places, np.nan_to_num(np.array(means, float)), color=BLUE)
    axes.axhline(0, color=GREY, linewidth=0.6)
    axes.set(xticks=places, xlabel="lowest to highest scores")
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _curve(axes: Axes, by_date: Facts) -> None:
    _over_time(axes, by_date, np.array(by_date["curve"], float), color=BLUE)
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _learning(axes: Axes, history: Sequence[Facts]) -> None:
    epochs = [own["epoch"] for own in history]
    curves = {
        "loss": "train loss",
        "valid_loss": "validation loss",
        "rank_ic": "validation rank IC (right)",
    }
    lines = []
    for (key, name), colour in zip(curves.items(), (GREY, ORANGE, BLUE), strict=True):
        if not np.isnan(values := np.array([own.get(key) for own in history], float)).all():
            side = axes.twinx() if key == "rank_ic" else axes
            side.spines["top"].set_visible(False)
            lines += side.plot(epochs, values, marker=".", label=name, color=colour)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set_xlabel("epoch")
    axes.legend(handles=lines, frameon=False, ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1))
