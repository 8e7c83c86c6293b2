"""The training loop: epochs of steps, with validation, checkpoints and early stopping."""

import math
import signal
import statistics
import time
from collections.abc import Callable
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from barstore.errors import InputError, SettingsError
from barstore.formatting import counted
from barstore.train.dataset.batch import Batch
from barstore.train.models.adapter import Tensors
from barstore.train.runtime.devices import start_reading
from barstore.train.runtime.signals import deferred_signals
from barstore.train.scoring.trained_model import TrainedModel
from barstore.train.settings.training_options import TrainSettings
from barstore.train.training.checkpoint import Checkpoint, Progress
from barstore.train.training.data import TrainingData
from barstore.train.training.metrics_log import MetricsLog
from barstore.train.training.step import TrainStep, learning_rate_at

Record = dict[str, Any]
"""One line of metrics.jsonl."""

STEPS_PER_RECORD = 100
_BAR_STYLE: dict[str, Any] = {"unit": " batches", "leave": False}
_SECONDS_BETWEEN_LOSS_READS = 0.5


class _Meter:
    """The windows and the seconds spent waiting for data, summed since its creation."""

    def __init__(self) -> None:
        self.started, self.waited, self.windows = time.perf_counter(), 0.0, 0

    def speed(self) -> Record:
        seconds = time.perf_counter() - self.started
        return {"windows_per_second": self.windows / seconds, "wait_share": self.waited / seconds}


class _Reading(NamedTuple):
    """The losses of some steps on their way from the device."""

    losses: Callable[[], list[float]]
    windows: list[int]
    last_step: int
    record: Record | None
    """The last step's learning rate and speed, if it gets a line in metrics.jsonl."""


