"""Write a folder so that it is either complete or absent, and keep the work of a killed command.

A command locks a hidden staging folder beside its destination and writes the result there. The
result is synced and then renamed to the destination. docs/format.md describes the steps.
"""

import ctypes
import os
import secrets
import shutil
import sys
import tempfile
import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import lock_descriptor

from barstore.atomic_write import MANIFEST, parent_folders, staging_path, sync, writing
from barstore.errors import BarstoreError, BarstoreWarning, OutputError, RemoteError
from barstore.formatting import size

WORTH_KEEPING_SECONDS = 10
"""Work that took less time than this is deleted after an interruption, and simply done again."""


class StagingFolder:
    """The hidden folder in which `target` is written.

    Its subfolder `result` becomes the target, and `work` holds scratch files and checkpoints.
    `resumed` says whether they were kept from an earlier attempt.
    """

    def __init__(self, target: Path) -> None:
        self.target, self.folder = target, staging_path(target)
        self.result, self.work = self.folder / "store", self.folder / "work"
        self._key, self._old = self.folder / "key", self.folder / "old"
        self._published = self.folder / "published"
        self._started: float | None = None
        self.resumed = False

    def start(self, key: str | None) -> None:
        """Begin an attempt. Keep an earlier attempt's work only if it had the same `key`.

        The key identifies the inputs and the settings. With None, work is never reused. Nor is it
        on a disk that gives all users one owner, since checkpoints are pickles, which can run code.
        """
        if os.name == "posix" and self.folder.stat().st_uid != os.geteuid():
            key = None
        self.resumed = key is not None and self._key.exists() and self._key.read_text() == key
        if not self.resumed:
            self.clear()
            if key is not None:
                self._key.write_text(key)
        self._started = time.monotonic()
        self.result.mkdir(exist_ok=True)
        self.work.mkdir(exist_ok=True)

    def clear(self) -> None:
        """Delete the work of any earlier attempt."""
        self._key.unlink(missing_ok=True)  # first, so that half-deleted work is never reused
        self.discard(self.result, self.work, self._old)

    def discard(self, *folders: Path) -> None:
        """Free the names of these subfolders, and delete as much of them as can be deleted.

        NFS and Windows keep a file while any process has it open. The next writer tries again.
        """
        for folder in filter(Path.exists, folders):
            renamed = folder.rename(self.folder / f".{secrets.token_hex(4)}.partial")
            shutil.rmtree(renamed, ignore_errors=True)

    def just_published(self, fingerprint: str) -> bool:
        """Return whether an attempt published this store and was killed before it cleaned up."""
        return self._published.exists() and self._published.read_text() == fingerprint

    def publish(self, fingerprint: str, files: Iterable[str]) -> None:
        """Sync the manifest and `files` in `result`, and put that folder in the target's place."""
        for path in (*(self.result / name for name in (*files, MANIFEST)), self.result):
            sync(path)
        self._published.write_text(fingerprint)
        self._key.unlink(missing_ok=True)  # after an exchange, `result` holds the previous store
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
        """Put the previous store back if `publish` was interrupted between its two renames."""
        if self._old.exists() and not self.target.exists():
            self._old.rename(self.target)

    def is_worth_keeping(self, error: BaseException) -> bool:
        """Return whether to keep the work for another attempt after `error`, and tell the user."""
        if self._started is None:  # any work here belongs to an earlier attempt
            return self._key.exists() or self._published.exists()
        took_long = self.resumed or time.monotonic() - self._started >= WORTH_KEEPING_SECONDS
        is_temporary = isinstance(error, OutputError | RemoteError)
        would_fail_again = isinstance(error, BarstoreError) and not is_temporary
        if keep := took_long and not would_fail_again and self._key.exists():
            message = f"the work so far is in {self.folder}; run the same command again to use it"
            warnings.warn(message, BarstoreWarning, stacklevel=1)
        return keep

    def remove(self) -> None:
        """Delete the staging folder, after restoring the previous store if that is needed."""
        self.restore()
        self.clear()
        shutil.rmtree(self.folder, ignore_errors=True)


