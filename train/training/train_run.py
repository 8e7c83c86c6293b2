"""Train one model with one seed on given Datasets, and save it as a run."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from msgspec import structs

from barstore import __version__
from barstore.errors import BarstoreError, BarstoreWarning, SettingsError
from barstore.formatting import listed
from barstore.train.artifacts.saved_run import CHECKPOINT
from barstore.train.dataset.targets import Target
from barstore.train.dataset.window_dataset import WindowDataset
from barstore.train.models.adapter import Model, Network
from barstore.train.runtime.devices import explain_out_of_memory, within_cpu_quota
from barstore.train.runtime.distributed import SINGLE_RANK, Ranks
from barstore.train.scoring.run_inputs import record_inputs
from barstore.train.settings.model_options import FITTED
from barstore.train.settings.training_options import TrainSettings
from barstore.train.training.checkpoint import Checkpoint
from barstore.train.training.data import TrainingData
from barstore.train.training.fitting import FittingLoop
from barstore.train.training.loop import Record, TrainingLoop
from barstore.train.training.metrics_log import import_summary_writer
from barstore.train.training.run_folder import RunFolder
from barstore.train.training.splits import Splits
from barstore.train.training.step import TrainStep

_MEMORY_ADVICE = "lower --batch-size and raise --accumulate to match, or use --precision bf16"

Loop = TrainingLoop | FittingLoop


class TrainResult(dict[str, Any]):
    """The dict that `barstore train --json` prints. It can also be used as the run's path."""

    def __fspath__(self) -> str:
        return str(self["run"])


def train_run(
    train: WindowDataset,
    valid: WindowDataset | None,
    out: Path,
    settings: TrainSettings,
    model: Model | None = None,
    on_epoch: Callable[[Record], None] | None = None,
    ranks: Ranks = SINGLE_RANK,
) -> TrainResult:
    """Train the settings' seed into `out`, a subfolder of a run that the caller has locked.

    A checkpoint there is resumed if it has the same data and settings. Otherwise training starts
    again. The Datasets are labelled and in the store's order, and are left unchanged.
    """
    splits = Splits(train, valid)

    def open_folder() -> RunFolder:
        saved = Checkpoint.read(out) if (out / CHECKPOINT).exists() else None
        fits = (
            saved and saved.digest == splits.digest and not settings.changes_since(saved.settings)
        )
        return RunFolder(out, out, saved if fits else None, is_member=True)

    return train_in(ranks.on_rank_zero(open_folder), splits, settings, model, on_epoch, ranks)


def train_in(
    folder: RunFolder,
    splits: Splits,
    settings: TrainSettings,
    model: Model | None,
    on_epoch: Callable[[Record], None] | None,
    ranks: Ranks,
) -> TrainResult:
    """Set up the data and the model, run the loop, and publish the run."""
    device, model_record = _choose_device(settings, ranks), settings.model.to_manifest()
    _check_before_writing(settings, ranks)
    model = settings.model.model if model is None else model
    with within_cpu_quota(), torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(settings.data.seed)
        with explain_out_of_memory(_MEMORY_ADVICE):
            data = TrainingData(splits, settings, device, ranks)
            network = network_for(splits.train, model, model_record["settings"], device)
            if not ranks.is_rank_zero:  # all ranks start from equal weights, but dropout differs
                torch.manual_seed(settings.data.seed + ranks.rank)
            loop = _make_loop(folder, settings, data, network, ranks)
        on_failure = _handle_failure(folder, loop) if ranks.is_rank_zero else nullcontext()
        with on_failure, explain_out_of_memory(_MEMORY_ADVICE):
            stopped_by = loop.run(on_epoch)
    training = {
        "settings": settings.to_json() | {"device": str(device)},
        **splits.summary(),
        "ranks": ranks.size,
        "history": loop.progress.history,
        "best_epoch": loop.progress.best_epoch,
        "stopped_by": stopped_by,
    }
    manifest = run_manifest(splits.train, model_record, data.train.targets, training)
    weights = {"best": loop.best_weights, "last": network.weights()}
    files = {which: safetensors.torch.save(tensors) for which, tensors in weights.items()}
    text = loop.best_weights["text"].numpy().tobytes() if network.name == "lightgbm" else b""
    ranks.on_rank_zero(lambda: folder.publish(manifest, files, text))
    network.load_weights(loop.best_weights)
    best, run = loop.progress.history[loop.progress.best_epoch - 1], str(folder.out.absolute())
    figures = {name: best[name] for name in best if name.startswith(("ic", "rank_ic", "auc"))}
    return TrainResult(run=run, **training, **figures)


