"""Find what differs between a store and its sources, and describe it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from barstore.formatting import counted, listed
from barstore.pipeline.append.match_stored import UnknownBars
from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.builder.plan import BuildPlan
from barstore.pipeline.output.side_digests import SideRows
from barstore.pipeline.output.write_hashes import instrument_ids
from barstore.pipeline.sources.side_tables.label_table import LabelTable
from barstore.pipeline.sources.side_tables.universe import Universe
from barstore.pipeline.sources.side_tables.values import clock_of
from barstore.store.base.units import DAY, Ints
from barstore.store.reader import Store
from barstore.store.tail import Tail, local_days
from barstore.store.time.clock import Clock, day_text

_EXAMPLES = 5
_ENTRIES_AT_ONCE = 1 << 20
_Pairs = dict[str, tuple[float, float]]  # each column's old and new value


@dataclass
class Change:
    """How the bars or one table differ from what a store has read."""

    what: str  # "bars", "removed bars", "labels", "universe" or "join"
    source: str = ""  # the table's name, for messages
    count: int = 0  # of bars or labels; 0 for other tables
    instruments: set[str] = field(default_factory=set)
    days: set[int] = field(default_factory=set)
    examples: list[dict[str, Any]] = field(default_factory=list)
    restated: list[str] = field(default_factory=list)  # instruments with another --adjust factor
    lacking: set[int] = field(default_factory=set)  # days that the table no longer covers

    def __bool__(self) -> bool:
        return bool(self.days)

    def add_example(self, instrument: str, time: str, values: _Pairs) -> None:
        """Record the old and the new values of one bar or label."""
        old, new = (
            {name: None if np.isnan(pair[n]) else float(pair[n]) for name, pair in values.items()}
            for n in (0, 1)
        )
        self.examples.append({"instrument": instrument, "time": time, "old": old, "new": new})

    def to_json(self) -> dict[str, Any]:
        """Return the entry of `changes` in a report."""
        return {
            "what": self.what,
            "count": self.count or None,
            "instruments": sorted(self.instruments),
            "days": list(map(day_text, sorted(self.days))),
            "examples": self.examples,
            "restated": self.restated,
            "text": str(self),
        }

    def __str__(self) -> str:
        bars = counted(self.count, "bar")
        return {
            "bars": f"{bars} changed or came late",
            "removed bars": f"the sources no longer have {bars}",
            "labels": f"{self.source} changed {counted(self.count, 'stored label')}",
        }.get(self.what, f"{self.source} was revised") + self.details()

    def details(self) -> str:
        """Return the end of a sentence that names the instruments and days, and then examples."""
        days = list(map(day_text, sorted(self.days)))
        text = f" for {listed(sorted(self.instruments), 5)}" if self.instruments else ""
        if days[3:]:
            text += f" on {len(days):,} days from {days[0]} to {days[-1]}"
        elif days != [day_text(0)]:  # the day of a table without dates
            text += f" on {listed(days)}"
        if self.restated:
            text += f". The factors of {listed(self.restated, 5)} were restated"
        for each in self.examples[:2]:
            values = (
                f"{n} {_text(old)} to {_text(each['new'][n])}" for n, old in each["old"].items()
            )
            text += f". {each['instrument']} at {each['time']} went from {listed(values, 6)}"
        return text


def _text(value: float | None) -> str:
    return "missing" if value is None else f"{value:.10g}"


def changed_bars(store: Store, tail: Tail, market: MarketData, unknown: UnknownBars) -> Change:
    """Describe the `unknown` bars of a scanned market, with the old values that the store has."""
    bars, spec = market.bars, market.settings.market
    owners = np.flatnonzero(unknown.last >= 0)
    names, numbers = [bars.instruments[n] for n in owners], unknown.last[owners]
    change = Change("bars", "", unknown.count, set(names), unknown.days)
    if not change or spec.resample:  # the store has only merged bars
        return change
    rows, columns = bars.take(numbers), market.columns.values
    times = rows.times() + tail.state.step * (spec.stamp == "start")
    old = _in_tail(tail, instrument_ids(tail.state.instruments, names), times, columns)
    new = rows.columns(range(len(columns))).T
    for n, name in enumerate(names):
        before = old.get(n)
        if before is None and len(change.examples) < _EXAMPLES and n < 10 * _EXAMPLES:
            before = _in_windows(store, market, int(owners[n]), int(numbers[n]), unknown)
        pairs = {
            column: (before[column], value)
            for column, value in zip(columns, new[n].tolist(), strict=True)
            if before and column in before and not np.array_equal(before[column], value, True)
        }
        if (factor := market.columns.factor) is not None and columns[factor] in pairs:
            change.restated.append(name)
        if pairs and len(change.examples) < _EXAMPLES:
            change.add_example(name, market.describe_bar(numbers[n])[1], pairs)
    return change


def _in_tail(
    tail: Tail, ids: Ints, times: Ints, columns: Iterable[str]
) -> dict[int, dict[str, float]]:
    """Return the values of those bars that the tail has, by their position in `ids`."""
    position, found = np.full(len(tail.state.instruments) + 1, -1), {}
    position[ids] = np.arange(len(ids))
    for rows in tail.rows():
        at = position[rows.instrument]
        values = dict(zip(tail.state.values, rows.values, strict=True))
        for row in np.flatnonzero((at >= 0) & (rows.time == times[at])):
            found[int(at[row])] = {name: values[name][row] for name in columns if name in values}
    return found


def _in_windows(
    store: Store, market: MarketData, owner: int, bar: int, unknown: UnknownBars
) -> dict[str, float] | None:
    """Return the features of a bar that differ in the next stored window, to six digits.

    Rows have no times, so the bar is found by counting back from the window's decision. That needs
    the same bars in between as before.
    """
    settings, bars, entries, stats = store.settings, market.bars, store.entries, store.stats
    [number] = instrument_ids(store.instruments, [bars.instruments[owner]])
    if settings.has_feature_rows or market.settings.market.may_change_day or unknown.uneven[owner]:
        return None
    later = bars.take(np.arange(bar, min(bar + store.lookback, bars.stops[owner])))
    times = market.columns.clock.local(later.times())
    first, stop = entries.date.searchsorted([times[0] // DAY, times[-1] // DAY + 1])
    own = first + np.flatnonzero(entries.instrument[first:stop] == number)
    decided = entries.time[own].view(np.int64)
    if not len(own := own[decided >= times[0]]) or entries.time[own[0]].astype(int) not in times:
        return None
    back = int(np.argmax(times == entries.time[own[0]].astype(int)))
    if (np.diff(times[: back + 1] // DAY) > 0).any():  # a day in between may not have been read
        return None
    row, found = store.windows(own[:1])[0, -1 - back].astype(float), {}
    for n, name in enumerate(store.features):
        new = later.column(market.columns.values.index(name))[0]
        value = old = row[n] * stats.std[n] + stats.mean[n]
        if name in (settings.log1p or ()):
            new, value = np.sign(new) * np.log1p(abs(new)), np.sign(old) * np.expm1(abs(old))
        is_clipped = stats.clip is not None and abs(row[n]) >= np.float32(stats.clip[n])
        if abs(new - old) > 1e-6 * (1 + abs(row[n])) * stats.std[n] and not is_clipped:
            found[name] = float(f"{value:.6g}")
    return found


def side_rows_of(plan: BuildPlan, store: Store, scratch: Path) -> SideRows:
    """Read the plan's universe and side tables, on the store's clock."""
    clock = clock_of(store) or Clock(None)
    return SideRows(scratch, plan.settings, clock, plan.universe, plan.feature_plan)


def revised_tables(store: Store, tail: Tail, side_rows: SideRows) -> Iterator[Change]:
    """Compare --universe and --join with the store's digests. Older stores have none.

    A table may leave out its earliest days. Then only the later ones are compared, and the sums by
    instrument say nothing.
    """
    if not (recorded := tail.side_digests):
        return
    calendar, until = local_days(store).calendar, max(each.until for each in recorded.values())
    for key, now in side_rows.digests_until(until, calendar).items():
        if (old := recorded.get(key)) is None:
            continue
        table = side_rows.tables[key]
        name = f"--universe {table.path.name}" if isinstance(table, Universe) else table.name
        days, first = (
            set(map(int, _differing(old.days, now.days))),
            min(map(int, now.days), default=until),
        )
        change = Change(key.split()[0], name, days={day for day in days if day >= first})
        if days == change.days:
            change.instruments = _differing(old.instruments, now.instruments)
            if change.instruments.isdisjoint(["", *tail.state.instruments]):
                continue  # such as the earlier rows of a new listing
            change.instruments -= {""}
        change.lacking = days - change.days
        yield change


def _differing(old: dict[str, int], new: dict[str, int]) -> set[str]:
    return {key for key, _ in old.items() ^ new.items()}


def revised_labels(store: Store, table: LabelTable, *, whole: bool) -> tuple[Change, set[int]]:
    """Return the stored labels that a table changes, and the days on which any label differs.

    If the table is to be the `whole` of the labels, a window without a row loses its label.
    """
    change, ids = Change("labels", table.source), table.ids(store.instruments)
    differing = set[int]()
    store.check_entries()
    for first in range(0, len(store), _ENTRIES_AT_ONCE):
        entries = store.entries[first : first + _ENTRIES_AT_ONCE]
        old, dates = entries.labels["label"], entries.date.astype(np.int64)
        times = dates * DAY if table.daily else entries.time.view(np.int64)
        new = table.values_at(times, ids[entries.instrument], np.nan if whole else old)
        differs = (new != old) & ~(np.isnan(new) & np.isnan(old))
        differing.update(np.unique(dates[differs]).tolist())
        rows = np.flatnonzero(differs & ~np.isnan(old))
        change.count += len(rows)
        change.days.update(np.unique(dates[rows]).tolist())
        change.instruments.update(store.instruments[n] for n in np.unique(entries.instrument[rows]))
        for row in rows[: _EXAMPLES - len(change.examples)]:
            name = store.instruments[entries.instrument[row]]
            time = str(entries.time[row].astype("M8[s]")).replace("T", " ")
            change.add_example(name, time, {"label": (old[row], new[row])})
    change.lacking = {day for day in change.days if day < table.span[0] // DAY}
    return change, differing
