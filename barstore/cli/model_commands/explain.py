"""The `explain` command."""

from collections.abc import Iterator
from typing import Annotated, Unpack

from typer import Option

import barstore
from barstore.cli.flags import AsJson, RunPath, StorePath, with_settings
from barstore.cli.summary import Facts, Line, show
from barstore.formatting import counted
from barstore.train.settings.explain_options import ExplainOptions, ExplainSpec

_MODEL_HELP = "Class of your own model, if the run has one. Default: the run's built-in model."
_MOST_ROWS = 20


@with_settings(ExplainSpec)
def explain(
    run: RunPath,
    store: StorePath,
    *,
    model: Annotated[str | None, Option(metavar="module:Class", help=_MODEL_HELP)] = None,
    as_json: AsJson = False,
    **settings: Unpack[ExplainOptions],
) -> None:
    """Rank features, and parts of the lookback, by the rank IC lost when each is shuffled.

    Each is shuffled among the instruments of a date, and the windows are scored again. A large loss
    means that the model depends on it. Features that say the same can stand in for each other, so
    a small loss does not mean that a feature is useless.

    \b
    Example:
      barstore explain run store --split valid --parts 8
    """
    facts = barstore.explain(run, store, model=model, **settings)
    show(facts, _lines(facts), as_json=as_json)


def _lines(facts: Facts) -> Iterator[Line]:
    days = f"{facts['first_day']} to {facts['last_day']}"
    split = "" if facts["split"] == "all" else f" of the {facts['split']} split"
    yield "measured on", f"{counted(facts['windows'], 'window')}{split}, {days}"
    yield "rank IC", f"{facts['rank_ic']:.4f} at horizon {facts['horizon']}"
    error = " (standard error)" if facts["shuffled_within"] == "date" else ""
    yield "shuffled", f"within each {facts['shuffled_within']}; below is the rank IC lost{error}"
    has_contexts = len({row["input"] for row in facts["features"]}) > 1
    for title in ("features", "lookback"):
        for number, row in enumerate(facts[title][:_MOST_ROWS]):
            error = "" if row["standard_error"] is None else f"({row['standard_error']:.4f})"
            name = f"{row['input']}: " * has_contexts + (row.get("feature") or _bars(row))
            yield " " if number else title, f"{row['rank_ic_lost']:7.4f} {error:8}  {name}"
        if (more := len(facts[title]) - _MOST_ROWS) > 0:
            yield " ", f"and {more:,} more, which --json lists"


def _bars(row: Facts) -> str:
    newest, oldest = row["bars_back"]
    if not newest:
        return f"the last {oldest + 1:,} bars" if oldest else "the decision bar"
    return f"{f'{newest:,} to ' * (newest < oldest)}{counted(oldest, 'bar')} before the decision"
