"""Reusable memory for batches. Getting new pages from the kernel costs more than filling them."""

import math
import weakref
from collections import defaultdict, deque

import numpy as np
import torch
from numpy.typing import NDArray

from barstore.store.page_cache import HUGE_PAGE

_TORCH_ALIGNMENT = 64  # in bytes; with another, torch's kernels could round differently


def aligned_array(count: int) -> NDArray[np.float32]:
    """Return an uninitialised array of `count` floats, aligned to a huge page if it is large.

    numpy allocates it, because numpy asks the kernel for huge pages and torch does not.
    """
    alignment = HUGE_PAGE if 4 * count > HUGE_PAGE // 2 else _TORCH_ALIGNMENT
    raw = np.empty(4 * count + 2 * alignment, np.uint8)
    return raw[-raw.ctypes.data % alignment :][: 4 * count].view(np.float32)


class Buffers:
    """A pool of buffers. Each returns to the pool when no tensor, view or array refers to it.

    So a batch that the user keeps is never overwritten: the pool allocates another buffer. The pool
    has no lock, which a fork could copy while it is held. It relies on a deque's atomic operations.
    """

    def __init__(self, *, pinned: bool = False) -> None:
        self.max_free = 3  # the number of unused buffers that are kept for each shape of window
        self._free = defaultdict[tuple[int, ...], deque[NDArray[np.float32]]](deque)
        self._pinned = pinned

    def empty(self, *shape: int) -> torch.Tensor:
        """Return an uninitialised float32 tensor whose memory belongs to the pool."""
        count, free = math.prod(shape), self._free[shape[1:]]
        try:
            buffer = free.pop()  # the last one used is the likeliest to be in the CPU cache
        except IndexError:
            buffer = self._allocate(count)
        if len(buffer) < count:
            buffer = self._allocate(count)
        view = buffer[:count].reshape(shape)  # only the tensor's storage refers to this view
        weakref.finalize(view, self._release, free, buffer).atexit = False
        return torch.from_numpy(view)

    def _release(self, free: deque[NDArray[np.float32]], buffer: NDArray[np.float32]) -> None:
        if len(free) < self.max_free:
            free.append(buffer)

    def _allocate(self, count: int) -> NDArray[np.float32]:
        if self._pinned:
            return torch.empty(count, dtype=torch.float32, device="cpu", pin_memory=True).numpy()
        return aligned_array(count)
