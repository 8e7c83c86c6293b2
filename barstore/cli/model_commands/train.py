import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

import barstore
from barstore.cli.options import AsJson, Config, StorePath, with_settings
from barstore.cli.summary import Facts, Line, show
from barstore.machine import launched_rank
from barstore.options import StrPath
from barstore.train.artifacts.saved_run import CHECKPOINT
from barstore.train.settings.training_options import GROUPS


@with_settings(*GROUPS)
def train(
    store: StorePath,
    out: Annotated[str, typer.Option(metavar="RUN", help="The folder to make.")],
    *,
    config: Config = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on from the last checkpoint, with its settings.")
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a run, once the new one is whole.")
    ] = False,
    as_json: AsJson = False,
    **settings: Any,
) -> None:
    """Train a model on a store.

    \b
    Example:
      barstore train store --out run --epochs 20 --patience 3 --target rank
    """
    settings |= {"config": config, "resume": resume, "overwrite": overwrite, "distributed": True}
    try:
        facts = train_aloud(barstore.open(store), out, as_json, settings)
    except (KeyboardInterrupt, SystemExit):
        if Path(out, CHECKPOINT).exists() and not launched_rank()[0]:
            print(f"stopped; --resume goes on from the checkpoint in {out}", file=sys.stderr)
        raise
    show(facts, _lines(facts), as_json=as_json)


def train_aloud(
    store: "barstore.Store", out: StrPath, as_json: bool, settings: dict[str, Any]
) -> Facts:
    def say(epoch: Facts) -> None:
        parts = [f"loss {epoch['loss']:.4f}", _validation(epoch)]
        if epoch["windows_per_second"]:
            speed = f"{epoch['windows_per_second']:,.0f} windows/s"
            parts.append(f"{speed}, {epoch['wait_share']:.1%} waiting for data")
        show(epoch, [(f"epoch {epoch['epoch']}", "   ".join(filter(None, parts)))], as_json=False)

    return barstore.train_model(store, out, on_epoch=None if as_json else say, **settings)


def _validation(epoch: Facts) -> str:
    if epoch["ic"] is not None:
        return f"validation IC {epoch['ic']:.3f}, rank IC {epoch['rank_ic']:.3f}"
    return "" if epoch["valid_loss"] is None else f"validation loss {epoch['valid_loss']:.4f}"


def _lines(facts: Facts) -> Iterator[Line]:
    yield "windows", f"{facts['train_windows']:,} train, {facts['valid_windows']:,} valid"
    if facts["stopped_by"] != "epochs":
        flag = facts["stopped_by"].replace("_", "-")
        yield "stopped", f"by --{flag}, at step {facts['history'][-1]['step']:,}"
    if facts["valid_windows"]:
        best = facts["history"][facts["best_epoch"] - 1]
        yield "kept", f"epoch {best['epoch']}, the best: {_validation(best)}"
    if facts["ic"] is None:
        needs = "several instruments a day" if facts["valid_windows"] else "`build --valid-from`"
        yield "note", f"there is no validation IC; that takes {needs}"
    yield "run", facts["run"]
