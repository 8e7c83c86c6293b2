"""The training loop. All its state is in the learner and a Progress, so it can stop at any step."""

import math
import signal
import time
from collections.abc import Callable
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from barstore.errors import InputError, SettingsError
from barstore.formatting import counted
from barstore.train.models.adapter import Tensors
from barstore.train.runtime.signals import deferred_signals
from barstore.train.scoring.trained_model import TrainedModel
from barstore.train.settings.training_options import TrainSettings
from barstore.train.training.checkpoint import Checkpoint, Progress
from barstore.train.training.data import TrainingData
from barstore.train.training.metrics_log import MetricsLog
from barstore.train.training.step import TrainStep, learning_rate

Record = dict[str, Any]

STEPS_A_RECORD = 100
_SECONDS_BETWEEN_READINGS = 0.5  # of the losses, which makes a GPU finish its queue


class _Pace:
    """The loss and the speed since it was made."""

    def __init__(self) -> None:
        self.began, self.waited, self.windows, self.loss_sum = time.perf_counter(), 0.0, 0, 0.0

    def speed(self) -> Record:
        seconds = time.perf_counter() - self.began
        return {"windows_per_second": self.windows / seconds, "wait_share": self.waited / seconds}


class Loop:
    def __init__(
        self,
        folder: Path,
        recipe: TrainSettings,
        lessons: TrainingData,
        learner: TrainStep,
        resumed: Checkpoint | None,
    ) -> None:
        self._folder, self._recipe, self._lessons, self._learner = folder, recipe, lessons, learner
        self.progress = resumed.progress if resumed else Progress()
        self.best: Tensors = resumed.tensors["best"] if resumed else {}
        self.saved_step, self._ranks = self.progress.step, learner.ranks
        if self.progress.position and self.progress.ranks != self._ranks.size:
            raise SettingsError(
                f"the checkpoint is within an epoch on {counted(self.progress.ranks, 'rank')}, and "
                f"this has {self._ranks.size}; resume with as many, or start again with --overwrite"
            )
        self.progress.ranks = self._ranks.size
        if resumed:
            learner.load_state(resumed.tensors)
        planned = recipe.loop.epochs * math.ceil(len(lessons.batches) / recipe.step.accumulate)
        self._steps = min(planned, recipe.loop.max_steps or planned)
        self._unread: list[tuple[torch.Tensor, int]] = []  # losses, with their windows
        self._recent = self._whole = _Pace()
        self._saved_at = self._read_at = time.perf_counter()

    def run(self, on_epoch: Callable[[Record], None]) -> str:
        """Returns the setting that ended it."""
        progress, loop = self.progress, self._recipe.loop
        if not progress.step:
            self._save()  # before any other file, since it marks the folder as a run's
        folder = self._folder if self._ranks.is_rank_zero else None
        with closing(MetricsLog(folder, progress, tensorboard=loop.tensorboard)) as journal:
            while progress.epoch < loop.epochs:
                if loop.patience and progress.epoch - progress.best_epoch >= loop.patience:
                    return "patience"
                if progress.step >= self._steps and not progress.position:
                    return "max_steps"
                if not self._train(journal):
                    continue  # a signal, whose handler lets training go on
                is_whole = progress.position == len(self._lessons.batches)
                speed = self._whole.speed()  # before the validation, which is no part of it
                record = self._validate() | speed
                journal.write("epoch", record)
                if is_whole:  # otherwise the checkpoint stays within the epoch, to go on from
                    progress.epoch, progress.metrics_bytes = progress.epoch + 1, journal.size
                    progress.position, progress.loss_sum, progress.windows = 0, 0.0, 0
                    self._save()
                on_epoch(record)
                if not is_whole:
                    return "max_steps"
        return "epochs"

    def _train(self, journal: MetricsLog) -> bool:
        """The rest of the epoch, as far as the steps go. False if a signal cut it short."""
        progress, recipe, loader = self.progress, self._recipe, self._lessons.batches
        loader.set_epoch(progress.epoch, progress.position)
        self._learner.network.module.train()
        self._recent, self._whole = _Pace(), _Pace()
        title = f"epoch {progress.epoch + 1}/{recipe.loop.epochs}"
        bar = tqdm(
            None,
            title,
            len(loader),
            leave=False,
            initial=progress.position,
            unit=" batches",
            disable=None if self._ranks.is_rank_zero else True,
        )
        with deferred_signals() as caught, bar, closing(iter(loader)) as batches:
            while progress.step < self._steps and progress.position < len(loader):
                asked = time.perf_counter()
                group = list(islice(batches, recipe.step.accumulate))
                now, own = time.perf_counter(), sum(len(batch[0]) for batch in group)
                # Signals and clocks differ, and all ranks must stop, read and save together.
                windows, stops, reads, saves = self._ranks.sum(
                    [
                        own,
                        len(caught),
                        now > self._read_at + _SECONDS_BETWEEN_READINGS,
                        now >= self._saved_at + recipe.loop.checkpoint_seconds,
                    ]
                )
                if stops:
                    caught[:] = caught or [signal.SIGTERM]
                    break
                rate = learning_rate(recipe.step, progress.step, self._steps)
                self._recent.waited += now - asked
                self._whole.waited += now - asked
                self._unread.append((self._learner.step(group, rate, int(windows)), int(windows)))
                taken = min(recipe.step.accumulate, len(loader) - progress.position)
                progress.step, progress.position = progress.step + 1, progress.position + taken
                bar.update(taken)
                self._keep_books(journal, bar, rate, reads=bool(reads), saves=bool(saves))
            self._save()
        return not caught

    def _keep_books(
        self, journal: MetricsLog, bar: "tqdm[Any]", rate: float, *, reads: bool, saves: bool
    ) -> None:
        progress = self.progress
        if progress.step % STEPS_A_RECORD == 0:
            self._read_losses()
            recent, self._recent = self._recent, _Pace()
            place = {"epoch": progress.epoch + 1, "step": progress.step}
            loss = {"loss": recent.loss_sum / recent.windows, "learning_rate": rate}
            journal.write("step", place | loss | recent.speed())
            progress.metrics_bytes = journal.size
        if reads:
            self._read_losses()
            pace = "{windows_per_second:,.0f} windows/s, waiting {wait_share:.1%}"
            mean = progress.loss_sum / progress.windows
            bar.set_postfix_str(f"loss {mean:.4f}, {pace.format_map(self._whole.speed())}")
        if saves:
            self._save()

    def _read_losses(self) -> None:
        unread, self._unread, self._read_at = self._unread, [], time.perf_counter()
        losses = self._ranks.sum(torch.stack([own for own, _ in unread]).tolist()) if unread else []
        for number, (loss, (_, windows)) in enumerate(zip(losses, unread, strict=True), 1):
            if not math.isfinite(loss):
                raise self._diverged("loss is", self.progress.step - len(unread) + number)
            for tally in (self.progress, self._recent, self._whole):
                tally.loss_sum += loss * windows
                tally.windows += windows

    def _diverged(self, what: str, step: int) -> InputError:
        return InputError(
            f"the {what} not finite at step {step:,}; lower --learning-rate, set --clip-grad, use "
            f"--precision fp32, or look for extreme features with `barstore inspect "
            f"{self._lessons.store.path}` and build with those in --log1p"
        )

    def _validate(self) -> Record:
        progress = self.progress
        self._learner.share_buffers()
        record = {
            "epoch": progress.epoch + 1,
            "step": progress.step,
            "loss": progress.loss_sum / progress.windows,
            **self._lessons.validate(TrainedModel(self._learner.network, self._lessons.target)),
        }
        best = progress.history[progress.best_epoch - 1] if progress.history else record
        progress.history.append(record)
        if best is record or not self._lessons.valid_windows or _merit(record) > _merit(best):
            progress.best_epoch, self.best = len(progress.history), self._learner.network.weights()
        return record

    def _save(self) -> None:
        self._read_losses()
        if not self._learner.is_finite():
            raise self._diverged("weights are", self.progress.step)
        checkpoint = Checkpoint(
            fingerprint=self._lessons.store.fingerprint,
            settings=self._recipe.to_json(),
            progress=self.progress,
            tensors=self._learner.state() | {"best": self.best},
        )
        self._ranks.on_rank_zero(lambda: checkpoint.write(self._folder))
        self.saved_step, self._saved_at = self.progress.step, time.perf_counter()


def _merit(record: Record) -> tuple[float, float]:
    """The rank IC, and where there is none, as with one instrument, the loss."""
    rank_ic, loss = record["rank_ic"], record["valid_loss"]
    return -math.inf if rank_ic is None else rank_ic, -math.inf if loss is None else -loss
