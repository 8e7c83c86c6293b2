"""Copy stores and runs to S3 and back, block by block: `barstore.push` and `barstore.pull`.

A block's name contains its checksum, so a block that is already there is not sent again, and a name
never gets different content. The manifest is written last. The list of blocks is named after the
manifest's checksum.
"""

import json
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import xxhash
from tqdm import tqdm

from barstore.atomic_write import MANIFEST, MAX_MANIFEST_BYTES, Artifact
from barstore.errors import DamageError, InputError, OutputError
from barstore.options import StrPath, parsed
from barstore.options import path as to_path
from barstore.staging import check_free_space, staging_folder
from barstore.store.base import s3
from barstore.store.base.flat_files import checksums
from barstore.store.format.manifest import STORE, Manifest
from barstore.store.format.schema import check_file_entries
from barstore.store.reader import Store, is_store, path_of
from barstore.train.artifacts.saved_run import (
    PERIOD_FOLDER,
    RUN,
    WALK_SCORES,
    WALK_SETTINGS,
    is_run_file,
    run_files,
)

_BARSTORE_OBJECT = re.compile(rf"{re.escape(MANIFEST)}|lists/\w+\.json|blocks/[\w./-]+-\d+-\w+")
_MAX_BLOCK_BYTES = 1 << 26

Files = dict[str, dict[str, Any]]


class _Block(NamedTuple):
    """A range of bytes of one file, with its checksum."""

    file: str
    first: int
    size: int
    digest: str

    @property
    def key(self) -> str:
        """The object's name below the URL."""
        return f"blocks/{self.file}-{self.first}-{self.digest}"

    def matches(self, data: bytes | None) -> bool:
        """Return whether `data` has this block's checksum."""
        return data is not None and xxhash.xxh3_64_hexdigest(data) == self.digest

    def read(self, folder: Path) -> bytes | None:
        """Return this block of the file in `folder`, or None if it is missing or different."""
        with suppress(OSError), (folder / self.file).open("rb") as file:
            file.seek(self.first)
            return data if self.matches(data := file.read(self.size)) else None
        return None


def push(folder: Store | StrPath, url: str, *, overwrite: bool = False) -> dict[str, Any]:
    """Copy a store or a run to an s3:// URL, and return the counts of blocks and bytes sent.

    `overwrite` is needed unless the URL is empty, or holds the same content or this store before an
    append. With `overwrite`, every block is sent again.
    """
    path, url = path_of(folder), url.rstrip("/")
    kind, manifest, files = _describe_folder(path)
    existing = _object_sizes(url)
    if foreign := [key for key in existing if not _BARSTORE_OBJECT.fullmatch(key)]:
        raise OutputError(f"{url} holds other objects, such as {foreign[0]}; choose another URL")
    old = s3.read(f"{url}/{MANIFEST}", MAX_MANIFEST_BYTES) if MANIFEST in existing else None
    if old is not None and not overwrite and not _follows(manifest, old):
        raise OutputError(f"{url} holds another store or run; replace it with --overwrite")

    def send(block: _Block) -> int:
        if existing.get(block.key) == block.size and not overwrite:
            return 0
        if (data := block.read(path)) is None:
            raise kind.damaged(path, f"{block.file} does not match its checksums, or has changed")
        s3.write(f"{url}/{block.key}", data)
        return block.size

    blocks, listing = list(_blocks(files)), _list_key(manifest)
    sizes = {block.key: block.size for block in blocks}
    facts = _copy_blocks("push", send, blocks)
    s3.write(f"{url}/{listing}", json.dumps(files).encode())
    if not sizes.items() <= _object_sizes(url).items():
        raise OutputError(f"another push to {url} has removed some blocks; run this again")
    s3.write(f"{url}/{MANIFEST}", manifest)
    for key in existing.keys() - {MANIFEST, listing, *sizes}:
        s3.delete(f"{url}/{key}")
    return {"kind": kind.noun, "path": str(path), "url": url, **facts}


