"""barstore.verify: every byte of a store against its checksums."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from tqdm import tqdm

from barstore.atomic_write import MANIFEST
from barstore.errors import BarstoreError, CheckError
from barstore.formatting import counted, listed
from barstore.machine import cores
from barstore.options import StrPath
from barstore.store.base.flat_files import block_digest
from barstore.store.format.index import Entries, map_index
from barstore.store.format.manifest import (
    DATA,
    INDEX,
    ROW_TYPE,
    STORE,
    Manifest,
    fingerprint,
    size_problem,
)
from barstore.store.reader import Store, is_store, path_of
from barstore.store.time.clock import day_text

Finding = dict[str, Any]

_WINDOWS_AT_ONCE = 1 << 20
_MOST_LOCATED = 20


def verify(store: Store | StrPath) -> dict[str, Any]:
    """Read the whole store, and return what was checked. Damage raises a `BarstoreError`."""
    path = path_of(store)
    while True:
        before = _identity(path)
        facts = _check(path)
        if facts["ok"]:
            return facts
        if _identity(path) == before:  # or else an append or a rebuild has landed meanwhile
            break
    said = listed((own["problem"] for own in facts["damage"]), 3)
    raise CheckError(str(STORE.damaged(path, said)), facts)


def _identity(path: Path) -> int | None:
    return (path / MANIFEST).stat().st_ino if (path / MANIFEST).exists() else None


def _check(path: Path) -> dict[str, Any]:
    facts: dict[str, Any] = {"store": str(path), "ok": False}
    try:
        manifest, body = Manifest.read(path), STORE.read_manifest(path)
    except BarstoreError as error:
        if not is_store(path):
            raise
        damage = [{"file": MANIFEST, "problem": str(error)}]
        raise CheckError(str(error), facts | {"damage": damage}) from None
    damage = list(_bad_files(path, manifest))
    if (
        STORE.manifest_bytes(body) != (path / MANIFEST).read_bytes()
        or fingerprint(manifest.settings, manifest.stats, manifest.files) != manifest.fingerprint
    ):
        damage.append({"file": MANIFEST, "problem": f"{MANIFEST} is not as it was written"})
    if not damage:
        opened = Store(path)
        opened.check_entries()
        opened.starts(np.array([opened.entries.start.argmin(), opened.entries.start.argmax()]))
    return facts | {
        "ok": not damage,
        "fingerprint": manifest.fingerprint,
        "files": len(manifest.files) + 1,
        "blocks": sum(len(own["xxh3_64"]) for own in manifest.files.values()),
        "bytes": sum(own["bytes"] for own in manifest.files.values()),
        "damage": damage,
    }


def _bad_files(path: Path, manifest: Manifest) -> Iterator[Finding]:
    def is_whole(block: tuple[str, int]) -> bool:
        name, number = block
        entry = manifest.files[name]
        try:
            return bool(block_digest(path / name, number, entry) == entry["xxh3_64"][number])
        except OSError:
            return False

    for name in manifest.files:
        if problem := size_problem(path, manifest, name):
            yield {"file": name, "problem": problem}
    blocks = [
        (name, number)
        for name, entry in manifest.files.items()
        if (path / name).is_file()
        for number in range(len(entry["xxh3_64"]))
    ]
    with ThreadPoolExecutor(min(2 * cores(), 16)) as pool:
        results = pool.map(is_whole, blocks)
        shown = tqdm(results, "verify", len(blocks), leave=False, disable=None, unit=" blocks")
        bad = [block for whole, block in zip(shown, blocks, strict=True) if not whole]
    runs = groupby(enumerate(bad), lambda own: (own[1][0], own[1][1] - own[0]))
    for count, ((name, _), run) in enumerate(runs):
        numbers, entry = [number for _, (_, number) in run], manifest.files[name]
        first = numbers[0] * entry["block_bytes"]
        stop = min((numbers[-1] + 1) * entry["block_bytes"], entry["bytes"])
        which = f"blocks {numbers[0]} to {numbers[-1]}" if numbers[1:] else f"block {numbers[0]}"
        finding: Finding = {"file": name, "blocks": numbers, "bytes": [first, stop]}
        problem = f"{name} differs from its checksum in {which}"
        if count < _MOST_LOCATED and (held := _held(path, manifest, name, first, stop)):
            finding |= held
            problem += (
                f" ({counted(held['windows'], 'window')} of {listed(held['instruments'], 8)}, "
                f"from {held['first_day']} to {held['last_day']})"
            )
        yield finding | {"problem": problem}


def _held(path: Path, manifest: Manifest, name: str, first: int, stop: int) -> Finding | None:
    """The windows that depend on these bytes, as far as the index can still say."""
    with suppress(OSError, ValueError, pa.ArrowException):
        batch, mapping = map_index(path / INDEX, manifest.layout)
        names, entries = batch["instrument"].dictionary.to_pylist(), Entries.of(batch)
        row_bytes = len(manifest.settings["features"]) * ROW_TYPE.itemsize
        seen, days, count = np.zeros(len(names), np.bool_), [], 0
        for low in range(0, len(batch) if name in STORE.files else 0, _WINDOWS_AT_ONCE):
            some = entries[low : low + _WINDOWS_AT_ONCE]
            if name == DATA:
                hit = some.start > first // row_bytes - manifest.settings["lookback"]
                hit &= some.start <= (stop - 1) // row_bytes
            else:
                numbers, hit = low + np.arange(len(some.start)), np.zeros(len(some.start), np.bool_)
                for column in batch.columns:
                    width = getattr(column.type, "index_type", column.type).byte_width
                    at = column.buffers()[1].address - mapping.address + numbers * width
                    hit |= (at + width > first) & (at < stop)
            hit &= (some.instrument >= 0) & (some.instrument < len(names))
            if hit.any():
                seen[some.instrument[hit]], count = True, count + int(hit.sum())
                days += [some.date[hit].min(), some.date[hit].max()]
        if count:
            return {
                "windows": count,
                "instruments": [names[n] for n in np.flatnonzero(seen)],
                "first_day": day_text(min(days)),
                "last_day": day_text(max(days)),
            }
    return None