@contextmanager
def staging_folder(out: Path) -> Iterator[StagingFolder]:
    """Lock and yield the staging folder of `out`. Raise OutputError if another writer has it.

    The folder is deleted at the end, unless the block raises and the work can be resumed.
    """
    with writing(out), _staging_folder(Path(os.path.realpath(out)), out) as staging:
        yield staging


def lock_in_place(out: Path, stack: ExitStack) -> None:
    """Take the lock of `staging_folder` until `stack` closes, to write directly into `out`.

    If nothing can be created beside `out`, as for a container's volume, the lock is inside it.
    """
    with writing(out):
        target = Path(os.path.realpath(out))
        if target.is_dir() and not os.access(target.parent, os.W_OK):
            target /= "run.training"  # its staging folder is then ignored, like a partial file
        stack.enter_context(_staging_folder(target, out))


@contextmanager
def _staging_folder(target: Path, out: Path) -> Iterator[StagingFolder]:
    staging = StagingFolder(target)
    with parent_folders(target), _locked(staging.folder, out):
        try:
            staging.restore()
            staging.discard(*staging.folder.glob(".*.partial"))  # such as a killed plan's files
            yield staging
        except BaseException as error:
            with suppress(OSError):
                if not staging.is_worth_keeping(error):
                    staging.remove()
            raise
        staging.remove()


@contextmanager
def _locked(folder: Path, out: Path) -> Iterator[None]:
    """Create `folder` and lock it. The operating system frees the lock if the process dies.

    A writer that finishes deletes the folder with its lock file, and may do so between any two
    steps here. So opening is retried, and a lock on a deleted file does not count.
    """
    while True:
        folder.parent.mkdir(parents=True, exist_ok=True)
        folder.mkdir(0o700, exist_ok=True)
        with suppress(FileNotFoundError):
            if folder.is_symlink() or not _is_own(folder):
                raise OutputError(
                    f"{folder} is another user's; have it removed, or choose another path"
                )
            descriptor = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)
            break
    try:
        if not _try_lock(descriptor) or not _is_at(descriptor, folder / "lock"):
            raise OutputError(f"another process is writing {out}; wait for it to finish")
        yield
    finally:
        os.close(descriptor)
        with suppress(OSError):  # NFS and Windows could not delete the lock while it was open
            if os.name != "posix" and [*folder.iterdir()] == [folder / "lock"]:
                (folder / "lock").unlink()
            folder.rmdir()


def _is_own(folder: Path) -> bool:
    """Return whether `folder` has the owner that this process's files get on its disk.

    NFS and CIFS may give them another owner than this process's user.
    """
    if os.name != "posix" or (owner := folder.stat().st_uid) == os.geteuid():
        return True
    with tempfile.TemporaryFile(dir=folder.parent) as probe:
        return owner == os.fstat(probe.fileno()).st_uid


def _is_at(descriptor: int, path: Path) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(descriptor), path.stat())
    return False


def _try_lock(descriptor: int) -> bool:
    """Return False if another writer holds the lock. Warn if the filesystem cannot lock."""
    try:
        return lock_descriptor(descriptor, blocking=False)
    except OSError:
        message = "this filesystem has no locks, so make sure that nothing else writes there"
        warnings.warn(message, BarstoreWarning, stacklevel=1)
        return True


def exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one atomic step. Return False if the system or filesystem cannot."""
    if sys.platform != "linux" or not hasattr(libc := ctypes.CDLL(None), "renameat2"):
        return False
    at_cwd, swap = -100, 2  # AT_FDCWD, RENAME_EXCHANGE
    return bool(libc.renameat2(at_cwd, bytes(first), at_cwd, bytes(second), swap) == 0)


def check_free_space(folder: Path, needed_bytes: int, purpose: str) -> None:
    """Raise OutputError if the disk of `folder` has too little room. `purpose` names the work."""
    if needed_bytes > (free := shutil.disk_usage(folder).free):
        raise OutputError(
            f"{purpose} needs {size(needed_bytes)} more, and the disk of {folder} has "
            f"{size(free)} free; make room, or write to another disk"
        )
