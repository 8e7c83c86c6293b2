"""Pass a gathered batch through torch's DataLoader without splitting it.

`Dataset.__getitems__` must return a list of samples, because a user's `collate_fn` may receive it.
But splitting a batch into 512 samples and stacking them again takes ten times as long as gathering
it. So the list is filled only on demand. torch's default collate chooses its method by the type of
the first sample, so that sample gets a special type, whose method returns the gathered batch.
"""

from collections import UserList
from functools import cached_property
from typing import Any, Self

import torch
from torch.utils.data import get_worker_info
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from barstore.train.dataset.batch import Batch, Fields, UserBatch
from barstore.train.dataset.shared_memory import SentDict, SentList


class _FirstTuple(tuple[torch.Tensor, ...]):
    """The first sample of a `Samples`, as a tuple. Its type selects `_collate`."""


class _FirstDict(Fields):
    """The first sample of a `Samples`, as a dict. Its type selects `_collate`."""


class Samples(UserList[UserBatch]):
    """A list of samples that is split from its batch only when somebody looks into it."""

    batch: Batch
    first: UserBatch | None = None

    @classmethod
    def of(cls, batch: Batch) -> Self:
        """Return the samples of `batch`. `UserList` needs `__init__` for its slices and sums."""
        samples = cls.__new__(cls)
        samples.batch = batch
        return samples

    @property
    def untouched(self) -> bool:
        """Whether the list is still unsplit, so that nobody can have changed it.

        The default collate reads the first sample once. Any other access splits the batch.
        """
        return "data" not in vars(self)

    @cached_property
    def data(self) -> list[UserBatch]:  # type: ignore[override]
        """The samples as a real list, which every method of `UserList` works on."""
        rows = _split(self.batch.fields())
        data = rows if self.batch.extras is not None else [tuple(row.values()) for row in rows]
        return [*data] if self.first is None else [self.first, *data[1:]]

    def __len__(self) -> int:
        return len(self.batch.x) if self.untouched else len(self.data)

    def __iter__(self) -> Any:
        return iter(self.data)

    def __getitem__(self, index: Any) -> Any:
        if not self.untouched or self.first is not None or index != 0 or not len(self):
            return self.data[index]
        first = self.batch.map(lambda values: values[0]).for_user()
        self.first = _FirstDict(first) if isinstance(first, dict) else _FirstTuple(first)
        return self.first

    def __copy__(self) -> Any:
        return list(self.data)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self.data,)


def _split(fields: Fields) -> list[Fields]:
    """Return a dict for each sample. A value is a tensor, or with contexts a dict of tensors."""
    parts = (_split(each) if isinstance(each, dict) else each.unbind() for each in fields.values())
    return [dict(zip(fields, row, strict=True)) for row in zip(*parts, strict=True)]


def _collate(samples: Any, *, collate_fn_map: Any = None) -> Any:
    """Return the gathered batch if `samples` is untouched, and otherwise stack them as usual."""
    if isinstance(samples, Samples) and samples.untouched:
        as_dict, as_list = (SentDict, SentList) if get_worker_info() else (dict, list)
        fields = samples.batch.fields()
        fields |= {name: as_dict(each) for name, each in fields.items() if isinstance(each, dict)}
        return as_list(fields.values()) if samples.batch.extras is None else as_dict(fields)
    first, *rest = samples
    plain = dict(first) if isinstance(first, dict) else tuple(first)
    return collate([plain, *rest], collate_fn_map=collate_fn_map)


default_collate_fn_map[_FirstTuple] = default_collate_fn_map[_FirstDict] = _collate
