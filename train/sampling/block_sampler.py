"""`barstore.BlockSampler`: shuffle a store that is larger than memory.

A *block* is a fixed number of consecutive bytes of the data file. A *buffer* is a group of blocks
that are in the page cache together.
"""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import Any, Unpack

import numpy as np
from numpy.typing import NDArray

from barstore.errors import SettingsError
from barstore.formatting import size
from barstore.options import byte_count, parsed
from barstore.store.page_cache import PageCacheHints
from barstore.train.dataset.selection import Indices
from barstore.train.dataset.window_dataset import DatasetOrSubset, WindowDataset
from barstore.train.runtime.prefetch import can_join_threads
from barstore.train.sampling.permutations import Order, shuffled
from barstore.train.sampling.samplers import ITEMS_AT_ONCE, ItemBatches, SizedSampler
from barstore.train.settings.keywords import SamplerOptions

_READER_THREADS = 2  # one waits for the disk while the other's request is served


class BlockSampler(SizedSampler):
    """Yields every window once per epoch, shuffled so that the data file is read only once.

    The file is cut into blocks of `block` bytes, which are shuffled and taken `buffer` bytes at a
    time. The windows that start in those blocks are shuffled together. Meanwhile the next buffer
    is read from disk, and the previous one is released.
    """

    def __init__(
        self,
        dataset: DatasetOrSubset,
        batch_size: int = 512,
        *,
        buffer: int | str = "256MiB",
        block: int | str = "2MiB",
        **settings: Unpack[SamplerOptions],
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
    def rank_slots(self) -> range:
        """This rank's slots. They are consecutive, so that a rank reads only its own blocks."""
        count, rank, ranks = self.epoch_size, self.spec.rank, self.spec.world_size
        return range(count * rank // ranks, count * (rank + 1) // ranks)

    @cached_property
    def blocks(self) -> "Blocks":
        """The dataset's items grouped by block. They are not pickled, but computed again."""
        return Blocks(self.dataset, self._block_bytes)

    def order(self, epoch: int) -> "BlockOrder":
        """Return an order that goes through one buffer after another."""
        blocks_per_buffer = self._buffer_bytes // self._block_bytes
        return BlockOrder(self.blocks, blocks_per_buffer, self.spec.seed, epoch)

    def batches(self, epoch: int, position: int) -> ItemBatches:
        """Yield the batches, while background threads read the next buffer and release old ones.

        Items are computed at most an eighth of a buffer ahead of the batches, so that a buffer is
        not released long before its last windows are gathered.
        """
        order, pager = self.order(epoch), PageCacheHints(self.dataset.store)
        readers = ThreadPoolExecutor(_READER_THREADS, "barstore-read")
        reads: dict[int, list[Future[None]]] = {}  # by buffer

        def submit(buffer: int, action: Callable[[int, int], None]) -> list[Future[None]]:
            blocks = order.buffers[buffer].tolist()
            return [readers.submit(action, *order.blocks.byte_range(block)) for block in blocks]

        def read_then_order(slots: range) -> Indices:
            first, last = order.buffer_of(slots[0]), order.buffer_of(slots[-1])
            for buffer in [buffer for buffer in reads if buffer < first]:
                submit(buffer, pager.release)
                del reads[buffer]
            for buffer in range(first, min(last + 1, order.buffer_of(self.rank_slots[-1])) + 1):
                if buffer not in reads:
                    reads[buffer] = submit(buffer, pager.fetch)
                while buffer <= last and reads[buffer]:
                    reads[buffer].pop().result()
            return order(slots)

        try:
            items_ahead = self._buffer_bytes // 8 // self.blocks.window_bytes
            yield from self._cut(read_then_order, position, min(items_ahead, ITEMS_AT_ONCE))
        finally:
            readers.shutdown(wait=can_join_threads(), cancel_futures=True)

    def identity(self) -> dict[str, Any]:
        """Add the sizes of the buffer and of a block, in bytes."""
        return super().identity() | {"buffer": self._buffer_bytes, "block": self._block_bytes}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "blocks"}


class Blocks:
    """A dataset's items, grouped by the block in which their window starts.

    They are grouped by a counting sort, part by part. One argsort would take 16 bytes per window.
    """

    def __init__(self, dataset: WindowDataset, block_bytes: int) -> None:
        rows = dataset.store.rows
        self._block_bytes, self.window_bytes = block_bytes, rows[: dataset.store.lookback].nbytes
        count = rows.nbytes // block_bytes + 1
        parts = [
            (starts * rows[0].nbytes // block_bytes).astype(np.min_scalar_type(count))
            for starts in dataset.values_in_parts(dataset.store.entries.start)
        ]
        self.sizes: Indices = np.zeros(count, np.intp)  # the number of items in each block
        for blocks in parts:
            self.sizes += np.bincount(blocks, minlength=count)
        self._firsts = np.cumsum(self.sizes) - self.sizes
        self._items = np.empty(len(dataset), np.min_scalar_type(len(dataset)))
        next_free, items_done = self._firsts.copy(), 0
        for blocks in parts:
            sizes = np.bincount(blocks, minlength=count)
            shift = np.repeat(next_free - (np.cumsum(sizes) - sizes), sizes)
            by_block = items_done + np.argsort(blocks, kind="stable")
            self._items[shift + np.arange(len(blocks))] = by_block
            next_free += sizes
            items_done += len(blocks)

    def items(self, blocks: Indices) -> NDArray[Any]:
        """Return the items whose windows start in these blocks."""
        firsts, stops = self._firsts[blocks], self._firsts[blocks] + self.sizes[blocks]
        return np.concatenate([self._items[a:b] for a, b in zip(firsts, stops, strict=True)])

    def byte_range(self, block: int) -> tuple[int, int]:
        """Return the start and the end of the bytes that hold the windows starting in `block`."""
        return block * self._block_bytes, (block + 1) * self._block_bytes + self.window_bytes


class BlockOrder:
    """One epoch's order: random blocks form each buffer, and its items are shuffled together.

    All buffers get about the same number of blocks. A short last one could hold one instrument.
    """

    def __init__(self, blocks: Blocks, blocks_per_buffer: int, seed: int, epoch: int) -> None:
        self.blocks, self._seed = blocks, (seed, epoch)
        mixed = np.random.default_rng(self._seed).permutation(np.flatnonzero(blocks.sizes))
        buffer_count = -(-len(mixed) // blocks_per_buffer)
        self.buffers = [np.sort(part) for part in np.array_split(mixed, buffer_count)]
        self._edges = np.cumsum([0, *(blocks.sizes[buffer].sum() for buffer in self.buffers)])
        self._current: tuple[int, NDArray[Any], Order] | None = None  # a buffer, items, shuffle

    def buffer_of(self, slot: int) -> int:
        """Return the number of the buffer that holds `slot`."""
        return int(self._edges.searchsorted(slot, "right")) - 1

    def __call__(self, slots: range) -> Indices:
        """Return the items of consecutive `slots`."""
        parts = []
        for buffer in range(self.buffer_of(slots[0]), self.buffer_of(slots[-1]) + 1):
            if self._current is None or self._current[0] != buffer:
                items = self.blocks.items(self.buffers[buffer])
                self._current = buffer, items, shuffled(len(items), *self._seed, buffer + 1)
            _, items, order = self._current
            first = int(self._edges[buffer])
            within = range(max(slots.start - first, 0), min(slots.stop - first, len(items)))
            parts.append(items[order(within)])
        return np.concatenate(parts, dtype=np.intp)
