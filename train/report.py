"""An evaluation as one HTML page that needs no other file, no script and no network."""

import base64
import io
from collections.abc import Callable, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from barstore.errors import OutputError
from barstore.publish import staged_file
from barstore.train.findings import findings

Facts = Mapping[str, Any]

_MARK = '<meta name="generator" content="barstore">'
_BLUE, _ORANGE, _GREY = "#1f5fa8", "#c8601a", "#8a8f98"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2026; background: #fff;
       max-width: 1080px; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.5rem } h2 { font-size: 1rem; margin: 1.5rem 0 0 }
th { text-align: left; padding: .1rem 1.5rem .1rem 0; vertical-align: top; white-space: nowrap }
.warning { background: #fdf1dc; border-left: 4px solid #c8601a; padding: .5rem .8rem }
main { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(440px, 100%), 1fr));
       gap: 0 2rem }
img { width: 100% }
"""


def write_report(out: Path, facts: Facts, history: Sequence[Facts]) -> None:
    if out.suffix.lower() not in (".html", ".htm"):
        raise OutputError(f"--report {out} must end in .html")
    charts = [
        _chart("Cumulative IC", lambda axes: _cumulative_ic(axes, facts["by_date"])),
        _chart("Mean label by decile of score", lambda axes: _deciles(axes, facts["deciles"])),
        _chart("Top decile less bottom, summed", lambda axes: _curve(axes, facts["by_date"])),
        _chart("Learning curve", lambda axes: _learning(axes, history))
        if history
        else "<section><h2>Learning curve</h2><p>Give --run to draw it.</p></section>",
    ]
    rows = [("scores", facts["scores"]), ("store", facts["store"]), *findings(facts)]
    title = escape(f"{Path(facts['scores']).name} on the {facts['split']} split")
    page = [
        f'<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n{_MARK}',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{title}</title>\n<style>{_STYLE}</style>\n<h1>{title}</h1>",
        *(f'<p class="warning">Warning: {escape(own)}.</p>' for own in facts["warnings"]),
        "<table>",
        *(f"<tr><th>{escape(name)}</th><td>{escape(text)}</td></tr>" for name, text in rows),
        "</table>\n<main>",
        *charts,
        "</main>\n</html>\n",
    ]
    with staged_file(out) as draft:
        if out.exists() and _MARK.encode() not in out.read_bytes()[:200]:
            raise OutputError(f"{out} exists and is not a report; choose another --report")
        draft.write_text("\n".join(page), "utf-8", "replace")


def _chart(title: str, draw: Callable[[Axes], None]) -> str:
    look: Any = {"date.converter": "concise", "svg.hashsalt": "barstore", "font.size": 9}
    with matplotlib.rc_context(look):
        figure = Figure((5.4, 3.1), layout="constrained")
        axes = figure.subplots()
        axes.spines[["top", "right"]].set_visible(False)
        draw(axes)
        figure.savefig(image := io.BytesIO(), format="svg", metadata={"Date": None})
    source = "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()
    return f'<section><h2>{title}</h2><img alt="{title}" src="{source}"></section>'


def _over_time(axes: Axes, by_date: Facts, values: Any, **look: Any) -> None:
    dates = np.array(by_date["date"], "M8[s]")
    axes.plot(dates, values, marker="." if len(dates) < 20 else "", **look)
    axes.axhline(0, color=_GREY, linewidth=0.6)


def _cumulative_ic(axes: Axes, by_date: Facts) -> None:
    for key, name, colour in (("ic", "IC", _ORANGE), ("rank_ic", "rank IC", _BLUE)):
        _over_time(
            axes, by_date, np.nancumsum(np.array(by_date[key], float)), label=name, color=colour
        )
    axes.legend(frameon=False)


def _deciles(axes: Axes, means: Sequence[float | None]) -> None:
    places = range(1, len(means) + 1)
    axes.bar(places, np.nan_to_num(np.array(means, float)), color=_BLUE)
    axes.axhline(0, color=_GREY, linewidth=0.6)
    axes.set(xticks=places, xlabel="lowest to highest scores")
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _curve(axes: Axes, by_date: Facts) -> None:
    _over_time(axes, by_date, np.array(by_date["curve"], float), color=_BLUE)
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _learning(axes: Axes, history: Sequence[Facts]) -> None:
    epochs = [own["epoch"] for own in history]
    curves = {
        "loss": "train loss",
        "valid_loss": "validation loss",
        "rank_ic": "validation rank IC (right)",
    }
    lines = []
    for (key, name), colour in zip(curves.items(), (_GREY, _ORANGE, _BLUE), strict=True):
        if not np.isnan(values := np.array([own.get(key) for own in history], float)).all():
            side = axes.twinx() if key == "rank_ic" else axes
            side.spines["top"].set_visible(False)
            lines += side.plot(epochs, values, marker=".", label=name, color=colour)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set_xlabel("epoch")
    axes.legend(handles=lines, frameon=False, ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1))
