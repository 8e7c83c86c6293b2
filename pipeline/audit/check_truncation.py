"""The experiment: a window must be the same whether or not any later bar exists."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from barstore.errors import InputError
from barstore.formatting import counted
from barstore.pipeline.audit.findings import Check, Finding, finding
from barstore.pipeline.audit.rebuild import Rebuilder
from barstore.store.base.units import Ints
from barstore.store.reader import Store
from barstore.store.tail import local_days
from barstore.store.time.clock import Clock, day_text

_INSTRUMENTS = 8
_WINDOWS = 16  # of each instrument, the last before the cut
_DAYS = 3


@dataclass(frozen=True)
class _Cut:
    until: int  # the local time of a decision
    day: int
    first_day: int
    windows: dict[str, Ints]  # by instrument, those from the first day up to the cut


def check_windows(rebuilder: Rebuilder, count: int, rng: np.random.Generator) -> Check:
    store, found, compared = rebuilder.store, dict[str | None, Finding](), 0
    # One in each part of the history but for its very end, where little is cut off.
    places = (np.arange(count) + rng.random(count)) / count * 0.9 * len(store)
    cuts = [_cut(store, number, rng) for number in dict.fromkeys(places.astype(int).tolist())]
    for cut in cuts:
        compared += sum(len(own[-_WINDOWS:]) for own in cut.windows.values())
        findings = _differences(rebuilder, cut, cut.until)
        if findings and not found and (uncut := _differences(rebuilder, cut, None)):
            raise InputError(
                f"the sources no longer give the windows of {store.path}, even uncut: "
                f"{uncut[0]['problem']}; audit with the bars that it was built from"
            )
        for own in findings:
            found.setdefault(own["feature"], own)
    summary = f"{counted(compared, 'window')} built again from bars cut off at "
    return Check(summary + counted(len(cuts), "time"), list(found.values()))


def _cut(store: Store, number: int, rng: np.random.Generator) -> _Cut:
    entries, calendar = store.entries, local_days(store).calendar
    time, day = entries.time[number], int(entries.date[number])
    first_day = int(max(calendar[calendar <= day][-_DAYS:][0], entries.date[0]))
    first, stop = entries.date.searchsorted(np.array([first_day, day + 1], entries.date.dtype))
    numbers = first + np.flatnonzero(entries.time[first:stop] <= time)
    owners = entries.instrument[numbers]
    deciding = rng.permutation(np.unique(owners[entries.time[numbers] == time]))[:_INSTRUMENTS]
    windows = {store.instruments[own]: numbers[owners == own] for own in deciding}
    return _Cut(int(time.astype(np.int64)), day, first_day, windows)


def _differences(rebuilder: Rebuilder, cut: _Cut, until: int | None) -> list[Finding]:
    settings, report = rebuilder.store.manifest.settings, rebuilder.store.manifest.report
    changes = {"start": day_text(cut.first_day), "end": settings["end"] or report["last_day"]}
    if not local_days(rebuilder.store).rule.has_nights:  # or else the others' bars settle the days
        changes["instruments"] = list(cut.windows)
    when = "now" if until is None else f"without the bars after {Clock(None).text(until)}"
    with rebuilder.rebuilt(until, **changes) as again:
        return [own for name in cut.windows for own in _compare(rebuilder, cut, name, again, when)]


def _compare(
    rebuilder: Rebuilder, cut: _Cut, name: str, again: Store | None, when: str
) -> Iterator[Finding]:
    store, ours, theirs = rebuilder.store, cut.windows[name], np.empty(0, np.intp)
    times, made = store.entries.time[ours], np.empty(0, "M8[us]")
    if again is not None and name in again.instruments:
        theirs = np.flatnonzero(again.entries.instrument == again.instruments.index(name))
        theirs = theirs[again.entries.time[theirs] <= times[-1]]
        made = again.entries.time[theirs]
    if again is None or not np.array_equal(made, times):
        lost = np.flatnonzero(~np.isin(times, made))
        problem = "{window} is not made" if len(lost) else "others are made before {window}"
        number = int(ours[lost[0] if len(lost) else -1])
        yield finding(store, f"{problem} {when}", None, number)
        return
    ours, stats = ours[-_WINDOWS:], store.stats
    stored, rebuilt = store.windows(ours), again.windows(theirs[-_WINDOWS:])
    differs = ~np.isclose(rebuilt, stored, rebuilder.tolerance, rebuilder.tolerance)
    for place in np.flatnonzero(differs.any((0, 1))):
        window, row = np.argwhere(differs[..., place])[-1]
        values = np.array([own[window, row, place] for own in (stored, rebuilt)], np.float64)
        values = values * stats.std[place] + stats.mean[place]
        if (feature := store.features[place]) in store.manifest.settings["log1p"]:
            values = np.sign(values) * np.expm1(abs(values))
        problem = (
            f"{feature} is {values[0]:.7g} in bar {row + 1} of {{window}}, but {values[1]:.7g} "
            f"{when}"
        )
        yield finding(store, problem, feature, int(ours[window]))
