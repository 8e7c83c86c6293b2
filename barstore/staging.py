"""The hidden folder in which a store is written: its lock, its leftovers, and its publication."""

import ctypes
import os
import shutil
import sys
import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from barstore.atomic_write import MANIFEST, staging_path, sync, writing
from barstore.errors import BarstoreError, BarstoreWarning, OutputError, RemoteError
from barstore.formatting import size

WORTH_KEEPING_SECONDS = 10
"""Work that took less is removed after an interruption, and simply done again."""


class StagingFolder:
    """`result` becomes the store. `work` holds scratch files, and `key` says what they are for."""

    def __init__(self, target: Path) -> None:
        self.target, self.folder = target, staging_path(target)
        self.result, self.work = self.folder / "store", self.folder / "work"
        self._key, self._old = self.folder / "key", self.folder / "old"
        self._published = self.folder / "published"
        self._started: float | None = None
        self.resumed = False

    def start(self, key: str | None) -> None:
        """Keeps the work of an earlier attempt only if it has this key."""
        self.resumed = key is not None and self._key.exists() and self._key.read_text() == key
        if not self.resumed:
            self.clear()
            if key is not None:
                self._key.write_text(key)
        self._started = time.monotonic()
        self.result.mkdir(exist_ok=True)
        self.work.mkdir(exist_ok=True)

    def clear(self) -> None:
        self._key.unlink(missing_ok=True)  # first, so that half-removed work is never trusted
        for folder in (self.result, self.work, self._old):
            if folder.exists():
                shutil.rmtree(folder)

    def just_published(self, fingerprint: str) -> bool:
        """Whether an attempt was cut off after it had put this store in place."""
        return self._published.exists() and self._published.read_text() == fingerprint

    def publish(self, fingerprint: str, files: Iterable[str]) -> None:
        for path in (*(self.result / name for name in (*files, MANIFEST)), self.result):
            sync(path)
        self._published.write_text(fingerprint)
        self._key.unlink(missing_ok=True)  # `result` is about to hold the previous store
        if not self.target.exists():
            self.result.rename(self.target)
        elif not exchange(self.result, self.target):
            try:
                self.target.rename(self._old)
                self.result.rename(self.target)
            finally:
                self.restore()
        sync(self.target.parent)

    def restore(self) -> None:
        """Undoes the first of two renames, if the second never came."""
        if self._old.exists() and not self.target.exists():
            self._old.rename(self.target)

    def is_worth_keeping(self, error: BaseException) -> bool:
        if self._started is None:  # any work here is an earlier attempt's
            return self._key.exists() or self._published.exists()
        long = self.resumed or time.monotonic() - self._started >= WORTH_KEEPING_SECONDS
        passing = isinstance(error, OutputError | RemoteError)
        bad_input = isinstance(error, BarstoreError) and not passing
        if keep := long and not bad_input and self._key.exists():
            message = f"the work so far is in {self.folder}; run the same command again to use it"
            warnings.warn(message, BarstoreWarning, stacklevel=1)
        return keep

    def remove(self) -> None:
        self.restore()
        self.clear()
        shutil.rmtree(self.folder, ignore_errors=True)


@contextmanager
def staging_folder(out: Path) -> Iterator[StagingFolder]:
    """The sole right to write `out`. Nothing stays of a draft that ends well."""
    draft = StagingFolder(Path(os.path.realpath(out)))
    with writing(out):
        created = [folder for folder in draft.target.parents if not folder.exists()]
        try:
            with _locked(draft.folder, out):
                try:
                    draft.restore()
                    for litter in draft.folder.glob(".sql.*"):
                        shutil.rmtree(litter)
                    yield draft
                except BaseException as error:
                    with suppress(OSError):
                        if not draft.is_worth_keeping(error):
                            draft.remove()
                    raise
                draft.remove()
        finally:
            with suppress(OSError):
                for folder in created:
                    folder.rmdir()


@contextmanager
def _locked(folder: Path, out: Path) -> Iterator[None]:
    """By the operating system, so that the lock of a dead process is gone with it."""
    while True:
        folder.parent.mkdir(parents=True, exist_ok=True)
        folder.mkdir(0o700, exist_ok=True)
        # Checkpoints are pickles, so nobody else may have put them there.
        if folder.is_symlink() or (os.name == "posix" and folder.stat().st_uid != os.geteuid()):
            raise OutputError(
                f"{folder} is another user's; have it removed, or choose another path"
            )
        with suppress(FileNotFoundError):
            descriptor = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)
            break
    try:
        if not _try_lock(descriptor) or not os.fstat(descriptor).st_nlink:
            raise OutputError(f"another process is writing {out}; wait for it to finish")
        yield
    finally:
        os.close(descriptor)


def _try_lock(descriptor: int) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError:
        message = "this filesystem has no locks, so see that nothing else writes the store"
        warnings.warn(message, BarstoreWarning, stacklevel=1)
    return True


def exchange(first: Path, second: Path) -> bool:
    """Swaps two folders in one step, where the system and the filesystem can."""
    if sys.platform != "linux" or not hasattr(libc := ctypes.CDLL(None), "renameat2"):
        return False
    here, swap = -100, 2  # AT_FDCWD, RENAME_EXCHANGE
    return bool(libc.renameat2(here, bytes(first), here, bytes(second), swap) == 0)


def check_free_space(folder: Path, count: int, purpose: str) -> None:
    if count > (free := shutil.disk_usage(folder).free):
        raise OutputError(
            f"{purpose} needs {size(count)} more, and the disk of {folder} has {size(free)} free; "
            "make room, or write to another disk"
        )
