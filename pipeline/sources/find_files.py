"""Expand paths, folders, globs and S3 URLs into the list of files to read."""

import glob
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cache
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
COMPRESSED = (".gz", ".zst", ".zstd", ".bz2", ".xz")
JSON = (".json", ".jsonl", ".ndjson")
DOCUMENTS = (*JSON, ".xlsx", ".xlsm", ".xlsb", ".ods")
BINARY = (*PARQUET, *TDX, ".feather", ".arrow", ".arrows", ".ipc", ".zip", ".duckdb")
SUFFIXES = (*BINARY, *TEXT, *DOCUMENTS)
"""The suffixes that are searched for in folders and globs. A new file format adds its own."""
_DOCUMENT_ENDINGS = tuple(kind + packing for kind in DOCUMENTS for packing in ("", *COMPRESSED))


def suffix_of(name: str) -> str:
    """Return a file name's suffix in lower case, ignoring compression: `.csv` for `A.CSV.gz`."""
    suffixes = Path(name.lower()).suffixes or [""]
    return suffixes[-2] if suffixes[-1] in COMPRESSED and len(suffixes) > 1 else suffixes[-1]


def is_document(file: File | None) -> bool:
    """Return whether a file has the name of a workbook or a JSON file."""
    return file is not None and file.path.name.lower().endswith(_DOCUMENT_ENDINGS)


def find_files(entries: Iterable[StrPath], others: list[Path]) -> list[File]:
    """Return each file once, sorted by path, which is the order that `--duplicates` uses.

    Files that are skipped because of their suffix are added to `others`.
    """
    files: list[File] = []
    for entry in entries:
        if not (found := list(expand(os.fspath(entry), others))):
            example = f", only others such as {min(others).name}" if others else ""
            raise InputError(
                f"{entry} has no Parquet files, CSV files or other bars{example}; check the path"
            )
        if not all(map(is_document, found)):
            found = [replace(file, aside=True) if is_document(file) else file for file in found]
        files += found
    files.sort(key=lambda file: (file.name, file.aside, file.found), reverse=True)
    resolved = cache(Path.resolve)  # once for each folder: resolving is slow

    def target(path: Path) -> Path:
        return path.resolve() if path.is_symlink() else resolved(path.parent) / path.name

    by_target = {file.url or target(file.path): file for file in files}
    return sorted(by_target.values(), key=lambda file: file.name)


def absolute(entry: StrPath) -> str:
    """Return a path or pattern that names the same files from any working folder."""
    if s3.is_url(entry):
        return str(entry)
    pattern, here = os.path.expanduser(entry), str(Path.cwd())  # noqa: PTH111
    return str(Path(here if os.path.lexists(pattern) else glob.escape(here), pattern))


def local_file(path: Path, depth: int = 1, *, found: bool = False) -> File:
    """Return the `File` for a local path, with its present size and times."""
    try:
        stat = path.stat()
    except OSError as error:
        raise _unreadable(path, error) from None
    return File(path, stat.st_size, stat.st_mtime_ns, stat.st_ino, stat.st_ctime_ns, depth, found)


def _unreadable(path: Path, error: OSError) -> InputError:
    advice = "check the path and its permissions"
    return InputError(f"{path} cannot be read: {error.strerror}; {advice}")


def head(file: File) -> bytes:
    """Return a file's first 12 bytes, which identify its format."""
    if not (file.url or file.path.is_file()):
        raise InputError(f"{file.name} is not a regular file; save the bars to one first")
    try:
        with file.open() if file.url else file.path.open("rb", buffering=0) as stream:
            return bytes(stream.read(12))
    except OSError as error:
        raise file.read_error(error) if file.url else _unreadable(file.path, error) from None


def expand(entry: str, others: list[Path]) -> Iterator[File]:
    """Yield the files of one path, pattern or URL. Those with other suffixes go to `others`."""
    return _s3_objects(entry, others) if s3.is_url(entry) else _local_files(entry, others)


def _s3_objects(entry: str, others: list[Path]) -> Iterator[File]:
    fixed_parts = s3.fixed_part(entry).count("/") + 1
    for found in s3.list_matching(entry):
        parts, named = found.url.split("/"), found.url == entry
        path, depth = Path("/", *parts[2:]), 2 if named else len(parts) - fixed_parts + 1
        if not named and any(map(_is_hidden, parts[fixed_parts:])):
            continue
        file = File(path, found.size, found.modified_ns, 0, 0, depth, not named, found.url, entry)
        no_suffix = not (path.suffix or path.name.startswith("_")) and found.size
        if named or suffix_of(path.name) in SUFFIXES or (no_suffix and head(file)[:4] == b"PAR1"):
            yield file
        elif not path.name.startswith("_"):
            others.append(path)


def _is_hidden(name: str) -> bool:
    """Return whether a name is hidden, or is Excel's lock or a work folder of Spark or Delta."""
    return name.startswith((".", "~$")) or name in ("_temporary", "_delta_log")


def _local_files(entry: str, others: list[Path]) -> Iterator[File]:
    pattern = os.path.expanduser(entry)  # noqa: PTH111 (Path would turn "" into ".")
    fixed_parts = Path(pattern).absolute().parts
    if os.path.lexists(pattern):
        matches = [pattern]
    elif not glob.has_magic(pattern):
        raise InputError(f"{entry or repr(entry)} does not exist; check the path")
    elif matches := glob.glob(pattern, recursive=True):  # noqa: PTH207
        fixed_parts = tuple(takewhile(lambda part: not glob.has_magic(part), fixed_parts))
    else:
        raise InputError(f"no file matches {entry}; check the pattern")
    for match in matches:
        path = Path(match).absolute()
        if match == pattern and not path.is_dir():
            yield local_file(path, 2)  # the user named this file, so any suffix will do
            continue
        for file in _walk(path, set()) if path.is_dir() else [path]:
            if suffix_of(file.name) in SUFFIXES or _is_parquet_without_suffix(file):
                yield local_file(file, len(file.parts) - len(fixed_parts) + 1, found=True)
            elif not file.name.startswith("_"):
                others.append(file)


def _walk(folder: Path, parents: set[Path]) -> Iterator[Path]:
    """Yield the files below `folder`, following links. Skip hidden files, stores and link loops."""
    if (target := folder.resolve()) in parents or (parents and (folder / DATA).exists()):
        return
    try:
        children = [child for child in folder.iterdir() if not _is_hidden(child.name)]
    except OSError as error:
        raise InputError(f"cannot list {folder}: {error.strerror}; check its permissions") from None
    for child in children:
        yield from _walk(child, parents | {target}) if child.is_dir() else [child]


def _is_parquet_without_suffix(path: Path) -> bool:
    """Recognise the Parquet files of Hive and Athena, which have no suffix."""
    with suppress(InputError):
        if not (path.suffix or path.name.startswith("_")):
            return head(local_file(path)).startswith(b"PAR1")
    return False


def checksum_of(files: Iterable[File], threads: int) -> str:
    """Return the XXH3-128 of the files' joined hex digests. Their paths do not affect it."""

    def digest(file: File) -> str:
        hasher = xxhash.xxh3_128()
        try:
            with file.buffered() as stream:
                while data := stream.read(1 << 20):
                    hasher.update(data)
        except OSError as error:
            raise file.read_error(error) if file.url else _unreadable(file.path, error) from None
        return hasher.hexdigest()

    with ThreadPoolExecutor(threads) as pool:
        return xxhash.xxh3_128_hexdigest("".join(pool.map(digest, files)).encode())
