"""Pickle a stage's state with references to its scratch files, in place of their contents.

This is how the state reaches a resumed build, or a Dask worker on another host.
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

from barstore.store.base.flat_files import ArrayFile, ScratchArray

Reference = tuple[Any, ...]
"""What a pickle holds in place of an object: its kind, and then how to find it again."""


class ScratchPickler:
    """Creates named scratch files in `folder`, and pickles values that refer to them.

    `shared` lists objects that both the writer and the reader of a pickle already have, such as the
    source tables. They are pickled as their position in that list. `file_type` wraps each file that
    is opened, and `open_files` closes it.
    """

    def __init__(
        self,
        folder: Path,
        shared: Sequence[object],
        open_files: ExitStack,
        file_type: Callable[[Any], ArrayFile] = ArrayFile,
    ) -> None:
        self.folder, self.shared = folder, shared
        self._open_files, self._file_type = open_files, file_type
        self._positions = {id(item): at for at, item in enumerate(shared) if item is not None}
        self._scratch: dict[str, ScratchArray] = {}
        self.maps: dict[Reference, np.memmap[Any, Any]] = {}

    def scratch(self, dtype: DTypeLike, name: str | None = None) -> ScratchArray:
        """Return the scratch file called `name`, or a new one with a random name."""
        if name is None:
            (self.folder / (name := secrets.token_hex(8))).touch()
        if name not in self._scratch:
            self._scratch[name] = ScratchArray(self._open(self.folder / name), dtype, name)
        return self._scratch[name]

    def dumps(self, value: object, pickler_type: Any = pickle.Pickler) -> tuple[bytes, set[Path]]:
        """Return the pickle of `value`, and the paths of the scratch files that it refers to."""
        paths: set[Path] = set()

        class ReferencePickler(pickler_type):  # type: ignore[misc]
            @staticmethod
            def persistent_id(item: Any) -> Reference | None:
                if id(item) in self._positions:
                    return "shared", self._positions[id(item)]
                if type(item) is ScratchArray:
                    paths.add(self.folder / item.name)
                    return "scratch", item.name, item.dtype, item.count
                if type(item) is ArrayFile:
                    return "file", str(item.file.name)
                is_mapped = type(item) is np.ndarray and isinstance(item.base, np.memmap)
                if is_mapped and item.nbytes == item.base.nbytes:
                    paths.add(path := Path(item.base.filename))
                    return "mapped", path.name, item.dtype, len(item)
                return None

        ReferencePickler(data := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
        return data.getvalue(), paths

    def loads(self, data: bytes) -> Any:
        """Unpickle the result of `dumps`, opening or mapping the files that it refers to."""

        class ReferenceUnpickler(pickle.Unpickler):
            persistent_load = self._resolve

        return ReferenceUnpickler(io.BytesIO(data)).load()

    def _resolve(self, reference: Reference) -> object:
        if reference[0] == "shared":
            return self.shared[reference[1]]
        if reference[0] == "file":
            return self._open(Path(reference[1]))
        kind, name, dtype, count = reference
        if kind == "scratch":
            (scratch := self.scratch(dtype, name)).count = count
            return scratch
        if reference not in self.maps:
            self.maps[reference] = np.memmap(self.folder / name, dtype, "r", shape=count)
        return np.asarray(self.maps[reference])

    def _open(self, path: Path) -> ArrayFile:
        return self._file_type(self._open_files.enter_context(path.open("r+b")))
