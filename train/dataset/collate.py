"""Getting a gathered batch through a stock DataLoader without taking it apart.

What `__getitems__` returns must be a list of samples, since a user's `collate_fn` may receive it.
But making 512 samples and stacking them again takes ten times as long as the gather. So the list
is lazy, and the default collate, which picks its method by the first sample's type, is taught to
take the batch whole.
"""

from collections import UserList
from functools import cached_property
from typing import Any, Self

import torch
from torch.utils.data._utils.collate import collate, default_collate_fn_map

Fields = dict[str, torch.Tensor]
Batch = Any
"""A window or a batch as users get it: `Fields`, or a tuple of x, labels and perhaps the mask."""


class _FirstTuple(tuple[torch.Tensor, ...]):
    pass


class _FirstDict(Fields):
    pass


class Samples(UserList[Batch]):
    whole: Fields
    as_dict: bool
    first: Batch = None

    @classmethod
    def of(cls, whole: Fields, *, as_dict: bool) -> Self:
        samples = cls.__new__(cls)
        samples.whole, samples.as_dict = whole, as_dict
        return samples

    @property
    def untouched(self) -> bool:
        """Only the first sample was asked for, and only once: nobody can have changed the list."""
        return "data" not in vars(self)

    @cached_property
    def data(self) -> list[Batch]:  # type: ignore[override]
        rows = zip(*(values.unbind() for values in self.whole.values()), strict=True)
        data: list[Batch] = [
            dict(zip(self.whole, row, strict=True)) if self.as_dict else row for row in rows
        ]
        return data if self.first is None else [self.first, *data[1:]]

    def __len__(self) -> int:
        return len(self.whole["x"]) if self.untouched else len(self.data)

    def __iter__(self) -> Any:
        return iter(self.data)

    def __getitem__(self, place: Any) -> Any:
        if not self.untouched or self.first is not None or place != 0 or not len(self):
            return self.data[place]
        fields = {name: values[0] for name, values in self.whole.items()}
        self.first = _FirstDict(fields) if self.as_dict else _FirstTuple(fields.values())
        return self.first

    def __copy__(self) -> Any:
        return list(self.data)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self.data,)


def _collate(samples: Any, *, collate_fn_map: Any = None) -> Batch:
    if isinstance(samples, Samples) and samples.untouched:
        return samples.whole if samples.as_dict else list(samples.whole.values())
    first, *rest = samples
    plain = dict(first) if isinstance(first, dict) else tuple(first)
    return collate([plain, *rest], collate_fn_map=collate_fn_map)


default_collate_fn_map[_FirstTuple] = default_collate_fn_map[_FirstDict] = _collate
