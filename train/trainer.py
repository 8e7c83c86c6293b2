"""barstore.train_model: a store to a run."""

import shutil
import warnings
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from barstore import __version__
from barstore.errors import BarstoreError, BarstoreWarning, InputError, SettingsError
from barstore.publish import MANIFEST, remove_drafts, writing
from barstore.settings import StrPath, gather, parsed, path
from barstore.store.reader import Store
from barstore.train.checkpoint import Checkpoint
from barstore.train.devices import choose_device, memory_advice
from barstore.train.journal import tensorboard_writer
from barstore.train.learner import Learner
from barstore.train.lessons import Lessons
from barstore.train.loop import Loop, Record
from barstore.train.network import Model, Network, model_name
from barstore.train.recipe import GROUPS, Recipe
from barstore.train.run_files import CHECKPOINT, RUN, write_run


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
    folder: Path = parsed("--out", out, path)
    store = store if isinstance(store, Store) else Store(store)
    if checkpoint := _checkpoint_to_resume(folder, store, resume, overwrite):
        recipe = Recipe.resumed(checkpoint.settings, given, checkpoint.progress.step)
    else:
        recipe = Recipe.of(given)
    device = _device(recipe)
    if recipe.loop.tensorboard:
        tensorboard_writer()
    advice = "lower --batch-size and raise --accumulate to match, or use --precision bf16"
    is_new, loop = not folder.exists(), None
    try:
        with (
            torch.random.fork_rng([device] if device.type == "cuda" else []),
            memory_advice(advice),
        ):
            torch.manual_seed(recipe.data.seed)
            lessons, record = Lessons(store, recipe, device), recipe.model.to_manifest()
            model = recipe.model.model if model is None else model
            network = Network(model, record["settings"], store.manifest.settings)
            network.prepare(device, padded=store.manifest.layout.padded)
            learner = Learner(network, recipe.step, device, compile=recipe.loop.compile)
            loop = Loop(folder, recipe, lessons, learner, checkpoint)
            remove_drafts(folder)
            stopped_by = loop.run(on_epoch or (lambda record: None))
    except Exception as error:
        if loop is not None and not loop.saved_step and is_new:
            shutil.rmtree(folder, ignore_errors=True)
        elif loop is not None and isinstance(error, BarstoreError):
            kept = f"the checkpoint of step {loop.saved_step:,} in {folder} is intact"
            raise type(error)(f"{error} ({kept})") from None
        raise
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
        "store": {
            key: getattr(store.manifest, key) for key in ("fingerprint", "settings", "stats")
        },
        "training": training,
    }
    weights = {"best": loop.best, "last": network.weights()}
    write_run(folder, body, {which: safetensors.torch.save(own) for which, own in weights.items()})
    network.load(loop.best)
    best = loop.progress.history[loop.progress.best_epoch - 1]
    return Trained(run=str(folder.absolute()), **training, ic=best["ic"], rank_ic=best["rank_ic"])


def _checkpoint_to_resume(
    folder: Path, store: Store, resume: bool, overwrite: bool
) -> Checkpoint | None:
    if resume and overwrite:
        raise SettingsError("--resume goes on and --overwrite starts again; give only one")
    unfinished = (folder / CHECKPOINT).exists() and not (folder / MANIFEST).exists()
    if unfinished and not (resume or overwrite):
        raise SettingsError(f"{folder} holds an unfinished run; add --resume, or --overwrite")
    if resume and (folder / CHECKPOINT).exists():
        checkpoint = Checkpoint.read(folder)
        if checkpoint.fingerprint != store.fingerprint:
            raise InputError(
                f"{folder} was training on a store with the fingerprint {checkpoint.fingerprint}, "
                f"and {store.path} has {store.fingerprint}; give that store, or use --overwrite"
            )
        return checkpoint
    with writing(folder):
        RUN.check_destination(folder, overwrite=overwrite or resume)
    if resume and (folder / MANIFEST).exists():
        raise InputError(f"{folder} has no {CHECKPOINT} to go on from; use --overwrite instead")
    if resume:  # a job that is restarted can always say --resume
        message = f"{folder} has no checkpoint, so training starts from the beginning"
        warnings.warn(message, BarstoreWarning, stacklevel=3)
    return None


def _device(recipe: Recipe) -> torch.device:
    device, fraction = choose_device(recipe.loop.device), recipe.loop.gpu_memory_fraction
    if fraction and device.type == "cuda":
        torch.cuda.set_per_process_memory_fraction(fraction, device)
    elif fraction:
        warnings.warn(
            f"--gpu-memory-fraction does nothing on {device}", BarstoreWarning, stacklevel=3
        )
    return device
