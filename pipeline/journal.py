"""Checkpoints of a build's stages, from which the same command goes on after a kill.

They are pickles that refer to scratch files by name. Neither is synced, since that would double
a build's writing: a draft's key holds the machine's boot time, so no checkpoint outlives the
page cache that it was written to.
"""

import io
import json
import os
import pickle
import secrets
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import DTypeLike

from barstore.store.files import ArrayFile, Scratch

_SUFFIX = ".checkpoint"


class Journal:
    """`shared` are objects that every attempt makes anew, such as the sources' tables."""

    def __init__(self, folder: Path, shared: Sequence[object], open_files: ExitStack) -> None:
        self._folder, self._shared, self._open_files = folder, shared, open_files
        self._places = {id(own): place for place, own in enumerate(shared)}
        self._scratch: dict[str, Scratch] = {}
        self._required: set[Path] = set()

    def scratch(self, dtype: DTypeLike, name: str | None = None) -> Scratch:
        if (name := name or secrets.token_hex(8)) not in self._scratch:
            (path := self._folder / name).touch()
            file = self._open_files.enter_context(path.open("r+b"))
            self._scratch[name] = Scratch(ArrayFile(file), dtype, name)
        return self._scratch[name]

    def require(self, *paths: Path) -> None:
        """Checkpoints from now on count on these files, besides their scratch."""
        self._required.update(paths)

    def save(self, name: str, value: object) -> None:
        paths = set(self._required)

        def reference(own: Any) -> tuple[Any, ...] | None:
            if id(own) in self._places:
                return "shared", self._places[id(own)]
            if type(own) is Scratch:
                paths.add(self._folder / own.name)
                return "scratch", own.name, own.dtype, own.count
            if type(own) is np.ndarray and isinstance(own.base, np.memmap):
                paths.add(path := Path(own.base.filename or ""))
                return "mapped", path.name, own.dtype, len(own)
            return None

        pickler = pickle.Pickler(data := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        pickler.persistent_id = reference  # type: ignore[method-assign]
        pickler.dump(value)
        sizes = {os.path.relpath(path, self._folder): path.stat().st_size for path in paths}
        body = json.dumps(sizes).encode() + b"\n" + data.getvalue()
        (draft := self._folder / "saving").write_bytes(xxhash.xxh3_64_digest(body) + body)
        draft.replace(self._folder / (name + _SUFFIX))

    def load(self, name: str) -> Any:
        """None if there is no such checkpoint."""

        def resolve(reference: tuple[Any, ...]) -> object:
            if reference[0] == "shared":
                return self._shared[reference[1]]
            kind, file, dtype, count = reference
            if kind == "mapped":
                return np.asarray(np.memmap(self._folder / file, dtype, "r", shape=count))
            (scratch := self.scratch(dtype, file)).grow(count)
            return scratch

        if not (path := self._folder / (name + _SUFFIX)).exists():
            return None
        unpickler = pickle.Unpickler(io.BytesIO(path.read_bytes()[8:].partition(b"\n")[2]))
        unpickler.persistent_load = resolve  # type: ignore[method-assign]
        return unpickler.load()


def is_whole(folder: Path) -> bool:
    """Whether every checkpoint is as it was written, and still has the files that it counts on."""
    for path in folder.glob("*" + _SUFFIX):
        data = path.read_bytes()
        if xxhash.xxh3_64_digest(data[8:]) != data[:8]:
            return False
        for name, size in json.loads(data[8:].partition(b"\n")[0]).items():
            if not (file := folder / name).exists() or file.stat().st_size < size:
                return False
    return True
