"""Batch samplers. Each batch is a function of the seed, the epoch and its position in it."""

from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from itertools import pairwise
from typing import Any, Self, TypeVar

import numpy as np
import torch.utils.data
import xxhash
from numpy.typing import ArrayLike

from barstore.errors import SettingsError
from barstore.formatting import counted
from barstore.options import gather, integer, parsed, switch
from barstore.train.dataset.selection import Numbers
from barstore.train.dataset.window_dataset import Windows, as_windows
from barstore.train.sampling import permutations
from barstore.train.sampling.weights import running_shares
from barstore.train.settings.run_options import SamplerSpec

T = TypeVar("T")
Batches = Generator[Numbers, None, None]

ITEMS_AT_ONCE = 1 << 13


class Sampler(torch.utils.data.Sampler[list[int]]):
    """Keeps the place in the run. Subclasses give `__len__` and `batches`."""

    def __init__(self, dataset: Windows, settings: Mapping[str, Any]) -> None:
        self.dataset = as_windows(dataset)
        self.spec = SamplerSpec.pick(gather([SamplerSpec], settings, None))
        self._next = self._reached = (0, 0)  # (epoch, position): of the next pass; of this one

    def __len__(self) -> int:
        raise NotImplementedError

    def batches(self, epoch: int, position: int) -> Batches:
        """This rank's batches of an epoch, from number `position` on."""
        raise NotImplementedError

    def __iter__(self) -> Iterator[list[int]]:
        return self.follow(lambda *place: (items.tolist() for items in self.batches(*place)))

    def follow(
        self, make: Callable[[int, int], Generator[T, None, None]]
    ) -> Generator[T, None, None]:
        """One pass over `make(epoch, position)`, counting what the caller has received."""
        self.dataset.store.check_not_replaced()
        epoch, position = self._reached = self._next
        self._next = (epoch + 1, 0)
        with closing(make(epoch, position)) as batches:
            for batch in batches:
                position += 1
                self._reached = (epoch, position)
                yield batch
                del batch  # or its buffer would stay on loan while the next is made
        self._reached = self._next

    def set_epoch(self, epoch: int, position: int | None = None) -> None:
        """Choose the next pass. Without `position`, one loaded for this epoch is kept."""
        epoch = parsed("epoch", epoch, integer(0))
        if position is None:
            position = self._next[1] if epoch == self._next[0] else 0
        self._next = self._reached = (epoch, parsed("position", position, integer(0, len(self))))

    @property
    def sampler(self) -> Self:
        """Where Lightning looks for a batch sampler's `set_epoch`."""
        return self

    def state_dict(self) -> dict[str, Any]:
        """The epoch, the batches of it handed out, and what decides their order. Plain values."""
        epoch, position = self._reached
        return {"epoch": epoch, "position": position, **self._identity()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        ours = self._identity()
        if not isinstance(state, Mapping) or not {"epoch", "position"} <= state.keys():
            raise SettingsError("this is not a state of a loader or sampler; use state_dict()")
        for name, value in ours.items():
            if state.get(name) != value:
                raise SettingsError(
                    f"the state was saved with {name} {state.get(name)!r}, and this has "
                    f"{value!r}; resume with the same store, dataset and settings, or start "
                    "a fresh epoch with set_epoch()"
                )
        self.set_epoch(state["epoch"], state["position"])

    def _identity(self) -> dict[str, Any]:
        settings = self.spec.to_json()
        del settings["rank"]  # ranks keep step, so one rank's state serves them all
        return {
            "sampler": type(self).__name__,
            **self.dataset.identity,
            **settings,
        }

    def _check_something_is_left(self, count: int, noun: str) -> None:
        if self.spec.drop_last and not len(self):
            raise SettingsError(
                f"drop_last leaves no batch of {counted(count, noun)} on "
                f"{counted(self.spec.world_size, 'rank')}; turn it off, or use smaller batches"
            )


class SizedSampler(Sampler):
    """Batches of `batch_size`, cut from one order that all ranks agree on."""

    def __init__(self, dataset: Windows, batch_size: int = 512, **settings: Any) -> None:
        super().__init__(dataset, settings)
        self.batch_size: int = parsed("batch_size", batch_size, integer(1))
        self._check_something_is_left(self._count, "window")

    @property
    def _count(self) -> int:
        return len(self.dataset)

    @property
    def share(self) -> range:
        """This rank's places. Dealt in turn, so that all ranks' batches make one large batch."""
        return range(self.spec.rank, self._count, self.spec.world_size)

    def _order(self, epoch: int) -> permutations.Order:
        raise NotImplementedError

    def __len__(self) -> int:
        step = self.batch_size * self.spec.world_size
        if self.spec.drop_last:
            return self._count // step
        return min(-(-self._count // step), len(self.share))

    def batches(self, epoch: int, position: int) -> Batches:
        return self._cut(self._order(epoch), position, ITEMS_AT_ONCE)

    def _cut(self, order: permutations.Order, position: int, items_at_once: int) -> Batches:
        share, steps, at_once = self.share, len(self), max(items_at_once // self.batch_size, 1)
        for first in range(position, steps, at_once):
            # A rank that is one window short saves one for its last step, so that none waits.
            bounds = [
                min(step * self.batch_size, len(share) - (steps - step))
                for step in range(first, min(first + at_once, steps) + 1)
            ]
            items = order(share[bounds[0] : bounds[-1]])
            for start, stop in pairwise(bounds):
                yield items[start - bounds[0] : stop - bounds[0]]

    def _identity(self) -> dict[str, Any]:
        return super()._identity() | {"batch_size": self.batch_size}


class OrderedSampler(SizedSampler):
    """Every window once, in the dataset's order. Keywords: seed, rank, world_size, drop_last."""

    def _order(self, epoch: int) -> permutations.Order:
        return permutations.in_order


class ShuffledSampler(SizedSampler):
    """Every window once, in a new order each epoch. Keywords: seed, rank, world_size, drop_last."""

    def _order(self, epoch: int) -> permutations.Order:
        return permutations.shuffled(self._count, self.spec.seed, epoch)


class WeightedSampler(SizedSampler):
    """`draws` windows an epoch, with replacement, each as likely as its weight is large."""

    def __init__(
        self,
        dataset: Windows,
        batch_size: int = 512,
        *,
        weights: ArrayLike,
        draws: int | None = None,
        **settings: Any,
    ) -> None:
        self._draws = None if draws is None else parsed("draws", draws, integer(1, 2**62))
        super().__init__(dataset, batch_size, **settings)
        self._totals = running_shares(weights, len(self.dataset))
        self._digest = xxhash.xxh3_64_hexdigest(self._totals.data)

    @property
    def _count(self) -> int:
        return self._draws or len(self.dataset)

    def _order(self, epoch: int) -> permutations.Order:
        return permutations.drawn(self._totals, self.spec.seed, epoch)

    def _identity(self) -> dict[str, Any]:
        return super()._identity() | {"weights": self._digest, "draws": self._count}


class DaySampler(Sampler):
    """Each batch is one whole trading day; with `by_time`, one decision time."""

    def __init__(
        self, dataset: Windows, *, shuffle: bool = True, by_time: bool = False, **settings: Any
    ) -> None:
        super().__init__(dataset, settings)
        self._shuffle = parsed("shuffle", shuffle, switch)
        self._by_time = parsed("by_time", by_time, switch)
        entries = self.dataset.store.entries
        column = entries.time.view(np.int64) if by_time else entries.date
        keys = np.concatenate(list(self.dataset.pieces(column)))
        self._items: Numbers | None = None
        if (keys[1:] < keys[:-1]).any():  # a Subset can have any order
            self._items = np.argsort(keys, kind="stable")
            keys = keys[self._items]
        self._edges = np.flatnonzero(np.concatenate([[True], keys[1:] != keys[:-1], [True]]))
        self._check_something_is_left(len(self._edges) - 1, "day")

    @property
    def _share(self) -> range:
        days, ranks = len(self._edges) - 1, self.spec.world_size
        return range(self.spec.rank, days - days % ranks if self.spec.drop_last else days, ranks)

    def __len__(self) -> int:
        return len(self._share)

    def batches(self, epoch: int, position: int) -> Batches:
        order: permutations.Order = permutations.in_order
        if self._shuffle:
            order = permutations.shuffled(len(self._edges) - 1, self.spec.seed, epoch)
        for day in order(self._share[position:]):
            items = np.arange(self._edges[day], self._edges[day + 1])
            yield items if self._items is None else self._items[items]

    def _identity(self) -> dict[str, Any]:
        return super()._identity() | {"shuffle": self._shuffle, "by_time": self._by_time}
