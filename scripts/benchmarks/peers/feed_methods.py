"""Methods of loading shuffled windows, each with the fastest settings that its manual gives.

The first item of each batch holds the windows, as (batch, lookback, features) or flattened.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, RandomSampler

import barstore
from benchmarks.plan import LOOKBACK
from make_market import FEATURES

SHAPE = (LOOKBACK, len(FEATURES))
CELLS = LOOKBACK * len(FEATURES)
DRAWS = 100_000  # an epoch of the small market alone would be over before workers settle


@dataclass(frozen=True)
class LoadSettings:
    """The folder that holds a method's files, and the batch size and workers that it must use."""

    path: Path
    batch_size: int
    workers: int

    @property
    def keywords(self) -> dict[str, Any]:
        return {"num_workers": self.workers, "persistent_workers": self.workers > 0}


def write_plain(store: Path, folder: Path) -> None:
    """Write the train split as two arrays, from which each peer writes its own format."""
    dataset = barstore.WindowDataset(store)
    folder.mkdir()
    labels = []
    with (folder / "windows.f32").open("wb") as file:
        for x, y in barstore.loader(dataset, device="cpu"):
            file.write(x.numpy())
            labels.append(y.numpy().copy())
    np.save(folder / "labels.npy", np.concatenate(labels))


def read_plain(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    windows = np.memmap(folder / "windows.f32", np.float32, "r").reshape(-1, *SHAPE)
    return np.asarray(windows), np.load(folder / "labels.npy")


class PerSample(Dataset):
    """The textbook memory-mapped Dataset."""

    def __init__(self, folder: Path) -> None:
        self.windows, self.labels = read_plain(folder)

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, item: int) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.from_numpy(np.array(self.windows[item])), torch.tensor(self.labels[item])


class Fetched(Dataset):
    """A Dataset that fetches a batch in one call. Each process opens the files for itself."""

    def __init__(self, opener: Callable[[], Callable[[np.ndarray], Any]]) -> None:
        self._fetch = cache(lambda pid: opener())

    def __getitem__(self, items: np.ndarray) -> Any:
        return self._fetch(os.getpid())(items)


@dataclass(frozen=True)
class Repeated:
    """An iterable that makes a new iterator for each epoch."""

    epoch: Callable[[], Iterator]

    def __iter__(self) -> Iterator:
        return self.epoch()


def batched(opener: Callable[[], Callable], count: int, settings: LoadSettings) -> Iterable:
    def shuffled() -> Iterator[np.ndarray]:
        return (items.numpy() for items in torch.randperm(count).split(settings.batch_size))

    dataset = Fetched(opener)
    if not settings.workers:
        return Repeated(lambda: map(dataset.__getitem__, shuffled()))
    return DataLoader(dataset, batch_size=None, sampler=Repeated(shuffled), **settings.keywords)


def ours(settings: LoadSettings) -> Iterable:
    """Use barstore.loader. "With workers" means its default number of threads."""
    threads = {} if settings.workers else {"threads": 0}
    dataset = barstore.WindowDataset(settings.path)
    return barstore.loader(dataset, settings.batch_size, shuffle=True, device="cpu", **threads)


def stock(settings: LoadSettings) -> Iterable:
    return DataLoader(
        barstore.WindowDataset(settings.path), settings.batch_size, True, **settings.keywords
    )


def per_sample(settings: LoadSettings) -> Iterable:
    return DataLoader(PerSample(settings.path), settings.batch_size, True, **settings.keywords)


def memcpy(settings: LoadSettings) -> Iterable:
    """Copy windows in order into one buffer on one core, as an upper limit."""
    windows, size = read_plain(settings.path)[0], settings.batch_size
    buffer = np.empty_like(windows[:size])

    def copy(first: int) -> tuple[np.ndarray]:
        np.copyto(buffer, windows[first : first + size])
        return (buffer,)

    return Repeated(lambda: map(copy, range(0, len(windows) - size + 1, size)))


def qlib(built: Any, settings: LoadSettings) -> Iterable:
    """Load sample by sample, as qlib's own models do."""
    sampler = RandomSampler(built.dataset, num_samples=DRAWS)
    batches = DataLoader(built.dataset, settings.batch_size, sampler=sampler, **settings.keywords)
    return Repeated(lambda: ((x,) for x in batches))


def forecasting(built: Any, settings: LoadSettings) -> Iterable:
    sampler = RandomSampler(built.dataset, num_samples=DRAWS)
    batches = built.dataset.to_dataloader(
        batch_size=settings.batch_size, sampler=sampler, shuffle=False, **settings.keywords
    )
    return Repeated(
        lambda: ((torch.cat([x["encoder_cont"], x["decoder_cont"]], 1),) for x, _ in batches)
    )
