"""Extend a store's files for an append, without copying them.

The new store's folder gets hard links to the files that only grow. What is added to their ends
lies beyond the sizes in the old manifest, so no reader sees it before the two folders are swapped.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from barstore.atomic_write import MANIFEST, sync
from barstore.staging import StagingFolder, check_free_space
from barstore.store.format.manifest import APPENDING, GROWING, INDEX, Manifest
from barstore.store.reader import Store, unmap
from barstore.store.tail import Tail

_COPY_BYTES = 1 << 20


def let_go(store: Store, tail: Tail) -> None:
    """Unmap the old store, which Windows cannot replace and NFS cannot delete while it is open."""
    store.check_not_replaced(or_appended=True)
    unmap(store)
    tail.unmap()


def check_intact(store: Store) -> None:
    """Raise if the files that an append takes new checksums of are damaged: those would hide it."""
    store.check_checksums(INDEX)
    store.check_entries()
    for name in GROWING:
        store.check_checksums(name, -1)


def roll_back(staging: StagingFolder) -> None:
    """Undo whatever an interrupted append did to the store."""
    staging.discard(staging.result)
    if not (marker := staging.target / APPENDING).exists():
        return
    files = Manifest.read(staging.target).files
    sizes = {staging.target / name: files[name]["bytes"] for name in GROWING if name in files}
    if all(map(_is_unshared, sizes)):
        for path, size in sizes.items():
            os.truncate(path, min(size, path.stat().st_size))
            sync(path)
        marker.unlink()


@contextmanager
def extended(staging: StagingFolder, old: Manifest, parts: Path) -> Iterator[None]:
    """Put all files but the manifest in the staging folder, and roll back if the block fails.

    The folder `parts` holds the new ends of the growing files, and the other files in full.
    """
    store, result = staging.target, staging.result
    check_free_space(store, sum((parts / name).stat().st_size for name in GROWING), "the append")
    try:
        (store / APPENDING).touch()
        sync(store)
        for name in GROWING:
            if not (_is_unshared(store / name) and _linked(store / name, result / name)):
                check_free_space(result, old.files[name]["bytes"], f"a copy of {name}")
                copy_start(store / name, result / name, old.files[name]["bytes"])
            with (parts / name).open("rb") as new, (result / name).open("r+b") as file:
                file.truncate(file.seek(old.files[name]["bytes"]))
                shutil.copyfileobj(new, file, _COPY_BYTES)
        for name in old.files.keys() - GROWING:
            _link_or_copy(parts / name, result / name)
        copy_other_files(store, result, old)
        yield
    except BaseException:
        with suppress(OSError):
            roll_back(staging)
        raise


def copy_other_files(store: Path, result: Path, old: Manifest) -> None:
    """Give `result` whatever else the user keeps in the store's folder, and its permissions."""
    store_files = {MANIFEST, APPENDING, *old.files}
    shutil.copytree(
        store,
        result,
        symlinks=True,
        ignore=lambda folder, _: store_files if Path(folder) == store else (),
        copy_function=_link_or_copy,
        dirs_exist_ok=True,
    )


def copy_start(source: Path, target: Path, size: int) -> None:
    """Copy the first `size` bytes of a file."""
    shutil.copyfile(source, target)
    os.truncate(target, size)


def _is_unshared(path: Path) -> bool:
    """Return whether a file has no other name, as in a snapshot, and is no symbolic link."""
    return not path.is_symlink() and path.is_file() and path.stat().st_nlink == 1


def _linked(source: Path | str, target: Path | str) -> bool:
    with suppress(OSError):
        os.link(source, target)
        return True
    return False


def _link_or_copy(source: Path | str, target: Path | str) -> None:
    if not _linked(source, target):
        shutil.copy2(source, target)
