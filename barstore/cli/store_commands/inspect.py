"""The `inspect` command."""

from collections.abc import Iterator
from typing import Annotated

from typer import Option

import barstore
from barstore.cli.flags import AsJson, StorePath
from barstore.cli.summary import Facts, Line, show, store_facts, store_lines
from barstore.errors import SettingsError
from barstore.options import parsed, path

_REPORT_HELP = """Also write an HTML report to this file, with charts of the windows per day, the
labels, the features, their rank IC and a few example windows. With --window, it draws that window.
Default: no report."""
_WINDOW_HELP = """Print this window instead, in the units of the sources, with its filled values,
its split, and its label's entry and exit. TIME is a local time such as 2024-03-01T10:30, or a date
for that trading day's last window. Default: the whole store."""
_SOURCE_HELP = """The store's bars, for --window, if they have moved. May be repeated. Default: the
paths that the store recorded."""


def inspect(
    store: StorePath,
    *,
    window: Annotated[str | None, Option(metavar="INSTRUMENT@TIME", help=_WINDOW_HELP)] = None,
    source: Annotated[list[str] | None, Option(metavar="PATH", help=_SOURCE_HELP)] = None,
    report: Annotated[str | None, Option(metavar="FILE.html", help=_REPORT_HELP)] = None,
    as_json: AsJson = False,
) -> None:
    """Print what a store holds and how it was built.

    \b
    Example:
      barstore inspect store --report store.html
    """
    if window is not None:
        _inspect_window(store, window, source, report, as_json)
        return
    if source:
        raise SettingsError("--source is only read for one window; add --window, or drop it")
    facts = store_facts(opened := barstore.open(store))
    if report is not None:
        from barstore.cli.store_report import write_report

        out = parsed("--report", report, path)
        write_report(out, opened, store_lines(facts, None))
        facts["report"] = str(out.absolute())
    show(facts, _lines(facts, opened.settings.log1p), as_json=as_json)


def _inspect_window(
    store: str, window: str, source: list[str] | None, report: str | None, as_json: bool
) -> None:
    from barstore.cli.store_commands.inspect_window import (
        value_lines,
        window_lines,
        write_window_report,
    )
    from barstore.pipeline.audit.trace_window import trace_window

    facts = trace_window(opened := barstore.open(store), window, source or None)
    lines = [*window_lines(facts, opened.settings), *(("warning", w) for w in facts["warnings"])]
    if report is not None:
        write_window_report(out := parsed("--report", report, path), facts, opened.settings)
        facts["report"] = str(out.absolute())
        lines.append(("report", facts["report"]))
    show(facts, [*lines, *value_lines(facts)], as_json=as_json)


def _lines(facts: Facts, log1p: list[str]) -> Iterator[Line]:
    """Yield the store's summary, its warnings, and a table of its normalisation statistics."""
    yield from store_lines(facts, None)
    yield from (("warning", warning) for warning in facts["warnings"])
    if "report" in facts:
        yield "report", facts["report"]
    centre, scale = ("centre", "scale") if "fill" in facts["stats"] else ("mean", "std")
    names = [f"log1p({name})" if name in log1p else name for name in facts["features"]]
    width = max(12, *map(len, names))
    yield "", f"\n{'feature':<{width}} {centre:>14} {scale:>14}"
    for name, mean, std in zip(names, facts["stats"]["mean"], facts["stats"]["std"], strict=True):
        yield "", f"{name:<{width}} {mean:>14.7g} {std:>14.7g}"
