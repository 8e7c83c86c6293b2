"""Cut a store's days into the periods of a walk-forward, and choose what each period may see."""

import datetime as dt
from collections.abc import Sequence

import numpy as np

from barstore.errors import InputError, SettingsError
from barstore.formatting import counted
from barstore.store.reader import Store
from barstore.store.splits import Splitter
from barstore.store.stats import refit_stats
from barstore.store.tail import local_days
from barstore.store.time.clock import day_number
from barstore.train.dataset.walk_forward import refit
from barstore.train.dataset.window_dataset import WindowDataset
from barstore.train.settings.retrain_options import MONTHS, RetrainSpec

Datasets = tuple[WindowDataset, WindowDataset | None]
"""A period's training windows, and its validation windows if it has any."""


def period_starts(store: Store, spec: RetrainSpec, trained: Sequence[dt.date]) -> list[dt.date]:
    """Return the first day of each period that has a window.

    The periods that were `trained` stay as they are, even if an append has changed their days.
    """
    if not store.between(spec.first, None):
        raise InputError(
            f"{store.path} has no window from --first {spec.first} on; {store.day_span}"
        )
    since = trained[-1] if trained else spec.first
    calendar = local_days(store).calendar
    days = calendar[calendar >= day_number(since)].astype("M8[D]")
    if isinstance(spec.retrain, int):
        later = days[spec.retrain :: spec.retrain]
    else:
        months = days.astype("M8[M]").view(np.int64)
        later = np.unique(months - months % MONTHS[spec.retrain]).view("M8[M]").astype("M8[D]")
    starts = [since, *(start for start in later.tolist() if start > since)]
    ends = [*(start - dt.timedelta(1) for start in starts[1:]), None]
    return sorted(
        {*trained, *(s for s, e in zip(starts, ends, strict=True) if store.between(s, e))}
    )


def check_statistics(store: Store, first: dt.date) -> None:
    """Raise if the statistics cannot be refitted, and may have seen a day from `first` on."""
    if not refit_stats.is_clipped(store):
        return
    until = refit_stats.fitted_until(store)
    begins = local_days(store).begins(day_number(first))
    if until is None or np.datetime64(until, "us").view(np.int64) >= begins:
        raise InputError(
            f"{store.path} is clipped, so its statistics cannot be fitted again, and they "
            f"{f'saw bars up to {until[:10]}' if until else 'may have seen later bars'}; build it "
            f"with --valid-from {first}, or without --clip"
        )


def period_datasets(windows: WindowDataset, spec: RetrainSpec, start: dt.date) -> Datasets:
    """Return the training and validation windows of the period that begins on `start`.

    `windows` are all labelled windows of the store. Both results are normalised by statistics
    that were fitted on the training windows.
    """
    store, trading_days = windows.store, local_days(windows.store)

    def known_before(boundary: dt.date, since: dt.date) -> WindowDataset:
        purge_from = int(Splitter.of({"valid": boundary}, spec.embargo, trading_days).purge_from[0])
        known = windows.narrowed(since, boundary - dt.timedelta(1), exit_before=purge_from)
        if not len(known):
            lower = ("--valid-days or " if boundary < start else "") + "--embargo"
            advice = f", or lower {lower}" if boundary < start or spec.embargo else ""
            raise InputError(
                f"the period from {start} has no window to train on: no label ends before "
                f"{boundary}, and {store.day_span}; choose a later --first{advice}"
            )
        return known

    known = known_before(start, dt.date.min)
    first, last = store.entries.date[known.selection[np.array([0, len(known) - 1])]]
    calendar = trading_days.calendar
    days = calendar[(calendar >= first) & (calendar <= last)].astype("M8[D]").tolist()
    days = days[-(spec.train_days or 0) :]
    if len(days) <= spec.valid_days:
        raise SettingsError(
            f"the period from {start} has {counted(len(days), 'day')} before it, so --valid-days "
            f"{spec.valid_days} leaves none to train on; lower it, or choose a later --first"
        )
    valid_from = days[-spec.valid_days] if spec.valid_days else start
    train = known_before(valid_from, days[0])
    valid = known_before(start, valid_from) if spec.valid_days else None
    refit([*filter(None, (train, valid))], train.selection.numbers(), f"before {start}")
    return train, valid
