"""Large flat files: reserving them, writing them from many threads, and their checksums."""

import errno
import hashlib
import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import xxhash
from numpy.typing import NDArray

BLOCK_BYTES = 8 << 20


class ArrayFile:
    """Writes arrays at byte offsets of one open file, from any thread."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self._lock = threading.Lock()

    def reserve(self, size: int) -> None:
        """Claim the disk space now: a sparse file meets a full disk later, as SIGBUS."""
        if size and hasattr(os, "posix_fallocate"):
            try:
                os.posix_fallocate(self.file.fileno(), 0, size)
            except OSError as error:
                if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
                    raise
        if self.file.seek(0, os.SEEK_END) < size:
            self.file.truncate(size)

    def write(self, offset: int, array: NDArray[Any]) -> None:
        with self._lock:
            self.file.seek(offset)
            self.file.write(array.reshape(-1).view(np.uint8).data)
            self.file.flush()

    @contextmanager
    def syncing(self) -> Iterator[None]:
        """Keep the disk busy with what has been written, so that the last sync finds little."""
        done = threading.Event()

        def keep_syncing() -> None:
            while not done.wait(0.02):
                os.fsync(self.file.fileno())

        with ThreadPoolExecutor(1) as thread:
            syncs = thread.submit(keep_syncing)
            try:
                yield
            finally:
                done.set()
            syncs.result()


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def checksums(path: Path) -> dict[str, Any]:
    """A file's entry in the manifest."""
    data = np.memmap(path, np.uint8, "r")
    blocks = [data[first : first + BLOCK_BYTES] for first in range(0, len(data), BLOCK_BYTES)]
    return {
        "bytes": len(data),
        "block_bytes": BLOCK_BYTES,
        "xxh3_64": [xxhash.xxh3_64_hexdigest(block.data) for block in blocks],
    }
