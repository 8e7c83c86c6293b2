"""Look up the values of side tables as they were known at each bar."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from barstore.errors import InputError
from barstore.formatting import counted, listed
from barstore.store.base.sorted_arrays import group_starts
from barstore.store.base.units import DAY, HOUR, Floats, Ints
from barstore.store.page_cache import unmap_pages
from barstore.store.time.clock import Clock, day_text
from barstore.store.time.trading_days import DayRule
from barstore.store.value_table import unmatched_names

_MAX_MAPPED_BYTES = 8 << 20  # of a table, that may stay in this process's memory


@dataclass(frozen=True, kw_only=True, eq=False)
class JoinedTable:
    """The rows of one side table, sorted by instrument and time, in mapped files.

    Each row holds every column's latest value that is not missing, so one search serves them all.
    """

    name: str  # with the flag, for messages
    columns: tuple[str, ...]
    groups: dict[str, list[str]]  # for each text column, the text of each code, sorted
    instruments: dict[str, int] | None  # from name to id; None if a row is for all instruments
    known: str  # when a row is known: "always", "next day", "at" a time of its date, or "time"
    times: Ints  # sorted and distinct; bar times, but midnights for "next day"
    local: Ints  # each of the times as a local time
    keys: Ints  # for each row, instrument id * len(times) + position in `times`
    rows: NDArray[np.void]  # `value`, and `since`: the position in `times` of each value's own row


@dataclass(frozen=True, eq=False)
class JoinedTables:
    """Several side tables, whose columns have different names."""

    tables: list[JoinedTable]
    clock: Clock  # of the bars
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def numeric(self) -> tuple[str, ...]:
        """The names of the columns of numbers."""
        return tuple(name for t in self.tables for name in t.columns if name not in t.groups)

    @property
    def text(self) -> tuple[str, ...]:
        """The names of the columns of text."""
        return tuple(name for table in self.tables for name in table.groups)

    def lookup(
        self,
        instruments: Sequence[str],
        calendar: Ints,
        max_age: int | None = None,
        *,
        strict: bool = True,
        rule: DayRule | None = None,
    ) -> "JoinLookup":
        """Prepare to look up values for these instruments. `calendar` has the trading days.

        With `strict`, raise if a table has none of the instruments.
        """
        ids, warnings = [], list[str]()
        for table in self.tables:
            known = table.instruments
            ids.append(np.array([0 if known is None else known.get(n, -1) for n in instruments]))
            if strict and known is not None and not (ids[-1] >= 0).any():
                raise InputError(
                    f"{table.name} matches no instrument: it has {listed(map(repr, known), 3)}, "
                    f"and the bars have {listed(map(repr, instruments), 3)}; spell them alike, or "
                    "remove that column if the rows are for all instruments"
                )
            warnings += filter(None, [unmatched_names(table.name, known or (), instruments)])
        rule = rule or DayRule()
        return JoinLookup(self, list(instruments), ids, calendar, max_age, rule, warnings)


class _TableCoverage(NamedTuple):
    covered: int = 0  # rows with a value in any column
    oldest: tuple[int, int, int] = (-1, 0, 0)  # a value's age, -instrument and -day; the largest


@dataclass(frozen=True)
class Coverage:
    """How many of some bars have a value from each table. Two of these can be added."""

    rows: int
    tables: tuple[_TableCoverage, ...]
    missing: Ints  # for each column of each table in turn, the rows without a value

    def __add__(self, other: "Coverage") -> "Coverage":
        pairs = zip(self.tables, other.tables, strict=True)
        tables = (_TableCoverage(a.covered + b.covered, max(a.oldest, b.oldest)) for a, b in pairs)
        return Coverage(self.rows + other.rows, tuple(tables), self.missing + other.missing)


class _Found(NamedTuple):
    """One table's rows for groups of consecutive bars that all get the same values."""

    starts: Ints  # the first bar of each group
    counts: Ints
    values: Floats  # (groups, columns)
    ages: Ints | None  # (groups, columns), in trading days


