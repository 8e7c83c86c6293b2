"""Look up a few dates of scores by time and instrument, and compare spellings of instruments."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from barstore.errors import InputError
from barstore.formatting import counted, listed
from barstore.store.base.units import DAY, Floats, Ints
from barstore.store.time.clock import Clock

FORMULA = r"[=+\-@\t\r]"
"""Matches the first character of a cell that a spreadsheet would run as a formula.

In a CSV file of scores, such an instrument is written after an apostrophe.
"""


@dataclass(frozen=True, eq=False)
class ValueTable:
    """One number for each pair of time and instrument, held in memory.

    All times are local, in microseconds. In the hour that repeats when summer time ends, a key may
    be there twice.
    """

    width: int  # the number of instruments
    times: Ints  # sorted and distinct
    keys: Ints  # sorted: position in `times` * width + instrument id
    values: Floats  # for each key; NaN where the value was blank or infinite
    stamps: Ints  # for each key, the time as written, before any rounding to the day

    @classmethod
    def from_rows(
        cls,
        source: str,
        names: list[str],
        rows: tuple[Ints, NDArray[np.int32], Floats],
        *,
        by_day: bool,
        clock: Clock | None,
        value_name: str,
        place: Callable[[int], str],
    ) -> Self:
        """Index rows of time, position in `names` and value. `by_day` ignores the time of day.

        Equal duplicates count once. Conflicting ones raise, and `place` names their rows. At a time
        that `clock` shows twice, the first and the last row are both kept, in that order.
        """
        stamps, ids, values = rows
        moments = stamps // DAY * DAY if by_day else stamps
        times = np.unique(moments)
        keys = times.searchsorted(moments) * len(names) + ids
        order = np.argsort(keys, kind="stable")
        keys, values = keys[order], values[order]
        repeats = np.flatnonzero(keys[1:] == keys[:-1]) + 1
        firsts, lasts = keys.searchsorted(keys[repeats]), keys.searchsorted(keys[repeats], "right")
        local = moments[order[repeats]]
        twice = clock.is_repeated(local) if clock else False
        kept = np.stack([firsts, np.where(twice, lasts - 1, firsts)])
        equal = np.isclose(values[kept], values[repeats], rtol=0, atol=0, equal_nan=True).any(0)
        if not equal.all():
            first, second = order[[firsts[equal.argmin()], repeats[equal.argmin()]]].tolist()
            places = " and ".join(map(place, (first, second)))
            places = re.sub(r"^(\w+) ([\d,]+) and \1 ", r"\1s \2 and ", places)
            raise InputError(
                f"{source}, {places}: {names[ids[first]]} has two values of {value_name!r} on "
                f"{moment_text(moments[first])}; keep one"
            )
        repeats = repeats[repeats != kept[1]]
        keys, values, stamps = (np.delete(each, repeats) for each in (keys, values, stamps[order]))
        return cls(len(names), times, keys, values, stamps)

    def find(self, times: Ints, ids: Ints) -> Ints:
        """Return the first position in `values` of each pair of time and id, or -1 if absent."""
        time_ids = np.minimum(self.times.searchsorted(times), len(self.times) - 1)
        keys = time_ids * self.width + ids
        positions = np.minimum(self.keys.searchsorted(keys), len(self.keys) - 1)
        found = (ids >= 0) & (self.times[time_ids] == times) & (self.keys[positions] == keys)
        return np.where(found, positions, -1)

    def match(self, times: Ints, ids: Ints) -> Ints:
        """Like `find`, but a pair that is given twice gets its two values in order.

        If the table has a pair more or less often than it is given, nothing says which value is
        meant, so the result is -1.
        """
        rows = self.find(times, ids)
        given = np.bincount(rows + 1)[rows + 1]
        held = self.keys.searchsorted(self.keys[rows], "right") - rows
        rows[given != held] = -1
        twice = np.flatnonzero((given == 2) & (rows >= 0))
        rows[twice[rows[twice].argsort(kind="stable")[1::2]]] += 1
        return rows


def unmatched_names(
    what: str, theirs: Collection[str], ours: Collection[str], other: str = "the bars"
) -> str | None:
    """Return a warning if the table `what` seems to spell its instruments unlike `other`.

    It does if one of its unmatched names looks like one of theirs, as 1 looks like 000001, or if
    under half of the shorter list matches.
    """
    extra, lacking = sorted(set(theirs) - set(ours)), sorted(set(ours) - set(theirs))
    if not extra or not lacking:
        return None
    matched = len(theirs) - len(extra)
    problem = f"{what} matches {matched:,} of the {counted(len(ours), 'instrument')} of {other}"
    by_code = {_name_parts(name)[0]: name for name in lacking}
    for name in extra:
        code, parts = _name_parts(name)
        if (similar := by_code.get(code)) is not None:
            its_parts = _name_parts(similar)[1]
            if parts <= its_parts or its_parts <= parts:
                return f"{problem}: it has {name!r} for their {similar!r}; spell them alike"
    if 2 * matched < min(len(theirs), len(ours)):
        return (
            f"{problem}: it has {listed(map(repr, extra), 3)}, and {other} have "
            f"{listed(map(repr, lacking), 3)}; check that both spell them alike"
        )
    return None


def _name_parts(name: str) -> tuple[str, set[str]]:
    """Return the longest run of letters or digits in a name, and the set of all of them.

    Letter case and leading zeros are left out. A run of digits is preferred, as it is the code.
    """
    runs = re.findall(r"\d+|[^\W\d_]+", name.casefold().removesuffix(".0")) or [name]
    code = max(runs, key=lambda run: (run.isdigit(), len(run)))
    return code.lstrip("0"), {run.lstrip("0") for run in runs}


def moment_text(microseconds: Any) -> str:
    """Return a local time as text: to the second, or as a date alone at midnight."""
    unit = "s" if microseconds % DAY else "D"
    return str(np.datetime64(int(microseconds), "us").astype(f"M8[{unit}]")).replace("T", " ")
