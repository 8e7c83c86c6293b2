"""Choose the windows of a store and of its contexts that a run is to score."""

import datetime as dt
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from barstore.errors import InputError, SettingsError
from barstore.options import day
from barstore.store.reader import Store, is_store
from barstore.store.tail import local_days
from barstore.store.time.clock import day_number, day_text
from barstore.train.artifacts.saved_run import RunModels
from barstore.train.dataset.window_dataset import WindowDataset
from barstore.train.scoring.run_inputs import check_stores


def store_windows(
    store: Store,
    given: Mapping[str, str],
    models: RunModels,
    start: dt.date | None,
    end: dt.date | None,
    instruments: Iterable[str] | None,
) -> WindowDataset:
    """Return the windows to score, as stored. A context that is not `given` is the run's own."""
    saved = models.newest
    paths = {**(saved.manifest["training"]["settings"].get("context") or {}), **given}
    for name in saved.contexts:
        if name not in given and not is_store(paths.get(name)):
            raise SettingsError(f"the run also needs its context; add --with {name}=STORE")
    contexts = {name: Store(paths[name]) for name in saved.contexts}
    check_stores(store, contexts, saved)
    if not store.between(start, end):
        first = f" from {models.first_day} on, and" if models.first_day else ""
        problem = f"{store.path} has no window{first} within --start and --end"
        raise InputError(f"{problem}; {store.day_span}")
    return WindowDataset(
        store,
        "all",
        start=start,
        end=end,
        instruments=instruments,
        labelled=False,
        as_dict=bool(models.first_day),
        context=contexts or None,
        with_age=saved.inputs.get("with_age", 0),
    )


def last_scored_day(dataset: WindowDataset) -> str:
    """Return the trading day of the dataset's last window."""
    last = dataset.selection[np.array([len(dataset) - 1])]
    return day_text(dataset.store.entries.date[last[0]])


def last_day_warnings(dataset: WindowDataset) -> Iterator[str]:
    """Yield a warning if the last day to score has arrived only in part, or not in a context."""
    store, last_day = dataset.store, last_scored_day(dataset)
    if (problem := store.manifest.report.get("partial_last_day") or "").startswith(last_day):
        yield f"a day looks incomplete: {problem}; append the rest, or leave it out with --end"
    for context in contexts_behind(dataset, last_day):
        yield (
            f"the context {context.path} ends on {day_text(context.entries.date[-1])}, so the days "
            f"up to {last_day} were scored with older windows of it; append to it too"
        )


def contexts_behind(dataset: WindowDataset, last_day: str) -> Iterator[Store]:
    """Yield the contexts that lack some of the main store's trading days up to `last_day`."""
    store, days = dataset.store, local_days(dataset.store).calendar
    for context in (each.store for each in dataset.contexts.values()):
        lacking = (days > context.entries.date[-1]) & (days <= day_number(day(last_day)))
        if lacking.sum() > bool(store.settings.at or store.settings.every):  # today's is not due
            yield context
