"""A clock made from the offsets that timestamps were written with."""

from dataclasses import dataclass, field

import numpy as np

from barstore.errors import InputError
from barstore.store.base.sorted_arrays import group_starts
from barstore.store.base.units import DAY, SECOND, Ints
from barstore.store.time.clock import Clock, offset_name

_MOST_CHANGE = 3_600 * SECOND


@dataclass
class Offsets:
    """For each day in UTC and each offset: the first and last time seen, and a table."""

    seen: dict[tuple[int, int], tuple[int, int, str]] = field(default_factory=dict)

    def add(self, times: Ints, offsets: Ints, table: str) -> None:
        for offset in set(offsets[group_starts(offsets)].tolist()):
            own = np.sort(times[offsets == offset])
            starts = group_starts(own // DAY)
            ends = np.append(starts[1:], len(own)) - 1
            for first, last in zip(own[starts].tolist(), own[ends].tolist(), strict=True):
                self._widen((first // DAY, offset), first, last, table)

    def update(self, other: "Offsets") -> None:
        for key, span in other.seen.items():
            self._widen(key, *span)

    def _widen(self, key: tuple[int, int], first: int, last: int, table: str) -> None:
        old = self.seen.get(key, (first, last, table))
        self.seen[key] = min(first, old[0]), max(last, old[1]), old[2]

    def clock(self) -> Clock:
        """Offsets may follow one another, as summer time does, but never mingle."""
        changes: list[tuple[int, int]] = []
        until, before = 0, ""
        for (_, offset), (first, last, table) in sorted(self.seen.items(), key=lambda own: own[1]):
            if not changes or offset != changes[-1][1]:
                if changes and (first <= until or abs(offset - changes[-1][1]) > _MOST_CHANGE):
                    raise InputError(
                        f"{before} is in {offset_name(changes[-1][1])} and {table} in "
                        f"{offset_name(offset)}; name the exchange's zone with --tz"
                    )
                changes.append((first, offset))
                until = last
            until, before = max(until, last), table
        if len(changes) < 2:
            return Clock(offset_name(changes[0][1] if changes else 0))
        offsets = dict.fromkeys(offset_name(offset) for _, offset in changes)
        return Clock(" and ".join(offsets), tuple(changes))
