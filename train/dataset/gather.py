"""Gather windows from a store's rows, which are read from the mapped file or a cached copy."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.dlpack import from_dlpack

from barstore.errors import SettingsError
from barstore.formatting import size
from barstore.kernels import kernels
from barstore.machine import available_memory
from barstore.store.reader import Store
from barstore.train.dataset.batch import MAIN, Batch, Windows
from barstore.train.dataset.buffers import Buffers, aligned_array
from barstore.train.dataset.rescalers import Rescaler, ZScores, on_device, rescale

Columns = Sequence[int] | None
"""Column numbers among the store's features, or None for all of them in order."""
Located = dict[str, NDArray[Any]]
"""The fields of a batch before it is gathered: "x" holds the first row of each window.

A context has the keys "x of NAME" and "mask of NAME".
"""

_AUTO_CACHE_FRACTION = 0.25  # of a GPU's free memory; the rest is left for the model
_COPY_BYTES = 32 << 20
_STREAM_BYTES = 4 << 20
_stream: Any = getattr(kernels, "stream", None)  # only compiled for x86
_caches: "weakref.WeakValueDictionary[object, torch.Tensor]" = weakref.WeakValueDictionary()


class WindowGatherer:
    """Copies windows out of `rows`, rescales them, and keeps the chosen `columns`."""

    def __init__(
        self,
        rows: torch.Tensor,
        lookback: int,
        columns: Columns,
        rescalers: Sequence[Rescaler],
        contexts: Mapping[str, "WindowGatherer"],
    ) -> None:
        count, width = rows.shape
        self.device, self._window_bytes = rows.device, 4 * lookback * width
        self._rows, self._contexts = rows, contexts  # this reference keeps a cached copy alive
        self._rescalers = on_device(rescalers, rows.device)
        self._columns = None if columns is None else torch.tensor(columns, device=rows.device)
        # Item i of this view is the window that starts at row i, so gathering it is one memcpy.
        self._by_start = rows.as_strided((count - lookback + 1, lookback, width), (width, width, 1))

    def gather(self, located: Located, buffers: Buffers) -> Batch:
        """Return the batch of the `located` windows. It shares no memory with the rows."""
        fields = {name: torch.from_numpy(values) for name, values in located.items()}
        inputs = {
            name: each._windows(fields.pop(f"x{key}"), fields.pop(f"mask{key}", None), buffers)
            for name, each in {MAIN: self, **self._contexts}.items()
            for key in [f" of {name}" * (name != MAIN)]
        }
        return Batch.of(inputs, fields.pop("labels"), fields or None)

    def gather_into(
        self, located: Located, buffers: Buffers, x: torch.Tensor, slots: NDArray[np.intp]
    ) -> None:
        """Copy the `located` windows to these `slots` of a batch on the CPU."""
        if self._can_stream(len(x)):
            _stream(self._rows.numpy(), 4 * self._rows.shape[1], located["x"], x.numpy(), slots)
        else:
            x.index_copy_(0, torch.from_numpy(slots), self.gather(located, buffers).x)

    def _windows(
        self, starts: torch.Tensor, mask: torch.Tensor | None, buffers: Buffers
    ) -> Windows:
        first = next(iter(self._rescalers), None)
        if self._can_stream(len(starts)) and torch.get_num_threads() == 1:
            x = buffers.empty(len(starts), *self._by_start.shape[1:])
            self.gather_into({"x": starts.numpy()}, buffers, x, np.arange(len(starts)))
        elif isinstance(first, ZScores) and first.has_kernel(self._rows):  # in the same pass
            x = buffers.empty(len(starts), *self._by_start.shape[1:])
            first.copy(self._rows, starts.numpy(), mask, x)
        else:
            rescale(x := self._select(self._by_start, 0, starts, buffers), mask, self._rescalers)
        if self._columns is not None:
            chosen = self._select(x.flatten(0, 1), 1, self._columns, buffers)
            x = chosen.view(*x.shape[:2], len(self._columns))
        return Windows(x, mask)

    def _can_stream(self, count: int) -> bool:
        """Return whether to copy `count` windows with writes that bypass the CPU cache.

        On one core that is 30% quicker for a large batch, unless the batch is read again at once.
        """
        if count * self._window_bytes < _STREAM_BYTES or _stream is None:
            return False
        return not self._rescalers and self._columns is None and self._rows.is_cpu

    def _select(
        self, source: torch.Tensor, axis: int, indices: torch.Tensor, buffers: Buffers
    ) -> torch.Tensor:
        if not source.is_cpu:
            return source.index_select(axis, indices.to(self.device, non_blocking=True))
        shape = list(source.shape)
        shape[axis] = len(indices)
        return torch.index_select(source, axis, indices, out=buffers.empty(*shape))


def mapped_rows(store: Store) -> torch.Tensor:
    """Return the data file as a tensor. Never give it to a user: writing to it would crash."""
    return from_dlpack(store.rows)  # torch.from_numpy would warn about read-only memory


def cached_rows(
    store: Store, columns: Columns, cache: str, device: torch.device
) -> torch.Tensor | None:
    """Return a copy of these columns of the store's rows, or None if `cache` asks for no copy.

    Loaders of the same store and columns share one copy, which is freed with the last of them.
    """
    device = torch.device("cpu") if cache == "ram" else device
    if cache == "none" or (cache == "auto" and device.type != "cuda"):
        return None
    key = (store.fingerprint, columns and tuple(columns), device)
    if (copy := _caches.get(key)) is not None:
        return copy
    shape = (len(store.rows), len(columns or store.features))
    needed, free = 4 * shape[0] * shape[1], _free_bytes(device)
    if cache == "auto" and needed > _AUTO_CACHE_FRACTION * free:
        return None
    if needed > free:
        raise SettingsError(
            f"cache={cache!r} needs {size(needed)} for the rows of {store.path}, and {device} "
            f"has {size(free)} free; use cache='none', which reads them through the page cache"
        )
    if device.type == "cpu":
        copy = torch.from_numpy(aligned_array(shape[0] * shape[1]).reshape(shape))
    else:
        copy = torch.empty(shape, dtype=torch.float32, device=device)
    rows, step = mapped_rows(store), max(_COPY_BYTES // store.rows[0].nbytes, 1)
    for first in range(0, len(rows), step):
        part = rows[first : first + step]
        copy[first : first + step] = part if columns is None else part[:, list(columns)]
    _caches[key] = copy
    return copy


def _free_bytes(device: torch.device) -> int:
    """Return the memory that this process can still allocate on `device`."""
    if device.type != "cuda":
        return available_memory()
    free, total = torch.cuda.mem_get_info(device)
    allowed = torch.cuda.get_per_process_memory_fraction(device) * total
    reachable = min(free + torch.cuda.memory_reserved(device), allowed)
    return int(reachable - torch.cuda.memory_allocated(device))
