"""The `backtest` command."""

from typing import Annotated, Unpack

from typer import Argument

from barstore.cli.flags import AsJson, with_settings
from barstore.cli.summary import show
from barstore.pipeline.settings.build_options import MarketSpec, ReadSpec, Resources
from barstore.pipeline.settings.format_options import FormatSpec
from barstore.train.settings.backtest_options import BacktestOptions, BacktestSpec

_SCORES_HELP = """Parquet or CSV file with the columns date, instrument and score, from any model, a
folder of such files, or the folder of a walk-forward."""
_SOURCES_HELP = "Files, folders or globs of bars with an open and a close, as for barstore build."
_REWORDED = {
    "start": """First day of scores to use, such as 2024-03-01. The book begins at the next open.
Default: the first day of the scores.""",
    "end": """Last day of bars to use, and so of the book. Default: the day after the last
scores.""",
    "instruments": """Use only these instruments' scores. @FILE reads the names from a file, one per
line. Default: all instruments.""",
    "universe": """Use a score only if this table lists its instrument as a member on the score's
day. Its columns are date and instrument, or instrument, start and end (both inclusive).
Default: all instruments on all days.""",
    "join": """Table with the column that --limit names. A row with a bare date is known from the
next trading day, or with FILE@09:00 from that time of its date. Default: none.""",
    "join_age": """Treat a limit from --join as missing once it is more than this many trading days
old. Default: no maximum.""",
}


@with_settings(BacktestSpec, ReadSpec, FormatSpec, MarketSpec, Resources, reworded=_REWORDED)
def backtest(
    scores: Annotated[str, Argument(metavar="SCORES", help=_SCORES_HELP)],
    sources: Annotated[list[str], Argument(metavar="SOURCE", help=_SOURCES_HELP)],
    *,
    as_json: AsJson = False,
    **settings: Unpack[BacktestOptions],
) -> None:
    """Trade a long-only book of the best-scored instruments, and show what it earns.

    Each day's scores trade at the next trading day's open. An instrument without a bar that day
    cannot be traded.

    \b
    Example:
      barstore backtest scores.parquet bars/ --top 50 --drop 5 --cost 5,15 --limit 9.5
    """
    from barstore.train.evaluation.backtest import run
    from barstore.train.evaluation.backtest.result import summary_rows

    facts = run.backtest(scores, sources, **settings)
    files = [(key, facts[key]) for key in ("trades", "report") if facts[key]]
    show(facts, [*summary_rows(facts), *files], as_json=as_json)
