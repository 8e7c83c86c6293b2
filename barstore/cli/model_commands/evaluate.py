"""The `evaluate` command."""

from typing import Annotated, Unpack

from typer import Argument

from barstore.cli.flags import AsJson, StorePath, with_settings
from barstore.cli.summary import Facts, Line, show
from barstore.train.evaluation.summary import summary_rows
from barstore.train.settings.evaluation_options import EvaluateOptions, EvaluateSpec

_SCORES_HELP = """Parquet or CSV file with the columns date, instrument and score, from any model, a
folder of such files, or the folder of a walk-forward. Several are compared side by side."""


@with_settings(EvaluateSpec)
def evaluate(
    scores: Annotated[list[str], Argument(metavar="SCORES", help=_SCORES_HELP)],
    store: StorePath,
    *,
    as_json: AsJson = False,
    **settings: Unpack[EvaluateOptions],
) -> None:
    """Measure how well scores predict a store's labels.

    It says whether the rank IC (the Spearman correlation of scores and labels on a date, averaged
    over dates) can be told from zero. It also prints the IC, the mean label of each score decile,
    and long-short returns. Without a cross-section, each instrument is judged over time.

    \b
    Examples:
      barstore evaluate scores.parquet store --split test --report report.html
      barstore evaluate new.parquet old.csv store --neutralise industry.csv
    """
    from barstore.train.evaluation.evaluate import evaluate_scores

    facts = evaluate_scores(scores, store, settings, by_date=as_json)
    show(facts, evaluation_lines(facts), as_json=as_json)


def evaluation_lines(facts: Facts) -> list[Line]:
    """Return the summary of an evaluation, and the path of its report if one was written."""
    return [*summary_rows(facts), *([("report", facts["report"])] if facts["report"] else [])]