@dataclass(frozen=True, eq=False)
class JoinLookup:
    """Side tables, matched with a list of instruments.

    The methods take, for each bar, its position in that list, its local time and its trading day.
    `times` are the bars' own times, which matter only in the hour that repeats in autumn.
    """

    joined: JoinedTables
    instruments: list[str]
    ids: list[Ints]  # for each table, its id of each instrument, or -1
    calendar: Ints
    max_age: int | None
    rule: DayRule
    warnings: list[str]  # of tables that seem to spell the instruments differently

    def values(
        self,
        names: Sequence[str],
        instrument: Ints,
        local: Ints,
        day: Ints,
        times: Ints | None = None,
    ) -> Floats:
        """Return each column's latest known value as (columns, bars), and NaN where it has none.

        A text column gives its group codes.
        """
        result = np.full((len(names), len(local)), np.nan)
        for number, table in enumerate(self.joined.tables):
            wanted = {n: table.columns.index(x) for n, x in enumerate(names) if x in table.columns}
            if wanted and len(local):
                found = self._find(number, list(wanted.values()), (instrument, local, day, times))
                for row, values in zip(wanted, found.values.T, strict=True):
                    result[row] = np.repeat(values, found.counts)
        return result

    def coverage(
        self, instrument: Ints, local: Ints, day: Ints, times: Ints | None = None
    ) -> Coverage:
        """Count the bars that get a value, and find the oldest value that one gets."""
        tables, missing = [], []
        for number, table in enumerate(self.joined.tables):
            columns = list(range(len(table.columns)))
            found = self._find(number, columns, (instrument, local, day, times), with_ages=True)
            has_value = ~np.isnan(found.values)
            tables.append(_TableCoverage(int(found.counts[has_value.any(1)].sum())))
            missing += [int(found.counts[~column].sum()) for column in has_value.T]
            if found.ages is not None and has_value.any():
                ages = np.where(has_value, found.ages, -1).max(1)
                bars = found.starts[ages == ages.max()]
                bar = bars[np.lexsort((day[bars], instrument[bars]))[0]]
                oldest = int(ages.max()), -int(instrument[bar]), -int(day[bar])
                tables[-1] = tables[-1]._replace(oldest=oldest)
        return Coverage(len(local), tuple(tables), np.array(missing, np.int64))

    def describe(self, coverage: Coverage, noun: str = "bar") -> list[str]:
        """Return a sentence on each table, for a summary."""
        sentences = []
        for table, ids, found in zip(self.joined.tables, self.ids, coverage.tables, strict=True):
            share = found.covered * 1000 // max(coverage.rows, 1) / 10  # never rounded up to 100%
            text = f"{table.name} gives {listed(table.columns, 8)} to {share:g}% of "
            text += counted(coverage.rows, noun)
            if len(absent := np.flatnonzero(ids < 0)):
                text += f"; it lacks {listed((self.instruments[n] for n in absent), 3)}"
            age, instrument, day = found.oldest
            if age >= 0:
                text += f"; the oldest value used is {counted(age, 'trading day')} old"
                text += f" ({self.instruments[-instrument]} on {day_text(-day)})"
            sentences.append(text)
        return sentences

    def _find(
        self, number: int, columns: list[int], bars: tuple[Any, ...], with_ages: bool = False
    ) -> _Found:
        table, (instrument, local, day, times) = self.joined.tables[number], bars
        ids, count = self.ids[number][instrument].astype(np.int64), len(table.times)
        if table.known == "always":
            last = np.zeros_like(ids)
        elif table.known == "next day":
            # Friday's night session is of Monday, but it cannot know a row that is dated Saturday.
            last = np.minimum(day - 1, (local - 12 * HOUR) // DAY)
        else:
            times = self.joined.clock.times(local) if times is None else times
            last = table.times.searchsorted(times, "right") - 1
        changes = np.zeros(len(ids), np.bool_)
        for key in (instrument, last, day):
            changes[group_starts(key)] = True
        starts = np.flatnonzero(changes)
        ids, last, day = ids[starts], last[starts], day[starts]
        if table.known == "next day":
            last = table.times.searchsorted(last * DAY, "right") - 1
        at = table.keys.searchsorted(ids * count + last, "right") - 1
        values = table.rows["value"][at[:, None], columns]
        values[(at < 0) | (ids < 0) | (table.keys[at] < ids * count)] = np.nan
        ages = None
        if table.known != "always" and (with_ages or self.max_age is not None):
            since = table.local[table.rows["since"][at[:, None], columns]]
            ages = self._ages(since, day[:, None], by_date=table.known != "time")
            if self.max_age is not None:
                values[ages > self.max_age] = np.nan
        if table.rows.nbytes > _MAX_MAPPED_BYTES and isinstance(table.rows.base, np.memmap):
            unmap_pages(table.keys, table.rows)
        return _Found(starts, np.diff(starts, append=len(local)), values, ages)

    def _ages(self, since: Ints, day: Ints, *, by_date: bool) -> Ints:
        if by_date:
            return _age_in_days(self.calendar, since // DAY, day)
        nights = self.rule.is_night(since)  # each is of the first trading day from its period on
        return _age_in_days(self.calendar, self.rule.periods(since) - nights, day) - nights


def _age_in_days(calendar: Ints, value_day: Ints, day: Ints) -> Ints:
    """Count the trading days after `value_day`, up to `day`. Before `calendar`, weekdays count."""
    ages = calendar.searchsorted(day, "right") - calendar.searchsorted(value_day, "right")
    unknown = np.minimum(value_day + 1, calendar[0]).astype("M8[D]")
    return np.asarray(ages + np.busday_count(unknown, calendar[:1].astype("M8[D]")[0]))
