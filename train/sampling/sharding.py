"""One rank's part of the batches that a single process would take."""

from contextlib import closing

from barstore.train.runtime.distributed import Ranks
from barstore.train.sampling.samplers import Batches, Sampler, SizedSampler


class Slices(Sampler):
    """A slice of each batch. The last may be too small to have one for this rank."""

    def __init__(self, whole: SizedSampler, ranks: Ranks) -> None:
        super().__init__(whole.dataset, {"rank": ranks.rank, "world_size": ranks.size})
        self._whole, self._slice = whole, slice(ranks.rank, None, ranks.size)

    def __len__(self) -> int:
        return len(self._whole)

    def batches(self, epoch: int, position: int) -> Batches:
        with closing(self._whole.batches(epoch, position)) as batches:
            yield from filter(len, (items[self._slice] for items in batches))


class Turns(Sampler):
    """Whole batches, `turn` of them to each rank in turn. The last turns may have none."""

    def __init__(self, whole: Sampler, ranks: Ranks, turn: int = 1) -> None:
        super().__init__(whole.dataset, {"rank": ranks.rank, "world_size": ranks.size})
        self._whole, self._ranks, self._turn = whole, ranks, turn

    def __len__(self) -> int:
        return -(-len(self._whole) // (self._ranks.size * self._turn)) * self._turn

    def batches(self, epoch: int, position: int) -> Batches:
        """`position` must be at the start of a turn."""
        first, ranks = min(position * self._ranks.size, len(self._whole)), self._ranks
        with closing(self._whole.batches(epoch, first)) as batches:
            for number, items in enumerate(batches):
                if number // self._turn % ranks.size == ranks.rank:
                    yield items
