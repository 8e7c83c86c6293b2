"""The `export` command."""

from typing import Annotated

from typer import Option

import barstore
from barstore.cli.flags import AsJson, RunPath
from barstore.cli.summary import show
from barstore.formatting import size

_WEIGHTS_HELP = """Which weights to export: best (from the epoch with the best validation result) or
last (from the last epoch). Default: best."""
_Weights = Annotated[str, Option(metavar="best|last", help=_WEIGHTS_HELP, show_default=False)]


def export(
    run: RunPath,
    out: Annotated[str, Option(metavar="FILE.json", help="JSON file to write.")],
    *,
    weights: _Weights = "best",
    as_json: AsJson = False,
) -> None:
    """Write a trained run as one JSON file that predict can use.

    It holds the models of all seeds. Of a walk-forward, it holds those of the latest period.

    \b
    Example:
      barstore export run --out model.json
    """
    facts = barstore.export(run, out, weights=weights)
    lines = [("export", f"{facts['out']}, {size(facts['bytes'])}"), ("checksum", facts["checksum"])]
    show(facts, lines, as_json=as_json)
