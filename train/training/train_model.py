"""barstore.train_model: a store to a run."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from typing import Any

import numpy as np
import safetensors.torch
import torch

from barstore import __version__
from barstore.errors import BarstoreError, BarstoreWarning, InputError
from barstore.options import StrPath, gather, parsed, path
from barstore.store.reader import Store, as_store
from barstore.train.models.adapter import Model, Network, model_name
from barstore.train.runtime.devices import memory_advice
from barstore.train.runtime.distributed import Ranks, joined
from barstore.train.settings.training_options import GROUPS, TrainSettings
from barstore.train.training.data import TrainingData
from barstore.train.training.loop import Loop, Record
from barstore.train.training.metrics_log import tensorboard_writer
from barstore.train.training.run_folder import RunFolder
from barstore.train.training.step import TrainStep


class Trained(dict[str, Any]):
    """What `barstore train --json` prints. It also serves as the run's path."""

    def __fspath__(self) -> str:
        return str(self["run"])


def train_model(
    store: Store | StrPath,
    out: StrPath,
    *,
    model: Model | None = None,
    config: StrPath | None = None,
    resume: bool = False,
    overwrite: bool = False,
    on_epoch: Callable[[Record], None] | None = None,
    distributed: bool = False,
    **settings: Any,
) -> Trained:
    """Train on a store, and write the run to the folder `out`.

    The keywords are the flags of `barstore train`. `model` may also be an `nn.Module`, which is
    left with the best weights, or its class. `on_epoch` gets each epoch's line of metrics.jsonl.
    With `distributed`, all the ranks of torchrun call this, and train together.
    """
    given = gather(
        GROUPS, settings | {"model": None if model is None else model_name(model)}, config
    )
    opened, target = as_store(store), parsed("--out", out, path)
    with joined(distributed) as ranks:
        if len(set(ranks.gather(opened.fingerprint))) > 1:
            raise InputError(f"the ranks have different stores at {opened.path}; copy one to all")
        folder = ranks.on_rank_zero(
            lambda: RunFolder(target, opened, resume=resume, overwrite=overwrite)
        )
        return _train(opened, folder, model, given, on_epoch or (lambda record: None), ranks)


def _train(
    store: Store,
    folder: RunFolder,
    model: Model | None,
    given: dict[str, Any],
    on_epoch: Callable[[Record], None],
    ranks: Ranks,
) -> Trained:
    if saved := folder.checkpoint:
        limit = saved.settings["max_steps"]
        is_spent = limit and limit <= saved.progress.step
        is_spent = is_spent and ranks.on_rank_zero(lambda: folder.was_published(saved))
        recipe = TrainSettings.resumed(
            saved.settings | ({"max_steps": None} if is_spent else {}), given
        )
    else:
        recipe = TrainSettings.of(given)
    device = _device(recipe, ranks)
    if recipe.loop.tensorboard:
        tensorboard_writer()
    advice = "lower --batch-size and raise --accumulate to match, or use --precision bf16"
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(recipe.data.seed)
        with memory_advice(advice):
            lessons, record = TrainingData(store, recipe, device, ranks), recipe.model.to_manifest()
            model = recipe.model.model if model is None else model
            network = Network(model, record["settings"], store.manifest.settings)
            network.prepare(device, padded=store.manifest.layout.padded)
            if not ranks.is_rank_zero:  # the same first weights, and then dropout of its own
                torch.manual_seed(recipe.data.seed + ranks.rank)
            learner = TrainStep(
                network, recipe.step, device, compile=recipe.loop.compile, ranks=ranks
            )
            loop = Loop(folder.working, recipe, lessons, learner, saved)
        with (
            _keeping_checkpoint(folder, loop) if ranks.is_rank_zero else nullcontext(),
            memory_advice(advice),
        ):
            stopped_by = loop.run(on_epoch)
    training = {
        "settings": recipe.to_json() | {"device": str(device)},
        "train_windows": lessons.train_windows,
        "valid_windows": lessons.valid_windows,
        "ranks": ranks.size,
        "history": loop.progress.history,
        "best_epoch": loop.progress.best_epoch,
        "stopped_by": stopped_by,
    }
    body = {
        "versions": {
            "barstore": __version__,
            "torch": str(torch.__version__),
            "numpy": np.__version__,
        },
        "model": record,
        "target": asdict(lessons.target),
        "store": {key: getattr(store.manifest, key) for key in ("fingerprint", "settings", "stats")}
        | {"bar_seconds": store.manifest.report["bar_seconds"]},
        "training": training,
    }
    weights = {"best": loop.best, "last": network.weights()}
    files = {which: safetensors.torch.save(own) for which, own in weights.items()}
    ranks.on_rank_zero(lambda: folder.publish(body, files))
    network.load(loop.best)
    best = loop.progress.history[loop.progress.best_epoch - 1]
    return Trained(
        run=str(folder.out.absolute()), **training, ic=best["ic"], rank_ic=best["rank_ic"]
    )


@contextmanager
def _keeping_checkpoint(folder: RunFolder, loop: Loop) -> Iterator[None]:
    """After a failure, unless it holds no step yet."""
    try:
        yield
    except Exception as error:
        if (not loop.saved_step and folder.discard_if_new()) or not isinstance(
            error, BarstoreError
        ):
            raise
        raise type(error)(
            f"{error} (the checkpoint of step {loop.saved_step:,} in {folder.working} is intact: "
            "--resume goes on with its settings, and --overwrite starts again with others)"
        ) from error.__cause__


def _device(recipe: TrainSettings, ranks: Ranks) -> torch.device:
    device, fraction = ranks.device(recipe.loop.device), recipe.loop.gpu_memory_fraction
    if fraction and device.type == "cuda":
        torch.cuda.set_per_process_memory_fraction(fraction, device)
    elif fraction:
        warnings.warn(
            f"--gpu-memory-fraction does nothing on {device}", BarstoreWarning, stacklevel=3
        )
    return device
