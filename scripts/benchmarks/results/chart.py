"""Draw the chart of build times and loading rates. The same figures give the same bytes."""

from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.plan import Figures, Size
from benchmarks.sections.build import EVERY, FRAMEWORKS, SHORT
from benchmarks.sections.feed import OURS, best_warm

_OURS, _PEER, _LIMIT = "#1f6fb2", "#8c96a0", "#d5dade"
_STYLE = {"svg.hashsalt": "barstore", "svg.fonttype": "none", "font.size": 9}


def draw(results: Figures, file: Path) -> None:
    panels: dict[str, dict[str, float]] = {}
    for market in results.get("build", {}).get("markets", []):
        size, rows = Size(*market["size"]), market["rows"]
        title = f"Seconds to build {size.instruments:,} instruments, {size.days} days"
        shown = [
            name for name in rows if "problem" not in rows[name] and name not in (SHORT, EVERY)
        ]
        seconds = {name: rows[name]["seconds"] for name in shown}
        panels[f"{title} (less is better)"] = dict(
            sorted(seconds.items(), key=lambda item: item[1])
        )
    rates = {
        f"{name} (smaller market)" if name in FRAMEWORKS else name: best_warm(name, row) / 1000
        for name, row in results.get("feed", {}).get("rows", {}).items()
        if "problem" not in row
    }
    if rates:
        title = "Thousand shuffled windows a second, warm (more is better)"
        panels[title] = dict(sorted(rates.items(), key=lambda item: -item[1]))
    if not panels:
        return
    heights = [len(bars) + 0.5 for bars in panels.values()]
    with matplotlib.rc_context(_STYLE):
        figure = Figure((7.5, 0.24 * sum(heights) + 0.4 * len(panels)), layout="constrained")
        grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
        for axes, (title, bars) in zip(grid[:, 0], panels.items(), strict=True):
            _panel(axes, title, bars)
        figure.savefig(file, metadata={"Date": None, "Creator": None})


def _panel(axes: Axes, title: str, bars: dict[str, float]) -> None:
    colours = dict.fromkeys(["barstore", *OURS], _OURS) | {"floor": _LIMIT, "memcpy": _LIMIT}
    drawn = axes.barh(list(bars), list(bars.values()), color=[colours.get(n, _PEER) for n in bars])
    axes.bar_label(drawn, [f"{v:,.{0 if v >= 100 else 1}f}" for v in bars.values()], padding=3)
    axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
    axes.invert_yaxis()
    axes.margins(x=0.08)
    axes.set_xticks([])
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
