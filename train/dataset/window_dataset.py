"""`barstore.WindowDataset`: a map-style torch Dataset over some of a store's windows."""

import datetime as dt
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch.utils.data import Dataset, Subset

from barstore.errors import InputError, SettingsError, WindowIndexError
from barstore.formatting import listed
from barstore.options import Parser, StrPath, day, integer, items, names, one_of, parsed, switch
from barstore.store.format.index import SPLITS, bar_mask
from barstore.store.format.label_kinds import Horizon, horizons
from barstore.store.format.manifest import Stats
from barstore.store.reader import Store, as_store, window_numbers
from barstore.train.dataset.batch import MAIN, Batch
from barstore.train.dataset.buffers import Buffers
from barstore.train.dataset.collate import Samples
from barstore.train.dataset.concatenated import let_concatenations_gather
from barstore.train.dataset.contexts import Numbers, matched, open_contexts
from barstore.train.dataset.gather import Columns, Located, WindowGatherer, cached_rows, mapped_rows
from barstore.train.dataset.rescalers import rescalers_of, window_methods
from barstore.train.dataset.selection import Indices, WindowFilter, WindowSelection, why_empty
from barstore.train.dataset.shared_memory import worker_buffers
from barstore.train.dataset.targets import Target, fit_target, require_cross_section
from barstore.train.settings.training_options import TARGETS, DataSpec

_ITEMS_AT_ONCE = 1 << 18
let_concatenations_gather()