class TrainingLoop:
    """Trains a model, and writes checkpoints and metrics to a folder.

    All state is in the `TrainStep`, `progress` and `best_weights`, so training can stop after any
    step and resume exactly. `saved_step` is the step of the latest checkpoint.

    Only a checkpoint waits until a GPU has finished its work. Losses are read one turn late: each
    turn starts copying the newest ones, and collects those that the turn before began to copy.
    """

    def __init__(
        self,
        folder: Path,
        settings: TrainSettings,
        data: TrainingData,
        trainer: TrainStep,
        resume_from: Checkpoint | None,
    ) -> None:
        self._folder, self._settings, self._data, self._trainer = folder, settings, data, trainer
        self.progress = resume_from.progress if resume_from else Progress()
        self.best_weights: Tensors = resume_from.tensors["best"] if resume_from else {}
        self.saved_step, self._ranks = self.progress.step, trainer.ranks
        if self.progress.position and self.progress.ranks != self._ranks.size:
            raise SettingsError(
                f"{counted(self.progress.ranks, 'rank')} saved the checkpoint within an epoch; "
                f"resume with as many, not {self._ranks.size}, or start again with --overwrite"
            )
        self.progress.ranks = self._ranks.size
        if resume_from:
            trainer.load_state(resume_from.tensors)
        steps = settings.loop.epochs * math.ceil(len(data.loader) / settings.step.accumulate)
        self._total_steps = min(steps, settings.loop.max_steps or steps)
        self._unread_losses: list[tuple[torch.Tensor, int]] = []
        """The loss, still on the device, and the number of windows of each recent step."""
        self._reading: _Reading | None = None
        self._losses_since_record: list[tuple[float, int]] = []
        self._record_meter = self._epoch_meter = _Meter()
        self._saved_at = self._losses_read_at = time.perf_counter()

    def run(self, on_epoch: Callable[[Record], None] | None) -> str:
        """Train to the end. Return the setting that ended it: epochs, max_steps or patience."""
        progress, spec = self.progress, self._settings.loop
        if not progress.step:
            self._save_checkpoint()  # before any other file, because it marks the folder as a run
        folder = self._folder if self._ranks.is_rank_zero else None
        self._log = log = MetricsLog(folder, progress, tensorboard=spec.tensorboard)
        with closing(log):
            while progress.epoch < spec.epochs:
                if progress.is_out_of_patience(spec.patience):
                    return "patience"
                if progress.step >= self._total_steps and not progress.position:
                    return "max_steps"
                if not self._train_epoch():
                    continue  # a signal arrived, and its handler did not stop the program
                epoch_is_complete = progress.position == len(self._data.loader)
                speed = self._epoch_meter.speed()  # measured first, to leave out the validation
                record = self._validate() | speed
                log.write("epoch", record)
                if epoch_is_complete:  # otherwise keep the checkpoint from within the epoch
                    progress.epoch, progress.metrics_bytes = progress.epoch + 1, log.size
                    progress.position, progress.loss_sum, progress.windows = 0, 0.0, 0
                    self._save_checkpoint()
                if on_epoch:
                    on_epoch(record)
                if not epoch_is_complete:
                    return "max_steps"
        return "epochs"

    def _train_epoch(self) -> bool:
        """Train until the epoch or the steps run out. Return False if a signal stopped it."""
        progress, settings, loader = self.progress, self._settings, self._data.loader
        loader.set_epoch(progress.epoch, progress.position)
        self._trainer.network.module.train()
        self._record_meter, self._epoch_meter, self._losses_since_record = _Meter(), _Meter(), []
        title = f"epoch {progress.epoch + 1}/{settings.loop.epochs}"
        hide = None if self._ranks.is_rank_zero else True  # None: show it only in a terminal
        progress_bar = tqdm(
            desc=title, total=len(loader), initial=progress.position, disable=hide, **_BAR_STYLE
        )
        with (
            deferred_signals() as signals,
            progress_bar,
            closing(loader.named_batches()) as batches,
        ):
            while progress.step < self._total_steps and progress.position < len(loader):
                asked_at = time.perf_counter()
                group = list(islice(batches, settings.step.accumulate))
                now, local_windows = time.perf_counter(), sum(len(batch.x) for batch in group)
                read_due = now > self._losses_read_at + _SECONDS_BETWEEN_LOSS_READS
                save_due = now >= self._saved_at + settings.loop.checkpoint_seconds
                # Signals and clocks differ between ranks, but all ranks must act together.
                totals = self._ranks.sum([local_windows, len(signals), read_due, save_due])
                windows, must_stop, must_read, must_save = map(int, totals)
                if must_stop:
                    signals[:] = signals or [signal.SIGTERM]
                    break
                for meter in (self._record_meter, self._epoch_meter):
                    meter.waited += now - asked_at
                    meter.windows += windows
                self._take_step(group, windows)
                progress_bar.update(progress.position - progress_bar.n)
                if must_read:
                    self._start_reading_losses()
                if must_read and progress.windows:
                    progress_bar.set_postfix_str(self._status())
                if must_save:
                    self._save_checkpoint()
            self._save_checkpoint()
        return not signals

    def _take_step(self, batches: list[Batch], windows: int) -> None:
        """Train on `batches`, advance `progress`, and start a step record if one is due."""
        progress, spec = self.progress, self._settings.step
        learning_rate = learning_rate_at(spec, progress.step, self._total_steps)
        self._unread_losses.append((self._trainer.step(batches, learning_rate, windows), windows))
        progress.step += 1
        progress.position = min(progress.position + spec.accumulate, len(self._data.loader))
        if progress.step % STEPS_PER_RECORD == 0:
            self._start_reading_losses({"learning_rate": learning_rate})

    def _status(self) -> str:
        text = "loss {loss:.4f}, {windows_per_second:,.0f} windows/s, waiting {wait_share:.1%}"
        return text.format(loss=self._epoch_loss(), **self._epoch_meter.speed())

    def _epoch_loss(self) -> float:
        return self.progress.loss_sum / self.progress.windows

    def _start_reading_losses(self, record: Record | None = None) -> None:
        """Start copying the unread losses from the device, and collect the ones before them."""
        unread, self._unread_losses = self._unread_losses, []
        self._losses_read_at = time.perf_counter()
        if not unread:
            return
        losses = start_reading(torch.stack([loss for loss, _ in unread]))
        self._collect_losses()
        if record is not None:
            record, self._record_meter = record | self._record_meter.speed(), _Meter()
        windows = [windows for _, windows in unread]
        self._reading = _Reading(losses, windows, self.progress.step, record)

    def _collect_losses(self) -> None:
        """Add the losses that are being read to the totals. Raise if one is not finite."""
        reading, self._reading, progress = self._reading, None, self.progress
        if reading is None:
            return
        steps = zip(self._ranks.sum(reading.losses()), reading.windows, strict=True)
        for step, (loss, windows) in enumerate(steps, reading.last_step - len(reading.windows) + 1):
            if not math.isfinite(loss):
                raise self._diverged(f"the loss is not finite at step {step:,}")
            progress.loss_sum += loss * windows
            progress.windows += windows
            self._losses_since_record.append((loss, windows))
        if reading.record is not None:
            recent, self._losses_since_record = self._losses_since_record, []
            loss = statistics.fmean(*zip(*recent, strict=True))
            record = {"epoch": progress.epoch + 1, "step": reading.last_step, "loss": loss}
            self._log.write("step", record | reading.record)
            progress.metrics_bytes = self._log.size

    def _diverged(self, problem: str) -> InputError:
        return InputError(
            f"{problem}; lower --learning-rate, set --clip-grad, use --precision fp32, or look for "
            f"extreme features with `barstore inspect {self._data.store.path}` and build with "
            "those in --log1p"
        )

    def _validate(self) -> Record:
        """Validate, add the result to the history, and keep the weights if they are the best."""
        progress, network = self.progress, self._trainer.network
        self._trainer.broadcast_buffers()
        metrics = self._data.validate(TrainedModel(network, self._data.train.targets))
        record: Record = {
            "epoch": progress.epoch + 1,
            "step": progress.step,
            "loss": self._epoch_loss(),
        }
        record |= metrics
        if progress.add_epoch(record, validated=self._data.valid is not None):
            self.best_weights = network.weights()
        return record

    def _save_checkpoint(self) -> None:
        """Write a checkpoint. Raise instead if training diverged, so the last good one is kept."""
        self._start_reading_losses()
        self._collect_losses()
        if not self._trainer.weights_are_finite():
            raise self._diverged(f"the weights are not finite at step {self.progress.step:,}")
        fingerprint, settings = self._data.store.fingerprint, self._settings.to_json()
        tensors = self._trainer.state() | {"best": self.best_weights}
        checkpoint = Checkpoint(fingerprint, settings, self.progress, tensors, self._data.digest)
        self._ranks.on_rank_zero(lambda: checkpoint.write(self._folder))
        self.saved_step, self._saved_at = self.progress.step, time.perf_counter()
