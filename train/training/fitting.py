"""Fit the models that take no optimiser steps: ridge regression and LightGBM."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

import numpy as np

from barstore.train.loading.loader import loader
from barstore.train.models.adapter import Network, Tensors
from barstore.train.models.flat import LightGBM, Ridge
from barstore.train.scoring.trained_model import TrainedModel
from barstore.train.settings.training_options import TrainSettings
from barstore.train.training.checkpoint import Checkpoint, Progress
from barstore.train.training.data import TrainingData
from barstore.train.training.loop import Record
from barstore.train.training.metrics_log import MetricsLog


class FittingLoop:
    """Stands in for `TrainingLoop`. Ridge has one epoch, and LightGBM adds trees in each.

    Only a finished fit is resumed. Any other starts again, which gives the same model.
    """

    def __init__(
        self,
        folder: Path,
        settings: TrainSettings,
        data: TrainingData,
        network: Network,
        resume_from: Checkpoint | None,
    ) -> None:
        self._folder, self._settings, self._data, self._network = folder, settings, data, network
        self.progress, self.saved_step, self._epochs = Progress(), 0, 1
        self.best_weights: Tensors = {}
        if isinstance(network.module, LightGBM):
            self._epochs = min(settings.loop.epochs, network.module.trees)
        self._marks_folder = resume_from is None
        if resume_from and resume_from.progress.step and resume_from.settings == settings.to_json():
            self.progress, self.best_weights = resume_from.progress, resume_from.tensors["best"]
            network.load_weights(resume_from.tensors["model"])

    def run(self, on_epoch: Callable[[Record], None] | None) -> str:
        """Fit the model. Return the setting that ended it: epochs or patience."""
        if self._marks_folder:
            self._save_checkpoint({})  # before any other file, because it marks the folder as a run
        if not self.progress.step:
            self._fit(on_epoch)
            self._save_checkpoint({"model": self._network.weights(), "best": self.best_weights})
        return "patience" if self.progress.epoch < self._epochs else "epochs"

    def _fit(self, on_epoch: Callable[[Record], None] | None) -> None:
        progress, spec, data = self.progress, self._settings.loop, self._data
        started = time.perf_counter()
        with closing(MetricsLog(self._folder, progress, tensorboard=spec.tensorboard)) as log:
            for epoch, loss in enumerate(self._losses_by_epoch(), 1):
                speed = len(data.train) / (time.perf_counter() - started)
                progress.epoch = progress.step = epoch
                record: Record = {"epoch": epoch, "step": epoch, "loss": loss}
                record |= data.validate(TrainedModel(self._network, data.train.targets))
                if progress.add_epoch(record, validated=data.valid is not None):
                    self.best_weights = self._network.weights()
                record = record | {"windows_per_second": speed, "wait_share": None}
                log.write("epoch", record)
                if on_epoch:
                    on_epoch(record)
                if progress.is_out_of_patience(spec.patience):
                    return
                started = time.perf_counter()

    def _losses_by_epoch(self) -> Iterator[float]:
        model, train, settings = self._network.module, self._data.train, self._settings
        if isinstance(model, Ridge):
            device, cache = self._network.device, settings.loop.cache
            batches = loader(train, model.rows_at_once, device=device, cache=cache, prefetch=2)
            outputs = range(len(train.horizons))
            yield statistics.fmean(model.fit(batches.named_batches(), each) for each in outputs)
        elif isinstance(model, LightGBM):
            yield from model.fit(
                lambda part: train.gather(np.arange(*part.indices(len(train)))),
                np.concatenate([*train.values_in_parts(train.label_columns[0])]),
                self._epochs,
                loss=str(settings.step.loss),
                learning_rate=settings.step.learning_rate,
                seed=settings.data.seed,
            )

    def _save_checkpoint(self, tensors: dict[str, Tensors]) -> None:
        data, settings = self._data, self._settings.to_json()
        checkpoint = Checkpoint(
            data.store.fingerprint, settings, self.progress, tensors, data.digest
        )
        checkpoint.write(self._folder)
