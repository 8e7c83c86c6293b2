"""A map-style Dataset over some of a store's windows."""

import datetime as dt
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch.utils.data import Dataset, Subset

from barstore.errors import InputError, SettingsError, WindowIndexError
from barstore.formatting import listed
from barstore.options import StrPath, day, integer, names, one_of, parsed, switch
from barstore.store.format.feature_kinds import is_price
from barstore.store.format.index import SPLITS, real_bars
from barstore.store.format.manifest import Stats
from barstore.store.reader import Store, as_store, window_numbers
from barstore.train.dataset.buffers import Buffers
from barstore.train.dataset.collate import Batch, Samples
from barstore.train.dataset.gather import Columns, Located, WindowGatherer, mapped
from barstore.train.dataset.relative_prices import Relative
from barstore.train.dataset.renormalise import Refitted, Rescaler
from barstore.train.dataset.selection import Filter, Numbers, WindowSelection
from barstore.train.dataset.shared_memory import warn_if_workers_lack_room

_ITEMS_AT_ONCE = 1 << 18


class WindowDataset(Dataset[Any]):
    """Windows in the store's order, as `(x, y)`, or `(x, y, mask)` from a padded store.

    `split` is train, valid, test, purged or all. `start` and `end` are trading days, inclusive.
    `features` are given in the order wanted, and a shorter `lookback` keeps the latest bars.
    `horizon` is one of the store's. Without `labelled`, windows whose label is NaN are included.
    With `as_dict`, an item has the keys x, labels, (mask,) index, day and instrument.
    With `relative`, prices (or the features named) are `price / close(decision) - 1`.
    """

    def __init__(
        self,
        store: Store | StrPath,
        split: str = "train",
        *,
        start: dt.date | str | None = None,
        end: dt.date | str | None = None,
        instruments: Iterable[str] | None = None,
        features: Iterable[str] | None = None,
        lookback: int | None = None,
        horizon: int | None = None,
        labelled: bool = True,
        as_dict: bool = False,
        relative: bool | Iterable[str] = False,
    ) -> None:
        self.store = store = as_store(store)
        store.check_entries()
        self.split: str = parsed("split", split, one_of(*SPLITS, "all"))
        self.as_dict: bool = parsed("as_dict", as_dict, switch)
        self.lookback: int = store.lookback
        if lookback is not None:
            self.lookback = parsed("lookback", lookback, integer(1, store.lookback))
        self.horizon = None if horizon is None else parsed("horizon", horizon, integer(1))
        self.label_column: NDArray[np.floating] = store.labels(self.horizon)
        self.columns: Columns = None
        if features is not None:
            places = _places("feature", features, store.features, store)
            self.columns = None if places == list(range(len(store.features))) else places
        self.features = [store.features[n] for n in self.columns or range(len(store.features))]
        self.stats = store.stats
        self.rescaler: Rescaler | None = None
        if relative is not False:
            prices = [*filter(is_price, store.features)] if relative is True else relative
            self.rescaler = Relative.of(
                store, _places("feature", prices or "close", store.features, store)
            )
        chosen = None
        if instruments is not None:
            places = _places("instrument", instruments, store.instruments, store)
            chosen = np.packbits(np.bincount(places, minlength=len(store.instruments)) > 0)
        self._source: Filter | Numbers = Filter(
            split=self.split,
            start=None if start is None else parsed("start", start, day),
            end=None if end is None else parsed("end", end, day),
            instruments=chosen,
            labelled=parsed("labelled", labelled, switch),
            horizon=self.horizon,
        )
        if not len(self):
            raise InputError(_why_empty(store, self._source))

    @cached_property
    def selection(self) -> WindowSelection:
        source = self._source
        return (
            source.select(self.store) if isinstance(source, Filter) else WindowSelection.of(source)
        )

    @cached_property
    def indices(self) -> Numbers:
        """Each item's number in the store, which is its row in `store.index`."""
        return self.selection.numbers()

    @property
    def has_own_getitem(self) -> bool:
        return type(self).__getitem__ is not WindowDataset.__getitem__

    @property
    def identity(self) -> dict[str, str]:
        """Equal where two datasets hold the same windows in the same order."""
        windows = f"{len(self)} ({self.selection.digest})"
        return {"store": self.store.fingerprint, "windows": windows}

    @cached_property
    def buffers(self) -> Buffers:
        return Buffers()

    @cached_property
    def _rows(self) -> WindowGatherer:
        return WindowGatherer(mapped(self.store), self.lookback, self.columns, self.rescaler)

    def __len__(self) -> int:
        return len(self.selection)

    def __repr__(self) -> str:
        shape = f"{len(self):,} windows of {self.lookback} bars x {len(self.features)} features"
        return f"<WindowDataset {self.store.path}, {self.split}: {shape}>"

    def __getitem__(self, item: int | ArrayLike | slice) -> Any:
        """One window; or a batch, for a list, an array or a slice."""
        items = self._checked(item)
        if items.ndim:
            return self.gather(items).for_user()
        if self.rescaler is not None:
            return self.gather(items[None]).map(lambda values: values[0].clone()).for_user()
        arrays = {name: values[0, ...] for name, values in self.locate(items[None]).items()}
        window = self.store.rows[arrays["x"] :][: self.lookback]
        arrays["x"] = window.copy() if self.columns is None else window.take(self.columns, 1)
        fields = {name: torch.from_numpy(values) for name, values in arrays.items()}
        return fields if self.as_dict else tuple(fields.values())

    def __getitems__(self, items: ArrayLike) -> Sequence[Any]:
        if self.has_own_getitem:
            return [self[item] for item in np.asarray(items).tolist()]
        return Samples.of(self.gather(self._checked(items)))

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker would find out too, but only by dying.
        self.store.check_not_replaced(or_appended=True)
        return self._state() | {"label_column": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, label_column=state["store"].labels(state["horizon"]))

    def _state(self) -> dict[str, Any]:
        derived = ("selection", "indices", "buffers", "_rows")
        return {name: value for name, value in vars(self).items() if name not in derived}

    def _checked(self, items: ArrayLike | slice) -> Numbers:
        if type(items) is int and 0 <= items < len(self):
            return np.array(items)
        numbers = window_numbers(items, len(self))
        if numbers.ndim > 1:
            raise WindowIndexError(
                "windows are chosen by a flat list of numbers; "
                "give a barstore sampler to a DataLoader as batch_sampler, not as sampler"
            )
        return np.asarray(numbers % len(self))

    def locate(self, items: Numbers) -> Located:
        numbers, entries = self.selection[items], self.store.entries
        starts = self.store.starts(numbers)
        if self.lookback < self.store.lookback:
            starts += self.store.lookback - self.lookback
        located: Located = {"x": starts, "labels": self.label_column[numbers].astype(np.float32)}
        if entries.bars is not None:
            located["mask"] = real_bars(entries.bars[numbers], self.lookback)
        if self.as_dict:
            located["index"] = numbers
            located["day"] = entries.date[numbers].astype(np.int64)
            located["instrument"] = entries.instrument[numbers].astype(np.int64)
        return located

    def gather(self, items: Numbers) -> Batch:
        batch = self._rows.gather(self.locate(items), self.buffers)
        warn_if_workers_lack_room(batch.x.nbytes)
        return batch

    def pieces(self, column: NDArray[Any]) -> Iterator[NDArray[Any]]:
        """A column of the store's index at every item, a piece at a time."""
        for first in range(0, len(self), _ITEMS_AT_ONCE):
            yield column[self.selection[np.arange(first, min(first + _ITEMS_AT_ONCE, len(self)))]]

    def subset(self, items: ArrayLike) -> "WindowDataset":
        return self._over(self.selection[self._checked(items)])

    def narrowed(self, start: dt.date, end: dt.date, exit_before: int | None) -> "WindowDataset":
        source = cast(Filter, self._source)
        return self._over(replace(source, start=start, end=end, exit_before=exit_before))

    def normalise_by(self, stats: Stats) -> None:
        """Once, and before anything is read."""
        relative = cast(Relative | None, self.rescaler)
        self.stats, self.rescaler = stats, Refitted.of(self.store, stats, relative)

    def _over(self, source: Filter | Numbers) -> "WindowDataset":
        other = object.__new__(type(self))
        vars(other).update(self._state(), _source=source)
        return other


