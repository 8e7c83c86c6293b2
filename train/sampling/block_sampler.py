"""Shuffling a store that is larger than memory: by blocks of its data file, and within a buffer."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from barstore.errors import SettingsError
from barstore.formatting import size
from barstore.options import byte_count, parsed
from barstore.store.page_cache import Pager
from barstore.train.dataset.selection import Numbers
from barstore.train.dataset.window_dataset import WindowDataset, Windows
from barstore.train.runtime.prefetch import may_join
from barstore.train.sampling import permutations
from barstore.train.sampling.samplers import ITEMS_AT_ONCE, Batches, SizedSampler

_READERS = 2  # one waits for the disk while the other is served


class BlockSampler(SizedSampler):
    """Every window once, reading each block of the data file once.

    The blocks are shuffled and taken a `buffer` at a time, and the windows that begin in those are
    shuffled together. The next buffer is read meanwhile, and the one before is let go.
    """

    def __init__(
        self,
        dataset: Windows,
        batch_size: int = 512,
        *,
        buffer: int | str = "256MiB",
        block: int | str = "2MiB",
        **settings: Any,
    ) -> None:
        super().__init__(dataset, batch_size, **settings)
        self._buffer_bytes: int = parsed("buffer", buffer, byte_count)
        self._block_bytes: int = parsed("block", block, byte_count)
        row_bytes = self.dataset.store.rows[0].nbytes
        if not row_bytes <= self._block_bytes <= self._buffer_bytes:
            raise SettingsError(
                f"block is {size(self._block_bytes)}; it must be from one row ({size(row_bytes)}) "
                f"to the buffer ({size(self._buffer_bytes)}), as in block='2MiB', buffer='256MiB'"
            )

    @property
    def share(self) -> range:
        """One stretch of the order, so that a rank reads only its own blocks."""
        count, rank, ranks = self._count, self.spec.rank, self.spec.world_size
        return range(count * rank // ranks, count * (rank + 1) // ranks)

    @cached_property
    def blocks(self) -> "Blocks":
        return Blocks(self.dataset, self._block_bytes)

    def _order(self, epoch: int) -> "_Epoch":
        per_buffer = self._buffer_bytes // self._block_bytes
        return _Epoch(self.blocks, per_buffer, self.spec.seed, epoch)

    def batches(self, epoch: int, position: int) -> Batches:
        order, pager = self._order(epoch), Pager(self.dataset.store)
        readers = ThreadPoolExecutor(_READERS, "barstore-read")
        reading: dict[int, list[Future[None]]] = {}

        def hint(buffer: int, action: Callable[[int, int], None]) -> list[Future[None]]:
            return [readers.submit(action, *span) for span in order.spans(buffer)]

        def paged(places: range) -> Numbers:
            first, last = order.buffer_of(places[0]), order.buffer_of(places[-1])
            for buffer in [buffer for buffer in reading if buffer < first]:
                hint(buffer, pager.release)
                del reading[buffer]
            for buffer in range(first, min(last + 1, order.buffer_of(self.share[-1])) + 1):
                if buffer not in reading:
                    reading[buffer] = hint(buffer, pager.fetch)
                while buffer <= last and reading[buffer]:
                    reading[buffer].pop().result()
            return order(places)

        try:
            # Never so far ahead of the batches that a buffer is let go long before its end.
            ahead = self._buffer_bytes // 8 // self.blocks.window_bytes
            yield from self._cut(paged, position, min(ahead, ITEMS_AT_ONCE))
        finally:
            readers.shutdown(wait=may_join(), cancel_futures=True)

    def _identity(self) -> dict[str, Any]:
        return super()._identity() | {"buffer": self._buffer_bytes, "block": self._block_bytes}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "blocks"}


class Blocks:
    """A dataset's items, grouped by the block in which their window begins."""

    def __init__(self, dataset: WindowDataset, block_bytes: int) -> None:
        rows = dataset.store.rows
        self._bytes, self.window_bytes = block_bytes, rows[: dataset.store.lookback].nbytes
        count = rows.nbytes // block_bytes + 1
        pieces = [
            (starts * rows[0].nbytes // block_bytes).astype(np.min_scalar_type(count))
            for starts in dataset.pieces(dataset.store.entries.start)
        ]
        self.sizes: Numbers = np.zeros(count, np.intp)
        for blocks in pieces:
            self.sizes += np.bincount(blocks, minlength=count)
        self._firsts = np.cumsum(self.sizes) - self.sizes
        self._items = np.empty(len(dataset), np.min_scalar_type(len(dataset)))
        # A counting sort by pieces: one argsort of it all would take 16 bytes a window.
        filled, done = self._firsts.copy(), 0
        for blocks in pieces:
            sizes = np.bincount(blocks, minlength=count)
            places = np.repeat(filled - (np.cumsum(sizes) - sizes), sizes) + np.arange(len(blocks))
            self._items[places] = done + np.argsort(blocks, kind="stable")
            filled += sizes
            done += len(blocks)

    def items(self, blocks: Numbers) -> NDArray[Any]:
        firsts, stops = self._firsts[blocks], self._firsts[blocks] + self.sizes[blocks]
        return np.concatenate([self._items[a:b] for a, b in zip(firsts, stops, strict=True)])

    def span(self, block: int) -> tuple[int, int]:
        """The bytes of the data file that its windows lie in."""
        return block * self._bytes, (block + 1) * self._bytes + self.window_bytes


class _Epoch:
    """An order. Buffers are numbered as they come."""

    def __init__(self, blocks: Blocks, per_buffer: int, seed: int, epoch: int) -> None:
        self._blocks, self._key = blocks, (seed, epoch)
        mixed = np.random.default_rng(self._key).permutation(np.flatnonzero(blocks.sizes))
        # Equal parts, or the last could hold one instrument alone.
        self._buffers = [
            np.sort(own) for own in np.array_split(mixed, -(-len(mixed) // per_buffer))
        ]
        self._edges = np.cumsum([0, *(blocks.sizes[own].sum() for own in self._buffers)])
        self._open: tuple[int, NDArray[Any], permutations.Order] | None = None

    def buffer_of(self, place: int) -> int:
        return int(self._edges.searchsorted(place, "right")) - 1

    def spans(self, buffer: int) -> list[tuple[int, int]]:
        return [self._blocks.span(block) for block in self._buffers[buffer].tolist()]

    def __call__(self, places: range) -> Numbers:
        parts = []
        for buffer in range(self.buffer_of(places[0]), self.buffer_of(places[-1]) + 1):
            if self._open is None or self._open[0] != buffer:
                items = self._blocks.items(self._buffers[buffer])
                self._open = (
                    buffer,
                    items,
                    permutations.shuffled(len(items), *self._key, buffer + 1),
                )
            _, items, order = self._open
            first = int(self._edges[buffer])
            within = range(max(places.start - first, 0), min(places.stop - first, len(items)))
            parts.append(items[order(within)])
        return np.concatenate(parts, dtype=np.intp)
