from pathlib import Path
from typing import Annotated, Any

import typer

import barstore
from barstore.cli.options import AsJson, StorePath, with_settings
from barstore.cli.summary import Facts, epoch_line, show
from barstore.settings import parsed, path
from barstore.train.settings import TrainSpec


@with_settings(TrainSpec)
def train(
    store: StorePath,
    out: Annotated[str, typer.Option(metavar="RUN", help="The folder to make.")],
    *,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a run, once the new one is whole.")
    ] = False,
    as_json: AsJson = False,
    **settings: Any,
) -> None:
    """Train a small Transformer on a store.

    \b
    Example:
      barstore train store --out run --epochs 3
    """
    spec, opened = TrainSpec.pick(settings), barstore.open(store)
    facts = train_aloud(opened, parsed("--out", out, path), spec, overwrite, as_json)
    lines = [("windows", f"{facts['train_windows']:,} train, {facts['valid_windows']:,} valid")]
    if facts["ic"] is None:
        needs = "several instruments a day" if facts["valid_windows"] else "`build --valid-from`"
        lines.append(("note", f"there is no validation IC; that takes {needs}"))
    show(facts, [*lines, ("run", facts["run"])], as_json=as_json)


def train_aloud(
    store: "barstore.Store", out: Path, spec: TrainSpec, overwrite: bool, as_json: bool
) -> Facts:
    from barstore.train.trainer import train_model

    def say(epoch: Facts) -> None:
        if not as_json:
            show(epoch, [epoch_line(epoch)], as_json=False)

    training = train_model(store, out, spec, overwrite=overwrite, on_epoch=say)
    last = training["history"][-1]
    return {"run": str(out.absolute()), **training, "ic": last["ic"], "rank_ic": last["rank_ic"]}
