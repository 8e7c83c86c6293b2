"""`barstore.WindowStream`: an IterableDataset, for trainers that require one."""

import warnings
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import Any, Unpack

import torch
from torch.utils.data import IterableDataset, default_collate, get_worker_info

from barstore.errors import BarstoreWarning, SettingsError
from barstore.options import integer, parsed
from barstore.train.dataset.window_dataset import DatasetOrSubset
from barstore.train.sampling.block_sampler import BlockSampler
from barstore.train.settings.keywords import SamplerOptions

_WINDOWS_AT_ONCE = 256


class StreamOptions(SamplerOptions, total=False):
    """The keywords that `WindowStream` passes on to `BlockSampler`."""

    buffer: int | str
    block: int | str


class WindowStream(IterableDataset[Any]):
    """Yields windows in a BlockSampler's order: one by one or, with `batch_size`, in batches.

    A DataLoader's workers take the batches in turn. So they read the same part of the page cache,
    and the order of the batches does not depend on the number of workers. The epoch and the
    position are kept in shared memory, so that `set_epoch` reaches persistent workers.
    """

    def __init__(
        self,
        dataset: DatasetOrSubset,
        batch_size: int | None = None,
        **settings: Unpack[StreamOptions],
    ) -> None:
        self._batched = batch_size is not None
        if settings.get("drop_last") and not self._batched:
            raise SettingsError("drop_last needs a batch_size; give the stream one")
        size = _WINDOWS_AT_ONCE if batch_size is None else batch_size
        self._sampler = BlockSampler(dataset, size, **settings)
        self._sampler.blocks  # noqa: B018 - computed now, so that forked workers share it
        self._next_pass = torch.zeros(3, dtype=torch.int64, device="cpu")  # epoch, position, begun
        self._next_pass.share_memory_()  # type: ignore[no-untyped-call]

    def __len__(self) -> int:
        return len(self._sampler) if self._batched else len(self._sampler.rank_slots)

    def set_epoch(self, epoch: int, position: int = 0) -> None:
        """Set the epoch of the next pass, and the batches to skip. Call this before each pass."""
        if position and not self._batched:
            raise SettingsError("position counts batches; give the stream a batch_size")
        self._next_pass[0] = parsed("epoch", epoch, integer(0))
        self._next_pass[1] = parsed("position", position, integer(0, len(self)))
        self._next_pass[2] = False

    def __iter__(self) -> Iterator[Any]:
        epoch, position, begun_before = self._next_pass.tolist()
        info, dataset = get_worker_info(), self._sampler.dataset
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        dataset.store.check_not_replaced()
        if worker == 0:
            self._next_pass[2] = True
            if begun_before:
                message = f"this pass repeats epoch {epoch}; call set_epoch() before each one"
                warnings.warn(message, BarstoreWarning, stacklevel=2)
        with closing(self._sampler.batches(epoch, position)) as batches:
            for items in islice(batches, worker, None, workers):
                samples = dataset.__getitems__(items)
                yield from [default_collate(samples)] if self._batched else samples  # type: ignore[arg-type]
