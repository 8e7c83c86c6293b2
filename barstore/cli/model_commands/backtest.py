"""The `backtest` command."""

from typing import Annotated, Unpack

from typer import Argument

from barstore.cli.flags import AsJson, with_settings
from barstore.cli.summary import show
from barstore.pipeline.settings.build_options import MarketSpec, ReadSpec, Resources
from barstore.pipeline.settings.format_options import FormatSpec
from barstore.train.settings.backtest_options import BacktestOptions, BacktestSpec

_SCORES_HELP = """Parquet or CSV file with the columns date, instrument and score, from any model,
or the folder of a walk-forward."""
_SOURCES_HELP = "Files, folders or globs of bars with an open and a close, as for barstore build."


@with_settings(BacktestSpec, ReadSpec, FormatSpec, MarketSpec, Resources)
def backtest(
    scores: Annotated[str, Argument(metavar="SCORES", help=_SCORES_HELP)],
    sources: Annotated[list[str], Argument(metavar="SOURCE", help=_SOURCES_HELP)],
    *,
    as_json: AsJson = False,
    **settings: Unpack[BacktestOptions],
) -> None:
    """Trade a long-only book of the best-scored instruments, and show what it earns.

    Each day's scores trade at the next trading day's open. An instrument without a bar that day
    cannot be traded. --start, --end, --instruments and --universe choose among the scores.

    \b
    Example:
      barstore backtest scores.parquet bars/ --top 50 --drop 5 --cost 5,15 --limit 9.5
    """
    from barstore.train.evaluation.backtest import run
    from barstore.train.evaluation.backtest.result import summary_rows

    facts = run.backtest(scores, sources, **settings)
    files = [(key, facts[key]) for key in ("trades", "report") if facts[key]]
    show(facts, [*summary_rows(facts), *files], as_json=as_json)
