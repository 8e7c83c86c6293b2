"""The `inspect` command."""

from collections.abc import Iterator
from typing import Annotated

from typer import Option

import barstore
from barstore.cli.flags import AsJson, StorePath
from barstore.cli.summary import Facts, Line, show, store_facts, store_lines
from barstore.options import parsed, path

_REPORT_HELP = """Also write an HTML report to this file, with charts of the windows per day, the
labels, the features, their rank IC and a few example windows. Default: no report."""


def inspect(
    store: StorePath,
    *,
    report: Annotated[str | None, Option(metavar="FILE.html", help=_REPORT_HELP)] = None,
    as_json: AsJson = False,
) -> None:
    """Print what a store holds and how it was built.

    \b
    Example:
      barstore inspect store --report store.html
    """
    facts = store_facts(opened := barstore.open(store))
    if report is not None:
        from barstore.cli.store_report import write_report

        out = parsed("--report", report, path)
        write_report(out, opened, store_lines(facts, None))
        facts["report"] = str(out.absolute())
    show(facts, _lines(facts, opened.settings.log1p), as_json=as_json)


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
