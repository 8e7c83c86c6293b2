"""Telling the kernel which stretches of a store's data file are wanted next, and which no more."""

import ctypes
import mmap
from functools import cache

import numpy as np

from barstore.store.format.manifest import DATA
from barstore.store.reader import Store

HUGE_PAGE = 2 << 20
_READ_AHEAD = 128 << 10  # one WILLNEED reads at most the disk's read-ahead, by default this


class Pager:
    """Only hints: nothing here changes what a read returns, and an unknown hint is skipped."""

    def __init__(self, store: Store) -> None:
        self._rows = store.rows
        try:
            # A map of its own, since advice on how to fault would outlive the pass in the store's.
            self._own = np.asarray(np.memmap(store.path / DATA, np.uint8, "r"))
        except (OSError, ValueError):
            self._own = np.empty(0, np.uint8)  # deleted while in use: the store's map still reads
        for advice in ("MADV_RANDOM", "MADV_HUGEPAGE"):
            _advise(self._own.ctypes.data, 0, len(self._own), advice)

    def fetch(self, first: int, stop: int) -> None:
        """Read these bytes into the page cache, without holding the GIL."""
        base, stop = self._own.ctypes.data, min(stop, len(self._own))
        # Where the kernel can, one fault reads a whole huge page, at three times WILLNEED's speed.
        for offset in range(first, stop - HUGE_PAGE + 1, HUGE_PAGE):
            ctypes.memmove(ctypes.create_string_buffer(1), base + offset, 1)
        for offset in range(first, stop, _READ_AHEAD):
            _advise(base, offset, min(offset + _READ_AHEAD, stop), "MADV_WILLNEED")
        _advise(base, first, stop, "MADV_DONTNEED")  # still cached, but not counted twice

    def release(self, first: int, stop: int) -> None:
        """Unmap these bytes, so that they are the first to go when memory is short."""
        _advise(self._rows.ctypes.data, first, min(stop, self._rows.nbytes), "MADV_DONTNEED")


def _advise(base: int, first: int, stop: int, advice: str) -> None:
    if first < stop and hasattr(mmap, advice):
        first -= first % mmap.PAGESIZE
        address, length = ctypes.c_void_p(base + first), ctypes.c_size_t(stop - first)
        _libc().madvise(address, length, getattr(mmap, advice))  # mmap's own would hold the GIL


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
