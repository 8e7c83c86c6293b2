"""Check that windows come out the same when all bars after their decision are removed."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from barstore.errors import InputError
from barstore.formatting import counted
from barstore.pipeline.audit.findings import Check, Finding, finding, source_values
from barstore.pipeline.audit.rebuild import Rebuilder
from barstore.store.base.units import Ints
from barstore.store.reader import Store
from barstore.store.tail import local_days
from barstore.store.time.clock import Clock, day_text

_MAX_INSTRUMENTS = 8  # that are compared at each cut
_MAX_WINDOWS = 16  # of each instrument, the last ones before the cut
_REBUILT_DAYS = 3  # trading days, up to and including that of the cut


@dataclass(frozen=True)
class _Cut:
    """A decision time after which all bars are removed, and the windows that must not change."""

    until: int  # in local time
    first_day: int
    windows: dict[str, Ints]  # each instrument's window numbers, from `first_day` to the cut


def check_windows(rebuilder: Rebuilder, count: int, rng: np.random.Generator) -> Check:
    """Truncate the bars at `count` random decision times, rebuild, and compare with the store.

    The cuts are spread evenly over the first 90% of the windows, since a later cut removes little.
    Raise InputError if even the complete sources no longer give the stored windows.
    """
    store, by_feature = rebuilder.store, dict[str | None, Finding]()
    positions = (np.arange(count) + rng.random(count)) / count * 0.9 * len(store)
    cuts = [_cut_at(store, window, rng) for window in dict.fromkeys(positions.astype(int).tolist())]
    for cut in cuts:
        findings = _differences(rebuilder, cut, cut.until)
        if findings and not by_feature and (untruncated := _differences(rebuilder, cut, None)):
            raise InputError(
                f"the sources no longer give the windows of {store.path}, even with all their "
                f"bars: {untruncated[0]['problem']}; audit with the bars that it was built from"
            )
        for found in findings:
            by_feature.setdefault(found["feature"], found)
    compared = sum(len(windows[-_MAX_WINDOWS:]) for cut in cuts for windows in cut.windows.values())
    summary = f"{counted(compared, 'window')} rebuilt from bars truncated at "
    return Check(summary + counted(len(cuts), "time"), list(by_feature.values()))


def _cut_at(store: Store, window: int, rng: np.random.Generator) -> _Cut:
    """Return a cut at this window's decision, for some of the instruments that decide then."""
    entries, calendar = store.entries, local_days(store).calendar
    time, day = entries.time[window], int(entries.date[window])
    first_day = int(max(calendar[calendar <= day][-_REBUILT_DAYS:][0], entries.date[0]))
    first, stop = entries.date.searchsorted(np.array([first_day, day + 1], entries.date.dtype))
    recent = first + np.flatnonzero(entries.time[first:stop] <= time)
    instruments = entries.instrument[recent]
    deciding = rng.permutation(np.unique(instruments[entries.time[recent] == time]))
    windows = {store.instruments[n]: recent[instruments == n] for n in deciding[:_MAX_INSTRUMENTS]}
    return _Cut(int(time.astype(np.int64)), first_day, windows)


def _differences(rebuilder: Rebuilder, cut: _Cut, until: int | None) -> list[Finding]:
    """Rebuild the cut's windows from the bars up to `until`, and return how they differ."""
    end = rebuilder.store.settings.end or rebuilder.store.manifest.report["last_day"]
    start, instruments = day_text(cut.first_day), list(cut.windows)
    when = "now" if until is None else f"without the bars after {Clock(None).text(until)}"
    with rebuilder.rebuilt(until, start=start, end=end, instruments=instruments) as rebuilt:
        by_instrument = (_compare(rebuilder, rebuilt, *item, when) for item in cut.windows.items())
        return [found for findings in by_instrument for found in findings]


def _compare(
    rebuilder: Rebuilder, rebuilt: Store | None, instrument: str, windows: Ints, when: str
) -> Iterator[Finding]:
    """Yield a finding if an instrument's decision times changed, or one per changed feature."""
    store, new_windows = rebuilder.store, np.empty(0, np.intp)
    times, new_times = store.entries.time[windows], np.empty(0, "M8[us]")
    if rebuilt is not None and instrument in rebuilt.instruments:
        is_instrument = rebuilt.entries.instrument == rebuilt.instruments.index(instrument)
        new_windows = np.flatnonzero(is_instrument & (rebuilt.entries.time <= times[-1]))
        new_times = rebuilt.entries.time[new_windows]
    if rebuilt is None or not np.array_equal(new_times, times):
        lost = windows[~np.isin(times, new_times)]
        problem = "{window} is not made" if len(lost) else "extra windows are made before {window}"
        yield finding(store, f"{problem} {when}", window=int(lost[0] if len(lost) else windows[-1]))
        return
    windows = windows[-_MAX_WINDOWS:]
    old, new = store.windows(windows), rebuilt.windows(new_windows[-_MAX_WINDOWS:])
    differs = ~np.isclose(new, old, rebuilder.tolerance, rebuilder.tolerance)
    for column in np.flatnonzero(differs.any((0, 1))):
        at, row = np.argwhere(differs[..., column])[-1]
        was, now = source_values(store, np.stack([old[at, row], new[at, row]]))[:, column]
        feature = store.features[column]
        problem = f"{feature} is {was:.7g} in bar {row + 1} of {{window}}, but {now:.7g} {when}"
        yield finding(store, problem, feature, int(windows[at]))
