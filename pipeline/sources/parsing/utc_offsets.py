"""Build a clock from the UTC offsets of timestamps, for sources that name no time zone."""

from dataclasses import dataclass, field

import numpy as np

from barstore.errors import InputError
from barstore.store.base.sorted_arrays import group_starts
from barstore.store.base.units import DAY, HOUR, Ints
from barstore.store.time.clock import Clock, offset_name


@dataclass
class UtcOffsets:
    """The UTC offsets that a scan has seen, and when each was in use."""

    seen: dict[tuple[int, int], tuple[int, int, str]] = field(default_factory=dict)
    """Maps (UTC day, offset) to the first time, the last time and the name of one table."""

    def add(self, times: Ints, offsets: Ints, table: str) -> None:
        """Record the UTC `times` and the `offsets` of some rows of `table`, in microseconds."""
        for offset in set(offsets[group_starts(offsets)].tolist()):
            ordered = np.sort(times[offsets == offset])
            starts = group_starts(ordered // DAY)
            ends = np.append(starts[1:], len(ordered)) - 1
            for first, last in zip(ordered[starts].tolist(), ordered[ends].tolist(), strict=True):
                self._extend((first // DAY, offset), first, last, table)

    def update(self, other: "UtcOffsets") -> None:
        """Add everything that `other` has seen."""
        for key, period in other.seen.items():
            self._extend(key, *period)

    def _extend(self, key: tuple[int, int], first: int, last: int, table: str) -> None:
        old_first, old_last, table = self.seen.get(key, (first, last, table))
        self.seen[key] = min(first, old_first), max(last, old_last), table

    def clock(self) -> Clock:
        """Return a clock that shows every timestamp as it was written.

        The offset may change by up to an hour, as it does for summer time. Raise InputError if it
        changes by more, or if two offsets are in use at the same time.
        """
        changes: list[tuple[int, int]] = []
        until, previous_table = 0, ""
        for (_, offset), (first, last, table) in sorted(self.seen.items(), key=lambda x: x[1]):
            if not changes or offset != changes[-1][1]:
                if changes and (first <= until or abs(offset - changes[-1][1]) > HOUR):
                    raise InputError(
                        f"{previous_table} is in {offset_name(changes[-1][1])} and {table} in "
                        f"{offset_name(offset)}; name the exchange's zone with --tz"
                    )
                changes.append((first, offset))
                until = last
            until, previous_table = max(until, last), table
        if len(changes) < 2:
            return Clock(offset_name(changes[0][1] if changes else 0))
        names = dict.fromkeys(offset_name(offset) for _, offset in changes)
        return Clock(" and ".join(names), tuple(changes))
