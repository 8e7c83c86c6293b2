"""barstore.push and barstore.pull: stores and runs to object storage and back, by the block.

A block's name holds its checksum, so one that is there need not be sent, and none is ever changed.
The manifest is written last, and names the list of blocks by its own checksum.
"""

import json
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import xxhash
from tqdm import tqdm

from barstore.atomic_write import MANIFEST, MAX_MANIFEST_BYTES, Artifact
from barstore.errors import BarstoreError, DamageError, InputError, OutputError
from barstore.options import StrPath, parsed
from barstore.options import path as to_path
from barstore.staging import check_free_space, staging_folder
from barstore.store.base import s3
from barstore.store.base.flat_files import checksums
from barstore.store.format.manifest import STORE, Manifest
from barstore.store.format.schema import SHAPE, misfit
from barstore.store.reader import Store, is_store, path_of
from barstore.train.artifacts.saved_run import METRICS, RUN, SavedRun

_OURS = re.compile(rf"{re.escape(MANIFEST)}|lists/\w+\.json|blocks/[\w.]+-\d+-\w+")
_LARGEST_BLOCK = 1 << 26

Files = dict[str, dict[str, Any]]


class _Block(NamedTuple):
    file: str
    first: int
    size: int
    digest: str

    @property
    def key(self) -> str:
        return f"blocks/{self.file}-{self.first}-{self.digest}"

    def holds(self, data: bytes | None) -> bool:
        return data is not None and xxhash.xxh3_64_hexdigest(data) == self.digest

    def read(self, folder: Path) -> bytes | None:
        """None unless it is there, and whole."""
        with suppress(OSError), (folder / self.file).open("rb") as file:
            file.seek(self.first)
            return data if self.holds(data := file.read(self.size)) else None
        return None


def push(folder: Store | StrPath, url: str, *, overwrite: bool = False) -> dict[str, Any]:
    """Copy a store or a run to an s3:// URL, and return what was sent."""
    path, url = path_of(folder), url.rstrip("/")
    kind, manifest, files = _described(path)
    there = {own.url.removeprefix(url + "/"): own.size for own in s3.below(url)}
    if foreign := [key for key in there if not _OURS.fullmatch(key)]:
        raise OutputError(f"{url} holds other objects, such as {foreign[0]}; choose another URL")
    old = s3.read(f"{url}/{MANIFEST}", MAX_MANIFEST_BYTES) if MANIFEST in there else None
    if old is not None and not overwrite and not _follows(manifest, old):
        raise OutputError(f"{url} holds another store or run; replace it with --overwrite")

    def send(block: _Block) -> int:
        if there.get(block.key) == block.size and not overwrite:
            return 0
        if (data := block.read(path)) is None:
            raise kind.damaged(path, f"{block.file} does not match its checksums, or has changed")
        s3.write(f"{url}/{block.key}", data)
        return block.size

    blocks, listing = list(_blocks(files)), _list_key(manifest)
    facts = _each("push", send, blocks)
    s3.write(f"{url}/{listing}", json.dumps(files).encode())
    arrived = {own.url.removeprefix(url + "/"): own.size for own in s3.below(url)}
    if any(arrived.get(own.key) != own.size for own in blocks):
        raise OutputError(f"another push to {url} has removed some blocks; run this again")
    s3.write(f"{url}/{MANIFEST}", manifest)
    for key in there.keys() - {MANIFEST, listing, *(own.key for own in blocks)}:
        s3.delete(f"{url}/{key}")
    return {"kind": kind.noun, "path": str(path), "url": url, **facts}


