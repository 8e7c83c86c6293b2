"""Write files so that a result is either complete or absent, and read and write manifests.

A file is written under a temporary name beside its destination, synced, and then renamed.
`staging.py` does the same for a folder.
"""

import json
import os
import secrets
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from barstore.errors import DamageError, InputError, OutputError
from barstore.formatting import listed, size

MANIFEST = "manifest.json"
MAX_MANIFEST_BYTES = 100_000_000
_PARTIAL_FILES = ".*.????????.partial"
_FILE_MANAGER_FILES = {".DS_Store", "Thumbs.db", "desktop.ini"}


@dataclass(frozen=True)
class Artifact:
    """A kind of folder that barstore writes, a store or a run: a manifest and its files."""

    noun: str
    """The name of this kind in messages and in the manifest's `format` key."""
    version: int
    """The newest format version. All earlier versions can be read too."""
    files: tuple[str, ...]
    """A folder that has one of these files is meant to be of this kind."""
    command: str
    """The barstore command that creates such a folder."""
    extras: tuple[str, ...] = ()
    """Other files that may be in the folder. They do not identify its kind."""

    def write_manifest(self, file: Path, body: dict[str, Any]) -> None:
        """Write a manifest to `file`. Raise OutputError if it would be too large to read."""
        if len(data := self.manifest_bytes(body)) > MAX_MANIFEST_BYTES:
            raise OutputError(
                f"the manifest would exceed its limit of {size(MAX_MANIFEST_BYTES)}; "
                "join the sources into fewer files"
            )
        file.write_bytes(data)

    def manifest_bytes(self, body: dict[str, Any]) -> bytes:
        """Return `body` as JSON, with the format's name, its version and a checksum added."""
        head = {"format": f"barstore {self.noun}", "format_version": self.version}
        return json.dumps(head | body | {"checksum": _checksum(body)}, indent=1).encode() + b"\n"

    def read_manifest(self, folder: Path, file: Path | None = None) -> dict[str, Any]:
        """Return the manifest of `folder` without its `format` and `checksum`, which are checked.

        `file` is a manifest outside any folder, such as an exported run. `folder` is then only
        the name that errors use. Raise InputError if the path holds something else or a newer
        format, and DamageError if it is of this kind but damaged.
        """
        advice = f"`barstore {self.command}` makes one"
        try:
            text = b""
            text = file.read_bytes() if file else _read_limited(folder / MANIFEST)
            body = json.loads(text)
        except (OSError, ValueError, RecursionError) as error:
            if file and isinstance(error, ValueError) and b"barstore" in text[:100]:
                raise self.damaged(folder, f"it is cut short or changed ({error})") from None
            if any(os.path.lexists(folder / name) for name in self.files):
                raise self.damaged(folder, f"{MANIFEST} is unreadable ({error})") from None
            if staging_path(Path(os.path.realpath(folder))).exists():
                advice = "it is being written; if that was interrupted, run the same command again"
            problem = f"is not a {self.noun}" if os.path.lexists(folder) else "does not exist"
            raise InputError(f"{folder} {problem}; {advice}") from None
        if not isinstance(body, dict) or body.pop("format", None) != f"barstore {self.noun}":
            raise InputError(f"{folder} is not a {self.noun}; {advice}")
        version = body.get("format_version")
        if type(version) is not int or version < 1:
            raise self.damaged(folder, f"its format version is {version!r}")
        if version > self.version:
            raise InputError(
                f"{folder} has format version {version}, and this barstore reads up to "
                f"{self.version}; upgrade barstore"
            )
        if body.pop("checksum", None) != _checksum(body):
            raise self.damaged(folder, f"{'it' if file else MANIFEST} does not match its checksum")
        return body

    def damaged(self, folder: Path, problem: str) -> DamageError:
        """Return the error for a damaged folder of this kind, with advice on how to recover."""
        return DamageError(
            f"the {self.noun} {folder} is damaged: {problem}; "
            f"restore a copy, or run `barstore {self.command}` again"
        )

    def check_destination(self, out: Path, *, overwrite: bool) -> None:
        """Raise OutputError unless `out` is absent or may be replaced.

        Even with `overwrite`, only an empty folder or a folder of this kind is replaced, so that
        a mistyped path cannot delete the user's own files.
        """
        if not os.path.lexists(out):
            return
        advice = "choose another --out"
        if not out.is_dir() or ((names := _names_in(out)) and not self._is_of_this_kind(out)):
            raise OutputError(f"{out} exists and is not a {self.noun}; {advice}")
        if foreign := names - {MANIFEST, *self.files, *self.extras}:
            raise OutputError(
                f"{out} exists and holds more than a {self.noun} ({listed(sorted(foreign))}); "
                f"move that away, or {advice}"
            )
        if not overwrite:
            raise OutputError(f"{out} already exists; replace it with --overwrite, or {advice}")

    def _is_of_this_kind(self, folder: Path) -> bool:
        """Return True for a damaged folder too, because replacing it is how it is repaired."""
        try:
            self.read_manifest(folder)
        except (InputError, DamageError) as error:
            return isinstance(error, DamageError)
        return True


