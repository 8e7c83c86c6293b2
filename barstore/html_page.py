"""Write a report as one HTML page that needs no other file, no script and no network."""

import base64
import io
import warnings
from collections.abc import Callable, Iterable
from html import escape
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from barstore.atomic_write import staged_file, writing
from barstore.errors import OutputError

BLUE, ORANGE, GREEN, GREY = "#1f5fa8", "#c8601a", "#2e8b57", "#8a8f98"

_GENERATOR_TAG = '<meta name="generator" content="barstore">'
_CHART_STYLE: Any = {
    "date.converter": "concise",
    "font.size": 9.5,
    "legend.frameon": False,
    "svg.fonttype": "none",  # the browser draws the text, with fonts for every script
    "svg.hashsalt": "barstore",
    "text.parse_math": False,
}
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2026; background: #fff;
       max-width: 1080px; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.5rem; line-height: 1.25 } h2 { font-size: 1rem; margin: 1.5rem 0 0 }
.lead, .warning { border-left: 4px solid; padding: .5rem .8rem }
.lead { background: #eaf1fa; border-color: #1f5fa8; font-size: 1.1rem }
.warning { background: #fdf1dc; border-color: #c8601a }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .15rem 1.5rem }
dt { font-weight: 600 } dd { margin: 0 }
main { display: grid; grid-template-columns: 1fr 1fr; gap: 0 2rem }
main > h1 { grid-column: 1 / -1; font-size: 1.25rem; margin: 2rem 0 0; break-after: avoid }
section { min-width: 0; break-inside: avoid; overflow-x: auto } img { width: 100% }
section p { color: #555c66; font-size: .87rem; margin: 0 0 .3rem }
table { width: 100%; border-collapse: collapse; font-size: .9rem; font-variant: tabular-nums }
th, td { text-align: right; padding: .15rem 0 .15rem .6rem; border-bottom: 1px solid #dde1e6;
         overflow-wrap: normal }
tr > :first-child { text-align: left; padding-left: 0; overflow-wrap: anywhere; min-width: 5em }
@media screen and (max-width: 760px) {
  main, dl { display: block } dd { margin-bottom: .4rem } body { margin: 1rem auto }
  table { font-size: .75rem } th, td { padding-left: .35rem } }
@media print {
  html, body { font-size: 9.5pt; margin: 0; padding: 0 } main { display: block }
  section { display: inline-block; vertical-align: top; width: 47%; margin-right: 2% } }
@page { margin: 15mm }
"""


def check_report_path(out: Path) -> None:
    """Raise unless `out` is a new .html file, or an earlier report."""
    if out.suffix.lower() not in (".html", ".htm"):
        raise OutputError(f"--report {out} must end in .html")
    with writing(out):
        if out.exists() and _GENERATOR_TAG.encode() not in out.read_bytes()[:200]:
            raise OutputError(f"{out} exists and is not a report; choose another --report")


def write_page(
    out: Path,
    title: str,
    warning_texts: Iterable[str],
    rows: Iterable[tuple[str, str]],
    charts: Iterable[str],
    lead: Iterable[str] = (),
) -> None:
    """Write a page with a title, `lead` sentences, warnings, names with values, and charts.

    `charts` are HTML, as `chart` and `table` return it. Everything else is plain text and is
    escaped. An existing file is replaced only if it is a barstore report.
    """
    check_report_path(out)
    title = escape(title)
    page = [
        f'<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n{_GENERATOR_TAG}',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{title}</title>\n<style>{_STYLE}</style>\n<h1>{title}</h1>",
        *(f'<p class="lead">{escape(text)}.</p>' for text in lead),
        *(f'<p class="warning">Warning: {escape(text)}.</p>' for text in warning_texts),
        "<dl>",
        *(f"<dt>{escape(name)}</dt><dd>{escape(text)}</dd>" for name, text in rows),
        "</dl>\n<main>",
        *charts,
        "</main>\n</html>\n",
    ]
    with staged_file(out) as partial:
        partial.write_text("\n".join(page), "utf-8", "replace")


def chart(title: str, draw: Callable[[Axes], None], caption: str = "") -> str:
    """Return an HTML section with a title and the chart that `draw` plots, embedded as SVG."""
    with matplotlib.rc_context(_CHART_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a character that the font lacks
        figure = Figure((4.8, 2.9), layout="constrained")
        axes = figure.subplots()
        axes.spines[["top", "right"]].set_visible(False)
        draw(axes)
        figure.savefig(image := io.BytesIO(), format="svg", metadata={"Date": None})
    source = "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()
    return _section(title, caption, f'<img alt="{escape(title)}" src="{source}">')


def table(title: str, rows: Iterable[Iterable[str]], caption: str = "") -> str:
    """Return an HTML section with a title and a table of plain text. The first row is its head."""
    lines = [
        "<tr>" + "".join(f"<{tag}>{escape(text)}</{tag}>" for text in row) + "</tr>"
        for tag, row in zip(chain(["th"], repeat("td")), rows, strict=False)
    ]
    return _section(title, caption, f"<table>{''.join(lines)}</table>")


def _section(title: str, caption: str, body: str) -> str:
    caption = caption and f"<p>{escape(caption)}</p>"
    return f"<section><h2>{escape(title)}</h2>{caption}{body}</section>"