def pull(url: str, out: StrPath, *, overwrite: bool = False) -> dict[str, Any]:
    """Copy what was pushed to `url` into the folder `out`, and return what was fetched."""
    url, target = url.rstrip("/"), parsed("the destination", out, to_path)
    kind, manifest, files = _fetch_description(url)
    with staging_folder(target) as draft:
        with suppress(OSError):
            overwrite = overwrite or _follows(manifest, (target / MANIFEST).read_bytes())
        kind.check_destination(target, overwrite=overwrite)
        draft.start(_list_key(manifest))
        if not draft.resumed:
            check_free_space(
                draft.result, sum(own["bytes"] for own in files.values()), f"the {kind.noun}"
            )
        draft.resumed = True  # every block is worth keeping
        for name in files:
            (draft.result / name).touch()

        def fetch(block: _Block) -> int:
            if block.read(draft.result) is not None:
                return 0
            data = at_hand = block.read(target)
            if data is None and not block.holds(data := s3.read(f"{url}/{block.key}", block.size)):
                raise _damaged(url, f"{block.key} is missing or does not match its checksum")
            with (draft.result / block.file).open("r+b") as file:
                file.seek(block.first)
                file.write(data or b"")
            return 0 if at_hand else block.size

        facts = _each("pull", fetch, list(_blocks(files)))
        (draft.result / MANIFEST).write_bytes(manifest)
        if _described(draft.result)[2] != files:
            raise _damaged(url, "its list of blocks is not its manifest's")
        draft.publish(_list_key(manifest), files)
    return {"kind": kind.noun, "path": str(target.absolute()), "url": url, **facts}


def _described(path: Path) -> tuple[Artifact, bytes, Files]:
    if is_store(path) or not (path / MANIFEST).exists():
        manifest: Manifest = Store(path).manifest
        return STORE, STORE.manifest_bytes(vars(manifest)), manifest.files
    for which in ("best", "last"):
        SavedRun.read(path, which)
    files = {
        name: checksums(path / name) for name in (*RUN.files, METRICS) if (path / name).exists()
    }
    return RUN, (path / MANIFEST).read_bytes(), files


def _fetch_description(url: str) -> tuple[Artifact, bytes, Files]:
    if (manifest := s3.read(f"{url}/{MANIFEST}", MAX_MANIFEST_BYTES)) is None:
        unfinished = "its push has not finished" if s3.below(url) else "check the path"
        raise InputError(f"{url} holds no store or run; {unfinished}")
    kind = RUN if _body(manifest).get("format") == f"barstore {RUN.noun}" else STORE
    if isinstance(version := _body(manifest).get("format_version"), int) and version > kind.version:
        raise InputError(f"{url} has format version {version}; upgrade barstore")
    files = _body(s3.read(f"{url}/{_list_key(manifest)}", MAX_MANIFEST_BYTES) or b"")
    if (
        not files
        or misfit(files, SHAPE["files"]) is not None
        or not files.keys() <= {*kind.files, *kind.extras}
        or not all(1 <= own["block_bytes"] <= _LARGEST_BLOCK for own in files.values())
    ):
        raise _damaged(url, "it has no list of blocks for its manifest")
    return kind, manifest, files


def _damaged(url: str, problem: str) -> BarstoreError:
    return DamageError(
        f"{url} is damaged: {problem}; pull again if a push was under way, or else push it again "
        "with --overwrite"
    )


def _body(text: bytes) -> dict[str, Any]:
    with suppress(ValueError, TypeError, RecursionError):
        return dict(json.loads(text))
    return {}


def _follows(new: bytes, old: bytes) -> bool:
    """Whether it is the same, or the same store after some appends."""
    with suppress(KeyError, TypeError):
        return new == old or _body(old)["fingerprint"] in _body(new)["report"]["appended_to"]
    return False


def _list_key(manifest: bytes) -> str:
    return f"lists/{xxhash.xxh3_128_hexdigest(manifest)}.json"


def _blocks(files: Files) -> Iterator[_Block]:
    for name, entry in files.items():
        size, step = entry["bytes"], entry["block_bytes"]
        for first, digest in zip(range(0, size, step), entry["xxh3_64"], strict=False):
            yield _Block(name, first, min(step, size - first), digest)


def _each(title: str, move: Callable[[_Block], int], blocks: list[_Block]) -> dict[str, int]:
    total, moved = sum(own.size for own in blocks), []
    pool = ThreadPoolExecutor(s3.REQUESTS_AT_ONCE)
    try:
        with tqdm(None, title, total, leave=False, disable=None, unit="B", unit_scale=True) as bar:
            for block, size in zip(blocks, pool.map(move, blocks), strict=True):
                bar.update(block.size)
                moved.append(size)
    finally:
        pool.shutdown(cancel_futures=True)
    counts = {"blocks": len(blocks), "bytes": total}
    return counts | {"copied_blocks": sum(map(bool, moved)), "copied_bytes": sum(moved)}
