"""That nothing after a boundary has reached the statistics or the labels before it."""

import numpy as np

from barstore.errors import NoWindowError
from barstore.formatting import counted
from barstore.pipeline.audit.findings import Check, finding
from barstore.pipeline.audit.rebuild import Rebuilder
from barstore.pipeline.settings.build_options import SplitSpec
from barstore.store.format.index import PURGED, SPLITS
from barstore.store.reader import Store
from barstore.store.splits import Splitter
from barstore.store.stats.refit_stats import fitted_until
from barstore.store.tail import local_days

_WINDOWS_AT_ONCE = 1 << 20
_NO_BOUNDARY = Check("the store has no boundary, so all of it is for training", skipped=True)


def _splitter(store: Store) -> Splitter:
    split = SplitSpec.pick(store.manifest.settings)
    return Splitter.of(split.boundaries, split.embargo, local_days(store))


def check_stats(rebuilder: Rebuilder) -> Check:
    store, starts = rebuilder.store, _splitter(rebuilder.store).starts
    stats_source, text = store.manifest.settings["stats_from"], fitted_until(store)
    if not len(starts):
        return _NO_BOUNDARY
    if text is None:
        return Check(
            f"they are those of {stats_source}, which does not say when they end", skipped=True
        )
    until, summary = int(np.datetime64(text, "us").astype(np.int64)), f"bars up to {text[:19]}"
    if stats_source:
        problem = (
            f"the statistics of {stats_source} were fitted on {summary}, past the first boundary"
        )
        found = [finding(store, problem, None, None)] if until >= starts[0] else []
        return Check(f"those of {stats_source}, fitted on {summary}", found)
    old, found = store.stats, []
    try:
        new = rebuilder.stats(min(until, int(starts[0]) - 1))
    except NoWindowError:
        return Check(summary, [finding(store, f"the {summary} make no window", None, None)])
    off = (
        np.maximum(abs(new.mean - old.mean), abs(new.std - old.std)) > rebuilder.tolerance * old.std
    )
    for place in np.flatnonzero(off):
        problem = (
            f"{store.features[place]} is normalised by {old.mean[place]:.7g} and "
            f"{old.std[place]:.7g}, but the {summary} give {new.mean[place]:.7g} and "
            f"{new.std[place]:.7g}"
        )
        found.append(finding(store, problem, store.features[place], None))
    return Check(f"fitted again on the {summary}", found)


def check_labels(store: Store) -> Check:
    splitter, entries, count = _splitter(store), store.entries, 0
    if not len(splitter.starts):
        return _NO_BOUNDARY
    for first in range(0, len(store), _WINDOWS_AT_ONCE):
        some = entries[first : first + _WINDOWS_AT_ONCE]
        wanted = splitter.split(some.time.view(np.int64), some.exit_time.view(np.int64))
        count += int(np.count_nonzero((some.split == 0) & ~np.isnat(some.exit_time)))
        if (wrong := (some.split != wanted) & (some.split != PURGED)).any():
            at = int(wrong.argmax())
            problem = (
                f"{{window}} is in the {SPLITS[some.split[at]]} split, but its label ends at "
                f"{some.exit_time[at].item()}, so it should be {SPLITS[wanted[at]]}"
            )
            return Check(
                "exits against the boundaries", [finding(store, problem, None, first + at)]
            )
    return Check(f"the exits of {counted(count, 'training label')} against the boundary")
