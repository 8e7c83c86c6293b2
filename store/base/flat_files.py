"""Large flat files: reserving them, writing them from many threads, and their checksums."""

import errno
import hashlib
import os
import tempfile
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import xxhash
from numpy.typing import DTypeLike, NDArray

BLOCK_BYTES = 8 << 20
# Larger writes make Linux find whole huge pages, and pass over those that the spill has just freed:
# in a virtual machine, that made the rows 30% slower to write.
_WRITE_BYTES = 1 << 20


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
        data = array.reshape(-1).view(np.uint8).data
        with self._lock:
            self.file.seek(offset)
            for first in range(0, len(data), _WRITE_BYTES):
                self.file.write(data[first : first + _WRITE_BYTES])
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


def block_digest(path: Path, number: int, entry: Mapping[str, Any]) -> str:
    """Of one block of a file that has this entry in a manifest. Read, so that no cut is fatal."""
    first, hasher = number * entry["block_bytes"], xxhash.xxh3_64()
    left, buffer = min(entry["block_bytes"], entry["bytes"] - first), memoryview(bytearray(1 << 18))
    with path.open("rb", buffering=0) as file:
        file.seek(first)
        while count := file.readinto(buffer[:left]):
            hasher.update(buffer[:count])
            left -= count
    return hasher.hexdigest()


def checksums(path: Path, before: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """A file's entry in the manifest. One that has only grown keeps the blocks of `before`."""
    size, block = path.stat().st_size, before["block_bytes"] if before else BLOCK_BYTES
    kept = before["xxh3_64"][: before["bytes"] // block] if before else []
    data = np.memmap(path, np.uint8, "r") if size else np.empty(0, np.uint8)
    blocks = [data[first : first + block] for first in range(len(kept) * block, size, block)]
    digests = [*kept, *(xxhash.xxh3_64_hexdigest(own.data) for own in blocks)]
    return {"bytes": size, "block_bytes": block, "xxh3_64": digests}


class Scratch:
    """An array on disk."""

    def __init__(self, file: ArrayFile, dtype: DTypeLike, name: str = "") -> None:
        self.dtype, self.name = np.dtype(dtype), name
        self.count = 0
        self._file = file
        self._lock = threading.Lock()

    def append(self, array: NDArray[Any]) -> int:
        """Returns the place of the first item."""
        with self._lock:
            first = self.count
            self.count += len(array)
        self.put(first, array)
        return first

    def reserve(self, count: int) -> None:
        self._file.reserve(count * self.dtype.itemsize)
        self.count = count

    def put(self, first: int, array: NDArray[Any]) -> None:
        self._file.write(first * self.dtype.itemsize, array.astype(self.dtype, copy=False))

    def discard(self) -> None:
        """Give the space back early. Windows refuses while the file is mapped."""
        if self.count:
            with suppress(PermissionError), self._file.file as file:
                size = file.seek(0, os.SEEK_END)
                if self.name:  # checkpoints count on its size, also after a kill just here
                    with (holes := Path(f"{file.name}.holes")).open("wb") as other:
                        other.truncate(size)
                    holes.replace(file.name)
                file.truncate(0)
                file.truncate(size)
            self.count = 0

    def mapped(self, count: int | None = None, *, writable: bool = False) -> NDArray[Any]:
        """Its first `count` items, or all."""
        if not (count := self.count if count is None else count):
            return np.empty(0, self.dtype)
        mode: Any = "r+" if writable else "r"
        return np.asarray(np.memmap(self._file.file, self.dtype, mode, shape=count))


def unnamed_scratch(folder: Path | None, dtype: DTypeLike, open_files: ExitStack) -> Scratch:
    """Its file has no name, so not even a kill leaves it behind."""
    return Scratch(ArrayFile(open_files.enter_context(tempfile.TemporaryFile(dir=folder))), dtype)
