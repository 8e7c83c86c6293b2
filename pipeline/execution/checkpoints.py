"""Save a build's progress, so that the same command can resume after a kill.

A checkpoint file holds a checksum, a JSON line with the sizes of the files that it needs, and a
pickle that refers to scratch files by name. Neither checkpoints nor scratch files are synced to
disk, because that would double what a build writes. This is safe because the resume key changes
with each reboot, so a checkpoint is never used after the page cache is lost.
"""

import json
import os
from pathlib import Path
from typing import Any

import xxhash

from barstore.pipeline.execution.scratch_pickle import ScratchPickler

_SUFFIX = ".checkpoint"


class Checkpoints:
    """The named checkpoints of one command, kept in the folder of its scratch files."""

    def __init__(self, pickler: ScratchPickler) -> None:
        self._pickler, self._folder = pickler, pickler.folder
        self._required: set[Path] = set()

    def require(self, *paths: Path) -> None:
        """Make all later checkpoints depend on these files, as well as on their scratch files."""
        self._required.update(paths)

    def save(self, name: str, value: object) -> None:
        """Save `value` under `name`, replacing any earlier checkpoint of that name atomically."""
        data, paths = self._pickler.dumps(value)
        paths |= self._required
        sizes = {os.path.relpath(path, self._folder): path.stat().st_size for path in paths}
        body = json.dumps(sizes).encode() + b"\n" + data
        (temporary := self._folder / "saving").write_bytes(xxhash.xxh3_64_digest(body) + body)
        temporary.replace(self._folder / (name + _SUFFIX))

    def load(self, name: str) -> Any:
        """Return the value saved under `name`, or None if there is no such checkpoint."""
        if not (path := self._folder / (name + _SUFFIX)).exists():
            return None
        return self._pickler.loads(path.read_bytes()[8:].partition(b"\n")[2])


def checkpoints_are_intact(folder: Path) -> bool:
    """Return False if a checkpoint is damaged, or a file that one needs is missing or shorter."""
    for path in folder.glob("*" + _SUFFIX):
        data = path.read_bytes()
        if xxhash.xxh3_64_digest(data[8:]) != data[:8]:
            return False
        for name, size in json.loads(data[8:].partition(b"\n")[0]).items():
            if not (file := folder / name).exists() or file.stat().st_size < size:
                return False
    return True
