"""Match each window of a store with the latest window of another store, its context."""

import warnings
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple, Self, cast

import numpy as np
from numpy.typing import NDArray

from barstore.errors import BarstoreWarning, InputError, SettingsError
from barstore.formatting import listed
from barstore.store.base.units import DAY, HOUR, SECOND, Ints
from barstore.store.reader import Store, as_store
from barstore.store.tail import Tail, local_days
from barstore.store.time.clock import Clock, is_zone
from barstore.train.dataset.batch import MAIN

Numbers = NDArray[np.signedinteger[Any]]
"""For each window of one store, a window number of another store, or -1."""

_WINDOWS_AT_ONCE = 1 << 20
_matches: "weakref.WeakValueDictionary[object, Numbers]" = weakref.WeakValueDictionary()


class Timeline(NamedTuple):
    """When some windows were decided. The first three arrays are in a store's order."""

    times: Ints  # local, in microseconds
    days: NDArray[np.integer]
    ids: NDArray[np.integer]  # positions in `instruments`
    instruments: list[str]
    calendar: Ints  # the trading days
    clock: Clock
    bar_seconds: float | None

    @classmethod
    def of(cls, store: Store) -> Self:
        """Return the timeline of all windows of a store."""
        entries, report = store.entries, store.manifest.report
        keys = entries.time.view(np.int64), entries.date, entries.instrument, store.instruments
        return cls(*keys, local_days(store).calendar, _clock_of(store), report.get("bar_seconds"))

    @property
    def has_only_dates(self) -> bool:
        """Whether the bars are days without a time, which says nothing of when they ended."""
        is_daily = (self.bar_seconds or DAY) * SECOND >= DAY
        return is_daily and np.array_equal(self.times, self.days.astype(np.int64) * DAY)


def _clock_of(store: Store) -> Clock:
    zone = store.manifest.report.get("zone")
    if not zone or is_zone(zone):
        return Clock(zone)
    spans = Tail.read(store).state.offsets  # an offset changed at some time before its first bar
    return Clock(zone, tuple(sorted((at // HOUR * HOUR, offset) for _, offset, at, _ in spans)))


def latest_windows(own: Timeline, other: Timeline, max_age: int) -> Numbers:
    """Return, for each of `own`, the same instrument's latest window of `other` that is known.

    It is -1 if there is none, or if that window is more than `max_age` trading days old.
    """
    known, calendar = _known_times(other, own), np.union1d(own.calendar, other.calendar)
    positions = {name: position for position, name in enumerate(other.instruments)}
    other_ids = np.array([positions.get(name, len(positions)) for name in own.instruments])
    found: Any = np.empty(len(own.times), np.int32 if len(known) < 1 << 31 else np.int64)
    latest, first, seen = np.full(len(positions) + 1, -1), 0, 0  # among the first `seen` windows
    while first < len(found):
        while seen < (passed := int(known.searchsorted(own.times[first], "right"))):
            part = np.arange(seen, seen := min(seen + _WINDOWS_AT_ONCE, passed))
            np.maximum.at(latest, other.ids[part], part)
        # The next windows are those for which a bounded number of `other` can matter.
        times = own.times[first : first + _WINDOWS_AT_ONCE]
        if seen + _WINDOWS_AT_ONCE < len(known):
            times = times[: np.append(times < known[seen + _WINDOWS_AT_ONCE], False).argmin()]
        rows, counts = slice(first, first + len(times)), known.searchsorted(times, "right")
        ids, part = other_ids[own.ids[rows]], np.arange(seen, counts.max())
        keys = np.sort(np.append(-1, other.ids[part].astype(np.int64) * len(known) + part))
        numbers = keys[keys.searchsorted(ids * len(known) + counts) - 1] - ids * len(known)
        numbers = np.where(numbers < 0, latest[ids], numbers)
        ages = calendar.searchsorted(own.days[rows]) - calendar.searchsorted(other.days[numbers])
        found[rows], first = np.where(ages > max_age, -1, numbers), rows.stop
    return cast(Numbers, found)


def _known_times(other: Timeline, own: Timeline) -> Ints:
    """Return the local time from which each window of `other` is certain to be complete.

    A bar with only a date is complete when that day is. An hour repeats when summer time ends,
    and local times cannot tell which pass is meant, so such a window waits for the next hour.
    """
    if other.has_only_dates:
        return other.times if own.has_only_dates else other.times + DAY
    if not (clock := other.clock).zone:
        return other.times
    known = other.times.copy()
    for first in range(0, len(known), _WINDOWS_AT_ONCE):
        times = known[first : first + _WINDOWS_AT_ONCE]
        at_night = (times + HOUR) % DAY < 5 * HOUR  # clocks change between 23:00 and 04:00
        repeated = at_night & (clock.local(clock.times(times) - HOUR) == times)
        times[repeated] = (times[repeated] // HOUR + 1) * HOUR
    return known


def matched(store: Store, context: Store, max_age: int) -> Numbers:
    """Return `latest_windows` for two stores. Datasets of the same stores share the result."""
    if (found := _matches.get(key := (store.fingerprint, context.fingerprint, max_age))) is None:
        found = _matches[key] = latest_windows(Timeline.of(store), Timeline.of(context), max_age)
    return found


def open_contexts(store: Store, given: Any) -> dict[str, Store]:
    """Open the stores of `context=`. Raise if one does not fit together with `store`."""
    if not isinstance(given, Mapping) or not all(isinstance(name, str) and name for name in given):
        raise SettingsError("context must name each store, as in context={'daily': store}")
    if MAIN in given:
        raise SettingsError(f"{MAIN!r} is the name of the first store; name the context otherwise")
    contexts = {name: as_store(value) for name, value in given.items()}
    for context in contexts.values():
        _check_fit(store, context)
    return contexts


def _check_fit(store: Store, context: Store) -> None:
    own, other = Timeline.of(store), Timeline.of(context)
    problem = f"the context {context.path} does not fit {store.path}"
    if not {*own.instruments} & {*other.instruments}:
        examples = [listed(map(repr, each.instruments), 3) for each in (other, own)]
        raise InputError(
            f"{problem}: it has the instruments {examples[0]}, and the store has {examples[1]}; "
            "build both with the same names"
        )
    zones = [each.settings.tz or each.manifest.report.get("zone") for each in (context, store)]
    if all(zone and is_zone(zone) for zone in zones) and zones[0] != zones[1]:
        raise InputError(
            f"{problem}: its times are in {zones[0]}, and the store's in {zones[1]}; "
            "build both with the same --tz"
        )
    if context.settings.stamp or context.settings.resample or other.has_only_dates:
        return
    if store.settings.stamp == "start":
        raise InputError(
            f"{problem}: the store's times were moved to the end of each bar, and the context's "
            "were not, so its windows may end later than they say; build it with --stamp"
        )
    if (own.bar_seconds or 0) < (other.bar_seconds or 0) < DAY / SECOND:
        message = (
            f"the context {context.path} has longer bars than {store.path}. If their times say "
            "when they start, its windows hold the future; build it with --stamp start or end"
        )
        warnings.warn(message, BarstoreWarning, stacklevel=4)
