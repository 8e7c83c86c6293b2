"""A store's rows, wherever they are kept, and the gather that makes windows of them."""

import weakref
from collections.abc import Sequence
from typing import Any

import psutil
import torch
from numpy.typing import NDArray
from torch.utils.dlpack import from_dlpack

from barstore.errors import SettingsError
from barstore.formatting import size
from barstore.kernels import kernels
from barstore.store.reader import Store
from barstore.train.dataset.buffers import Buffers, aligned
from barstore.train.dataset.collate import Batch
from barstore.train.dataset.renormalise import Rescaler

Columns = Sequence[int] | None
"""Places among the store's features, or None for all of them in order."""
Located = dict[str, NDArray[Any]]
"""A batch's fields, with each window's first row in the place of x."""

_AUTO_SHARE = 0.25  # of a GPU's free memory; the rest is left for the model
_COPY_BYTES = 32 << 20
_STREAM_BYTES = 4 << 20
_stream: Any = getattr(kernels, "stream", None)  # compiled for x86 alone
_copies: "weakref.WeakValueDictionary[object, torch.Tensor]" = weakref.WeakValueDictionary()


class WindowGatherer:
    def __init__(
        self,
        rows: torch.Tensor,
        lookback: int,
        columns: Columns = None,
        rescaler: Rescaler | None = None,
    ) -> None:
        count, width = rows.shape
        self.device = rows.device
        self._rows = rows  # a cached copy lives as long as some loader holds it
        self._rescaler = rescaler and rescaler.to(rows.device)
        self._columns = None if columns is None else torch.tensor(columns, device=rows.device)
        # Item i of this view is the whole window that starts at row i, so it is one memcpy.
        self._by_start = rows.as_strided((count - lookback + 1, lookback, width), (width, width, 1))

    def gather(self, located: Located, buffers: Buffers) -> Batch:
        """A batch that shares nothing with the rows."""
        fields = {name: torch.from_numpy(values) for name, values in located.items()}
        starts, labels, mask = fields.pop("x"), fields.pop("labels"), fields.pop("mask", None)
        return Batch(self._windows(starts, mask, buffers), labels, mask, fields or None)

    def _windows(
        self, starts: torch.Tensor, mask: torch.Tensor | None, buffers: Buffers
    ) -> torch.Tensor:
        if self._streams(len(starts)):
            windows = buffers.empty(len(starts), *self._by_start.shape[1:])
            _stream(self._rows.numpy(), 4 * self._rows.shape[1], starts.numpy(), windows.numpy())
            return windows
        windows = self._select(self._by_start, 0, starts, buffers)
        if self._rescaler is not None:
            self._rescaler.rescale(windows, mask)
        if self._columns is None:
            return windows
        chosen = self._select(windows.flatten(0, 1), 1, self._columns, buffers)
        return chosen.view(*windows.shape[:2], len(self._columns))

    def _streams(self, count: int) -> bool:
        """Writing past the cache is 30% quicker for a large batch, unless it is read again at once
        or torch has more cores to copy with."""
        is_final = self._rescaler is None and self._columns is None and self._rows.is_cpu
        is_large = 4 * count * self._by_start.shape[1:].numel() >= _STREAM_BYTES
        return is_large and is_final and _stream is not None and torch.get_num_threads() == 1

    def _select(
        self, source: torch.Tensor, axis: int, places: torch.Tensor, buffers: Buffers
    ) -> torch.Tensor:
        if not source.is_cpu:
            return source.index_select(axis, places.to(self.device, non_blocking=True))
        shape = list(source.shape)
        shape[axis] = len(places)
        return torch.index_select(source, axis, places, out=buffers.empty(*shape))


def mapped(store: Store) -> torch.Tensor:
    """The data file as a tensor. Writing to it would crash, so it never reaches a user."""
    return from_dlpack(store.rows)  # from_numpy warns of read-only memory


def place_rows(
    store: Store,
    lookback: int,
    columns: Columns,
    rescaler: Rescaler | None,
    cache: str,
    device: torch.device,
) -> WindowGatherer:
    """The rows where `cache` wants them. Loaders of one store share one copy."""
    home = torch.device("cpu") if cache == "ram" else device
    if cache == "none" or (cache == "auto" and home.type != "cuda"):
        return WindowGatherer(mapped(store), lookback, columns, rescaler)
    # A rescaler needs the store's columns, so then the copy has every column and batches choose.
    columns, chosen = (columns, None) if rescaler is None else (None, columns)
    key = (store.fingerprint, columns and tuple(columns), home)
    copy = _copies.get(key)
    if copy is None:
        shape = (len(store.rows), len(columns or store.features))
        needed, free = 4 * shape[0] * shape[1], _free_bytes(home)
        if cache == "auto" and needed > _AUTO_SHARE * free:
            return WindowGatherer(mapped(store), lookback, columns or chosen, rescaler)
        if needed > free:
            raise SettingsError(
                f"cache={cache!r} needs {size(needed)} for the rows of {store.path}, and {home} "
                f"has {size(free)} free; use cache='none', which reads them through the page cache"
            )
        copy = _copies[key] = _copied(store, columns, shape, home)
    return WindowGatherer(copy, lookback, chosen, rescaler)


def _free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return psutil.virtual_memory().available
    free, total = torch.cuda.mem_get_info(device)
    allowed = torch.cuda.get_per_process_memory_fraction(device) * total
    reachable = min(free + torch.cuda.memory_reserved(device), allowed)
    return int(reachable - torch.cuda.memory_allocated(device))


def _copied(
    store: Store, columns: Columns, shape: tuple[int, int], device: torch.device
) -> torch.Tensor:
    if device.type == "cpu":
        copy = torch.from_numpy(aligned(shape[0] * shape[1]).reshape(shape))
    else:
        copy = torch.empty(shape, dtype=torch.float32, device=device)
    step = max(_COPY_BYTES // store.rows[0].nbytes, 1)
    rows = mapped(store)
    for first in range(0, len(rows), step):
        piece = rows[first : first + step]
        copy[first : first + step] = piece if columns is None else piece[:, list(columns)]
    return copy
