"""Scratch files that have names, and pickles that refer to them instead of holding them.

That is how a stage's state reaches a later attempt, or a worker on another host.
"""

import io
import pickle
import secrets
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from barstore.store.base.flat_files import ArrayFile, Scratch

Reference = tuple[Any, ...]


class ScratchPickler:
    """`shared` are objects that both sides have already, such as the sources' tables."""

    def __init__(
        self,
        folder: Path,
        shared: Sequence[object],
        open_files: ExitStack,
        file_type: Callable[[Any], ArrayFile] = ArrayFile,
    ) -> None:
        self.folder, self.shared = folder, shared
        self._open_files, self._file_type = open_files, file_type
        self._places = {id(own): place for place, own in enumerate(shared) if own is not None}
        self._scratch: dict[str, Scratch] = {}
        self.maps: dict[Reference, np.memmap[Any, Any]] = {}

    def scratch(self, dtype: DTypeLike, name: str | None = None) -> Scratch:
        if name is None:
            (self.folder / (name := secrets.token_hex(8))).touch()
        if name not in self._scratch:
            self._scratch[name] = Scratch(self._opened(self.folder / name), dtype, name)
        return self._scratch[name]

    def dumps(self, value: object, pickler_type: Any = pickle.Pickler) -> tuple[bytes, set[Path]]:
        """And the files that it refers to."""
        paths: set[Path] = set()

        def reference(own: Any) -> Reference | None:
            if id(own) in self._places:
                return "shared", self._places[id(own)]
            if type(own) is Scratch:
                paths.add(self.folder / own.name)
                return "scratch", own.name, own.dtype, own.count
            if type(own) is ArrayFile:
                return "file", str(own.file.name)
            is_mapped = type(own) is np.ndarray and isinstance(own.base, np.memmap)
            if is_mapped and own.nbytes == own.base.nbytes:
                paths.add(path := Path(own.base.filename))
                return "mapped", path.name, own.dtype, len(own)
            return None

        class Referring(pickler_type):  # type: ignore[misc]
            persistent_id = staticmethod(reference)

        Referring(data := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
        return data.getvalue(), paths

    def loads(self, data: bytes) -> Any:
        class Resolving(pickle.Unpickler):
            persistent_load = self._resolve

        return Resolving(io.BytesIO(data)).load()

    def _resolve(self, reference: Reference) -> object:
        if reference[0] == "shared":
            return self.shared[reference[1]]
        if reference[0] == "file":
            return self._opened(Path(reference[1]))
        kind, name, dtype, count = reference
        if kind == "scratch":
            (scratch := self.scratch(dtype, name)).count = count
            return scratch
        if reference not in self.maps:
            self.maps[reference] = np.memmap(self.folder / name, dtype, "r", shape=count)
        return np.asarray(self.maps[reference])

    def _opened(self, path: Path) -> ArrayFile:
        return self._file_type(self._open_files.enter_context(path.open("r+b")))
