"""`barstore.walk_forward`: cut a store's days into folds, each with its own statistics."""

import datetime as dt
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypedDict, Unpack

import numpy as np

from barstore.errors import BarstoreWarning, InputError, SettingsError
from barstore.formatting import counted
from barstore.options import StrPath, day, integer
from barstore.store.format.label_kinds import Horizon
from barstore.store.reader import Store, as_store
from barstore.store.splits import Splitter
from barstore.store.stats import refit_stats
from barstore.store.tail import local_days
from barstore.store.time.clock import day_number
from barstore.train.dataset.batch import MAIN
from barstore.train.dataset.selection import Indices
from barstore.train.dataset.window_dataset import WindowDataset, optional
from barstore.train.settings.training_options import TARGETS


class Fold(NamedTuple):
    """The training and validation windows of one fold."""

    train: WindowDataset
    valid: WindowDataset


class DatasetOptions(TypedDict, total=False):
    """The keywords that `walk_forward` passes on to `WindowDataset`."""

    instruments: Iterable[str] | None
    features: Iterable[str] | None
    lookback: int | None
    horizon: Horizon | Iterable[Horizon] | None
    target: str | None
    labelled: bool
    as_dict: bool
    relative: bool | Iterable[str]
    window_norm: str | Iterable[str] | None
    context: Mapping[str, Store | StrPath] | None
    with_age: int


def walk_forward(
    store: Store | StrPath,
    folds: int = 5,
    *,
    valid_days: int | None = None,
    train_days: int | None = None,
    embargo: int = 0,
    start: dt.date | str | None = None,
    end: dt.date | str | None = None,
    **options: Unpack[DatasetOptions],
) -> Iterator[Fold]:
    """Yield `(train, valid)` Datasets whose validation periods follow one another up to `end`.

    `start` and `end` are the first and last days used. By default the test split is left out.
    Each fold validates on `valid_days` trading days, by default 1 / (folds + 1) of the days used.
    It trains on the `train_days` before them, or by default on all earlier days. Windows whose
    labels reach into the validation days, or the `embargo` trading days before them, are purged.
    Both Datasets are normalised by the statistics of the training days, which are their `stats`.
    Their contexts get new statistics too, and a `target` is fitted on the training days.
    """
    folds = optional("folds", folds, integer(1)) or 5
    valid_days = optional("valid_days", valid_days, integer(1))
    train_days = optional("train_days", train_days, integer(1))
    embargo = optional("embargo", embargo, integer(0)) or 0
    refit_stats.check_recoverable(store := as_store(store))
    trading_days, test_begins = local_days(store), None
    if end is None and store.settings.test_from:
        test_from = day(store.settings.test_from)
        end, test_begins = test_from - dt.timedelta(1), trading_days.begins(day_number(test_from))
    target = optional("target", options.pop("target", None), TARGETS)
    windows = WindowDataset(store, "all", start=start, end=end, **options)
    for context in windows.contexts.values():
        refit_stats.check_recoverable(context.store)
    first_day, last_day = store.entries.date[windows.selection[np.array([0, len(windows) - 1])]]
    calendar = trading_days.calendar
    days = calendar[(calendar >= first_day) & (calendar <= last_day)].astype("M8[D]").tolist()
    valid_days = valid_days or max(len(days) // (folds + 1), 1)
    if len(days) <= folds * valid_days:
        raise SettingsError(
            f"{counted(folds, 'fold')} of {counted(valid_days, 'valid day')} leave none of the "
            f"{len(days):,} trading days to train on; lower folds or valid_days"
        )

    def make_fold(first: int) -> Fold:
        """Return the fold whose validation starts on `days[first]`."""
        train, valid = days[:first][-(train_days or 0) :], days[first : first + valid_days]
        purge_from = int(Splitter.of({"valid": valid[0]}, embargo, trading_days).purge_from[0])
        fold = Fold(
            windows.narrowed(train[0], train[-1], exit_before=purge_from),
            windows.narrowed(valid[0], valid[-1], exit_before=test_begins),
        )
        for name, dataset in fold._asdict().items():
            if not len(dataset):
                raise InputError(
                    f"the fold from {valid[0]} has no {name} window once it is purged; give it "
                    "more days, or a smaller embargo"
                )
        for dataset in fold if target else ():
            dataset.fit_targets(target, fold.train)
        refit(fold, store.between(train[0], train[-1]), f"in the fold from {valid[0]}")
        return fold

    firsts = range(len(days) - folds * valid_days, len(days), valid_days)
    return (make_fold(first) for first in firsts)


def refit(datasets: Sequence[WindowDataset], numbers: range | Indices, when: str) -> None:
    """Normalise Datasets of the same stores by statistics fitted on these window `numbers`.

    A context is fitted on the windows that it gives to those. A clipped store keeps its own
    statistics. `when` begins each warning.
    """
    first = datasets[0]
    inputs = {MAIN: (first.store, numbers)}
    for name, context in first.contexts.items():
        matched = first.context_windows[name][numbers]
        inputs[name] = context.store, matched[matched >= 0].astype(np.intp)
    for name, (store, seen) in inputs.items():
        if refit_stats.is_clipped(store):
            continue
        with refit_stats.coverage(store, seen, None) as coverage:
            stats = refit_stats.fit_from_rows(store, coverage, messages := list[str]())
        for message in messages:
            warnings.warn(f"{when}, {message}", BarstoreWarning, stacklevel=4)
        for dataset in datasets:
            dataset.normalise_by(stats, name)
