"""The `walk-forward` command."""

from collections.abc import Iterator
from typing import Annotated, Unpack

from typer import Option

import barstore
from barstore.cli.flags import AsJson, Config, StorePath, with_settings
from barstore.cli.summary import BLANK, Facts, Line, print_lines, show
from barstore.formatting import counted
from barstore.train.settings.retrain_options import RetrainSpec, WalkForwardOptions, WorkerSpec
from barstore.train.settings.training_options import GROUPS

_OUT_HELP = "Folder for the models of all periods, and for scores.parquet."
_OVERWRITE_HELP = "Delete the models and scores in --out, and start again."
_COLUMNS = "{:>13}  {:>12}  {:>10}  {:>8}"


@with_settings(RetrainSpec, *GROUPS, WorkerSpec)
def walk_forward(
    store: StorePath,
    out: Annotated[str, Option(metavar="RUNS", help=_OUT_HELP)],
    *,
    config: Config = None,
    overwrite: Annotated[bool, Option("--overwrite", help=_OVERWRITE_HELP)] = False,
    as_json: AsJson = False,
    **settings: Unpack[WalkForwardOptions],
) -> None:
    """Retrain for each period, and score it with models that saw only earlier days.

    A period's models, statistics and targets are fitted on the windows whose labels ended before it
    began. The store's own splits play no part. Run the same command again to resume after a kill,
    or to train the new periods and score the new days after an append.

    \b
    Example:
      barstore walk-forward store --out runs --first 2024-10-01 --seeds 3
    """
    on_model = None if as_json else print_model
    facts = barstore.train_walk_forward(
        store, out, config=config, overwrite=overwrite, on_model=on_model, **settings
    )
    written = [
        ("models", f"{counted(facts['trained'], 'new model')} in {facts['run']}"),
        ("scores", f"{counted(facts['new_scores'], 'new score')} in {facts['out']}"),
    ]
    lines = [*[BLANK] * bool(facts["trained"]), *period_lines(facts), BLANK, *written]
    show(facts, lines, as_json=as_json)


def print_model(record: Facts) -> None:
    """Print one line about a model that has finished training."""
    text = "period from {first_day}, seed {seed}: {train_windows:,} windows, loss {loss:.4f}"
    if record["rank_ic"] is not None:
        text += ", validation rank IC {rank_ic:.3f} in epoch {epoch}"
    print_lines([("model {done}/{total}".format_map(record), text.format_map(record))])


def period_lines(facts: Facts) -> Iterator[Line]:
    """Yield the table of periods."""
    yield "period", _COLUMNS.format("train windows", "saw up to", "scores", "rank IC")
    for period in facts["periods"]:
        cells = f"{period['train_windows']:,}", period["last_seen_day"], f"{period['scores']:,}"
        yield period["first_day"], _COLUMNS.format(*cells, _figure(period["rank_ic"]))
    yield "all", _COLUMNS.format("", "", f"{facts['scores']:,}", _figure(facts["rank_ic"]))


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}"