class WindowDataset(Dataset[Any]):
    """A store's windows in the store's order, as `(x, y)`, or `(x, y, mask)` if it is padded.

    Args:
        store: An open store, or its path.
        split: train, valid, test, purged or all.
        start: The first trading day to include.
        end: The last trading day to include.
        instruments: The instruments to include. Default: all.
        features: The features to include, in the order wanted. Default: all.
        lookback: A window length below the store's. The latest bars are kept.
        horizon: The horizon of the label, which must be one of the store's. Default: its first.
            With a list, `y` has a column for each, and a missing label is NaN.
        target: Give as `y` the targets of `barstore train --target`, such as "rank", in place of
            the labels. What they need to fit is fitted on the train split.
        labelled: Leave out the windows that have no label.
        as_dict: Give dicts with the keys x, labels, mask (if padded), index, day and instrument.
        relative: Give the prices, or the features named, as `price / close(decision) - 1`.
        window_norm: Scale each window by itself: relative or zscore, or by feature, as in
            "zscore,pe=none". It applies to the contexts too.
        context: Other stores by name. Each adds its latest window of the same instrument to a
            sample, whose `x` is then a dict with the keys "main" and those names.
        with_age: Leave out the samples whose context is older than this many trading days.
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
        horizon: Horizon | Iterable[Horizon] | None = None,
        target: str | None = None,
        labelled: bool = True,
        as_dict: bool = False,
        relative: bool | Iterable[str] = False,
        window_norm: str | Iterable[str] | None = None,
        context: Mapping[str, Store | StrPath] | None = None,
        with_age: int = 5,
    ) -> None:
        self.store = store = as_store(store)
        store.check_entries()
        self.split: str = parsed("split", split, one_of(*SPLITS, "all"))
        self.as_dict: bool = parsed("as_dict", as_dict, switch)
        lookback = optional("lookback", lookback, integer(1, store.lookback))
        self.lookback: int = lookback or store.lookback
        self.horizons: list[Horizon] = items(
            optional("horizon", horizon, horizons) or store.horizons[0]
        )
        self.targets: list[Target] = []
        """For each horizon, what turns its labels into `y`. It is empty if `y` is the labels."""
        self.label_columns: list[NDArray[np.floating]] = [*map(store.labels, self.horizons)]
        columns = list(range(len(store.features)))
        if features is not None:
            columns = _look_up("feature", features, store.features, store)
        self.features = [store.features[column] for column in columns]
        self.columns: Columns = None if self.features == store.features else columns
        self.stats = store.stats
        if relative is not False:
            if window_norm is not None:
                raise SettingsError("give window_norm or relative, not both")
            window_norm = "relative"
            if relative is not True:
                prices = _look_up("feature", relative or "close", store.features, store)
                window_norm = [f"{store.features[column]}=relative" for column in prices]
        stores = {} if context is None else open_contexts(store, context)
        inputs = {name: each.features for name, each in {MAIN: store, **stores}.items()}
        methods = window_methods(window_norm, inputs)
        self.window_norm = ",".join(names(window_norm)) if window_norm else None
        self._methods = methods[MAIN]
        self.rescalers = rescalers_of(self._methods, store.settings, store.stats, None, store.path)
        self.with_age: int = parsed("with_age", with_age, integer(0))
        self.contexts = {
            name: WindowDataset(each, "all", labelled=False, window_norm=_items(methods[name]))
            for name, each in stores.items()
        }
        instrument_bits = None
        if instruments is not None:
            chosen = _look_up("instrument", instruments, store.instruments, store)
            instrument_bits = np.packbits(np.bincount(chosen, minlength=len(store.instruments)) > 0)
        self._source: WindowFilter | Indices = WindowFilter(
            split=self.split,
            start=optional("start", start, day),
            end=optional("end", end, day),
            instruments=instrument_bits,
            labelled_at=self.horizons if parsed("labelled", labelled, switch) else (),
        )
        if not len(self):
            raise InputError(self._why_no_context() or why_empty(store, self._source))
        if target := optional("target", target, TARGETS):
            training = replace(self._source, split="train", start=None, end=None)
            self.fit_targets(target, self if split == "train" else self._with_source(training))

    @cached_property
    def selection(self) -> WindowSelection:
        """The mapping from items to window numbers. A spawned worker computes it again."""
        if isinstance(self._source, WindowFilter):
            return self._source.select(self.store, self.context_windows.values())
        return WindowSelection(self._source, np.ones_like(self._source))

    @cached_property
    def context_windows(self) -> dict[str, Numbers]:
        """For each context, its window number for every window of the store, or -1."""
        contexts = self.contexts.items()
        return {name: matched(self.store, each.store, self.with_age) for name, each in contexts}

    @property
    def without_context(self) -> int:
        """The number of windows that were left out because they lack a context."""
        is_filtered = self.contexts and isinstance(self._source, WindowFilter)
        return len(self._source.select(self.store)) - len(self) if is_filtered else 0  # type: ignore[union-attr]

    def _why_no_context(self) -> str | None:
        spans = [f"{name}: {each.store.day_span}" for name, each in self.contexts.items()]
        problem = (
            f"none of the {self.without_context:,} chosen windows of {self.store.path} has a "
            f"context of the last {self.with_age} trading days ({'; '.join(spans)}); build the "
            "context for the same days, or raise --with-age"
        )
        return problem if self.without_context else None

    @cached_property
    def indices(self) -> Indices:
        """Each item's window number, which is its row in `store.index`."""
        return self.selection.numbers()

    @property
    def overrides_getitem(self) -> bool:
        """Whether a subclass defines `__getitem__`, which gathering whole batches would bypass."""
        return type(self).__getitem__ is not WindowDataset.__getitem__

    @property
    def item_form(self) -> tuple[object, ...] | None:
        """What datasets must share to be gathered into one batch, or None if this one cannot be."""
        sizes = self.lookback, len(self.features), len(self.horizons)
        form = *sizes, self.as_dict, self.store.entries.bars is None
        return None if self.overrides_getitem or self.contexts else form

    @property
    def identity(self) -> dict[str, str]:
        """Values that are equal for two datasets of the same windows in the same order."""
        windows = f"{len(self)} ({self.selection.digest})"
        return {"store": self.store.fingerprint, "windows": windows}

    @cached_property
    def buffers(self) -> Buffers:
        """The pool of memory for this dataset's batches."""
        return Buffers()

    @cached_property
    def gatherer(self) -> WindowGatherer:
        """The gatherer that reads this dataset's windows from the mapped data file."""
        return self.cached_gatherer("none", torch.device("cpu"))

    def cached_gatherer(self, cache: str, device: torch.device) -> WindowGatherer:
        """Return a gatherer that reads the rows from where `cache` puts them.

        A cache normally holds only the dataset's columns. Rescalers need all of the store's, so
        then it holds them all, and the dataset's are picked from each batch.
        """
        cached, picked = (None, self.columns) if self.rescalers else (self.columns, None)
        if (rows := cached_rows(self.store, cached, cache, device)) is None:
            rows, picked = mapped_rows(self.store), self.columns
        others = {name: each.cached_gatherer(cache, device) for name, each in self.contexts.items()}
        return WindowGatherer(rows, self.lookback, picked, self.rescalers, others)

    def __len__(self) -> int:
        return len(self.selection)

    def __repr__(self) -> str:
        shape = f"{len(self):,} windows of {self.lookback} bars x {len(self.features)} features"
        return f"<WindowDataset {self.store.path}, {self.split}: {shape}>"

    def __getitem__(self, item: int | ArrayLike | slice) -> Any:
        """Return one window for an integer, or a batch for a list, an array or a slice."""
        items = self._checked_items(item)
        if items.ndim:
            return self.gather(items).for_user()
        if self.rescalers or self.contexts:
            return self.gather(items[None]).map(lambda values: values[0].clone()).for_user()
        arrays = {name: values[0, ...] for name, values in self.locate(items[None]).items()}
        window = self.store.rows[arrays["x"] :][: self.lookback]
        arrays["x"] = window.copy() if self.columns is None else window.take(self.columns, 1)
        fields = {name: torch.from_numpy(values) for name, values in arrays.items()}
        return fields if self.as_dict else tuple(fields.values())

    def __getitems__(self, items: ArrayLike) -> Sequence[Any]:
        """Return the samples of one batch. torch's DataLoader calls this."""
        if self.overrides_getitem:
            return [self[item] for item in np.asarray(items).tolist()]
        return Samples.of(self.gather(self._checked_items(items)))

    def __getstate__(self) -> dict[str, Any]:
        """Raise here if the store has changed. A spawned worker could only report that by dying."""
        self.store.check_not_replaced(or_appended=True)
        return self._state() | {"label_columns": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._set_label_columns()

    def _set_label_columns(self) -> None:
        if not self.targets:
            self.label_columns = [*map(self.store.labels, self.horizons)]
            return
        windows = self._with_source(self._compared).selection
        pairs = zip(self.targets, self.horizons, strict=True)
        self.label_columns = [target.column(self.store, windows, each) for target, each in pairs]

    def _state(self) -> dict[str, Any]:
        cached = ("selection", "indices", "buffers", "gatherer", "context_windows")
        return {name: value for name, value in vars(self).items() if name not in cached}

    def _checked_items(self, items: ArrayLike | slice) -> Indices:
        """Return `items` as an array without negative values. Raise if one is out of range."""
        if type(items) is int and 0 <= items < len(self):
            return np.array(items)
        numbers = window_numbers(items, len(self))
        if numbers.ndim > 1:
            raise WindowIndexError(
                "windows are chosen by a flat list of numbers; "
                "give a barstore sampler to a DataLoader as batch_sampler, not as sampler"
            )
        return np.asarray(numbers % len(self))

    def locate(self, items: Indices) -> Located:
        """Look `items` up in the index, and return all that their batch needs but the rows."""
        numbers, entries = self.selection[items], self.store.entries
        starts = self.store.starts(numbers)
        if self.lookback < self.store.lookback:
            starts += self.store.lookback - self.lookback
        y = [column[numbers].astype(np.float32) for column in self.label_columns]
        located: Located = {"x": starts, "labels": np.stack(y, 1) if len(y) > 1 else y[0]}
        if entries.bars is not None:
            located["mask"] = bar_mask(entries.bars[numbers], self.lookback)
        for name, context in self.contexts.items():
            found = context.locate(self.context_windows[name][numbers].astype(np.intp))
            located |= {f"{key} of {name}": found[key] for key in found if key != "labels"}
        if self.as_dict:
            located["index"] = numbers
            located["day"] = entries.date[numbers].astype(np.int64)
            located["instrument"] = entries.instrument[numbers].astype(np.int64)
        return located

    def gather(self, items: Indices) -> Batch:
        """Return the batch of `items`, on the CPU."""
        return self.gatherer.gather(self.locate(items), self.buffers_here())

    def buffers_here(self) -> Buffers:
        """Return the pool for the batches that this process hands out."""
        return worker_buffers() or self.buffers

    def values_in_parts(self, column: NDArray[Any]) -> Iterator[NDArray[Any]]:
        """Yield every item's value in a `column` of the store's index, in parts to save memory."""
        for first in range(0, len(self), _ITEMS_AT_ONCE):
            yield column[self.selection[np.arange(first, min(first + _ITEMS_AT_ONCE, len(self)))]]

    def subset(self, items: ArrayLike) -> "WindowDataset":
        """Return a copy of this dataset that holds only `items`, in that order."""
        return self._with_source(self.selection[self._checked_items(items)])

    def narrowed(self, start: dt.date, end: dt.date, exit_before: int | None) -> "WindowDataset":
        """Return a copy for these days, of the windows whose labels end before `exit_before`."""
        source = cast(WindowFilter, self._source)
        return self._with_source(replace(source, start=start, end=end, exit_before=exit_before))

    def normalise_by(self, stats: Stats, name: str = MAIN) -> None:
        """Use `stats` instead of the store's, or of the context's of this `name`.

        Call this before reading a window.
        """
        if name != MAIN:
            context = self.contexts[name].copy()
            context.normalise_by(stats)
            self.contexts = self.contexts | {name: context}
            return
        self.stats, store = stats, self.store
        self.rescalers = rescalers_of(self._methods, store.settings, store.stats, stats, store.path)

    def fit_targets(
        self, method: str, training: "WindowDataset", clip: tuple[float, ...] | None = None
    ) -> None:
        """Make `y` the targets of this `method`, fitted on the labels of `training`.

        `clip` is --clip-labels. The windows must be in the store's order. A subset keeps its
        targets, so a rank still compares a window with all that this dataset has on its date.
        """
        if method in ("zscore", "rank"):
            require_cross_section(self.store, self.selection, f"--target {method}")
        clip, windows = DataSpec(clip_labels=clip).clip_labels, training.selection  # type: ignore[arg-type]
        self.targets = [fit_target(self.store, windows, h, method, clip) for h in self.horizons]
        self._compared = self._source
        self._set_label_columns()

    def copy(self) -> "WindowDataset":
        """Return a copy, whose statistics and labels can be changed without changing these."""
        return self._with_source(self._source)

    def _with_source(self, source: WindowFilter | Indices) -> "WindowDataset":
        other = object.__new__(type(self))
        vars(other).update(self._state(), _source=source)
        return other


DatasetOrSubset = WindowDataset | Subset[Any]


def as_window_dataset(dataset: DatasetOrSubset) -> WindowDataset:
    """Return `dataset`, or for a torch Subset, a WindowDataset of the same windows."""
    if isinstance(dataset, Subset):
        if type(dataset).__getitem__ is not Subset.__getitem__:
            raise SettingsError(
                f"{type(dataset).__name__} has its own __getitem__, which barstore would not call "
                "because it gathers whole batches; give a plain Subset here"
            )
        if not len(dataset):
            raise InputError("this Subset holds no window; give it at least one")
        return as_window_dataset(dataset.dataset).subset(dataset.indices)  # type: ignore[arg-type]
    if not isinstance(dataset, WindowDataset):
        raise SettingsError(
            f"dataset must be a WindowDataset or a Subset of one, not a {type(dataset).__name__}; "
            "make one with barstore.WindowDataset(store), or use torch's DataLoader"
        )
    return dataset


def optional(name: str, value: Any, parse: Parser) -> Any:
    """Return the checked value of the keyword `name`, or None if it was not given."""
    return None if value is None else parsed(name, value, parse)


def _items(methods: Mapping[str, str]) -> list[str] | None:
    return [f"{name}={method}" for name, method in methods.items()] or None


def _look_up(noun: str, wanted: Iterable[str], known: list[str], store: Store) -> list[int]:
    """Return the position in `known` of each wanted name. Raise if one is unknown."""
    positions = {name: position for position, name in enumerate(known)}
    chosen = parsed(f"{noun}s", wanted, names)
    if unknown := [repr(name) for name in chosen if name not in positions]:
        raise SettingsError(
            f"{store.path} has no {noun} {listed(unknown)}; choose from {listed(known)}"
        )
    return [positions[name] for name in chosen]
