"""Which files the sources name."""

import glob
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile
from pathlib import Path

import xxhash

from barstore.errors import InputError
from barstore.options import StrPath
from barstore.pipeline.sources.table import File
from barstore.store.base import s3
from barstore.store.format.manifest import DATA

PARQUET = (".parquet", ".parq", ".pq")
TDX = (".lc1", ".lc5")
TEXT = (".csv", ".tsv", ".tab", ".txt", ".dat", ".xls")
PACKED = (".gz", ".zst", ".zstd", ".bz2", ".xz")
SUFFIXES = (*PARQUET, *TDX, *TEXT, ".feather", ".arrow", ".arrows", ".ipc", ".zip", ".duckdb")


def suffix_of(name: str) -> str:
    """In lower case, and beneath any compression."""
    suffixes = Path(name.lower()).suffixes or [""]
    return suffixes[-2] if suffixes[-1] in PACKED and len(suffixes) > 1 else suffixes[-1]


def find_files(entries: Iterable[StrPath], others: list[Path]) -> list[File]:
    """Every file once, sorted by path: the order in which --duplicates counts them."""
    files: list[File] = []
    for entry in entries:
        if not (found := list(expand(os.fspath(entry), others))):
            held = f", only others such as {min(others).name}" if others else ""
            raise InputError(
                f"{entry} has no Parquet files, CSV files or other bars{held}; check the path"
            )
        files += found
    files.sort(key=lambda own: (own.name, own.found), reverse=True)
    by_target = {own.url or own.path.resolve(): own for own in files}
    return sorted(by_target.values(), key=lambda own: own.name)


def absolute(entry: StrPath) -> str:
    """An entry that names the same files from any working folder."""
    if s3.is_url(entry):
        return str(entry)
    pattern, here = os.path.expanduser(entry), str(Path.cwd())  # noqa: PTH111
    return str(Path(here if os.path.lexists(pattern) else glob.escape(here), pattern))


def described(path: Path, depth: int = 1, *, found: bool = False) -> File:
    try:
        status = path.stat()
    except OSError as error:
        raise unreadable(path, error) from None
    return File(
        path, status.st_size, status.st_mtime_ns, status.st_ino, status.st_ctime_ns, depth, found
    )


def unreadable(path: Path, error: OSError) -> InputError:
    return InputError(
        f"{path} cannot be read: {error.strerror}; check the path and its permissions"
    )


def head(file: File) -> bytes:
    """Its first bytes, which tell its kind."""
    if not (file.url or file.path.is_file()):
        raise InputError(f"{file.name} is not a regular file; save the bars to one first")
    try:
        with file.open() if file.url else file.path.open("rb", buffering=0) as stream:
            return bytes(stream.read(12))
    except OSError as error:
        raise file.blame(error) if file.url else unreadable(file.path, error) from None


def expand(entry: str, others: list[Path]) -> Iterator[File]:
    """`others` gets the files that were passed over for their kind."""
    return _objects(entry, others) if s3.is_url(entry) else _files(entry, others)


def _objects(entry: str, others: list[Path]) -> Iterator[File]:
    top = s3.fixed_part(entry).count("/") + 1
    for found in s3.matching(entry):
        parts, named = found.url.split("/"), found.url == entry
        path, depth = Path("/", *parts[2:]), 2 if named else len(parts) - top + 1
        if not named and any(map(_is_hidden, parts[top:])):
            continue
        file = File(path, found.size, found.modified_ns, 0, 0, depth, not named, found.url, entry)
        unhashed = not (path.suffix or path.name.startswith("_")) and found.size
        if named or suffix_of(path.name) in SUFFIXES or (unhashed and head(file)[:4] == b"PAR1"):
            yield file
        elif not path.name.startswith("_"):
            others.append(path)


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("_temporary", "_delta_log")


def _files(entry: str, others: list[Path]) -> Iterator[File]:
    pattern = os.path.expanduser(entry)  # noqa: PTH111 (Path would turn "" into ".")
    if os.path.lexists(pattern):
        matches, top = [pattern], Path(pattern).absolute().parts
    elif not glob.has_magic(pattern):
        raise InputError(f"{entry or repr(entry)} does not exist; check the path")
    elif matches := glob.glob(pattern, recursive=True):  # noqa: PTH207
        top = (*takewhile(lambda own: not glob.has_magic(own), Path(pattern).absolute().parts),)
    else:
        raise InputError(f"no file matches {entry}; check the pattern")
    for match in matches:
        path = Path(match).absolute()
        if match == pattern and not path.is_dir():
            yield described(path, 2)  # named outright, so whatever its suffix
            continue
        for file in _walk(path, set()) if path.is_dir() else [path]:
            if suffix_of(file.name) in SUFFIXES or _starts_like_parquet(file):
                yield described(file, len(file.parts) - len(top) + 1, found=True)
            elif not file.name.startswith("_"):
                others.append(file)


def _walk(folder: Path, above: set[Path]) -> Iterator[Path]:
    """Files below `folder`, through links, but for hidden ones, stores and Spark's own."""
    if (real := folder.resolve()) in above or (above and (folder / DATA).exists()):
        return
    try:
        children = list(folder.iterdir())
    except OSError as error:
        raise InputError(f"cannot list {folder}: {error.strerror}; check its permissions") from None
    for child in children:
        if not _is_hidden(child.name):
            yield from _walk(child, above | {real}) if child.is_dir() else [child]


def _starts_like_parquet(path: Path) -> bool:
    """Hive and Athena write their parts without a suffix."""
    if path.suffix or path.name.startswith("_") or not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            return file.read(4) == b"PAR1"
    except OSError:
        return False


def checksum_of(files: Iterable[File], threads: int) -> str:
    """XXH3-128 of the files' own hex digests, end to end. Names and folders take no part."""

    def read(file: File) -> str:
        hasher = xxhash.xxh3_128()
        try:
            with file.buffered() as stream:
                while data := stream.read(1 << 20):
                    hasher.update(data)
        except OSError as error:
            raise file.blame(error) if file.url else unreadable(file.path, error) from None
        return hasher.hexdigest()

    with ThreadPoolExecutor(threads) as pool:
        return xxhash.xxh3_128_hexdigest("".join(pool.map(read, files)).encode())
