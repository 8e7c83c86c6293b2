"""`barstore.train_model`: train a model, or one for each seed, and save it as a run."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, Unpack

import torch
from torch.utils.data import Dataset

from barstore.errors import InputError, SettingsError
from barstore.options import StrPath, merge_options, parsed, path
from barstore.staging import lock_in_place
from barstore.store.reader import Store, as_store
from barstore.train.artifacts.saved_run import SavedRun, member_folders, seed_folder
from barstore.train.dataset.window_dataset import DatasetOrSubset
from barstore.train.models.adapter import Model, model_name
from barstore.train.runtime.devices import within_cpu_quota
from barstore.train.runtime.distributed import Ranks, join_ranks
from barstore.train.scoring.trained_model import TrainedModel
from barstore.train.settings.keywords import TrainOptions
from barstore.train.settings.training_options import GROUPS, TrainSettings
from barstore.train.training.data import TrainingData
from barstore.train.training.loop import Record
from barstore.train.training.run_folder import RunFolder
from barstore.train.training.splits import Splits
from barstore.train.training.train_run import TrainResult, train_in, train_run


def train_model(
    store: Store | StrPath | DatasetOrSubset | tuple[DatasetOrSubset, DatasetOrSubset | None],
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

    In place of a store, give a `WindowDataset` to train on, or a `(train, valid)` pair of them.
    `model` is a name as in --model, a subclass of `nn.Module`, or an instance, which ends up with
    the weights of the best epoch. `loss` may be a function of the outputs and the targets.
    `on_epoch` is called with each epoch's line of metrics.jsonl. With `distributed`, every rank of
    torchrun must call this, and they train together. The other keywords are the flags of
    `barstore train`.
    """
    name = None if model is None else model_name(model)
    given = merge_options(GROUPS, {**settings, "model": name}, config)
    if isinstance(store, Dataset | tuple):
        splits = Splits.of_datasets(store)
        splits.check_for_training()
        opened, given = splits.train.store, splits.with_own_options(given)
    else:
        splits, opened = None, as_store(store)
    out_path = parsed("--out", out, path)
    with join_ranks(distributed) as ranks, ExitStack() as stack:
        ranks.on_rank_zero(lambda: lock_in_place(out_path, stack))
        folder = ranks.on_rank_zero(
            lambda: RunFolder.open(out_path, opened, resume=resume, overwrite=overwrite)
        )
        resolved = _resolve_settings(folder, given, ranks)
        splits = splits or Splits.of_store(opened, resolved)
        if len(set(ranks.gather(splits.digest))) > 1:
            raise InputError(f"the ranks have different stores at {opened.path}; copy one to all")
        if folder.checkpoint and folder.checkpoint.digest not in (None, splits.digest):
            raise InputError(
                f"{out_path} was training on other windows; give the same Datasets and --with "
                "stores as before, or use --overwrite"
            )
        if resolved.data.seeds == 1:
            return train_in(folder, splits, resolved, model, on_epoch, ranks)
        return _train_seeds(folder, splits, resolved, model, on_epoch, ranks)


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


def _train_seeds(
    folder: RunFolder,
    splits: Splits,
    settings: TrainSettings,
    model: Model | None,
    on_epoch: Callable[[Record], None] | None,
    ranks: Ranks,
) -> TrainResult:
    """Train a run for each seed, and publish the run that averages them.

    The summary is the first seed's, but with the validation of the mean score, and with each seed's
    own results under `seeds`.
    """
    if isinstance(model, torch.nn.Module):
        raise SettingsError("each of the seeds needs a new model; give its class, not an instance")

    def after_epoch(seed: int, record: Record) -> None:
        ranks.on_rank_zero(folder.mark_unfinished)
        if on_epoch:
            on_epoch(record | {"seed": seed})

    def read_models() -> list[SavedRun]:
        return [SavedRun.read(folder.out / seed_folder(seed)) for seed in runs]

    ranks.on_rank_zero(folder.clear)
    runs: dict[int, TrainResult] = {}
    try:
        for each in settings.per_seed():
            seed = each.data.seed
            out, report = folder.working / seed_folder(seed), partial(after_epoch, seed)
            runs[seed] = train_run(*splits, out, each, model, report, ranks)
    except Exception:
        if ranks.is_rank_zero and not member_folders(folder.working):  # no step was saved
            folder.discard_if_new()
        raise
    ranks.on_rank_zero(lambda: folder.publish_seeds([*map(seed_folder, runs)]))
    result = TrainResult(runs[settings.data.seed], run=str(folder.out.absolute()))
    if splits.valid is not None:
        device, saved = ranks.device(settings.loop.device), ranks.on_rank_zero(read_models)
        padded = splits.valid.store.settings.layout.padded
        models = TrainedModel.load_all(saved, model or settings.model.model, device, padded)
        with within_cpu_quota():
            result |= TrainingData(splits, settings, device, ranks).validate(*models)
    keys = ("history", "best_epoch", "stopped_by", "ic", "rank_ic")
    result["seeds"] = [{"seed": seed} | {key: runs[seed][key] for key in keys} for seed in runs]
    return result
