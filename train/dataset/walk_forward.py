"""barstore.walk_forward: a store's days as folds, each with statistics of its own."""

import datetime as dt
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from barstore.errors import BarstoreWarning, InputError, SettingsError
from barstore.formatting import counted
from barstore.options import Keywords, StrPath, day, integer, option
from barstore.store.reader import Store, as_store
from barstore.store.splits import Splitter
from barstore.store.stats import refit_stats
from barstore.store.tail import local_days
from barstore.store.time.clock import day_number
from barstore.store.time.trading_days import TradingDays
from barstore.train.dataset.window_dataset import WindowDataset


class Fold(NamedTuple):
    train: WindowDataset
    valid: WindowDataset


@dataclass(frozen=True, kw_only=True)
class FoldSpec(Keywords):
    folds: int = option(5, integer(1), "N", "How many.")
    valid_days: int | None = option(None, integer(1), "N", "Trading days that each validates on.")
    train_days: int | None = option(None, integer(1), "N", "Rolling; by default folds expand.")
    embargo: int = option(0, integer(0), "N", "More trading days to purge before each boundary.")
    start: dt.date | None = option(None, day, "DAY", "The first day that is used.")
    end: dt.date | None = option(None, day, "DAY", "The last. Default: before the test split.")


def walk_forward(
    store: Store | StrPath,
    folds: int = 5,
    *,
    valid_days: int | None = None,
    train_days: int | None = None,
    embargo: int = 0,
    start: dt.date | str | None = None,
    end: dt.date | str | None = None,
    **options: Any,
) -> Iterator[Fold]:
    """Yield `(train, valid)` Datasets, whose valid days follow one another up to `end`.

    A fold trains on the `train_days` before its valid days, or on all of them, without the windows
    whose labels reach those days or the `embargo`. Both Datasets are normalised by the statistics
    of the training days, which they have as `stats`. Other keywords are those of `WindowDataset`.
    """
    spec = FoldSpec.pick(locals())
    refit_stats.check_recoverable(opened := as_store(store))
    days, held_out = local_days(opened), None
    if spec.end is None and (test_from := opened.manifest.settings["test_from"]):
        held_out = day(test_from)
    last = held_out - dt.timedelta(1) if held_out else spec.end
    whole_span = WindowDataset(opened, "all", start=spec.start, end=last, **options)
    ends = opened.entries.date[whole_span.selection[np.array([0, len(whole_span) - 1])]]
    used = days.calendar[(days.calendar >= ends[0]) & (days.calendar <= ends[1])]
    size = spec.valid_days or max(len(used) // (spec.folds + 1), 1)
    if len(used) <= spec.folds * size:
        raise SettingsError(
            f"{counted(spec.folds, 'fold')} of {counted(size, 'valid day')} leave none of the "
            f"{len(used):,} trading days to train on; lower folds or valid_days"
        )
    dates = used.astype("M8[D]").tolist()
    stop = days.begins(day_number(held_out)) if held_out else None
    return (
        _fold(whole_span, days, spec, dates[:first], dates[first : first + size], stop)
        for first in range(len(used) - spec.folds * size, len(used), size)
    )


def _fold(
    windows: WindowDataset,
    days: TradingDays,
    spec: FoldSpec,
    before: list[dt.date],
    valid: list[dt.date],
    held_out: int | None,
) -> Fold:
    store, train, said = windows.store, before[-(spec.train_days or 0) :], list[str]()
    purge_from = int(Splitter.of({"valid": valid[0]}, spec.embargo, days).purge_from[0])
    parts = (
        windows.narrowed(train[0], train[-1], purge_from),
        windows.narrowed(valid[0], valid[-1], held_out),
    )
    for name, part in zip(Fold._fields, parts, strict=True):
        if not len(part):
            raise InputError(
                f"the fold from {valid[0]} has no {name} window once it is purged; give it more "
                "days, or a smaller embargo"
            )
    with refit_stats.coverage(store, store.between(train[0], train[-1]), None) as cover:
        stats = refit_stats.refitted(store, cover, said)
    for warning in said:
        warnings.warn(f"in the fold from {valid[0]}, {warning}", BarstoreWarning, stacklevel=3)
    for part in parts:
        part.normalise_by(stats)
    return Fold(*parts)
