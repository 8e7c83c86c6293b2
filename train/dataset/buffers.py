"""Memory for batches. Fresh pages cost more than the gather that fills them, so it is reused."""

import math
import weakref
from collections import deque

import numpy as np
import torch
from numpy.typing import NDArray

from barstore.store.page_cache import HUGE_PAGE

Floats = NDArray[np.float32]

_ALIGNMENT = 64  # torch's own, so that kernels take the same paths and round the same


def aligned(count: int) -> Floats:
    """From numpy, since it asks the kernel for huge pages and torch does not."""
    alignment = HUGE_PAGE if 4 * count > HUGE_PAGE // 2 else _ALIGNMENT
    raw = np.empty(4 * count + 2 * alignment, np.uint8)
    return raw[-raw.ctypes.data % alignment :][: 4 * count].view(np.float32)


class Buffers:
    """A ring of buffers, each lent until no tensor, view or array refers to it any more.

    A batch that is kept thus keeps its buffer, and the ring makes another. There is no lock for a
    fork to catch: a deque's ends are atomic.
    """

    def __init__(self, *, pinned: bool = False) -> None:
        self.spare = 3  # the most that are kept while not on loan
        self._free: deque[Floats] = deque()
        self._pinned = pinned

    def empty(self, *shape: int) -> torch.Tensor:
        count = math.prod(shape)
        try:
            buffer = self._free.pop()  # the latest, which is likeliest to be in the cache
        except IndexError:
            buffer = self._new(count)
        if len(buffer) < count:
            buffer = self._new(count)
        loan = buffer[:count].reshape(shape)  # held by the tensor's storage, and nothing else
        weakref.finalize(loan, self._take_back, buffer).atexit = False
        return torch.from_numpy(loan)

    def _take_back(self, buffer: Floats) -> None:
        if len(self._free) < self.spare:
            self._free.append(buffer)

    def _new(self, count: int) -> Floats:
        if self._pinned:
            return torch.empty(count, dtype=torch.float32, device="cpu", pin_memory=True).numpy()
        return aligned(count)
