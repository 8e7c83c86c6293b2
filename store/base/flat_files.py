"""Reserve large flat files, write them from many threads, and compute their checksums."""

import errno
import hashlib
import os
import tempfile
import threading
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import xxhash
from numpy.typing import DTypeLike, NDArray

BLOCK_BYTES = 8 << 20
# Larger writes make Linux look for free huge pages, and not reuse the pages that the spill has just
# freed. In a virtual machine, that made writing the rows 30% slower.
_WRITE_BYTES = 1 << 20


class ArrayFile:
    """Writes arrays at byte offsets of one open file, from any thread."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self._lock = threading.Lock()

    def reserve(self, size: int) -> None:
        """Allocate `size` bytes on disk now.

        With a sparse file, a full disk would only show later, as a SIGBUS crash in a mapped write.
        """
        if size and hasattr(os, "posix_fallocate"):
            try:
                os.posix_fallocate(self.file.fileno(), 0, size)
            except OSError as error:
                if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
                    raise
        if self.file.seek(0, os.SEEK_END) < size:
            self.file.truncate(size)

    def write(self, offset: int, array: NDArray[Any]) -> None:
        """Write the bytes of `array` at the byte offset `offset`."""
        data = array.reshape(-1).view(np.uint8).data
        with self._lock:
            self.file.seek(offset)
            for first in range(0, len(data), _WRITE_BYTES):
                self.file.write(data[first : first + _WRITE_BYTES])
            self.file.flush()


def digest(path: Path) -> str:
    """Return the XXH3-128 checksum of a complete file, in hex."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def block_digest(path: Path, number: int, entry: Mapping[str, Any]) -> str:
    """Return the checksum of block `number` of a file. `entry` is the file's manifest entry.

    The file is read and not mapped, because a map would crash if the file were truncated.
    """
    first, hasher = number * entry["block_bytes"], xxhash.xxh3_64()
    left, buffer = min(entry["block_bytes"], entry["bytes"] - first), memoryview(bytearray(1 << 18))
    with path.open("rb", buffering=0) as file:
        file.seek(first)
        while count := file.readinto(buffer[:left]):
            hasher.update(buffer[:count])
            left -= count
    return hasher.hexdigest()


def checksums(path: Path, before: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Return a file's manifest entry: its size, and the checksum of each block.

    If the file has only grown since the entry `before`, its full blocks are not read again.
    """
    size, step = path.stat().st_size, before["block_bytes"] if before else BLOCK_BYTES
    kept = before["xxh3_64"][: before["bytes"] // step] if before else []
    data = np.memmap(path, np.uint8, "r") if size else np.empty(0, np.uint8)
    blocks = [data[first : first + step] for first in range(len(kept) * step, size, step)]
    digests = [*kept, *(xxhash.xxh3_64_hexdigest(block.data) for block in blocks)]
    return {"bytes": size, "block_bytes": step, "xxh3_64": digests}


class ScratchArray:
    """A temporary array on disk. It has a `name` if checkpoints may refer to its file."""

    def __init__(self, file: ArrayFile, dtype: DTypeLike, name: str = "") -> None:
        self.dtype, self.name = np.dtype(dtype), name
        self.count = 0
        self._file = file
        self._lock = threading.Lock()

    def append(self, array: NDArray[Any]) -> int:
        """Add items at the end, from any thread, and return the index of the first."""
        with self._lock:
            first = self.count
            self.count += len(array)
        self.put(first, array)
        return first

    def reserve(self, count: int) -> None:
        """Allocate disk space for `count` items, and set the length to that."""
        self._file.reserve(count * self.dtype.itemsize)
        self.count = count

    def put(self, first: int, array: NDArray[Any]) -> None:
        """Write items from the index `first` on."""
        self._file.write(first * self.dtype.itemsize, array.astype(self.dtype, copy=False))

    def discard(self) -> None:
        """Free the disk space early. On Windows this does nothing while the file is mapped.

        The file keeps its size, because checkpoints check it. A named file is replaced by an empty
        sparse file in one rename, so that its size is right even if the process is killed here.
        """
        if self.count:
            with suppress(PermissionError), self._file.file as file:
                size = file.seek(0, os.SEEK_END)
                if self.name:
                    with (sparse := Path(f"{file.name}.holes")).open("wb") as replacement:
                        replacement.truncate(size)
                    sparse.replace(file.name)
                file.truncate(0)
                file.truncate(size)
            self.count = 0

    def mapped(self, count: int | None = None, *, writable: bool = False) -> NDArray[Any]:
        """Return a memory map of the first `count` items, or of all."""
        if not (count := self.count if count is None else count):
            return np.empty(0, self.dtype)
        mode: Any = "r+" if writable else "r"
        return np.asarray(np.memmap(self._file.file, self.dtype, mode, shape=count))


def unnamed_scratch(folder: Path | None, dtype: DTypeLike, open_files: ExitStack) -> ScratchArray:
    """Return a Scratch whose file has no name, so that even a killed process leaves nothing."""
    return ScratchArray(
        ArrayFile(open_files.enter_context(tempfile.TemporaryFile(dir=folder))), dtype
    )
