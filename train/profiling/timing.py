"""Timing one way of feeding, or one kind of step, for a given number of seconds."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.utils.data import DataLoader

from barstore.train.dataset.collate import Batch, UserBatch
from barstore.train.dataset.window_dataset import WindowDataset
from barstore.train.loading.loader import loader
from barstore.train.models.adapter import Network
from barstore.train.sampling.samplers import ShuffledSampler
from barstore.train.settings.training_options import ModelSpec, StepSpec
from barstore.train.training.step import TrainStep

Step = Callable[[Batch], None]


@dataclass(frozen=True, kw_only=True)
class Feed:
    """A way to make batches: barstore.loader or, if `stock`, torch's DataLoader."""

    batch_size: int
    stock: bool = False
    keywords: dict[str, Any] = field(default_factory=dict)

    def having(self, **keywords: Any) -> "Feed":
        return replace(self, keywords=self.keywords | keywords)

    def make(self, dataset: WindowDataset, device: torch.device) -> Iterable[UserBatch]:
        if not self.stock:
            return loader(dataset, self.batch_size, shuffle=True, device=device, **self.keywords)
        sampler = ShuffledSampler(dataset, self.batch_size)
        return DataLoader(dataset, batch_sampler=sampler, **self.keywords)

    def line(self, device: str) -> str:
        """The Python that `make` runs."""
        keywords = "".join(f", {name}={value!r}" for name, value in self.keywords.items())
        if self.stock:
            sampler = f"barstore.ShuffledSampler(dataset, {self.batch_size})"
            return f"torch.utils.data.DataLoader(dataset, batch_sampler={sampler}{keywords})"
        keywords += "" if device == "auto" else f", device={device!r}"
        return f"barstore.loader(dataset, batch_size={self.batch_size}, shuffle=True{keywords})"


@dataclass(frozen=True)
class Timing:
    windows_per_second: float
    wait_share: float


def time_feed(
    batches: Iterable[UserBatch],
    windows: int,
    device: torch.device,
    step: Step | None,
    seconds: float,
) -> Timing:
    """An epoch of `windows`, worked out from its start and as much of it as there is time for."""

    def arrivals() -> Iterator[tuple[bool, Batch]]:
        while True:
            for number, batch in enumerate(map(Batch.from_user, batches)):
                if batch.x.device != device:
                    batch = batch.to(device, non_blocking=True)
                yield number == 0, batch

    next(iter(batches))  # a first epoch also starts persistent workers and fills buffers
    began = asked = time.perf_counter()
    epochs = seen = gathered = 0
    starting = waiting = stepping = 0.0
    for is_first, batch in arrivals():
        arrived = time.perf_counter()
        if step is not None:
            step(batch)
        seen += len(batch.x)
        if is_first:
            epochs, starting = epochs + 1, starting + arrived - asked
        else:
            gathered, waiting = gathered + len(batch.x), waiting + arrived - asked
        asked = time.perf_counter()
        stepping += asked - arrived
        if asked - began > seconds and (gathered or seen >= windows):
            break
    _finish(device)
    stepping += time.perf_counter() - asked
    wait = starting / epochs + waiting / max(gathered, 1) * (windows - (seen - gathered) / epochs)
    total = wait + stepping / seen * windows
    return Timing(windows / total, wait / total)


def time_calls(call: Callable[[], object], device: torch.device, seconds: float) -> float:
    """Seconds for one call. The first warms up, and counts only if there is no time for more."""
    began = time.perf_counter()
    call()
    _finish(device)
    warm, calls = time.perf_counter(), 0
    while time.perf_counter() - began < seconds:
        call()
        calls += 1
    _finish(device)
    return (time.perf_counter() - warm) / calls if calls else warm - began


def _finish(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def training_step(dataset: WindowDataset, device: torch.device) -> Step:
    """A step of `barstore train`, on a model that is then thrown away."""
    settings, spec = dataset.store.manifest.settings, StepSpec()
    network = Network("transformer", ModelSpec().to_manifest()["settings"], settings)
    network.module.to(device)
    learner = TrainStep(network, spec, device)

    def step(batch: Batch) -> None:
        learner.step([batch], spec.learning_rate)

    return step


def sleeping_step(milliseconds: float) -> Step:
    """Leaves the cores free, as a step on a GPU does."""
    return lambda batch: time.sleep(milliseconds / 1000)