def _read_limited(path: Path) -> bytes:
    if path.exists() and (not path.is_file() or path.stat().st_size > MAX_MANIFEST_BYTES):
        raise ValueError(f"it is not a file of up to {size(MAX_MANIFEST_BYTES)}")
    return path.read_bytes()


def staging_path(target: Path) -> Path:
    """Return the hidden folder beside `target` in which it is written.

    A very long name is replaced by its hash, to stay within the filesystem's limit.
    """
    encoded = os.fsencode(target.name)
    name = target.name if len(encoded) < 200 else xxhash.xxh3_64_hexdigest(encoded)
    return target.parent / f".{name}.partial"


def _names_in(folder: Path) -> set[str]:
    names = {path.name for path in folder.iterdir() if not path.match(_PARTIAL_FILES)}
    return names - _FILE_MANAGER_FILES


def remove_partial_files(folder: Path) -> None:
    """Remove the half-written files that `staged_file` left in `folder` when it was killed."""
    for partial in folder.glob(_PARTIAL_FILES):
        with suppress(OSError):
            partial.unlink()


def _checksum(body: dict[str, Any]) -> str:
    rest = {key: value for key, value in body.items() if key != "format_version"}
    return xxhash.xxh3_128_hexdigest(json.dumps(rest, sort_keys=True).encode())


@contextmanager
def staged_file(out: Path) -> Iterator[Path]:
    """Yield a temporary path to write to. If the block does not raise, that file replaces `out`."""
    target = Path(os.path.realpath(out))
    partial = target.with_name(f".{target.name[:64]}.{secrets.token_hex(4)}.partial")
    with writing(out), parent_folders(target):
        try:
            yield partial
            sync(partial)
            partial.replace(target)
        except BaseException:
            with suppress(OSError):
                partial.unlink(missing_ok=True)
            raise
        sync(target.parent)


@contextmanager
def parent_folders(target: Path) -> Iterator[None]:
    """Create the missing parents of `target`, and afterwards remove those that are still empty."""
    created = [folder for folder in target.parents if not folder.exists()]
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield
    finally:
        with suppress(OSError):
            for folder in created:
                folder.rmdir()


def nearest_folder(out: Path) -> Path:
    """Return the closest existing parent of `out`, to put scratch files on the same disk."""
    return next(parent for parent in out.absolute().parents if parent.is_dir())


@contextmanager
def writing(out: Path) -> Iterator[None]:
    """Turn an OSError in the block into an OutputError that names `out`."""
    try:
        yield
    except OSError as error:
        raise OutputError(
            f"cannot write {out}: {error.strerror or error}; "
            "check the path and the free space there, or choose another --out"
        ) from None


def sync(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, is on disk."""
    if path.is_dir() and os.name != "posix":  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def syncing(folder: Path) -> Iterator[None]:
    """Sync the files of `folder` in the background as they change, so that the disk is never idle.

    The files must still be synced afterwards, which is then quick.
    """
    done = threading.Event()

    def times() -> set[tuple[str, int]]:
        return {(entry.path, entry.stat().st_mtime_ns) for entry in os.scandir(folder)}

    def keep_syncing(before: set[tuple[str, int]]) -> None:
        while not done.wait(0.02):
            with suppress(FileNotFoundError):  # a temporary file
                for name, _ in (now := times()) - before:
                    sync(Path(name))
                before = now

    with ThreadPoolExecutor(1) as thread:
        syncs = thread.submit(keep_syncing, times())
        try:
            yield
        finally:
            done.set()
        syncs.result()
