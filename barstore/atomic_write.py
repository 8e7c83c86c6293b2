"""Write beside the destination and rename, so that a result is whole or absent."""

import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from barstore.errors import DamageError, InputError, OutputError
from barstore.formatting import listed, size

MANIFEST = "manifest.json"
MAX_MANIFEST_BYTES = 100_000_000
_DRAFTS = ".*.????????.partial"
_DESKTOP_LITTER = {".DS_Store", "Thumbs.db", "desktop.ini"}


@dataclass(frozen=True)
class Artifact:
    """A kind of folder that barstore writes: a manifest and the files that it describes."""

    noun: str
    version: int  # the newest; every earlier one is read too
    files: tuple[str, ...]
    command: str
    extras: tuple[str, ...] = ()  # may lie beside the files, but do not mark a folder as ours

    def write_manifest(self, file: Path, body: dict[str, Any]) -> None:
        if len(data := self.manifest_bytes(body)) > MAX_MANIFEST_BYTES:
            raise OutputError(
                f"the manifest would pass its limit of {size(MAX_MANIFEST_BYTES)}; "
                "join the sources into fewer files"
            )
        file.write_bytes(data)

    def manifest_bytes(self, body: dict[str, Any]) -> bytes:
        head = {"format": f"barstore {self.noun}", "format_version": self.version}
        return json.dumps(head | body | {"checksum": _checksum(body)}, indent=1).encode() + b"\n"

    def read_manifest(self, folder: Path, file: Path | None = None) -> dict[str, Any]:
        """`file` is a manifest that stands alone; errors then name it as `folder`."""
        advice = f"`barstore {self.command}` makes one"
        try:
            text = b""
            body = json.loads(text := file.read_bytes() if file else _bounded(folder / MANIFEST))
        except (OSError, ValueError, RecursionError) as error:
            if file and isinstance(error, ValueError) and b"barstore" in text[:100]:
                raise self.damaged(folder, f"it is cut short or changed ({error})") from None
            if any(os.path.lexists(folder / name) for name in self.files):
                raise self.damaged(folder, f"{MANIFEST} is unreadable ({error})") from None
            if staging_path(Path(os.path.realpath(folder))).exists():
                advice = "it is being written, or that was cut off: then run the same command again"
            problem = f"is not a {self.noun}" if os.path.lexists(folder) else "does not exist"
            raise InputError(f"{folder} {problem}; {advice}") from None
        if not isinstance(body, dict) or body.pop("format", None) != f"barstore {self.noun}":
            raise InputError(f"{folder} is not a {self.noun}; {advice}")
        version = body.get("format_version")
        if isinstance(version, int) and version > self.version:
            raise InputError(
                f"{folder} has format version {version}, and this barstore reads up to "
                f"{self.version}; upgrade barstore"
            )
        if type(version) is not int or version < 1:
            raise self.damaged(folder, f"its format version is {version!r}")
        if body.pop("checksum", None) != _checksum(body):
            raise self.damaged(folder, f"{'it' if file else MANIFEST} does not match its checksum")
        return body

    def damaged(self, folder: Path, problem: str) -> DamageError:
        return DamageError(
            f"the {self.noun} {folder} is damaged: {problem}; "
            f"restore a copy, or run `barstore {self.command}` again"
        )

    def check_destination(self, out: Path, *, overwrite: bool) -> None:
        if not os.path.lexists(out):
            return
        choose = "choose another --out"
        if out.is_dir() and (held := _names_in(out)):
            try:
                self.read_manifest(out)
            except InputError:
                raise OutputError(f"{out} exists and is not a {self.noun}; {choose}") from None
            except DamageError:
                pass  # one of ours, and replacing it is the cure
            if foreign := held - {MANIFEST, *self.files, *self.extras}:
                raise OutputError(
                    f"{out} exists and holds more than a {self.noun} ({listed(sorted(foreign))}); "
                    f"move that away, or {choose}"
                )
        elif not out.is_dir():
            raise OutputError(f"{out} exists and is not a {self.noun}; {choose}")
        if not overwrite:
            raise OutputError(f"{out} already exists; replace it with --overwrite, or {choose}")


def _bounded(path: Path) -> bytes:
    if path.exists() and (not path.is_file() or path.stat().st_size > MAX_MANIFEST_BYTES):
        raise ValueError(f"it is not a file of up to {size(MAX_MANIFEST_BYTES)}")
    return path.read_bytes()


def staging_path(target: Path) -> Path:
    """Where a store is written before it takes its name."""
    name = os.fsencode(target.name)
    return (
        target.parent
        / f".{target.name if len(name) < 200 else xxhash.xxh3_64_hexdigest(name)}.partial"
    )


def _names_in(folder: Path) -> set[str]:
    return {path.name for path in folder.iterdir() if not path.match(_DRAFTS)} - _DESKTOP_LITTER


def remove_partial_files(folder: Path) -> None:
    """The half-written files that a kill left in it."""
    for draft in folder.glob(_DRAFTS):
        with suppress(OSError):
            draft.unlink()


def _checksum(body: dict[str, Any]) -> str:
    rest = {key: value for key, value in body.items() if key != "format_version"}
    return xxhash.xxh3_128_hexdigest(json.dumps(rest, sort_keys=True).encode())


@contextmanager
def staged_file(out: Path) -> Iterator[Path]:
    """A path to write to, which replaces `out` if the block ends well."""
    target = Path(os.path.realpath(out))
    draft = target.with_name(f".{target.name[:64]}.{secrets.token_hex(4)}.partial")
    with writing(out):
        created = [folder for folder in target.parents if not folder.exists()]
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            yield draft
            sync(draft)
            draft.replace(target)
        except BaseException:
            with suppress(OSError):
                draft.unlink(missing_ok=True)
                for folder in created:
                    folder.rmdir()
            raise
        sync(target.parent)


def nearest_folder(out: Path) -> Path:
    """One that exists on the disk that `out` will be on, for scratch files."""
    return next(parent for parent in out.absolute().parents if parent.is_dir())


@contextmanager
def writing(out: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OutputError(
            f"cannot write {out}: {error.strerror or error}; "
            "check the path and the free space there, or choose another --out"
        ) from None


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on disk."""
    if path.is_dir() and os.name != "posix":
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
