"""Batch samplers. Each batch depends only on the seed, the epoch and its position in the epoch.

To add a sampler:

1. If its batches have a fixed size, subclass `SizedSampler` and write `order`, as `ShuffledSampler`
   does. Otherwise subclass `Sampler` and write `__len__` and `batches`, as `DaySampler` does. The
   base classes count epochs and resume, and `SizedSampler` also divides an epoch among ranks.
2. If it has arguments that change the order, add them in `identity`, as `WeightedSampler` does.
3. Export it in barstore/__init__.pyi. For `barstore train --sampler`, also add its name in
   train/settings/training_options.py and construct it in train/training/data.py.
4. Add it to `SAMPLERS` in tests/train/sampling/test_samplers.py, which tests seeds and resuming.
"""

from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from itertools import pairwise
from typing import Any, Self, TypeVar, Unpack

import numpy as np
import torch.utils.data
import xxhash
from numpy.typing import ArrayLike, NDArray

from barstore.errors import SettingsError
from barstore.formatting import counted
from barstore.options import integer, merge_options, parsed, switch
from barstore.train.dataset.selection import Indices, cross_sections
from barstore.train.dataset.window_dataset import DatasetOrSubset, as_window_dataset, optional
from barstore.train.sampling.permutations import Order, drawn, in_order, shuffled
from barstore.train.sampling.weights import cumulative_probabilities
from barstore.train.settings.keywords import SamplerOptions
from barstore.train.settings.run_options import SamplerSpec

T = TypeVar("T")
ItemBatches = Generator[Indices, None, None]
"""Yields the dataset's items that make up each batch."""

ITEMS_AT_ONCE = 1 << 13


