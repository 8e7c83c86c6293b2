from collections.abc import Iterator
from typing import Annotated, Any

import typer

import barstore
from barstore.cli.options import AsJson, StorePath, with_settings
from barstore.cli.summary import Facts, Line, show
from barstore.train.evaluation.summary import findings
from barstore.train.settings.run_options import EvaluateSpec


@with_settings(EvaluateSpec)
def evaluate(
    scores: Annotated[
        str, typer.Argument(metavar="SCORES", help="Parquet or CSV of date, instrument, score.")
    ],
    store: StorePath,
    *,
    as_json: AsJson = False,
    **settings: Any,
) -> None:
    """Judge any scores against a store's labels.

    \b
    Example:
      barstore evaluate scores.parquet store --split test --report report.html
    """
    facts = barstore.evaluate(scores, store, **settings)
    show(facts, evaluation_lines(facts), as_json=as_json)


def evaluation_lines(facts: Facts) -> Iterator[Line]:
    yield from findings(facts)
    if facts["report"]:
        yield "report", facts["report"]
