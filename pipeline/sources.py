"""Which files the sources name, and what each file's footer says."""

import glob
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from barstore.errors import InputError
from barstore.settings import StrPath
from barstore.store.files import digest

Source = StrPath | Iterable[StrPath]
SUFFIXES = (".parquet", ".parq", ".pq")


@dataclass(frozen=True, slots=True, eq=False)
class SourceFile:
    path: Path
    size: int
    modified_ns: int
    schema: pa.Schema  # one object for all files that have equal schemas
    row_groups: tuple[int, ...]  # rows in each

    @property
    def rows(self) -> int:
        return sum(self.row_groups)

    def to_json(self) -> dict[str, Any]:
        return {
            "path": str(self.path),
            "bytes": self.size,
            "modified_ns": self.modified_ns,
            "rows": self.rows,
        }


def find_paths(source: Source, notes: list[str]) -> list[Path]:
    """Every file once, sorted by path: the order in which --duplicates counts them."""
    many = isinstance(source, Iterable) and not isinstance(source, str)
    entries: list[Any] = list(source) if many else [source]  # type: ignore[arg-type]
    is_frame = hasattr(source, "columns")  # iterating one gives names that look like paths
    if is_frame or not entries or not all(isinstance(e, str | os.PathLike) for e in entries):
        raise InputError("a source is a Parquet file, a folder or a glob, or a list of them")
    paths: set[Path] = set()
    others: list[Path] = []
    for entry in entries:
        found = list(_expand(os.fspath(entry), others))
        if not found:
            held = f", only others such as {min(others).name}" if others else ""
            raise InputError(
                f"{entry} has no Parquet files ({', '.join(SUFFIXES)}){held}; check the path"
            )
        paths.update(found)
    if others:
        notes.append(f"files that are not Parquet were passed over, such as {min(others)}")
    by_target = {path.resolve(): path for path in sorted(paths, key=str, reverse=True)}
    return sorted(by_target.values(), key=str)


def _expand(entry: str, others: list[Path]) -> Iterator[Path]:
    pattern = os.path.expanduser(entry)  # noqa: PTH111 (Path would turn "" into ".")
    if os.path.lexists(pattern):
        matches = [pattern]
    elif not any(mark in pattern for mark in "*?["):
        raise InputError(f"{entry or repr(entry)} does not exist; check the path")
    elif not (matches := glob.glob(pattern, recursive=True)):  # noqa: PTH207
        raise InputError(f"no file matches {entry}; check the pattern")
    for match in matches:
        path = Path(match).absolute()
        if match == pattern and not path.is_dir():
            yield path  # named outright, so whatever its suffix
            continue
        for file in _walk(path, set()) if path.is_dir() else [path]:
            if file.suffix.lower() in SUFFIXES or _starts_like_parquet(file):
                yield file
            elif not file.name.startswith("_"):
                others.append(file)


def _walk(folder: Path, above: set[Path]) -> Iterator[Path]:
    """Files below `folder`, through links, but for hidden ones and Spark's _temporary."""
    if (real := folder.resolve()) in above:
        return
    try:
        children = list(folder.iterdir())
    except OSError as error:
        raise InputError(f"cannot list {folder}: {error.strerror}; check its permissions") from None
    for child in children:
        if not child.name.startswith(".") and child.name not in ("_temporary", "_delta_log"):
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


def read_footers(paths: Iterable[Path]) -> list[SourceFile]:
    schemas: dict[bytes, pa.Schema] = {}
    files = []
    for path in paths:
        try:
            status = path.stat()
            with pa.OSFile(str(path)) as file:
                reader = pq.ParquetReader()
                reader.open(file)
                footer, schema = reader.metadata, reader.schema_arrow.remove_metadata()
        except (OSError, ValueError, pa.ArrowException) as error:
            raise InputError(f"{path} {_diagnose(path, error)}") from None
        groups = tuple(footer.row_group(n).num_rows for n in range(footer.num_row_groups))
        schema = schemas.setdefault(schema.serialize().to_pybytes(), schema)
        files.append(SourceFile(path, status.st_size, status.st_mtime_ns, schema, groups))
    return files


def _diagnose(path: Path, error: Exception) -> str:
    try:
        with path.open("rb") as file:
            head = file.read(4)
    except OSError as failure:
        return f"cannot be read: {failure.strerror}; check the path and its permissions"
    if not head:
        return "is empty (0 bytes); fetch it again, or leave it out"
    if head != b"PAR1":
        return "is not a Parquet file; convert it, or leave it out"
    return f"is truncated or damaged ({error}); fetch it again, or leave it out"


def checksum_of(files: Iterable[SourceFile], threads: int) -> str:
    """XXH3-128 of the files' own hex digests, end to end. Names and folders take no part."""

    def read(file: SourceFile) -> str:
        try:
            return digest(file.path)
        except OSError as error:
            raise InputError(f"{file.path} {_diagnose(file.path, error)}") from None

    with ThreadPoolExecutor(threads) as pool:
        return xxhash.xxh3_128_hexdigest("".join(pool.map(read, files)).encode())
