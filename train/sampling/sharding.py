"""Divide the batches of a single process among ranks, for `barstore train` and `predict`.

Unlike a sampler's own `rank` and `world_size`, these keep every batch of the single process, so the
results are the same for any number of ranks.
"""

from contextlib import closing

from barstore.train.runtime.distributed import Ranks
from barstore.train.sampling.samplers import ItemBatches, Sampler, SizedSampler


class SlicedBatches(Sampler):
    """Gives each rank a slice of every batch of `source`."""

    def __init__(self, source: SizedSampler, ranks: Ranks) -> None:
        super().__init__(source.dataset, rank=ranks.rank, world_size=ranks.size)
        self._source, self._slice = source, slice(ranks.rank, None, ranks.size)

    def __len__(self) -> int:
        return len(self._source)

    def batches(self, epoch: int, position: int) -> ItemBatches:
        """Yield this rank's slices. The last is left out if it is empty."""
        with closing(self._source.batches(epoch, position)) as batches:
            yield from filter(len, (items[self._slice] for items in batches))


class BatchesInTurn(Sampler):
    """Gives the complete batches of `source` to the ranks in turn, `per_turn` batches at a time."""

    def __init__(self, source: Sampler, ranks: Ranks, per_turn: int = 1) -> None:
        super().__init__(source.dataset, rank=ranks.rank, world_size=ranks.size)
        self._source, self._ranks, self._per_turn = source, ranks, per_turn

    def __len__(self) -> int:
        """Return the same length on every rank, although the last turn may have fewer batches."""
        return -(-len(self._source) // (self._ranks.size * self._per_turn)) * self._per_turn

    def batches(self, epoch: int, position: int) -> ItemBatches:
        """Yield this rank's batches. `position` must be at the start of a turn."""
        first = min(position * self._ranks.size, len(self._source))
        with closing(self._source.batches(epoch, first)) as batches:
            for number, items in enumerate(batches):
                if number // self._per_turn % self._ranks.size == self._ranks.rank:
                    yield items
