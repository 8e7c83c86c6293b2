"""A map-style Dataset over one split of a store."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch.utils.data import Dataset

from barstore.errors import InputError
from barstore.settings import StrPath, one_of, parsed
from barstore.store.index import SPLITS
from barstore.store.reader import Store, window_numbers

Pair = tuple[torch.Tensor, torch.Tensor]


def labelled_windows(store: Store, split: str) -> NDArray[np.intp]:
    """The store's numbers of a split's labelled windows."""
    entries = store.entries
    return np.flatnonzero((entries.split == SPLITS.index(split)) & ~np.isnan(entries.label))


class WindowDataset(Dataset[Pair]):
    """A split's labelled windows in the store's order, as (lookback, features) and () tensors."""

    def __init__(self, store: Store | StrPath, split: str = "train") -> None:
        self.store = store if isinstance(store, Store) else Store(store)
        self.split: str = parsed("split", split, one_of(*SPLITS))
        if not len(self):
            hint = f"--{split}-from" if split in ("valid", "test") else "--horizon"
            raise InputError(
                f"{self.store.path} has no labelled window in its {split} split; "
                f"see `barstore inspect`, and check its close column and {hint}"
            )

    @cached_property
    def indices(self) -> NDArray[np.intp]:
        """Each item's number in the store, which is its row in `store.index`."""
        return labelled_windows(self.store, self.split)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, item: int) -> Pair:
        x, y = self.gather(np.asarray(item)[None])
        return x[0], y[0]

    def gather(self, items: ArrayLike) -> Pair:
        """A batch, in tensors that share nothing with the store."""
        numbers = self.indices[window_numbers(items, len(self))]
        labels = torch.from_numpy(self.store.entries.label[numbers]).float()
        return torch.from_numpy(self.store.windows(numbers)), labels

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "indices"}
