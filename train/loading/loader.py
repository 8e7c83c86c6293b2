"""`barstore.loader`: gather batches on background threads, ahead of the loop that uses them."""

import time
import warnings
from collections.abc import Generator, Mapping
from contextlib import closing
from functools import partial
from itertools import accumulate, islice, pairwise
from typing import Any, Unpack

import numpy as np
import torch

from barstore.errors import BarstoreWarning, SettingsError
from barstore.machine import cores
from barstore.options import merge_options, parsed, switch
from barstore.train.dataset.batch import Batch
from barstore.train.dataset.buffers import Buffers
from barstore.train.dataset.gather import Located
from barstore.train.dataset.window_dataset import DatasetOrSubset, WindowDataset, as_window_dataset
from barstore.train.loading.augment import Augment
from barstore.train.loading.to_device import transfer_to
from barstore.train.runtime.devices import choose_device
from barstore.train.runtime.prefetch import prefetched
from barstore.train.sampling.samplers import OrderedSampler, Sampler, ShuffledSampler
from barstore.train.settings.keywords import LoaderOptions
from barstore.train.settings.run_options import LoaderSpec

_BARS_AT_ONCE = 1 << 20
_SECONDS_BETWEEN_CHECKS = 0.1  # checking the store for every batch would cost 10% at lookback 64


def default_threads() -> int:
    """Return the default number of threads. Each copies about 4 GB/s, so 4 suffice for a GPU."""
    return min(cores(), 4)


class Loader:
    """An iterable of batches on a device. Each pass over it is one epoch.

    Its sampler keeps the epoch and the number of batches that the loop has received.
    """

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
        self.gatherer = dataset.cached_gatherer(spec.cache, device)
        pinned = spec.pin_memory and device.type == "cuda"
        self._buffers = Buffers(pinned=True) if pinned else dataset.buffers
        self._buffers.max_free = max(self._buffers.max_free, self.prefetch + self.threads + 3)
        self._transfer, self.augment = transfer_to(device), augment
        self._spec, self._next_check = spec, 0.0

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Generator[Any, None, None]:
        """Start the next pass, and yield each batch as the documented tuple or dict."""
        return self.sampler.next_pass(self._batches)

    def named_batches(self) -> Generator[Batch, None, None]:
        """Start the next pass, as `iter(self)` does, but yield each batch as a `Batch`."""
        return self.sampler.next_pass(partial(self._batches, named=True))

    def __reduce__(self) -> tuple[Any, ...]:
        return Loader, (self.dataset, self.sampler, self.device, self._spec, self.augment)

    def set_epoch(self, epoch: int, position: int | None = None) -> None:
        """Make the next pass start at batch `position` of `epoch`. See `Sampler.set_epoch`."""
        self.sampler.set_epoch(epoch, position)

    def state_dict(self) -> dict[str, Any]:
        """Return the epoch, the number of its batches received, and what decides their order."""
        return self.sampler.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass continue from a `state_dict()`. Raise if its settings differ."""
        self.sampler.load_state_dict(state)

    def _batches(
        self, epoch: int, position: int, named: bool = False
    ) -> Generator[Any, None, None]:
        tasks = self._locate(epoch, position)
        with closing(prefetched(self._load, tasks, self.threads, self.prefetch)) as batches:
            for step, batch in enumerate(batches, position):
                self._transfer.receive(batch)
                if self.augment is None:
                    yield batch if named else batch.for_user()
                else:  # Augment is public, so it and its `custom` callback use the user's form
                    changed = self.augment(batch.for_user(), epoch, step, self.sampler.spec.rank)
                    yield Batch.from_user(changed) if named else changed
                    del changed  # free it before the next copy is made
        self.dataset.store.check_not_overwritten()

    def _locate(self, epoch: int, position: int) -> Generator[Located, None, None]:
        """Yield each batch's index entries. Looking up several at once saves numpy's overhead."""
        with closing(self.sampler.batches(epoch, position)) as batches:
            for first in batches:
                extra = _BARS_AT_ONCE // (len(first) * self.dataset.lookback)
                group = [first, *islice(batches, min(extra, 32))]
                located = self.dataset.locate(np.concatenate(group))
                for start, stop in pairwise(accumulate(map(len, group), initial=0)):
                    yield {name: values[start:stop] for name, values in located.items()}

    def _load(self, located: Located) -> Batch:
        """Gather one batch and move it to the device. This runs on a prefetch thread."""
        if (now := time.monotonic()) > self._next_check:
            self.dataset.store.check_not_overwritten()
            self._next_check = now + _SECONDS_BETWEEN_CHECKS
        return self._transfer.send(partial(self.gatherer.gather, located, self._buffers))


def loader(
    dataset: DatasetOrSubset,
    batch_size: int | None = None,
    *,
    shuffle: bool = False,
    seed: int | None = None,
    device: str | int | torch.device = "auto",
    sampler: Sampler | None = None,
    augment: Augment | None = None,
    **settings: Unpack[LoaderOptions],
) -> Loader:
    """Return an iterable over batches of every window in `dataset`, on `device`.

    A batch has `batch_size` windows (default 512), and the last may have fewer. A `sampler`
    replaces `batch_size`, `shuffle` and `seed`. The keywords `threads`, `prefetch`, `cache` and
    `pin_memory` change only the speed.
    """
    for name, value in settings.items():
        if name in ("rank", "world_size", "drop_last"):
            example = f"sampler=barstore.ShuffledSampler(dataset, 512, {name}={value!r})"
            raise SettingsError(f"{name} belongs to a sampler; pass {example}")
    shuffle = parsed("shuffle", shuffle or False, switch)
    dataset = as_window_dataset(dataset)
    spec = LoaderSpec.pick(merge_options([LoaderSpec], settings, None))
    if dataset.overrides_getitem:
        message = (
            f"barstore.loader gathers whole batches, and never calls {type(dataset).__name__}"
            ".__getitem__; change the batches instead, or use torch's DataLoader"
        )
        warnings.warn(message, BarstoreWarning, stacklevel=2)
    if sampler is None:
        kind = ShuffledSampler if shuffle else OrderedSampler
        sampler = kind(dataset, 512 if batch_size is None else batch_size, seed=seed)
    elif batch_size is not None or shuffle or seed is not None:
        raise SettingsError("a sampler decides batch_size, shuffle and seed; give them only to it")
    elif not isinstance(sampler, Sampler):
        raise SettingsError(
            f"sampler must be one of barstore's, such as barstore.ShuffledSampler(dataset, 512), "
            f"not a {type(sampler).__name__}; others work with torch's DataLoader"
        )
    elif sampler.dataset.identity != dataset.identity:
        raise SettingsError(
            f"the sampler is for other windows ({sampler.dataset}) than the loader ({dataset}); "
            "make both from one dataset"
        )
    if not isinstance(augment, Augment | None):
        raise SettingsError("augment must be a barstore.Augment; wrap yours as Augment(custom=...)")
    if augment is not None and dataset.split not in ("train", "all"):
        raise SettingsError(
            f"only the train split is augmented, and this dataset's split is {dataset.split}; "
            "leave out augment, so that validation and scoring see unchanged windows"
        )
    return Loader(dataset, sampler, choose_device(device), spec, augment)
