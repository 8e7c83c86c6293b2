"""Batches made by one gather each, ahead of the loop that takes them."""

import time
import warnings
from collections.abc import Generator, Mapping
from contextlib import closing
from functools import partial
from itertools import accumulate, islice, pairwise
from typing import Any

import numpy as np
import torch

from barstore.errors import BarstoreWarning, SettingsError
from barstore.machine import cores
from barstore.options import gather, parsed, switch
from barstore.train.dataset.buffers import Buffers
from barstore.train.dataset.collate import Batch
from barstore.train.dataset.gather import Located, place_rows
from barstore.train.dataset.window_dataset import WindowDataset, Windows, as_windows
from barstore.train.loading.augment import Augment
from barstore.train.loading.to_device import transfer_to
from barstore.train.runtime.devices import choose_device
from barstore.train.runtime.prefetch import prefetched
from barstore.train.sampling.samplers import OrderedSampler, Sampler, ShuffledSampler
from barstore.train.settings.run_options import LoaderSpec

_BARS_AT_ONCE = 1 << 20
_SECONDS_BETWEEN_CHECKS = 0.1  # a check for every batch would cost 10% at lookback 64


def default_threads() -> int:
    return min(cores(), 4)  # each copies about 4 GB/s, so four come near a GPU's link


class Loader:
    """Each pass is an epoch. The sampler keeps the place, counting the batches received."""

    def __init__(
        self,
        dataset: WindowDataset,
        sampler: Sampler,
        device: torch.device,
        spec: LoaderSpec,
        augment: Augment | None,
    ) -> None:
        self.dataset, self.sampler, self.device = dataset, sampler, device
        self.threads = default_threads() if spec.threads is None else spec.threads
        self.prefetch = spec.prefetch or self.threads + 2
        self.rows = place_rows(
            dataset.store, dataset.lookback, dataset.columns, dataset.rescaler, spec.cache, device
        )
        pinned = spec.pin_memory and device.type == "cuda"
        self._buffers = Buffers(pinned=True) if pinned else dataset.buffers
        self._buffers.spare = max(self._buffers.spare, self.prefetch + self.threads + 3)
        self._transfer, self.augment = transfer_to(device), augment
        self._spec, self._check_due = spec, 0.0

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Generator[Any, None, None]:
        return self.sampler.follow(self._batches)

    def named_batches(self) -> Generator[Batch, None, None]:
        """Start the next pass, as `iter(self)` does, but yield each batch as a `Batch`."""
        return self.sampler.follow(partial(self._batches, named=True))

    def __reduce__(self) -> tuple[Any, ...]:
        return Loader, (self.dataset, self.sampler, self.device, self._spec, self.augment)

    def set_epoch(self, epoch: int, position: int | None = None) -> None:
        self.sampler.set_epoch(epoch, position)

    def state_dict(self) -> dict[str, Any]:
        return self.sampler.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.sampler.load_state_dict(state)

    def _batches(
        self, epoch: int, position: int, named: bool = False
    ) -> Generator[Any, None, None]:
        tasks = self._located(epoch, position)
        with closing(prefetched(self._make, tasks, self.threads, self.prefetch)) as batches:
            for step, batch in enumerate(batches, position):
                self._transfer.receive(batch)
                if self.augment is None:
                    yield batch if named else batch.for_user()
                else:
                    changed = self.augment(batch.for_user(), epoch, step, self.sampler.spec.rank)
                    yield Batch.from_user(changed) if named else changed
                    del changed  # free it before the next copy is made
        self.dataset.store.check_not_overwritten()

    def _located(self, epoch: int, position: int) -> Generator[Located, None, None]:
        """Several batches are looked up together: numpy's calls cost more than its work here."""
        with closing(self.sampler.batches(epoch, position)) as batches:
            for first in batches:
                more = _BARS_AT_ONCE // (len(first) * self.dataset.lookback)
                group = [first, *islice(batches, min(more, 32))]
                located = self.dataset.locate(np.concatenate(group))
                for start, stop in pairwise(accumulate(map(len, group), initial=0)):
                    yield {name: values[start:stop] for name, values in located.items()}

    def _make(self, located: Located) -> Batch:
        if (now := time.monotonic()) > self._check_due:
            self.dataset.store.check_not_overwritten()
            self._check_due = now + _SECONDS_BETWEEN_CHECKS
        return self._transfer.send(partial(self.rows.gather, located, self._buffers))


def loader(
    dataset: Windows,
    batch_size: int | None = None,
    *,
    shuffle: bool = False,
    seed: int | None = None,
    device: str | int | torch.device = "auto",
    sampler: Sampler | None = None,
    augment: Augment | None = None,
    **settings: Any,
) -> Loader:
    """Batches of every window in `dataset`, on `device`: 512 at a time, the last perhaps fewer.

    A `sampler` takes the place of `batch_size`, `shuffle` and `seed`. The other keywords change
    only the speed: threads, prefetch, cache and pin_memory.
    """
    for name in settings.keys() & {"rank", "world_size", "drop_last"}:
        raise SettingsError(
            f"{name} belongs to a sampler; pass sampler=barstore.ShuffledSampler(dataset, 512, "
            f"{name}={settings[name]!r})"
        )
    shuffle = parsed("shuffle", shuffle or False, switch)
    windows, spec = as_windows(dataset), LoaderSpec.pick(gather([LoaderSpec], settings, None))
    if windows.has_own_getitem:
        warnings.warn(
            f"barstore.loader gathers whole batches, and never calls {type(windows).__name__}"
            ".__getitem__; change the batches instead, or use torch's DataLoader",
            BarstoreWarning,
            stacklevel=2,
        )
    if sampler is None:
        kind = ShuffledSampler if shuffle else OrderedSampler
        sampler = kind(windows, 512 if batch_size is None else batch_size, seed=seed)
    elif batch_size is not None or shuffle or seed is not None:
        raise SettingsError("a sampler decides batch_size, shuffle and seed; give them to it alone")
    else:
        _check_sampler(sampler, windows)
    if augment is not None:
        _check_augment(augment, windows)
    return Loader(windows, sampler, choose_device(device), spec, augment)


def _check_sampler(sampler: Sampler, windows: WindowDataset) -> None:
    if not isinstance(sampler, Sampler):
        raise SettingsError(
            f"sampler must be one of barstore's, such as barstore.ShuffledSampler(dataset, 512), "
            f"not a {type(sampler).__name__}; others work with torch's DataLoader"
        )
    if sampler.dataset.identity != windows.identity:
        raise SettingsError(
            f"the sampler is for other windows ({sampler.dataset}) than the loader ({windows}); "
            "make both from one dataset"
        )


def _check_augment(augment: Augment, windows: WindowDataset) -> None:
    if not isinstance(augment, Augment):
        raise SettingsError("augment must be a barstore.Augment; wrap yours as Augment(custom=...)")
    if windows.split != "train":
        raise SettingsError(
            f"only the train split is augmented, and this dataset's is {windows.split}; "
            "leave out augment, so that validation and scores see the windows as they are"
        )
