"""Number the bars and days of a block, continuing from the blocks before it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from barstore.kernels import kernels
from barstore.pipeline.features.expressions.graph import SpanUnit
from barstore.store.base.sorted_arrays import group_order, group_starts
from barstore.store.base.units import Floats, Ints

NEVER = np.iinfo(np.int64).min
COUNTERS = ("bars", "days", "today", "last_day", "last_time")
"""For each instrument: its bars, its days, its bars of its last day, that day, its last time."""


class SpanRuns(NamedTuple):
    """The runs of one unit of span, as `kernels/series.py` describes them."""

    table: Ints
    day_rows: Ints


def new_counters(instruments: int) -> Ints:
    """Return the `COUNTERS` of instruments that have had no bar."""
    return np.tile(np.array([0, 0, 0, NEVER, NEVER]), (instruments, 1))


def number_block(owner: Ints, times: Ints, days: Ints, counters: Ints) -> dict[SpanUnit, SpanRuns]:
    """Return the block's runs in each unit, and advance the counters past it."""
    opens = np.append(True, (owner[1:] != owner[:-1]) | (days[1:] != days[:-1]))
    day_rows = np.append(np.flatnonzero(opens), len(owner))
    day_owner, day_bars = owner[day_rows[:-1]], np.diff(day_rows)
    first_day = group_starts(day_owner)
    day_stops = np.append(first_day[1:], len(day_owner))
    first, stops, instrument = day_rows[first_day], day_rows[day_stops], day_owner[first_day]

    bars_before, days_before, today, last_day, _ = counters[instrument].T
    continues = last_day == days[first]
    first_of_today = np.zeros(len(day_owner), np.int64)
    first_of_today[first_day] = today * continues
    day_number = days_before - continues
    counters[instrument] = np.column_stack(
        [
            bars_before + stops - first,
            day_number + day_stops - first_day,
            (first_of_today + day_bars)[day_stops - 1],
            days[stops - 1],
            times[stops - 1],
        ]
    )
    tables: dict[SpanUnit, list[Ints]] = {
        "bars": [instrument, first, stops - first, bars_before],
        "days": [instrument, first_day, day_stops - first_day, day_number],
        "today": [day_owner, day_rows[:-1], day_bars, first_of_today],
    }
    return {
        unit: SpanRuns(np.column_stack(table), day_rows if unit == "days" else day_rows[:0])
        for unit, table in tables.items()
    }


@dataclass(frozen=True)
class CrossSections:
    """Cross-section i is the rows `order[offsets[i] : offsets[i + 1]]`, in instrument order."""

    order: Ints
    offsets: Ints

    @classmethod
    def of_times(cls, times: Ints) -> "CrossSections":
        """Return one cross-section for each time."""
        merged, rows = np.empty((3, len(times)), np.int64), np.array([len(times)])
        kernels.merge(np.ascontiguousarray(times, np.int64)[:, None], 0 * rows, rows, merged)
        return cls(merged[1].copy(), np.append(group_starts(merged[0]), len(times)))

    def within(self, groups: Floats) -> "CrossSections":
        """Divide each cross-section by group. Rows without a group come after the last one."""
        groups = groups[self.order]
        known = ~np.isnan(groups)
        codes = np.where(known, groups.clip(0, 0xFFFE), 0xFFFF).astype(np.int64)
        if ((codes != groups) & known).any():  # small whole numbers need no sorting to be codes
            codes = np.unique(groups, return_inverse=True)[1]
        by_group = group_order(codes)
        kept = by_group[: known.sum()]
        section = np.repeat(np.arange(len(self.offsets) - 1), np.diff(self.offsets))
        starts = group_starts(codes[kept] * len(self.offsets) + section[kept])
        return CrossSections(self.order[by_group], np.append(starts, len(kept)))
