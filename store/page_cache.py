"""Tell the operating system which parts of a store's data file to cache next, or to drop."""

import ctypes
import mmap
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from barstore.store.format.manifest import DATA
from barstore.store.reader import Store

HUGE_PAGE = 2 << 20
_READ_AHEAD = 128 << 10  # Linux's default, and the most that one MADV_WILLNEED call reads


class PageCacheHints:
    """Gives page-cache hints for a store's data file.

    Hints never change what a read returns. A hint that the system does not have is skipped.
    """

    def __init__(self, store: Store) -> None:
        self._rows = store.rows
        try:
            # A separate map, because advice on the store's map would also affect later readers.
            self._map = np.asarray(np.memmap(store.path / DATA, np.uint8, "r"))
        except (OSError, ValueError):
            self._map = np.empty(0, np.uint8)  # the file was deleted; the store's map still works
        for advice in ("MADV_RANDOM", "MADV_HUGEPAGE"):
            _advise(self._map.ctypes.data, 0, len(self._map), advice)

    def fetch(self, first: int, stop: int) -> None:
        """Read the bytes from `first` up to `stop` into the page cache, without holding the GIL."""
        base, stop = self._map.ctypes.data, min(stop, len(self._map))
        # Where supported, one page fault reads a huge page, three times as fast as MADV_WILLNEED.
        for offset in range(first, stop - HUGE_PAGE + 1, HUGE_PAGE):
            ctypes.memmove(ctypes.create_string_buffer(1), base + offset, 1)
        for offset in range(first, stop, _READ_AHEAD):
            _advise(base, offset, min(offset + _READ_AHEAD, stop), "MADV_WILLNEED")
        _advise(base, first, stop, "MADV_DONTNEED")  # stays cached, but is not counted twice in RSS

    def release(self, first: int, stop: int) -> None:
        """Unmap a range of bytes, so that its pages are evicted first when memory is short."""
        _advise(self._rows.ctypes.data, first, min(stop, self._rows.nbytes), "MADV_DONTNEED")


def unmap_pages(*arrays: NDArray[Any]) -> None:
    """Stop counting the pages of these arrays as this process's memory. They stay in the cache.

    Each array must be a contiguous part of a read-only map of a file. Other memory would be zeroed.
    """
    for array in arrays:
        _advise(0, array.ctypes.data, array.ctypes.data + array.nbytes, "MADV_DONTNEED")


def _advise(base: int, first: int, stop: int, advice: str) -> None:
    if first < stop and hasattr(mmap, advice):
        first -= first % mmap.PAGESIZE
        address, length = ctypes.c_void_p(base + first), ctypes.c_size_t(stop - first)
        _libc().madvise(address, length, getattr(mmap, advice))  # mmap.madvise would hold the GIL


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
