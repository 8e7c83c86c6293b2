from typing import Annotated

import typer

import barstore
from barstore.cli.options import AsJson, RunPath
from barstore.cli.summary import show
from barstore.formatting import size


def export(
    run: RunPath,
    out: Annotated[str, typer.Option(metavar="FILE.json", help="The file to write.")],
    *,
    weights: Annotated[
        str, typer.Option(metavar="WHICH", help="Those of the best epoch, or of the last.")
    ] = "best",
    as_json: AsJson = False,
) -> None:
    """Write a run as one text file, which predict takes in its place.

    \b
    Example:
      barstore export run --out model.json
    """
    facts = barstore.export(run, out, weights=weights)
    lines = [("export", f"{facts['out']}, {size(facts['bytes'])}"), ("checksum", facts["checksum"])]
    show(facts, lines, as_json=as_json)