class Sampler(torch.utils.data.Sampler[list[int]]):
    """The base of all samplers. It keeps the epoch, and the position (a batch number) in it.

    Every sampler takes the keywords `seed`, `rank`, `world_size` and `drop_last`.
    """

    def __init__(self, dataset: DatasetOrSubset, **settings: Unpack[SamplerOptions]) -> None:
        self.dataset = as_window_dataset(dataset)
        self.spec = SamplerSpec.pick(merge_options([SamplerSpec], settings, None))
        self._next_start = self._reached = (0, 0)  # each is an (epoch, position)

    def __len__(self) -> int:
        """Return the number of batches that this rank takes in an epoch."""
        raise NotImplementedError

    def batches(self, epoch: int, position: int) -> ItemBatches:
        """Yield this rank's batches of `epoch`, from batch number `position` on."""
        raise NotImplementedError

    def identity(self) -> dict[str, Any]:
        """Return everything that decides the order. A state loads only where these are equal."""
        settings = self.spec.to_json()
        del settings["rank"]  # ranks advance together, so one rank's state serves them all
        return {"sampler": type(self).__name__, **self.dataset.identity, **settings}

    def __iter__(self) -> Iterator[list[int]]:
        return self.next_pass(lambda *start: (items.tolist() for items in self.batches(*start)))

    def next_pass(
        self, make_batches: Callable[[int, int], Generator[T, None, None]]
    ) -> Generator[T, None, None]:
        """Yield from `make_batches(epoch, position)`, and count the batches the caller receives."""
        self.dataset.store.check_not_replaced()
        epoch, position = self._reached = self._next_start
        self._next_start = (epoch + 1, 0)
        with closing(make_batches(epoch, position)) as batches:
            for batch in batches:
                position += 1
                self._reached = (epoch, position)
                yield batch
                del batch  # so that its buffer can be reused while the next batch is made
        self._reached = self._next_start

    def set_epoch(self, epoch: int, position: int | None = None) -> None:
        """Make the next pass start at batch `position` of `epoch`.

        The default position is 0, unless one was already set or loaded for this epoch.
        """
        epoch = parsed("epoch", epoch, integer(0))
        if position is None:
            position = self._next_start[1] if epoch == self._next_start[0] else 0
        position = parsed("position", position, integer(0, len(self)))
        self._next_start = self._reached = (epoch, position)

    @property
    def sampler(self) -> Self:
        """This sampler. Lightning calls `batch_sampler.sampler.set_epoch`."""
        return self

    def state_dict(self) -> dict[str, Any]:
        """Return the epoch, the number of its batches yielded, and `identity()`, as JSON values."""
        epoch, position = self._reached
        return {"epoch": epoch, "position": position, **self.identity()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass continue from a `state_dict()`. Raise if its settings differ."""
        if not isinstance(state, Mapping) or not {"epoch", "position"} <= state.keys():
            raise SettingsError("this is not a state of a loader or sampler; use state_dict()")
        for name, value in self.identity().items():
            if state.get(name) != value:
                raise SettingsError(
                    f"the state was saved with {name} {state.get(name)!r}, and this has "
                    f"{value!r}; resume with the same store, dataset and settings, or start "
                    "a new epoch with set_epoch()"
                )
        self.set_epoch(state["epoch"], state["position"])

    def _check_a_batch_is_left(self, count: int, noun: str) -> None:
        if self.spec.drop_last and not len(self):
            raise SettingsError(
                f"drop_last leaves no batch of {counted(count, noun)} on "
                f"{counted(self.spec.world_size, 'rank')}; turn it off, or use smaller batches"
            )


class SizedSampler(Sampler):
    """The base of samplers that cut batches of `batch_size` from one order shared by all ranks."""

    def __init__(
        self, dataset: DatasetOrSubset, batch_size: int = 512, **settings: Unpack[SamplerOptions]
    ) -> None:
        super().__init__(dataset, **settings)
        self.batch_size: int = parsed("batch_size", batch_size, integer(1))
        self._check_a_batch_is_left(self.epoch_size, "window")

    def order(self, epoch: int) -> Order:
        """Return the order of the items in `epoch`. It must be the same on every rank."""
        raise NotImplementedError

    @property
    def epoch_size(self) -> int:
        """The number of windows in an epoch, over all ranks."""
        return len(self.dataset)

    @property
    def rank_slots(self) -> range:
        """This rank's slots of the order. Ranks alternate, so together they form a larger batch."""
        return range(self.spec.rank, self.epoch_size, self.spec.world_size)

    def __len__(self) -> int:
        windows_per_step = self.batch_size * self.spec.world_size
        if self.spec.drop_last:
            return self.epoch_size // windows_per_step
        return min(-(-self.epoch_size // windows_per_step), len(self.rank_slots))

    def batches(self, epoch: int, position: int) -> ItemBatches:
        """Yield this rank's slots of `order(epoch)`, cut into batches."""
        return self._cut(self.order(epoch), position, ITEMS_AT_ONCE)

    def _cut(self, order: Order, position: int, items_at_once: int) -> ItemBatches:
        """Yield the batches from `position` on, calling `order` for several batches at once.

        A rank with one window fewer than the others may have none left for the last step. It then
        keeps one back from the step before, so that all ranks take the same number of steps.
        """
        slots, steps = self.rank_slots, len(self)
        steps_at_once = max(items_at_once // self.batch_size, 1)
        for first in range(position, steps, steps_at_once):
            bounds = [
                min(step * self.batch_size, len(slots) - (steps - step))
                for step in range(first, min(first + steps_at_once, steps) + 1)
            ]
            items = order(slots[bounds[0] : bounds[-1]])
            for start, stop in pairwise(bounds):
                yield items[start - bounds[0] : stop - bounds[0]]

    def identity(self) -> dict[str, Any]:
        """Add the batch size to what decides the order."""
        return super().identity() | {"batch_size": self.batch_size}


class OrderedSampler(SizedSampler):
    """Yields every window once per epoch, in the dataset's order."""

    def order(self, epoch: int) -> Order:
        """Return the dataset's own order, in every epoch."""
        return in_order


class ShuffledSampler(SizedSampler):
    """Yields every window once per epoch, in a random order that changes with the epoch."""

    def order(self, epoch: int) -> Order:
        """Return a permutation that depends only on the seed and `epoch`."""
        return shuffled(self.epoch_size, self.spec.seed, epoch)


class WeightedSampler(SizedSampler):
    """Draws windows with replacement, each with a probability proportional to its weight.

    `weights` has one number per item of the dataset. An epoch has `draws` windows, by default as
    many as the dataset.
    """

    def __init__(
        self,
        dataset: DatasetOrSubset,
        batch_size: int = 512,
        *,
        weights: ArrayLike,
        draws: int | None = None,
        **settings: Unpack[SamplerOptions],
    ) -> None:
        self._draws: int | None = optional("draws", draws, integer(1, 2**62))
        super().__init__(dataset, batch_size, **settings)
        self._cumulative = cumulative_probabilities(weights, len(self.dataset))
        self._digest = xxhash.xxh3_64_hexdigest(self._cumulative.data)

    @property
    def epoch_size(self) -> int:
        """The number of draws in an epoch, over all ranks."""
        return self._draws or len(self.dataset)

    def order(self, epoch: int) -> Order:
        """Return draws that depend only on the weights, the seed and `epoch`."""
        return drawn(self._cumulative, self.spec.seed, epoch)

    def identity(self) -> dict[str, Any]:
        """Add a hash of the weights, and the number of draws."""
        return super().identity() | {"weights": self._digest, "draws": self.epoch_size}


class DaySampler(Sampler):
    """Yields one batch per trading day, or with `by_time` per decision time, of all its windows."""

    def __init__(
        self,
        dataset: DatasetOrSubset,
        *,
        shuffle: bool = True,
        by_time: bool = False,
        **settings: Unpack[SamplerOptions],
    ) -> None:
        super().__init__(dataset, **settings)
        self._shuffle = parsed("shuffle", shuffle, switch)
        self._by_time = parsed("by_time", by_time, switch)
        store, numbers = self.dataset.store, self.dataset.selection.numbers()
        days: NDArray[np.integer] = (
            cross_sections(store, numbers, by_time=True) if by_time else store.entries.date[numbers]
        )
        self._sorted_items: Indices | None = None
        if (days[1:] < days[:-1]).any():  # a Subset can have any order
            self._sorted_items = np.argsort(days, kind="stable")
            days = days[self._sorted_items]
        self._edges = np.flatnonzero(np.concatenate([[True], days[1:] != days[:-1], [True]]))
        self._day_count, ranks = len(self._edges) - 1, self.spec.world_size
        dropped = self._day_count % ranks if self.spec.drop_last else 0
        self._rank_slots = range(self.spec.rank, self._day_count - dropped, ranks)
        self._check_a_batch_is_left(self._day_count, "day")

    def __len__(self) -> int:
        return len(self._rank_slots)

    def batches(self, epoch: int, position: int) -> ItemBatches:
        """Yield the items of each day that falls to this rank."""
        order = shuffled(self._day_count, self.spec.seed, epoch) if self._shuffle else in_order
        for day in order(self._rank_slots[position:]):
            items = np.arange(self._edges[day], self._edges[day + 1])
            yield items if self._sorted_items is None else self._sorted_items[items]

    def identity(self) -> dict[str, Any]:
        """Add `shuffle` and `by_time`."""
        return super().identity() | {"shuffle": self._shuffle, "by_time": self._by_time}
