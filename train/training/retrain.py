"""`barstore.train_walk_forward`: retrain as time passes, and score each period out of sample."""

import copy
import datetime as dt
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from torch import nn

from barstore.atomic_write import MANIFEST
from barstore.errors import BarstoreWarning, InputError, SettingsError
from barstore.machine import launched_rank
from barstore.options import StrPath, merge_options, parsed, path
from barstore.staging import lock_in_place
from barstore.store.reader import Store, as_store
from barstore.store.time.clock import day_text
from barstore.train.artifacts.saved_run import WALK_SETTINGS, SavedRun, seed_folder
from barstore.train.artifacts.score_file import read_provenance
from barstore.train.dataset.window_dataset import WindowDataset
from barstore.train.models.adapter import Model, model_name
from barstore.train.scoring.run_inputs import check_stores
from barstore.train.scoring.store_input import contexts_behind
from barstore.train.settings.retrain_options import RetrainSpec, WalkForwardOptions, WorkerSpec
from barstore.train.settings.training_options import GROUPS, TrainSettings
from barstore.train.training.retraining.folder import WalkFolder
from barstore.train.training.retraining.periods import (
    Datasets,
    check_statistics,
    period_datasets,
    period_starts,
)
from barstore.train.training.retraining.summary import summarise
from barstore.train.training.train_run import TrainResult, train_run

_MAY_CHANGE = ("device", "gpu_memory_fraction", "cache", "compile", "checkpoint_seconds")
"""With --tensorboard, the options that may differ when a walk-forward is continued."""
_ONE_AT_A_TIME = threading.Lock()
"""The threads of a Dask worker share torch's random generator, so they must not train together."""

Record = dict[str, Any]
_Outcome = tuple[Record, list[Warning]]
"""What `on_model` is told about a trained model, and the warnings of its training."""
_Pending = dict[dt.date, list[TrainSettings]]
"""For each period's first day, the settings of the seeds that have yet to be trained."""


def train_walk_forward(
    store: Store | StrPath,
    out: StrPath,
    *,
    model: Model | None = None,
    config: StrPath | None = None,
    overwrite: bool = False,
    on_model: Callable[[Record], None] | None = None,
    client: Any = None,
    **settings: Unpack[WalkForwardOptions],
) -> TrainResult:
    """Train new models for each period from the day `first` on, and score the period with them.

    The models and scores.parquet go in the folder `out`. The same call continues after a kill or
    an append. `model` is as in `train_model`, but an instance is copied for each period and seed.
    `on_model` is called with a dict after each model is trained. With a Dask `client`, its workers
    train. The other keywords are the flags of `barstore walk-forward`, and the result is what it
    prints with --json.
    """
    named = {"model": None if model is None else model_name(model)}
    given = merge_options((RetrainSpec, WorkerSpec, *GROUPS), {**settings, **named}, config)
    spec, training = RetrainSpec.pick(given), TrainSettings.of(given)
    if launched_rank()[1] > 1:
        raise SettingsError("walk-forward does not run under torchrun; use --scheduler instead")
    if training.loop.patience and not spec.valid_days:
        raise SettingsError("--patience needs days to validate on; add --valid-days")
    if scheduler := client or given.get("scheduler"):
        from barstore.pipeline.settings.build_options import ClusterSpec

        scheduler = ClusterSpec(scheduler=scheduler).scheduler
    job = _Job(as_store(store), parsed("--out", out, path).absolute(), spec, training, model)
    windows = job.windows()
    contexts = {name: context.store for name, context in windows.contexts.items()}
    for each in (job.store, *contexts.values()):
        check_statistics(each, spec.first)
    with ExitStack() as stack:
        lock_in_place(job.out, stack)
        folder = WalkFolder(job.out)
        starts = _open(folder, job, windows, overwrite=overwrite)
        seeds = training.per_seed()
        pending = {
            start: [each for each in seeds if not (job.folder(start, each) / MANIFEST).exists()]
            for start in starts
        }
        total = sum(map(len, pending.values()))
        if scheduler and total:
            outcomes = _train_on_dask(job, pending, scheduler, contexts)
        else:
            outcomes = _train_here(job, pending, windows)
        issued = set[str]()
        for done, (record, messages) in enumerate(outcomes, 1):
            for message in (message for message in messages if str(message) not in issued):
                issued.add(str(message))
                warnings.warn(message, stacklevel=2)
            if on_model:
                on_model(record | {"done": done, "total": total})
        folder.publish(starts, [seed_folder(each.data.seed) for each in seeds])
        options = {"batch_size": training.data.batch_size, "device": training.loop.device}
        is_own = training.model.to_manifest()["kind"] == "custom"
        own_model = (job.new_model() or training.model.model) if is_own else None
        added = folder.add_scores(job.store, own_model, options | {"context": contexts or None})
        summary = summarise(job.out, folder.scores, job.store, windows.horizons[0])
    return TrainResult(run=str(job.out), **summary, trained=total, new_scores=added)


