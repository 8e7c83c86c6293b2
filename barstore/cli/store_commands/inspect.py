from collections.abc import Iterator
from typing import Annotated

import typer

import barstore
from barstore.cli.options import AsJson, StorePath
from barstore.cli.summary import Facts, Line, show, store_facts, store_lines
from barstore.options import parsed, path


def inspect(
    store: StorePath,
    *,
    report: Annotated[
        str | None,
        typer.Option(
            metavar="FILE.html", help="Also draw its days, features, labels and a few windows."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Say what a store holds and how it was made.

    \b
    Example:
      barstore inspect store --report store.html
    """
    facts = store_facts(opened := barstore.open(store))
    if report is not None:
        from barstore.cli.store_report import write_report

        out = parsed("--report", report, path)
        write_report(out, opened, store_lines(facts))
        facts["report"] = str(out.absolute())
    show(facts, _lines(facts), as_json=as_json)


def _lines(facts: Facts) -> Iterator[Line]:
    yield from store_lines(facts)
    yield from (("warning", warning) for warning in facts["warnings"])
    if "report" in facts:
        yield "report", facts["report"]
    centre, scale = ("centre", "scale") if "fill" in facts["stats"] else ("mean", "std")
    names = [
        f"log1p({name})" if name in facts["settings"]["log1p"] else name
        for name in facts["features"]
    ]
    width = max(12, *map(len, names))
    yield "", f"\n{'feature':<{width}} {centre:>14} {scale:>14}"
    for name, mean, std in zip(names, facts["stats"]["mean"], facts["stats"]["std"], strict=True):
        yield "", f"{name:<{width}} {mean:>14.7g} {std:>14.7g}"
