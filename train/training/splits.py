"""Make the training and validation Datasets of `train_model`, and check that they may be used."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import xxhash

from barstore.errors import InputError, SettingsError
from barstore.options import day, flag
from barstore.store.reader import Store
from barstore.store.stats.refit_stats import fitted_until
from barstore.store.tail import local_days
from barstore.store.time.clock import day_number
from barstore.train.dataset.batch import MAIN
from barstore.train.dataset.selection import WindowFilter, in_parts, last_day_used
from barstore.train.dataset.window_dataset import WindowDataset, as_window_dataset
from barstore.train.scoring.run_inputs import record_inputs
from barstore.train.settings.training_options import TrainSettings


class Splits(NamedTuple):
    """The labelled windows that one run trains on and is validated on, in the store's order."""

    train: WindowDataset
    valid: WindowDataset | None

    @classmethod
    def of_store(cls, store: Store, settings: TrainSettings) -> "Splits":
        """Return the store's own train and valid splits."""
        options = settings.dataset_options()
        train = WindowDataset(store, "train", **options)
        _check_statistics(train)
        valid = WindowFilter(split="valid", labelled_at=train.horizons)
        has_valid = len(valid.select(store))
        return cls(train, WindowDataset(store, "valid", **options) if has_valid else None)

    @classmethod
    def of_datasets(cls, given: Any) -> "Splits":
        """Return the user's training Dataset, or their pair of Datasets, such as a fold."""
        pair = given if isinstance(given, tuple) else (given, None)
        if len(pair) != 2:
            raise SettingsError("give a store, a WindowDataset, or a (train, valid) pair of them")
        train, valid = _usable(pair[0]), None if pair[1] is None else _usable(pair[1])
        if valid is not None and (
            record_inputs(train) != record_inputs(valid) or _options(train) != _options(valid)
        ):
            raise SettingsError(
                "the training and validation Datasets differ in their store, statistics, features, "
                "lookback, horizon, window_norm or context; make both with the same"
            )
        return cls(train, valid)

    @property
    def options(self) -> dict[str, Any]:
        """The options of training that the Datasets decide, as JSON values."""
        targets = self.train.targets
        return _options(self.train) | ({"target": targets[0].method} if targets else {})

    def check_for_training(self) -> None:
        """Raise if a window has no label, or if a context's statistics saw held-out days."""
        _check_statistics(self.train)
        for each in filter(None, self):
            for numbers in in_parts(each.store, each.selection):
                if np.isnan([column[numbers] for column in each.label_columns]).all(0).any():
                    raise InputError(
                        "the Dataset has windows without a label; make it with labelled=True"
                    )

    def with_own_options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return the options `given` to `train_model`, with those that its Datasets decide."""
        options = self.options
        if both := [name for name in options if name in given]:
            raise SettingsError(f"a Dataset decides {both[0]}; give it to WindowDataset instead")
        return {**given, **options}

    @property
    def digest(self) -> str:
        """A hash of the windows and of how they are made. A checkpoint holds it."""
        train, windows = self.train, [None if each is None else each.identity for each in self]
        inputs = {
            name: [each.store.fingerprint, each.stats.to_json()]
            for name, each in ({MAIN: train} | train.contexts).items()
        }
        parts = [windows, inputs, train.window_norm, train.with_age]
        chosen = record_inputs(train).get("inputs", {}).get("chosen")
        text = json.dumps([*parts, chosen] if chosen else parts, sort_keys=True)
        return xxhash.xxh3_128_hexdigest(text.encode())

    def summary(self) -> dict[str, Any]:
        """Return the number of windows in each split, and how far each reaches in time."""
        train, valid = self
        facts: dict[str, Any] = {
            "train_windows": len(train),
            "valid_windows": 0 if valid is None else len(valid),
            "last_train_day": _last_day(train),
            "last_valid_day": None if valid is None else _last_day(valid),
        }
        if train.contexts:
            facts["without_context"] = sum(each.without_context for each in self if each)
        return facts


def _options(dataset: WindowDataset) -> dict[str, Any]:
    return {
        "horizon": dataset.horizons if len(dataset.horizons) > 1 else dataset.horizons[0],
        "window_norm": dataset.window_norm,
        "context": {name: str(each.store.path) for name, each in dataset.contexts.items()} or None,
        "with_age": dataset.with_age,
    }


def _usable(given: Any) -> WindowDataset:
    """Return a Dataset in the store's order. Raise if `predict` could not repeat its windows."""
    dataset = as_window_dataset(given)
    if dataset.overrides_getitem:
        raise SettingsError(
            f"{type(dataset).__name__} has its own __getitem__, which predict could not repeat; "
            "make that change in the model's forward instead"
        )
    numbers = dataset.selection.numbers()
    return dataset.subset(numbers.argsort()) if (numbers[1:] < numbers[:-1]).any() else dataset


def _check_statistics(dataset: WindowDataset) -> None:
    """Raise if a context's stored statistics may have seen a day that the main store holds out."""
    store = dataset.store
    key = "valid_from" if store.settings.valid_from else "test_from"
    boundary = getattr(store.settings, key)
    for name, context in dataset.contexts.items():
        if not boundary or context.stats is not context.store.stats:
            continue
        until = fitted_until(context.store)
        held_out_from = np.datetime64(local_days(store).begins(day_number(day(boundary))), "us")
        if until is None or np.datetime64(until) >= held_out_from:
            raise InputError(
                f"the statistics of the context {name} ({context.store.path}) saw bars up to "
                f"{until[:16] if until else 'an unknown day'}, but {store.path} holds out the "
                f"days from {boundary}; build the context with {flag(key)} {boundary} or earlier"
            )


def _last_day(dataset: WindowDataset) -> str:
    """Return the last trading day that the windows, their labels or any statistics depend on.

    Statistics that were fitted again saw only the training days.
    """
    exits = dataset.store.entries.exit_time.view(np.int64)
    parts = in_parts(dataset.store, dataset.selection)
    latest = np.ravel([(part[-1], part[exits[part].argmax()]) for part in parts])
    days = [last_day_used(dataset.store, latest, with_stats=False)]
    for each in (dataset, *dataset.contexts.values()):
        if each.stats is each.store.stats and fitted_until(each.store):
            days.append(last_day_used(each.store, latest[:0]))
    return max(days)
