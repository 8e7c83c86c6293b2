"""Checkpoints of a build's stages, from which the same command goes on after a kill.

They are pickles that refer to scratch files by name. Neither is synced, since that would double
a build's writing: a draft's key holds the machine's boot time, so no checkpoint outlives the
page cache that it was written to.
"""

import json
import os
from pathlib import Path
from typing import Any

import xxhash

from barstore.pipeline.execution.scratch_pickle import ScratchPickler

_SUFFIX = ".checkpoint"


class Checkpoints:
    def __init__(self, pickler: ScratchPickler) -> None:
        self._pickler, self._folder = pickler, pickler.folder
        self._required: set[Path] = set()

    def require(self, *paths: Path) -> None:
        """Checkpoints from now on count on these files, besides their scratch."""
        self._required.update(paths)

    def save(self, name: str, value: object) -> None:
        data, paths = self._pickler.dumps(value)
        sizes = {
            os.path.relpath(path, self._folder): path.stat().st_size
            for path in paths | self._required
        }
        body = json.dumps(sizes).encode() + b"\n" + data
        (staging := self._folder / "saving").write_bytes(xxhash.xxh3_64_digest(body) + body)
        staging.replace(self._folder / (name + _SUFFIX))

    def load(self, name: str) -> Any:
        """None if there is no such checkpoint."""
        if not (path := self._folder / (name + _SUFFIX)).exists():
            return None
        return self._pickler.loads(path.read_bytes()[8:].partition(b"\n")[2])


def checkpoints_are_intact(folder: Path) -> bool:
    """Whether every checkpoint is as it was written, and still has the files that it counts on."""
    for path in folder.glob("*" + _SUFFIX):
        data = path.read_bytes()
        if xxhash.xxh3_64_digest(data[8:]) != data[:8]:
            return False
        for name, size in json.loads(data[8:].partition(b"\n")[0]).items():
            if not (file := folder / name).exists() or file.stat().st_size < size:
                return False
    return True