def network_for(
    dataset: WindowDataset, model: Model, keywords: dict[str, Any], device: torch.device
) -> Network:
    """Return the model on `device`, after checking that it takes the samples of `dataset`."""
    store = dataset.store
    settings = structs.replace(store.settings, features=dataset.features, lookback=dataset.lookback)
    contexts = {name: each.store.settings for name, each in dataset.contexts.items()}
    network = Network(model, keywords, settings, contexts, len(dataset.horizons))
    network.prepare(device, padded=store.settings.layout.padded)
    return network


def run_manifest(
    dataset: WindowDataset, model: dict[str, Any], targets: list[Target], training: dict[str, Any]
) -> dict[str, Any]:
    """Return the manifest of a run that was trained on `dataset`, without its checksums."""
    versions = {"barstore": __version__, "torch": str(torch.__version__), "numpy": np.__version__}
    target = [*map(asdict, targets)] if len(targets) > 1 else asdict(targets[0])
    inputs = record_inputs(dataset)
    return {"versions": versions, "model": model, "target": target, **inputs, "training": training}


def _check_before_writing(settings: TrainSettings, ranks: Ranks) -> None:
    name = settings.model.model
    if settings.loop.tensorboard:
        import_summary_writer()
    if name in FITTED and ranks.size > 1:
        raise SettingsError(f"{name} is fitted by one process; start it without torchrun")
    if unused := settings.unused_flags:
        message = f"{name} takes no optimiser steps, so it does not use {listed(unused)}"
        warnings.warn(message, BarstoreWarning, stacklevel=4)


def _make_loop(
    folder: RunFolder, settings: TrainSettings, data: TrainingData, network: Network, ranks: Ranks
) -> Loop:
    if network.name in FITTED:
        return FittingLoop(folder.working, settings, data, network, folder.checkpoint)
    trainer = TrainStep(
        network,
        settings.step,
        network.device,
        compile=settings.loop.compile,
        largest_batch=data.largest_batch,
        ranks=ranks,
    )
    return TrainingLoop(folder.working, settings, data, trainer, folder.checkpoint)


@contextmanager
def _handle_failure(folder: RunFolder, loop: Loop) -> Iterator[None]:
    """If training fails, remove a new folder that has no saved step, or say how to resume."""
    try:
        yield
    except Exception as error:
        was_discarded = not loop.saved_step and folder.discard_if_new()
        if was_discarded or not isinstance(error, BarstoreError):
            raise
        advice = (
            ": --resume continues with its settings, and --overwrite starts again with new ones"
        )
        raise type(error)(
            f"{error} (the checkpoint of step {loop.saved_step:,} in {folder.working} is intact"
            f"{'' if folder.is_member else advice})"
        ) from error.__cause__


def _choose_device(settings: TrainSettings, ranks: Ranks) -> torch.device:
    """Return this rank's device, after applying --gpu-memory-fraction to it."""
    device, fraction = ranks.device(settings.loop.device), settings.loop.gpu_memory_fraction
    if fraction and device.type == "cuda":
        torch.cuda.set_per_process_memory_fraction(fraction, device)
    elif fraction:
        message = f"--gpu-memory-fraction does nothing on {device}"
        warnings.warn(message, BarstoreWarning, stacklevel=4)
    return device