def pull(url: str, out: StrPath, *, overwrite: bool = False) -> dict[str, Any]:
    """Copy a pushed store or run into the folder `out`, and return the counts of what was fetched.

    Blocks that `out` already has are not downloaded. `overwrite` is needed unless `out` is absent,
    or holds the same content or this store before an append.
    """
    url, target = url.rstrip("/"), parsed("the destination", out, to_path)
    kind, manifest, files = _describe_url(url)
    with staging_folder(target) as staging:
        with suppress(OSError):
            overwrite = overwrite or _follows(manifest, (target / MANIFEST).read_bytes())
        if WALK_SETTINGS in files:  # it may replace another walk-forward
            periods = filter(PERIOD_FOLDER.fullmatch, (each.name for each in target.glob("*")))
            kind = replace(kind, extras=(*kind.extras, WALK_SETTINGS, WALK_SCORES, *periods))
        kind.check_destination(target, overwrite=overwrite)
        staging.start(_list_key(manifest))
        if not staging.resumed:
            total_bytes = sum(entry["bytes"] for entry in files.values())
            check_free_space(staging.result, total_bytes, f"the {kind.noun}")
        staging.resumed = True  # keep the fetched blocks even after a quick failure
        for name in files:
            (staging.result / name).parent.mkdir(parents=True, exist_ok=True)
            (staging.result / name).touch()

        def fetch(block: _Block) -> int:
            if block.read(staging.result) is not None:
                return 0
            data = local = block.read(target)
            if data is None and not block.matches(
                data := s3.read(f"{url}/{block.key}", block.size)
            ):
                raise _damaged(url, f"{block.key} is missing or does not match its checksum")
            with (staging.result / block.file).open("r+b") as file:
                file.seek(block.first)
                file.write(data or b"")
            return 0 if local else block.size

        facts = _copy_blocks("pull", fetch, list(_blocks(files)))
        (staging.result / MANIFEST).write_bytes(manifest)
        if _describe_folder(staging.result)[2] != files:
            raise _damaged(url, "its list of blocks does not match its manifest")
        staging.publish(_list_key(manifest), files)
    return {"kind": kind.noun, "path": str(target.absolute()), "url": url, **facts}


def _describe_folder(path: Path) -> tuple[Artifact, bytes, Files]:
    """Check a local store or run, and return its kind, its manifest and its files' checksums."""
    if is_store(path) or not (path / MANIFEST).exists():
        manifest: Manifest = Store(path).manifest
        return STORE, STORE.manifest_bytes(vars(manifest)), manifest.files
    files = {name: checksums(path / name) for name in run_files(path)}
    return RUN, (path / MANIFEST).read_bytes(), files


def _describe_url(url: str) -> tuple[Artifact, bytes, Files]:
    """Like `_describe_folder`, for the store or run at `url`."""
    if (manifest := s3.read(f"{url}/{MANIFEST}", MAX_MANIFEST_BYTES)) is None:
        unfinished = "its push has not finished" if s3.list_folder(url) else "check the path"
        raise InputError(f"{url} holds no store or run; {unfinished}")
    kind = RUN if _parse(manifest).get("format") == f"barstore {RUN.noun}" else STORE
    if (
        isinstance(version := _parse(manifest).get("format_version"), int)
        and version > kind.version
    ):
        raise InputError(f"{url} has format version {version}; upgrade barstore")
    files = _parse(s3.read(f"{url}/{_list_key(manifest)}", MAX_MANIFEST_BYTES) or b"")
    with suppress(ValueError):
        largest_block = max(entry.block_bytes for entry in check_file_entries(files))
        is_known = is_run_file if kind is RUN else {*kind.files, *kind.extras}.__contains__
        if all(map(is_known, files)) and largest_block <= _MAX_BLOCK_BYTES:
            return kind, manifest, files
    raise _damaged(url, "it has no list of blocks for its manifest")


def _object_sizes(url: str) -> dict[str, int]:
    return {found.url.removeprefix(url + "/"): found.size for found in s3.list_folder(url)}


def _damaged(url: str, problem: str) -> DamageError:
    return DamageError(
        f"{url} is damaged: {problem}; pull again if a push was under way, or else push it again "
        "with --overwrite"
    )


def _parse(text: bytes) -> dict[str, Any]:
    """Return a JSON object, or an empty dict if `text` is anything else."""
    with suppress(ValueError, TypeError, RecursionError):
        return dict(json.loads(text))
    return {}


def _follows(new: bytes, old: bytes) -> bool:
    """Return whether the manifest `new` equals `old`, or is the same store after appends."""
    with suppress(KeyError, TypeError):
        return new == old or _parse(old)["fingerprint"] in _parse(new)["report"]["appended_to"]
    return False


def _list_key(manifest: bytes) -> str:
    return f"lists/{xxhash.xxh3_128_hexdigest(manifest)}.json"


def _blocks(files: Files) -> Iterator[_Block]:
    for name, entry in files.items():
        size, step = entry["bytes"], entry["block_bytes"]
        for first, digest in zip(range(0, size, step), entry["xxh3_64"], strict=True):
            yield _Block(name, first, min(step, size - first), digest)


def _copy_blocks(title: str, copy: Callable[[_Block], int], blocks: list[_Block]) -> dict[str, int]:
    """Copy the blocks in parallel, and count them. `copy` returns the bytes that it transferred."""
    total, copied = sum(block.size for block in blocks), []
    pool = ThreadPoolExecutor(s3.REQUESTS_AT_ONCE)
    try:
        with tqdm(None, title, total, leave=False, disable=None, unit="B", unit_scale=True) as bar:
            for block, size in zip(blocks, pool.map(copy, blocks), strict=True):
                bar.update(block.size)
                copied.append(size)
    finally:
        pool.shutdown(cancel_futures=True)
    counts = {"blocks": len(blocks), "bytes": total}
    return counts | {"copied_blocks": sum(map(bool, copied)), "copied_bytes": sum(copied)}
