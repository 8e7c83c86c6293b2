"""Check every byte of a store against its checksums: `barstore.verify`."""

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
from barstore.store.format.schema import StoredSettings
from barstore.store.reader import Store, is_store, path_of
from barstore.store.time.clock import day_text

Finding = dict[str, Any]

_WINDOWS_AT_ONCE = 1 << 20
_MAX_LOCATED = 20
"""Only the first findings name their windows, because each reads the complete index."""


def verify(store: Store | StrPath) -> dict[str, Any]:
    """Read all of a store, and return its fingerprint and the counts of what was checked.

    If it is damaged, raise a `BarstoreError` whose `facts["damage"]` lists each problem.
    """
    path = path_of(store)
    while True:
        before = _manifest_inode(path)
        facts = _check(path)
        if facts["ok"]:
            return facts
        if _manifest_inode(path) == before:  # otherwise it was replaced during the check
            break
    problems = listed((finding["problem"] for finding in facts["damage"]), 3)
    raise CheckError(str(STORE.damaged(path, problems)), facts)


def _manifest_inode(path: Path) -> int | None:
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
        "blocks": sum(len(entry["xxh3_64"]) for entry in manifest.files.values()),
        "bytes": sum(entry["bytes"] for entry in manifest.files.values()),
        "damage": damage,
    }


def _bad_files(path: Path, manifest: Manifest) -> Iterator[Finding]:
    """Yield a finding for each file of the wrong size, and for each range of damaged blocks."""

    def is_intact(block: tuple[str, int]) -> bool:
        name, number = block
        entry = manifest.files[name]
        with suppress(OSError):
            return bool(block_digest(path / name, number, entry) == entry["xxh3_64"][number])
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
        results = pool.map(is_intact, blocks)
        progress = tqdm(results, "verify", len(blocks), leave=False, disable=None, unit=" blocks")
        bad = [block for intact, block in zip(progress, blocks, strict=True) if not intact]
    # Consecutive blocks of a file have the same difference between their number and their position.
    ranges = groupby(enumerate(bad), lambda item: (item[1][0], item[1][1] - item[0]))
    for count, ((name, _), group) in enumerate(ranges):
        numbers, entry = [number for _, (_, number) in group], manifest.files[name]
        first = numbers[0] * entry["block_bytes"]
        stop = min((numbers[-1] + 1) * entry["block_bytes"], entry["bytes"])
        which = f"blocks {numbers[0]} to {numbers[-1]}" if numbers[1:] else f"block {numbers[0]}"
        finding: Finding = {"file": name, "blocks": numbers, "bytes": [first, stop]}
        problem = f"{name} differs from its checksum in {which}"
        if count < _MAX_LOCATED and (found := _locate(path, manifest, name, first, stop)):
            finding |= found
            problem += (
                f" ({counted(found['windows'], 'window')} of {listed(found['instruments'], 8)}, "
                f"from {found['first_day']} to {found['last_day']})"
            )
        yield finding | {"problem": problem}


def _locate(path: Path, manifest: Manifest, name: str, first: int, stop: int) -> Finding | None:
    """Describe the windows that depend on a range of a file's bytes, if the index can be read."""
    with suppress(OSError, ValueError, pa.ArrowException):
        settings = StoredSettings.from_json(manifest.settings)
        batch, mapping = map_index(path / INDEX, settings.layout)
        names, entries = batch["instrument"].dictionary.to_pylist(), Entries.of(batch)
        row_bytes = len(settings.features) * ROW_TYPE.itemsize
        seen, days, count = np.zeros(len(names), np.bool_), [], 0
        for low in range(0, len(batch) if name in STORE.files else 0, _WINDOWS_AT_ONCE):
            part = entries[low : low + _WINDOWS_AT_ONCE]
            if name == DATA:
                hit = part.start > first // row_bytes - settings.lookback
                hit &= part.start <= (stop - 1) // row_bytes
            else:
                numbers, hit = low + np.arange(len(part.start)), np.zeros(len(part.start), np.bool_)
                for column in batch.columns:
                    width = getattr(column.type, "index_type", column.type).byte_width
                    at = column.buffers()[1].address - mapping.address + numbers * width
                    hit |= (at + width > first) & (at < stop)
            hit &= (part.instrument >= 0) & (part.instrument < len(names))
            if hit.any():
                seen[part.instrument[hit]], count = True, count + int(hit.sum())
                days += [part.date[hit].min(), part.date[hit].max()]
        if count:
            return {
                "windows": count,
                "instruments": [names[n] for n in np.flatnonzero(seen)],
                "first_day": day_text(min(days)),
                "last_day": day_text(max(days)),
            }
    return None
