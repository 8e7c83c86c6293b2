"""`barstore.train_model`: train a model on a store, and save it as a run."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict
from typing import Any, Unpack

import numpy as np
import safetensors.torch
import torch

from barstore import __version__
from barstore.errors import BarstoreError, BarstoreWarning, InputError
from barstore.options import StrPath, merge_options, parsed, path
from barstore.staging import lock_in_place
from barstore.store.format.schema import BarRecord
from barstore.store.reader import Store, as_store
from barstore.train.models.adapter import Model, Network, model_name
from barstore.train.runtime.devices import explain_out_of_memory
from barstore.train.runtime.distributed import Ranks, join_ranks
from barstore.train.settings.keywords import TrainOptions
from barstore.train.settings.training_options import GROUPS, TrainSettings
from barstore.train.training.data import TrainingData
from barstore.train.training.loop import Record, TrainingLoop
from barstore.train.training.metrics_log import import_summary_writer
from barstore.train.training.run_folder import RunFolder
from barstore.train.training.step import TrainStep

_MEMORY_ADVICE = "lower --batch-size and raise --accumulate to match, or use --precision bf16"


class TrainResult(dict[str, Any]):
    """The dict that `barstore train --json` prints. It can also be used as the run's path."""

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
    **settings: Unpack[TrainOptions],
) -> TrainResult:
    """Train a model on a store, write the run to the folder `out`, and return a summary.

    `model` is a name as in --model, a subclass of `nn.Module`, or an instance, which ends up with
    the weights of the best epoch. `on_epoch` is called with each epoch's line of metrics.jsonl.
    With `distributed`, every rank of torchrun must call this, and they train together. The other
    keywords are the flags of `barstore train`.
    """
    name = None if model is None else model_name(model)
    given = merge_options(GROUPS, {**settings, "model": name}, config)
    store, out_path = as_store(store), parsed("--out", out, path)
    with join_ranks(distributed) as ranks, ExitStack() as stack:
        if len(set(ranks.gather(store.fingerprint))) > 1:
            raise InputError(f"the ranks have different stores at {store.path}; copy one to all")
        ranks.on_rank_zero(lambda: lock_in_place(out_path, stack))
        folder = ranks.on_rank_zero(
            lambda: RunFolder(out_path, store, resume=resume, overwrite=overwrite)
        )
        return _train(
            store, folder, model, _resolve_settings(folder, given, ranks), on_epoch, ranks
        )


def _resolve_settings(folder: RunFolder, given: dict[str, Any], ranks: Ranks) -> TrainSettings:
    """Return the `given` settings, completed from the checkpoint when resuming.

    A saved --max-steps no longer applies if the run has finished at that step.
    """
    if folder.checkpoint is None:
        return TrainSettings.of(given)
    saved, step = folder.checkpoint.settings, folder.checkpoint.progress.step
    reached_limit = saved["max_steps"] and saved["max_steps"] <= step
    if reached_limit and ranks.on_rank_zero(lambda: folder.finished_at(step)):
        saved = saved | {"max_steps": None}
    return TrainSettings.resumed(saved, given)


def _train(
    store: Store,
    folder: RunFolder,
    model: Model | None,
    settings: TrainSettings,
    on_epoch: Callable[[Record], None] | None,
    ranks: Ranks,
) -> TrainResult:
    """Set up the data and the model, run the loop, and publish the run."""
    device, model_record = _choose_device(settings, ranks), settings.model.to_manifest()
    if settings.loop.tensorboard:
        import_summary_writer()  # if it is missing, fail before any file is written
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(settings.data.seed)
        with explain_out_of_memory(_MEMORY_ADVICE):
            data = TrainingData(store, settings, device, ranks)
            model = settings.model.model if model is None else model
            network = Network(model, model_record["settings"], store.settings)
            network.prepare(device, padded=store.settings.layout.padded)
            if not ranks.is_rank_zero:  # all ranks start from equal weights, but dropout differs
                torch.manual_seed(settings.data.seed + ranks.rank)
            trainer = TrainStep(
                network, settings.step, device, compile=settings.loop.compile, ranks=ranks
            )
            loop = TrainingLoop(folder.working, settings, data, trainer, folder.checkpoint)
        on_failure = _handle_failure(folder, loop) if ranks.is_rank_zero else nullcontext()
        with on_failure, explain_out_of_memory(_MEMORY_ADVICE):
            stopped_by = loop.run(on_epoch)
    training = {
        "settings": settings.to_json() | {"device": str(device)},
        "train_windows": data.train_windows,
        "valid_windows": data.valid_windows,
        **data.last_days,
        "ranks": ranks.size,
        "history": loop.progress.history,
        "best_epoch": loop.progress.best_epoch,
        "stopped_by": stopped_by,
    }
    versions = {"barstore": __version__, "torch": str(torch.__version__), "numpy": np.__version__}
    trained_on = {key: getattr(store.manifest, key) for key in ("fingerprint", "settings", "stats")}
    reported = ("bar_seconds", "market_time", *BarRecord.__struct_fields__)
    trained_on |= {key: store.manifest.report.get(key) for key in reported}
    manifest = {
        "versions": versions,
        "model": model_record,
        "target": asdict(data.target),
        "store": trained_on,
        "training": training,
    }
    weights = {"best": loop.best_weights, "last": network.weights()}
    files = {which: safetensors.torch.save(tensors) for which, tensors in weights.items()}
    ranks.on_rank_zero(lambda: folder.publish(manifest, files))
    network.load_weights(loop.best_weights)
    best, run = loop.progress.history[loop.progress.best_epoch - 1], str(folder.out.absolute())
    return TrainResult(run=run, **training, ic=best["ic"], rank_ic=best["rank_ic"])


@contextmanager
def _handle_failure(folder: RunFolder, loop: TrainingLoop) -> Iterator[None]:
    """If training fails, remove a new folder that has no saved step, or say how to resume."""
    try:
        yield
    except Exception as error:
        was_discarded = not loop.saved_step and folder.discard_if_new()
        if was_discarded or not isinstance(error, BarstoreError):
            raise
        raise type(error)(
            f"{error} (the checkpoint of step {loop.saved_step:,} in {folder.working} is intact: "
            "--resume continues with its settings, and --overwrite starts again with new ones)"
        ) from error.__cause__


def _choose_device(settings: TrainSettings, ranks: Ranks) -> torch.device:
    """Return this rank's device, after applying --gpu-memory-fraction to it."""
    device, fraction = ranks.device(settings.loop.device), settings.loop.gpu_memory_fraction
    if fraction and device.type == "cuda":
        torch.cuda.set_per_process_memory_fraction(fraction, device)
    elif fraction:
        message = f"--gpu-memory-fraction does nothing on {device}"
        warnings.warn(message, BarstoreWarning, stacklevel=3)
    return device
