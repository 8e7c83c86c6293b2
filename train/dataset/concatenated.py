"""Gather whole batches from torch's ConcatDataset, when all of its parts are WindowDatasets.

torch's DataLoader uses a dataset's `__getitems__` unless it is missing or None. ConcatDataset has
none, so it is given a property that is None for every other ConcatDataset.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch.utils.data import ConcatDataset, Subset

from barstore.store.reader import window_numbers
from barstore.train.dataset.batch import Batch
from barstore.train.dataset.collate import Samples
from barstore.train.dataset.selection import Indices


def let_concatenations_gather() -> None:
    """Give torch's ConcatDataset the property `__getitems__`, unless it has one."""
    if not hasattr(ConcatDataset, "__getitems__"):
        ConcatDataset.__getitems__ = property(_getitems_of)  # type: ignore[attr-defined]


def _getitems_of(dataset: ConcatDataset[Any]) -> Callable[[ArrayLike], Samples] | None:
    forms = {getattr(part, "item_form", None) for part, _, _ in _parts(dataset, *np.empty((2, 0)))}
    return None if None in forms or len(forms) > 1 else partial(_gather, dataset)


def _parts(dataset: Any, items: Any, slots: Any) -> Iterator[tuple[Any, Indices, Indices]]:
    """Yield each innermost dataset, with its items and their places in the batch."""
    getitem = getattr(type(dataset), "__getitem__", None)
    if getitem is ConcatDataset.__getitem__:
        starts = [0, *dataset.cumulative_sizes]
        owners = np.searchsorted(starts, items, "right") - 1
        for number, part in enumerate(dataset.datasets):
            own = np.flatnonzero(owners == number)
            yield from _parts(part, items[own] - starts[number], slots[own])
    elif getitem is Subset.__getitem__:
        chosen = np.array([dataset.indices[item] for item in items.tolist()], np.intp)
        yield from _parts(dataset.dataset, _checked(chosen, dataset.dataset), slots)
    else:
        yield dataset, items, slots


def _checked(items: ArrayLike, dataset: Any) -> Indices:
    """Return `items` without negative values. Raise if one is out of range."""
    return np.asarray(window_numbers(items, len(dataset)) % max(len(dataset), 1))


def _gather(dataset: ConcatDataset[Any], wanted: ArrayLike) -> Samples:
    items, fields = _checked(wanted, dataset), dict[str, Any]()
    parts = list(_parts(dataset, items, np.arange(len(items))))
    first = parts[0][0]
    x = first.buffers_here().empty(len(items), first.lookback, len(first.features))
    for part, own, slots in parts:
        located = part.locate(own)
        part.gatherer.gather_into(located, part.buffers, x, slots)
        for name, values in located.items():
            if name not in fields:
                fields[name] = np.empty((len(items), *values.shape[1:]), values.dtype)
            fields[name][slots] = values
    tensors = {name: torch.from_numpy(values) for name, values in fields.items() if name != "x"}
    return Samples.of(Batch(x, tensors.pop("labels"), tensors.pop("mask", None), tensors or None))
