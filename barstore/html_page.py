"""Write a report as one HTML page that needs no other file, no script and no network."""

import base64
import io
import warnings
from collections.abc import Callable, Iterable
from html import escape
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from barstore.atomic_write import staged_file
from barstore.errors import OutputError

BLUE, ORANGE, GREEN, GREY = "#1f5fa8", "#c8601a", "#2e8b57", "#8a8f98"

_GENERATOR_TAG = '<meta name="generator" content="barstore">'
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2026; background: #fff;
       max-width: 1080px; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.5rem } h2 { font-size: 1rem; margin: 1.5rem 0 0 }
th { text-align: left; padding: .1rem 1.5rem .1rem 0; vertical-align: top; white-space: nowrap }
.warning { background: #fdf1dc; border-left: 4px solid #c8601a; padding: .5rem .8rem }
main { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(440px, 100%), 1fr));
       gap: 0 2rem }
img { width: 100% } main > h1 { grid-column: 1 / -1; font-size: 1.25rem; margin: 2rem 0 0 }
"""


def write_page(
    out: Path,
    title: str,
    warning_texts: Iterable[str],
    rows: Iterable[tuple[str, str]],
    charts: Iterable[str],
) -> None:
    """Write a page with a title, warnings, a table of names and values, and charts.

    `charts` are HTML, as `chart` returns it. Everything else is plain text and is escaped. An
    existing file is replaced only if it is a barstore report.
    """
    if out.suffix.lower() not in (".html", ".htm"):
        raise OutputError(f"--report {out} must end in .html")
    title = escape(title)
    page = [
        f'<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n{_GENERATOR_TAG}',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{title}</title>\n<style>{_STYLE}</style>\n<h1>{title}</h1>",
        *(f'<p class="warning">Warning: {escape(text)}.</p>' for text in warning_texts),
        "<table>",
        *(f"<tr><th>{escape(name)}</th><td>{escape(text)}</td></tr>" for name, text in rows),
        "</table>\n<main>",
        *charts,
        "</main>\n</html>\n",
    ]
    with staged_file(out) as partial:
        if out.exists() and _GENERATOR_TAG.encode() not in out.read_bytes()[:200]:
            raise OutputError(f"{out} exists and is not a report; choose another --report")
        partial.write_text("\n".join(page), "utf-8", "replace")


def chart(title: str, draw: Callable[[Axes], None]) -> str:
    """Return an HTML section with a title and the chart that `draw` plots, embedded as SVG."""
    style: Any = {"date.converter": "concise", "svg.hashsalt": "barstore", "font.size": 9}
    with matplotlib.rc_context(style | {"text.parse_math": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a character that the font lacks
        figure = Figure((5.4, 3.1), layout="constrained")
        axes = figure.subplots()
        axes.spines[["top", "right"]].set_visible(False)
        draw(axes)
        figure.savefig(image := io.BytesIO(), format="svg", metadata={"Date": None})
    source = "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()
    title = escape(title)
    return f'<section><h2>{title}</h2><img alt="{title}" src="{source}"></section>'
