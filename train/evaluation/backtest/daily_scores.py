"""Give each trading day of the bars the scores that trade at the next day's open."""

import datetime as dt
from collections.abc import Iterator

import numpy as np

from barstore.errors import InputError
from barstore.formatting import counted
from barstore.store.base.sorted_arrays import group_order, offsets_of
from barstore.store.base.units import DAY, Floats, Ints
from barstore.store.time.clock import clock_text, day_text, time_of_day
from barstore.store.time.trading_days import DayRule
from barstore.train.evaluation.score_table import ScoreBlock, ScoreTable


class DailyScores:
    """Reads a table of scores a day at a time, as arrays in the order of `names`.

    `at` picks each instrument's last score up to that time. `span` has the first and the last day
    to use. `warnings` is complete once an iteration has ended.
    """

    def __init__(
        self,
        table: ScoreTable,
        names: list[str],
        at: dt.time | None,
        rule: DayRule,
        span: tuple[float, float],
    ) -> None:
        self._table, self._width, self._at, self._rule = table, len(names), at, rule
        positions = {name: n for n, name in enumerate(names)}
        self._positions = np.array([positions[name] for name in table.instruments])
        self.first_day = int(max(table.first_time // DAY, span[0]))
        self.last_day = int(min(table.last_time // DAY, span[1]))
        self.warnings: list[str] = []

    def on(self, calendar: Ints) -> Iterator[Floats | None]:
        """Yield the scores of each trading day but the last, or None if it has none.

        A day without scores takes those of the latest date before the next trading day, such as a
        month's end that falls on a Sunday.
        """
        dates, unused = self._dates(), list[int]()
        upcoming = next(dates, None)
        for day, following in zip(calendar.tolist(), calendar[1:].tolist(), strict=False):
            chosen = None
            while upcoming and upcoming[0] < following:
                if upcoming[0] < day or (chosen and chosen[0] == day):
                    unused.append(upcoming[0])
                else:
                    unused += chosen[:1] if chosen else ()
                    chosen = upcoming
                upcoming = next(dates, None)
            yield chosen[1] if chosen else None
        rest = [date for date, _ in filter(None, [upcoming])] + [date for date, _ in dates]
        if unused := sorted(unused + [date for date in rest if date != calendar[-1]]):
            self.warnings.append(
                f"the scores of {counted(len(unused), 'date')} were not used, the first on "
                f"{day_text(unused[0])}, because the bars have no such trading day"
            )

    def _dates(self) -> Iterator[tuple[int, Floats]]:
        """Yield each date of the scores in order, with its scores."""
        table, duplicates = self._table, 0
        blocks = table.blocks(by_day=True)
        if table.has_times:
            days = range(table.first_time // DAY, table.last_time // DAY + 1)
            blocks = (table.between(day * DAY, (day + 1) * DAY, by_day=False) for day in days)
        for block in blocks:
            if not len(block.ids):
                continue
            duplicates += block.duplicates
            for day, chosen in self._rows_by_day(block):
                if self.first_day <= day <= self.last_day:
                    scores = np.full(self._width, np.nan)
                    scores[self._positions[block.ids[chosen]]] = block.values[chosen]
                    yield day, scores
        if duplicates:
            self.warnings.append(table.duplicates_text(duplicates))

    def _rows_by_day(self, block: ScoreBlock) -> Iterator[tuple[int, Ints]]:
        """Yield the days of a block, each with the rows that hold one score of an instrument."""
        order, days = group_order(block.positions), (block.times // DAY).tolist()
        if not self._table.has_times:
            cuts = offsets_of(np.bincount(block.positions))[1:-1]
            yield from zip(days, np.split(order, cuts), strict=True)
            return
        name, is_night = self._table.name, self._rule.is_night(block.stamps)
        if self._at is not None:
            latest = np.array([days[0] * DAY + time_of_day(self._at)])
            is_wanted = (block.stamps <= latest) & (~is_night | self._rule.is_night(latest))
            order = order[is_wanted[order]]
        if is_night[order].any():
            raise InputError(
                f"{name} has scores of a night session, and a backtest takes one a day; pick one "
                "of the day session, as with --at 15:00, or date each with its trading day alone"
            )
        ids, lasts, counts = np.unique(
            block.ids[order[::-1]], return_index=True, return_counts=True
        )
        if self._at is None and counts.max() > 1:
            raise InputError(
                f"{name} has {counts.max():,} scores of "
                f"{self._table.instruments[ids[counts.argmax()]]} on {day_text(days[0])}, and a "
                f"backtest takes one a day; pick it with --at {clock_text(block.times[-1] % DAY)}"
            )
        yield days[0], order[::-1][lasts]