Windows = WindowDataset | Subset[Any]


def as_windows(dataset: Windows) -> WindowDataset:
    """`dataset`, with any Subset folded into it."""
    if isinstance(dataset, Subset):
        if type(dataset).__getitem__ is not Subset.__getitem__:
            raise SettingsError(
                f"{type(dataset).__name__} has its own __getitem__, which whole batches would "
                "bypass; give a plain Subset here"
            )
        if not len(dataset):
            raise InputError("this Subset holds no window; give it at least one")
        return as_windows(dataset.dataset).subset(dataset.indices)  # type: ignore[arg-type]
    if not isinstance(dataset, WindowDataset):
        raise SettingsError(
            f"this takes a WindowDataset or a Subset of one, not a {type(dataset).__name__}; "
            "make one with barstore.WindowDataset(store)"
        )
    return dataset


def _places(noun: str, wanted: Iterable[str], known: list[str], store: Store) -> list[int]:
    places = {name: place for place, name in enumerate(known)}
    chosen = parsed(f"{noun}s", wanted, names)
    if unknown := [repr(name) for name in chosen if name not in places]:
        raise SettingsError(
            f"{store.path} has no {noun} {listed(unknown)}; choose from {listed(known)}"
        )
    return [places[name] for name in chosen]


def _why_empty(store: Store, wanted: Filter) -> str:
    kind = "labelled window" if wanted.labelled else "window"
    lack = f"{store.path} has no {kind}" + (
        "" if wanted.split == "all" else f" in its {wanted.split} split"
    )
    if wanted.labelled and len(replace(wanted, labelled=False).select(store)):
        return f"{lack}; check its close column and --horizon, or pass labelled=False"
    if not len(Filter(split=wanted.split).select(store)):
        hint = "--test-from" if wanted.split == "test" else "--valid-from"
        return f"{lack}; see `barstore inspect`, and check the build's {hint}"
    if len(replace(wanted, instruments=None).select(store)):
        return f"{lack} for these instruments; choose others, or other days"
    return (
        f"{lack} from {wanted.start or 'its start'} to {wanted.end or 'its end'}; {store.day_span}"
    )
