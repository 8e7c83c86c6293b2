"""Check that no data from after a split boundary has reached the statistics or earlier labels."""

import msgspec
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
_NO_BOUNDARY = Check("the store has no split boundary, so all of it is for training", skipped=True)


def _splitter(store: Store) -> Splitter:
    split = SplitSpec.pick(msgspec.structs.asdict(store.settings))
    return Splitter.of(split.boundaries, split.embargo, local_days(store))


def check_stats(rebuilder: Rebuilder) -> Check:
    """Check that the statistics equal those of the bars before the first boundary.

    For statistics that came from --stats-from, check only that they were fitted before it.
    """
    store, boundaries = rebuilder.store, _splitter(rebuilder.store).starts
    source, until_text = store.settings.stats_from, fitted_until(store)
    if not len(boundaries):
        return _NO_BOUNDARY
    if until_text is None:
        return Check(f"taken from {source}, which does not record its last bar", skipped=True)
    until = int(np.datetime64(until_text, "us").astype(np.int64))
    bars = f"bars up to {until_text[:19]}"
    if source:
        problem = f"the statistics of {source} were fitted on {bars}, past the first boundary"
        findings = [finding(store, problem)] if until >= boundaries[0] else []
        return Check(f"taken from {source}, and fitted on {bars}", findings)
    try:
        old, new = store.stats, rebuilder.stats(min(until, int(boundaries[0]) - 1))
    except NoWindowError:
        return Check(bars, [finding(store, f"the {bars} give no window to fit statistics on")])
    errors, findings = np.maximum(abs(new.mean - old.mean), abs(new.std - old.std)), []
    for at in np.flatnonzero(errors > rebuilder.tolerance * old.std):
        problem = (
            f"{store.features[at]} is normalised by centre {old.mean[at]:.7g} and scale "
            f"{old.std[at]:.7g}, but the {bars} give {new.mean[at]:.7g} and {new.std[at]:.7g}"
        )
        findings.append(finding(store, problem, store.features[at]))
    return Check(f"fitted again on the {bars}", findings)


def check_labels(store: Store) -> Check:
    """Check that each window is purged if its label ends in a later split or in the embargo."""
    splitter, count = _splitter(store), 0
    if not len(splitter.starts):
        return _NO_BOUNDARY
    for first in range(0, len(store), _WINDOWS_AT_ONCE):
        entries = store.entries[first : first + _WINDOWS_AT_ONCE]
        expected = splitter.split(entries.time.view(np.int64), entries.exit_time.view(np.int64))
        count += int(np.count_nonzero((entries.split == 0) & ~np.isnat(entries.exit_time)))
        if (is_wrong := (entries.split != expected) & (entries.split != PURGED)).any():
            at = int(is_wrong.argmax())
            problem = (
                f"{{window}} is in the {SPLITS[entries.split[at]]} split, but its label ends at "
                f"{entries.exit_time[at].item()}, so it should be {SPLITS[expected[at]]}"
            )
            return Check("a label crosses a boundary", [finding(store, problem, window=first + at)])
    return Check(f"none of {counted(count, 'training label')} crosses the boundary")
