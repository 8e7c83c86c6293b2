"""An IterableDataset, for trainers that want one."""

import warnings
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import Any

import torch
from torch.utils.data import IterableDataset, default_collate, get_worker_info

from barstore.errors import BarstoreWarning, SettingsError
from barstore.options import integer, parsed
from barstore.train.dataset.window_dataset import Windows
from barstore.train.sampling.block_sampler import BlockSampler

_WINDOWS_AT_ONCE = 256


class WindowStream(IterableDataset[Any]):
    """A BlockSampler's windows, one by one or, with `batch_size`, as whole batches.

    Workers take its batches in turn, so they share one buffer in the page cache, and the order
    of whole batches is the same for any number of them. The keywords are BlockSampler's.
    """

    def __init__(self, dataset: Windows, batch_size: int | None = None, **settings: Any) -> None:
        self._batched = batch_size is not None
        if settings.get("drop_last") and not self._batched:
            raise SettingsError("drop_last needs a batch_size; give the stream one")
        size = _WINDOWS_AT_ONCE if batch_size is None else batch_size
        self._sampler = BlockSampler(dataset, size, **settings)
        self._sampler.blocks  # noqa: B018 - made now, so that forked workers share it
        # Epoch, position, and whether that was read; shared, so it reaches persistent workers.
        self._place = torch.zeros(3, dtype=torch.int64, device="cpu")
        self._place.share_memory_()  # type: ignore[no-untyped-call]

    def __len__(self) -> int:
        return len(self._sampler) if self._batched else len(self._sampler.share)

    def set_epoch(self, epoch: int, position: int = 0) -> None:
        """Call before each pass. `position` skips that many whole batches, to resume."""
        if position and not self._batched:
            raise SettingsError("position counts batches; give the stream a batch_size")
        self._place[0] = parsed("epoch", epoch, integer(0))
        self._place[1] = parsed("position", position, integer(0, len(self)))
        self._place[2] = False

    def __iter__(self) -> Iterator[Any]:
        epoch, position, repeated = self._place.tolist()
        info, dataset = get_worker_info(), self._sampler.dataset
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        dataset.store.check_not_replaced()
        if worker == 0:
            self._place[2] = True
            if repeated:
                message = f"this pass repeats epoch {epoch}; call set_epoch() before each one"
                warnings.warn(message, BarstoreWarning, stacklevel=2)
        with closing(self._sampler.batches(epoch, position)) as batches:
            for items in islice(batches, worker, None, workers):
                samples = dataset.__getitems__(items)
                yield from [default_collate(samples)] if self._batched else samples  # type: ignore[arg-type]
