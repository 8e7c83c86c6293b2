"""Batches made by one gather each."""

from collections.abc import Iterator

import numpy as np
import torch

from barstore.errors import SettingsError
from barstore.train.dataset import Pair, WindowDataset
from barstore.train.devices import choose_device
from barstore.train.settings import LoaderSpec


class Loader:
    """Each pass is an epoch, whose order depends on the seed and the epoch's number alone."""

    def __init__(self, dataset: WindowDataset, spec: LoaderSpec, *, shuffle: bool) -> None:
        self.dataset = dataset
        self.epoch = 0
        self._spec, self._shuffle = spec, shuffle
        self._device = choose_device(spec.device)

    def __len__(self) -> int:
        return -(-len(self.dataset) // self._spec.batch_size)

    def __iter__(self) -> Iterator[Pair]:
        order, size = np.arange(len(self.dataset)), self._spec.batch_size
        if self._shuffle:
            np.random.default_rng([self._spec.seed, self.epoch]).shuffle(order)
        self.epoch += 1
        for first in range(0, len(order), size):
            x, y = self.dataset.gather(order[first : first + size])
            yield x.to(self._device), y.to(self._device)


def loader(
    dataset: WindowDataset,
    batch_size: int = 512,
    *,
    shuffle: bool = False,
    seed: int = 0,
    device: str | torch.device = "auto",
) -> Loader:
    """Batches `(x, y)` of every window in `dataset`, on `device`. The last may be short."""
    if not isinstance(dataset, WindowDataset):
        raise SettingsError(
            f"barstore.loader takes a WindowDataset, not a {type(dataset).__name__}; "
            "make one with barstore.WindowDataset(store)"
        )
    spec = LoaderSpec(batch_size=batch_size, seed=seed, device=str(device))
    return Loader(dataset, spec, shuffle=shuffle)
