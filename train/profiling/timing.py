"""Time a loader or a training step for a given number of seconds, for `barstore tune`."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from itertools import chain, repeat
from typing import Any, Self

import torch
from torch.utils.data import DataLoader

from barstore.train.dataset.batch import Batch, UserBatch
from barstore.train.dataset.window_dataset import WindowDataset
from barstore.train.loading.loader import loader
from barstore.train.models.adapter import Network
from barstore.train.sampling.samplers import ShuffledSampler
from barstore.train.settings.model_options import ModelSpec
from barstore.train.settings.training_options import StepSpec
from barstore.train.training.step import TrainStep

Step = Callable[[Batch], object]


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """A loader to try: `barstore.loader` or, if `stock`, torch's DataLoader, with its keywords."""

    batch_size: int
    stock: bool = False
    keywords: dict[str, Any] = field(default_factory=dict)

    def having(self, **keywords: int | str) -> Self:
        """Return a copy with these keywords added or changed."""
        return replace(self, keywords=self.keywords | keywords)

    def make(self, dataset: WindowDataset, device: torch.device) -> Iterable[UserBatch]:
        """Return this loader over `dataset`, shuffled."""
        if not self.stock:
            return loader(dataset, self.batch_size, shuffle=True, device=device, **self.keywords)
        sampler = ShuffledSampler(dataset, self.batch_size)
        return DataLoader(dataset, batch_sampler=sampler, **self.keywords)

    def code(self, device: str = "auto") -> str:
        """Return a line of Python that makes this loader, for the user to paste."""
        keywords = "".join(f", {name}={value!r}" for name, value in self.keywords.items())
        if self.stock:
            sampler = f"barstore.ShuffledSampler(dataset, {self.batch_size})"
            return f"torch.utils.data.DataLoader(dataset, batch_sampler={sampler}{keywords})"
        keywords += "" if device == "auto" else f", device={device!r}"
        return f"barstore.loader(dataset, batch_size={self.batch_size}, shuffle=True{keywords})"


@dataclass(frozen=True)
class Timing:
    """The speed of a loop, and the fraction of its time that it waits for batches."""

    windows_per_second: float
    wait_share: float


def time_loader(
    batches: Iterable[UserBatch], size: int, device: torch.device, step: Step | None, seconds: float
) -> Timing:
    """Loop over `batches` for about `seconds`, and estimate a full epoch of `size` windows.

    The first batch of an epoch also starts the loader, so its wait is counted once per epoch. The
    other waits, and the time in `step`, are scaled up to the epoch's windows.
    """
    next(iter(batches))  # a warm-up, which starts persistent workers and fills buffers
    began = asked = time.perf_counter()
    epochs = all_windows = later_windows = 0
    first_wait = later_wait = step_seconds = 0.0
    for number, user_batch in chain.from_iterable(map(enumerate, repeat(batches))):
        if (batch := Batch.from_user(user_batch)).x.device != device:
            batch = batch.to(device, non_blocking=True)
        arrived = time.perf_counter()
        if step is not None:
            step(batch)
        all_windows += len(batch.x)
        if number == 0:
            epochs, first_wait = epochs + 1, first_wait + arrived - asked
        else:
            later_windows, later_wait = later_windows + len(batch.x), later_wait + arrived - asked
        asked = time.perf_counter()
        step_seconds += asked - arrived
        if asked - began > seconds and (later_windows or all_windows >= size):
            break
    _wait_for(device)
    step_seconds += time.perf_counter() - asked
    first_windows = (all_windows - later_windows) / epochs
    wait = first_wait / epochs + later_wait / max(later_windows, 1) * (size - first_windows)
    total = wait + step_seconds / all_windows * size
    return Timing(size / total, wait / total)


def time_calls(call: Callable[[], object], device: torch.device, seconds: float) -> float:
    """Repeat `call` for about `seconds`, and return the mean seconds per call.

    The first call is a warm-up. It counts only if there is no time for another.
    """
    began = time.perf_counter()
    call()
    _wait_for(device)
    warmed_up, calls = time.perf_counter(), 0
    while time.perf_counter() - began < seconds:
        call()
        calls += 1
    _wait_for(device)
    return (time.perf_counter() - warmed_up) / calls if calls else warmed_up - began


def _wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def training_step(dataset: WindowDataset, device: torch.device) -> Step:
    """Return a function that takes one step of `barstore train` on a new default model."""
    settings, spec = dataset.store.settings, StepSpec()
    network = Network("transformer", ModelSpec().to_manifest()["settings"], settings)
    network.module.to(device)
    trainer = TrainStep(network, spec, device)
    return lambda batch: trainer.step([batch], spec.learning_rate)
