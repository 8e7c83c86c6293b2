"""barstore.train_model: a store to a run."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import numpy as np
import safetensors.torch
import torch

from barstore import __version__
from barstore.errors import BarstoreError, BarstoreWarning
from barstore.settings import StrPath, gather, parsed, path
from barstore.store.reader import Store, as_store
from barstore.train.devices import choose_device, memory_advice
from barstore.train.journal import tensorboard_writer
from barstore.train.learner import Learner
from barstore.train.lessons import Lessons
from barstore.train.loop import Loop, Record
from barstore.train.network import Model, Network, model_name
from barstore.train.recipe import GROUPS, Recipe
from barstore.train.run_folder import RunFolder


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
    **settings: Any,
) -> Trained:
    """Train on a store, and write the run to the folder `out`.

    The keywords are the flags of `barstore train`. `model` may also be an `nn.Module`, which is
    left with the best weights, or its class. `on_epoch` gets each epoch's line of metrics.jsonl.
    """
    given = gather(
        GROUPS, settings | {"model": None if model is None else model_name(model)}, config
    )
    store = as_store(store)
    folder = RunFolder(parsed("--out", out, path), store, resume=resume, overwrite=overwrite)
    if saved := folder.checkpoint:
        limit = saved.settings["max_steps"]
        is_spent = limit and limit <= saved.progress.step and folder.was_published(saved)
        recipe = Recipe.resumed(saved.settings | ({"max_steps": None} if is_spent else {}), given)
    else:
        recipe = Recipe.of(given)
    device = _device(recipe)
    if recipe.loop.tensorboard:
        tensorboard_writer()
    advice = "lower --batch-size and raise --accumulate to match, or use --precision bf16"
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(recipe.data.seed)
        with memory_advice(advice):
            lessons, record = Lessons(store, recipe, device), recipe.model.to_manifest()
            model = recipe.model.model if model is None else model
            network = Network(model, record["settings"], store.manifest.settings)
            network.prepare(device, padded=store.manifest.layout.padded)
            learner = Learner(network, recipe.step, device, compile=recipe.loop.compile)
            loop = Loop(folder.working, recipe, lessons, learner, saved)
        with _keeping_checkpoint(folder, loop), memory_advice(advice):
            stopped_by = loop.run(on_epoch or (lambda record: None))
    training = {
        "settings": recipe.to_json() | {"device": str(device)},
        "train_windows": lessons.train_windows,
        "valid_windows": lessons.valid_windows,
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
    folder.publish(body, {which: safetensors.torch.save(own) for which, own in weights.items()})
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


def _device(recipe: Recipe) -> torch.device:
    device, fraction = choose_device(recipe.loop.device), recipe.loop.gpu_memory_fraction
    if fraction and device.type == "cuda":
        torch.cuda.set_per_process_memory_fraction(fraction, device)
    elif fraction:
        warnings.warn(
            f"--gpu-memory-fraction does nothing on {device}", BarstoreWarning, stacklevel=3
        )
    return device
