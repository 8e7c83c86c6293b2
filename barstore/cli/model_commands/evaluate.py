"""The `evaluate` command."""

from typing import Annotated, Unpack

from typer import Argument

import barstore
from barstore.cli.flags import AsJson, StorePath, with_settings
from barstore.cli.summary import Facts, Line, show
from barstore.train.evaluation.summary import summary_rows
from barstore.train.settings.keywords import EvaluateOptions
from barstore.train.settings.run_options import EvaluateSpec

_SCORES_HELP = "Parquet or CSV file with the columns date, instrument and score, from any model."


@with_settings(EvaluateSpec)
def evaluate(
    scores: Annotated[str, Argument(metavar="SCORES", help=_SCORES_HELP)],
    store: StorePath,
    *,
    as_json: AsJson = False,
    **settings: Unpack[EvaluateOptions],
) -> None:
    """Measure how well scores predict a store's labels.

    It prints the IC and rank IC (the Pearson and Spearman correlation of scores and labels on a
    date, averaged over dates), the mean label of each score decile, and long-short returns.

    \b
    Example:
      barstore evaluate scores.parquet store --split test --report report.html
    """
    facts = barstore.evaluate(scores, store, **settings)
    show(facts, evaluation_lines(facts), as_json=as_json)


def evaluation_lines(facts: Facts) -> list[Line]:
    """Return the summary of an evaluation, and the path of its report if one was written."""
    return [*summary_rows(facts), *([("report", facts["report"])] if facts["report"] else [])]
