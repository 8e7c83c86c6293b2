"""Find the first bars of each instrument, for which --sql had fewer earlier bars than it reads."""

import math
from typing import NamedTuple

import numpy as np

from barstore.formatting import counted
from barstore.pipeline.bars.sorted_bars import SortedBars
from barstore.pipeline.sources.sql.reach import Chain, Reach, Step
from barstore.store.base.units import DAY, Ints

UNKNOWN_REACH = "how far cannot be read from the query, as with a self-join"


class WarmUp(NamedTuple):
    """The bars that only serve as history for the query."""

    stops: Ints  # for each instrument, its first bar with all the history that the query reads
    reach: str  # how far the query looks back, in words
    rows: int  # the part of that reach that the query gives in bars

    @classmethod
    def of(cls, bars: SortedBars, reach: Reach) -> "WarmUp":
        """Apply a query's reach to its result. `bars` must have the sources' own times."""
        stops, longest, most = bars.first, Chain(), (-1, 0.0)
        for chain in sorted(reach.chains):
            rows = bars.first
            for step in chain:
                rows = first_with_history(bars, rows, step)
            size = int((rows - bars.first).sum()), sum(min(s.rows, s.span) for s in chain)
            if size > most:
                longest, most = chain, size
            stops = np.maximum(stops, rows)
        rows_in_all = int(sum(step.rows for step in longest if step.rows < math.inf))
        parts = [counted(rows_in_all, "bar")] * bool(rows_in_all)
        parts += [str(step) for step in longest if step.rows == math.inf]
        return cls(stops, str(Step()) if Step() in longest else " and ".join(parts), rows_in_all)


def first_with_history(bars: SortedBars, rows: Ints, step: Step) -> Ints:
    """Return each instrument's first bar from which `step` reaches no bar before `rows`."""
    found = np.minimum(rows + min(step.rows, bars.counts.max()), bars.stops).astype(np.int64)
    times, clock = bars.times(np.minimum(rows, bars.stops - 1)), bars.days.clock
    if step.span < math.inf:
        found = np.minimum(found, bars.first_from(times + int(step.span)))
    if step.same_day:
        local = clock.local(times)
        next_day = bars.first_from(clock.times((local // DAY + 1) * DAY - 1) + 1)
        # The first day counts as whole if the market opens on it as early as on the next day.
        later = clock.local(bars.times(np.minimum(next_day, bars.stops - 1))) % DAY
        opening = np.sort(later)[len(later) // 2]
        is_whole = (rows == bars.first) & (np.min(local % DAY) <= opening)
        found = np.minimum(found, np.where(is_whole, rows, next_day))
    return np.maximum(found, rows)
