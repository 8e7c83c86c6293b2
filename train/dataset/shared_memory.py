"""Send batches from a DataLoader's workers through shared memory that is used again.

torch copies every tensor into new shared memory, which takes ten times as long as gathering it.
Here a worker gathers straight into a shared buffer and lends it to the loop. The buffer's first
byte is 1 until the loop drops the batch. Small tensors, such as labels, go through the pipe.
"""

import math
import os
import shutil
import warnings
import weakref
from collections import deque
from functools import cache
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import get_worker_info

from barstore.errors import BarstoreWarning
from barstore.formatting import size
from barstore.train.dataset.buffers import Buffers

_HEADER = 16  # floats before a buffer's values, which keeps torch's alignment
_PIPE_BYTES = 1 << 17  # up to this size, the pipe is quicker than passing a file descriptor
_MAX_BUFFERS = 8  # of one worker; if the loop keeps more batches, the oldest are its own for good
_loans: "set[weakref.finalize[Any, Any]]" = set()


class _Buffer:
    """Shared memory for one batch."""

    def __init__(self, count: int) -> None:
        self.memory = torch.empty(0, dtype=torch.float32, device="cpu")
        self.memory.set_(torch.UntypedStorage._new_shared(4 * (_HEADER + count)))  # type: ignore[no-untyped-call]
        self.is_lent, self.values = np.split(self.memory.numpy(), [_HEADER])
        self.view: Any = lambda: None  # a weak reference to what this worker's tensors are made of


class SharedBuffers(Buffers):
    """A worker's pool. A buffer is free when neither the worker nor the loop refers to it."""

    def __init__(self) -> None:
        self._buffers: deque[_Buffer] = deque(maxlen=_MAX_BUFFERS)

    def empty(self, *shape: int) -> torch.Tensor:
        """Return an uninitialised float32 tensor, in shared memory if it is large."""
        if 4 * (count := math.prod(shape)) <= _PIPE_BYTES:
            return torch.empty(shape, dtype=torch.float32, device="cpu")
        free = [each for each in self._buffers if each.view() is None and not each.is_lent[0]]
        if not (buffer := next((each for each in free if len(each.values) >= count), None)):
            _warn_if_workers_lack_room(4 * count)
            for too_small in free:
                self._buffers.remove(too_small)
            self._buffers.append(buffer := _Buffer(count))
        buffer.view = weakref.ref(view := buffer.values[:count].reshape(shape))
        return torch.from_numpy(view)

    def packed(self, item: Any) -> tuple[Any, ...]:
        """Return what `_unpacked` needs to make `item` again in the loop's process."""
        if type(item) is torch.Tensor and item.is_cpu and not item.requires_grad:
            for buffer in tuple(self._buffers):
                is_start = item.data_ptr() == buffer.values.ctypes.data and item.is_contiguous()
                if is_start and item.dtype == torch.float32 and not buffer.is_lent[0]:
                    buffer.is_lent[0] = 1
                    return _borrowed, buffer.memory, item.shape
            if item.dtype in (torch.float32, torch.int64, torch.bool) and not item.is_sparse:
                return (torch.from_numpy, item.numpy()) if item.nbytes <= _PIPE_BYTES else (item,)
        return (item,)


@cache
def _buffers_of(process: int) -> SharedBuffers:
    return SharedBuffers()


def worker_buffers() -> SharedBuffers | None:
    """Return the pool of this process if it is a DataLoader's worker, and otherwise None."""
    return _buffers_of(os.getpid()) if get_worker_info() else None


def _unpacked(first: Any, *arguments: Any) -> Any:
    return first(*arguments) if arguments else first


def _borrowed(memory: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """Return a worker's batch, and give its buffer back when nothing refers to it any more."""
    is_lent, values = np.split(memory.numpy(), [_HEADER])
    view: NDArray[np.float32] = values[: shape.numel()].reshape(shape)
    _loans.difference_update([loan for loan in tuple(_loans) if not loan.alive])
    _loans.add(weakref.finalize(view, is_lent.fill, 0))
    return torch.from_numpy(view)


def _keep_loans() -> None:
    """Never give back the batches that exist at a fork, because two processes then have them."""
    while _loans:
        _loans.pop().detach()


class SentList(list[Any]):
    """The tensors of a batch that a worker sends to the loop, where they arrive as a list."""


class SentDict(dict[str, Any]):
    """The tensors of a batch that a worker sends to the loop, where they arrive as a dict."""


def _reduce(batch: SentList | SentDict) -> tuple[Any, ...]:
    names, items = (list(batch), batch.values()) if isinstance(batch, dict) else (None, batch)
    return _received, (names, [*map(_buffers_of(os.getpid()).packed, items)])


def _received(names: list[str] | None, packed: list[tuple[Any, ...]]) -> Any:
    items = [_unpacked(*item) for item in packed]
    return items if names is None else dict(zip(names, items, strict=True))


ForkingPickler.register(SentList, _reduce)
ForkingPickler.register(SentDict, _reduce)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_keep_loans)


@cache
def _shared_memory_bytes() -> float:
    return shutil.disk_usage("/dev/shm").total if Path("/dev/shm").is_dir() else math.inf


def shared_memory_problem(batch_bytes: int, in_flight: int) -> str | None:
    """Return a message if `in_flight` queued batches and two in use do not fit, or else None.

    Workers die of a bus error when /dev/shm fills up.
    """
    needed, total = batch_bytes * (in_flight + 2), _shared_memory_bytes()
    if total < needed:
        return f"the workers' batches need {size(needed)} of /dev/shm, which has {size(total)}"
    return None


def _warn_if_workers_lack_room(batch_bytes: int) -> None:
    """In a DataLoader's first worker, warn if three buffers for each worker do not fit."""
    worker = get_worker_info()
    if worker is None or worker.id:
        return
    if problem := shared_memory_problem(batch_bytes, 3 * worker.num_workers):
        advice = "use barstore.loader, fewer workers, or a larger --shm-size in Docker"
        warnings.warn(f"{problem}; {advice}", BarstoreWarning, stacklevel=2)