@dataclass(frozen=True)
class _Job:
    """What is needed to train any model of a walk-forward. It is sent to Dask workers."""

    store: Store
    out: Path
    spec: RetrainSpec
    settings: TrainSettings
    model: Model | None

    def windows(self) -> WindowDataset:
        return WindowDataset(self.store, "all", **self.settings.dataset_options())

    def folder(self, start: dt.date, settings: TrainSettings) -> Path:
        return self.out / str(start) / seed_folder(settings.data.seed)

    def new_model(self) -> Model | None:
        """Return the model, with no trace of another period's training."""
        return copy.deepcopy(self.model) if isinstance(self.model, nn.Module) else self.model

    def train(
        self, start: dt.date, settings: TrainSettings, datasets: Datasets | None = None
    ) -> _Outcome:
        """Train one seed of one period. Without `datasets`, they are made from the store."""
        folder = self.folder(start, settings)
        with _ONE_AT_A_TIME, warnings.catch_warnings(record=True) as caught, ExitStack() as stack:
            warnings.simplefilter("always", BarstoreWarning)
            lock_in_place(folder, stack)  # a worker of a killed command may still be training
            train, valid = datasets or period_datasets(self.windows(), self.spec, start)
            result = train_run(train, valid, folder, settings, model=self.new_model())
        counts = {key: result[key] for key in ("train_windows", "valid_windows")}
        best = result["history"][result["best_epoch"] - 1]
        record = {"first_day": str(start), "seed": settings.data.seed, **counts, **best}
        return record, [each.category(str(each.message)) for each in caught]


def _open(folder: WalkFolder, job: _Job, windows: WindowDataset, overwrite: bool) -> list[dt.date]:
    """Check that the folder's models may be kept, or start it anew. Return the periods."""
    record = job.spec.to_json() | job.settings.to_json()
    record["model"] = record["model"].rpartition(":")[2]  # a class may be imported by another path
    record["horizon"] = record["horizon"] or job.store.horizons[0]
    record |= {name: getattr(job.store.settings, name) for name in ("label", "at", "every")}
    record["with"] = sorted(record.pop("context") or ())
    record = {name: record[name] for name in record if name not in (*_MAY_CHANGE, "tensorboard")}
    finished, difference = folder.finished(), folder.difference(record)
    if finished and not overwrite:
        if difference:
            raise SettingsError(
                f"{job.out} {difference}; make them agree to continue, or start again with "
                "--overwrite"
            )
        advice = "give the store that it was trained on, or start again with --overwrite"
        contexts = {name: context.store for name, context in windows.contexts.items()}
        check_stores(job.store, contexts, SavedRun.read(finished[-1]), advice)
        _check_contexts_keep_up(folder, windows)
        return period_starts(job.store, job.spec, folder.published_starts())
    starts = period_starts(job.store, job.spec, [])
    if overwrite or difference:
        period_datasets(windows, job.spec, starts[0])  # find a mistake before anything is changed
        folder.start(record)
    return starts


def _check_contexts_keep_up(folder: WalkFolder, windows: WindowDataset) -> None:
    """Raise if the store has new days and a context has not. Models and scores are made once."""
    store, last_day = windows.store, day_text(windows.store.entries.date[-1])
    scored = read_provenance(folder.scores).get("input", {}).get("checksum", store.fingerprint)
    if scored != store.fingerprint and (behind := next(contexts_behind(windows, last_day), None)):
        raise InputError(
            f"{store.path} has days up to {last_day}, but its context {behind.path} ends on "
            f"{day_text(behind.entries.date[-1])}; append to it too, and run this again"
        )


def _train_here(job: _Job, pending: _Pending, windows: WindowDataset) -> Iterator[_Outcome]:
    for start in filter(pending.get, pending):
        datasets = period_datasets(windows, job.spec, start)  # the seeds share them
        for settings in pending[start]:
            yield job.train(start, settings, datasets)


def _train_on_dask(
    job: _Job, pending: _Pending, scheduler: Any, contexts: dict[str, Store]
) -> Iterator[_Outcome]:
    from barstore.pipeline.execution.dask_client import connect_to_dask

    shared = [store.path / MANIFEST for store in (job.store, *contexts.values())]
    with (
        connect_to_dask(scheduler) as executor,
        executor.long_tasks([*shared, job.out / WALK_SETTINGS]) as submit,
    ):
        tasks = [(start, settings) for start in pending for settings in pending[start]]
        for wait in [submit(job.train, *task) for task in tasks]:
            yield wait()
