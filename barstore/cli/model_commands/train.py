"""The `train` command."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Unpack

from typer import Option

import barstore
from barstore.cli.flags import AsJson, Config, StorePath, with_settings
from barstore.cli.summary import Facts, Line, print_lines, show
from barstore.formatting import counted
from barstore.machine import launched_rank
from barstore.options import flag
from barstore.train.artifacts.saved_run import CHECKPOINT, member_folders
from barstore.train.settings.keywords import TrainOptions
from barstore.train.settings.training_options import GROUPS

_RESUME_HELP = """Continue from the last checkpoint in --out, with the settings saved in it. If
there is none, start afresh. Only these may change: --epochs, --max-steps, --patience, --device,
--gpu-memory-fraction, --cache, --compile, --checkpoint-seconds and --tensorboard."""
_OVERWRITE_HELP = "Replace an existing run at --out once the new one is complete."


@with_settings(*GROUPS)
def train(
    store: StorePath,
    out: Annotated[str, Option(metavar="RUN", help="Folder to create for the run.")],
    *,
    config: Config = None,
    resume: Annotated[bool, Option("--resume", help=_RESUME_HELP)] = False,
    overwrite: Annotated[bool, Option("--overwrite", help=_OVERWRITE_HELP)] = False,
    as_json: AsJson = False,
    **settings: Unpack[TrainOptions],
) -> None:
    """Train a model on a store's train split, and save it as a run.

    A run is a folder with the model's weights and all settings that predict needs. After each epoch
    the model is measured on the valid split by its rank IC: the Spearman correlation of scores and
    labels on a date, averaged over dates.

    \b
    Example:
      barstore train store --out run --epochs 20 --patience 3 --target rank
    """
    try:
        facts = barstore.train_model(
            barstore.open(store),
            out,
            config=config,
            resume=resume,
            overwrite=overwrite,
            on_epoch=None if as_json else print_epoch,
            distributed=True,
            **settings,  # these include --model
        )
    except (KeyboardInterrupt, SystemExit):
        has_checkpoint = Path(out, CHECKPOINT).exists() or member_folders(Path(out))
        if has_checkpoint and not launched_rank()[0]:
            print(f"stopped; --resume goes on from the checkpoint in {out}", file=sys.stderr)
        raise
    show(facts, _lines(facts), as_json=as_json)


def print_epoch(epoch: Facts) -> None:
    """Print one line with an epoch's loss, validation result and speed."""
    parts = [f"loss {epoch['loss']:.4f}", _validation_text(epoch)]
    if "seed" in epoch:
        parts.insert(0, f"seed {epoch['seed']}")
    if epoch["windows_per_second"]:
        parts.append(f"{epoch['windows_per_second']:,.0f} windows/s")
        if epoch["wait_share"] is not None:
            parts[-1] += f", {epoch['wait_share']:.1%} waiting for data"
    print_lines([(f"epoch {epoch['epoch']}", "   ".join(filter(None, parts)))])


def _validation_text(epoch: Facts) -> str:
    if epoch["ic"] is not None:
        auc = "" if epoch.get("auc") is None else f", AUC {epoch['auc']:.3f}"
        names = [name for name in epoch if name.startswith("rank_ic_")][1:]
        others = "".join(
            f", {epoch[name]:.3f} at horizon {name.removeprefix('rank_ic_')}"
            for name in names
            if epoch[name] is not None
        )
        return f"validation IC {epoch['ic']:.3f}, rank IC {epoch['rank_ic']:.3f}{others}{auc}"
    return "" if epoch["valid_loss"] is None else f"validation loss {epoch['valid_loss']:.4f}"


def _lines(facts: Facts) -> Iterator[Line]:
    yield "windows", f"{facts['train_windows']:,} train, {facts['valid_windows']:,} valid"
    if left_out := facts.get("without_context"):
        age = counted(facts["settings"]["with_age"], "trading day")
        yield "left out", f"{counted(left_out, 'window')} without a context of the last {age}"
    for run in facts.get("seeds", [facts]):
        seed = f"seed {run['seed']}: " if "seeds" in facts else ""
        if run["stopped_by"] != "epochs":
            step = run["history"][-1]["step"]
            yield "stopped", f"{seed}by {flag(run['stopped_by'])}, at step {step:,}"
        if facts["valid_windows"]:
            best = run["history"][run["best_epoch"] - 1]
            text = f"the weights of the best epoch, {best['epoch']}: {_validation_text(best)}"
            yield "kept", seed + text
    if "seeds" in facts:
        text = f"the mean score of {len(facts['seeds'])} seeds"
        yield "averaged", f"{text}: {_validation_text(facts)}" if facts["valid_windows"] else text
    if facts["ic"] is None:
        needs = "scores and labels that vary" if facts["valid_windows"] else "`build --valid-from`"
        yield "note", f"there is no validation IC; it needs {needs}"
    yield "run", facts["run"]
