"""Scan the sources once, into sorted bars."""

from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, Self

import numpy as np

from barstore.errors import InputError, NoWindowError
from barstore.formatting import counted, listed
from barstore.pipeline.bars.exchange_calendar import Schedule
from barstore.pipeline.bars.feature_rows import FeatureRows
from barstore.pipeline.bars.sorted_bars import SortedBars
from barstore.pipeline.bars.spill.sorter import BarSorter
from barstore.pipeline.bars.spill.writer import Spilled, SpillWriter
from barstore.pipeline.execution.workspace import Workspace
from barstore.pipeline.settings.build_options import BuildSettings, MarketSpec, WindowSpec
from barstore.pipeline.sources.parsing.night_dates import NightDates
from barstore.pipeline.sources.parsing.utc_offsets import UtcOffsets
from barstore.pipeline.sources.scan.bad_values import BadValues
from barstore.pipeline.sources.scan.batches import RowFilter, ScanCounts
from barstore.pipeline.sources.scan.column_map import ColumnPositions, Columns
from barstore.pipeline.sources.scan.scanner import Scanner, ScanTask, plan_scan_tasks
from barstore.pipeline.sources.table import Table
from barstore.store.base.units import DAY, Floats, Ints
from barstore.store.splits import Splitter
from barstore.store.tail import BarInterval
from barstore.store.time.clock import AS_WRITTEN, day_number
from barstore.store.time.trading_days import DayRule

DROP_REASONS = "placeholders", "equal_duplicates", "overruled_duplicates", "outside_hours", "merged"
_MAX_TASK_ROWS = 1 << 19  # the most rows in one scan task


@dataclass(frozen=True, kw_only=True, eq=False)
class MarketData:
    """The sorted bars, and everything that was counted or detected while reading them."""

    settings: BuildSettings  # with the detected values filled in
    columns: Columns
    bars: SortedBars
    interval: BarInterval  # of the bars as the sources have them
    missing: Ints  # missing values in each column, duplicates included
    drop_counts: Counter[str]  # selected rows that did not become bars, by reason
    scan_counts: ScanCounts
    bad_values: BadValues
    night_dates: NightDates
    read_from: int | None  # a calendar day before which most instruments' bars were not read
    schedule: Schedule | None = None
    last_read: dict[str, int] = field(default_factory=dict)  # as `write_hashes` returns it
    # For each instrument, the end and the source bars of its unfinished --resample span.
    open_spans: dict[str, tuple[int, Floats]] = field(default_factory=dict)
    time_record: dict[str, Any] | None = None  # the report's `market_time`
    all_instruments: "MarketData | None" = None  # with --instruments, the times of every bar
    rows: FeatureRows | None = None  # if windows are not made of the bars' own columns
    missing_features: Counter[str] = field(default_factory=Counter)  # values, with `rows`

    @property
    def whole(self) -> "MarketData":
        """The market of all instruments, which decides the trading days and the inferences."""
        return self.all_instruments or self

    def within(self, whole: "MarketData | None") -> Self:
        """Return these instruments as a part of `whole`, with its trading days."""
        if whole is None:
            return self
        codes = self.bars.day_codes | whole.bars.day_codes
        days = self.bars.days.rule.trading_days(codes, self.columns.clock)
        bars = replace(self.bars, day_codes=codes, days=days)
        return replace(self, bars=bars, all_instruments=whole)

    def differs_in_length(self, length: int) -> bool:
        """Return whether the bars are shorter than `length` microseconds, or never that close."""
        found = self.bars.bar_length()
        return bool(length and found) and (found < length or length not in self.bars.steps())

    def map(self, change: Callable[["MarketData"], "MarketData"]) -> "MarketData":
        """Apply a change of times both to these instruments and to the whole market."""
        whole = self.all_instruments and change(self.all_instruments)
        return change(self).within(whole)

    @property
    def window(self) -> WindowSpec:
        """The settings of windows and labels."""
        return self.settings.window

    @property
    def window_bars(self) -> SortedBars:
        """The bars that windows are made of."""
        return self.rows or self.bars

    @property
    def last_day_begins(self) -> int:
        """The time that separates the bars of the last trading day from earlier ones."""
        return self.bars.days.begins(int(self.bars.calendar[-1]))

    @cached_property
    def bars_per_day(self) -> int:
        """The mean number of bars on a trading day, of the instrument that has the most."""
        bars, day_ends = self.bars, self.bars.days.deadlines()[:, 0]
        first, last = (day_ends.searchsorted(bars.times(at)) for at in (bars.first, bars.stops - 1))
        return int(np.ceil(bars.counts / (last + 1 - first)).max())

    def release_before(self, instrument: int | None) -> None:
        """Free the storage of all earlier instruments, or with None of all instruments."""
        for bars in filter(None, (self.bars, self.rows)):
            bars.release_before(instrument)

    def with_spec(self, spec: MarketSpec) -> Self:
        """Return the market with these settings of market time."""
        return replace(self, settings=replace(self.settings, market=spec))

    def with_features(self, features: tuple[str, ...]) -> Self:
        """Return the market with only these of its features."""
        log1p = tuple(name for name in self.window.log1p or () if name in features)
        window = replace(self.window, features=features or None, log1p=log1p)
        return replace(self, settings=replace(self.settings, window=window))

    def splitter(self) -> Splitter:
        """Return what assigns windows to the train, valid and test splits."""
        split = self.settings.split
        return Splitter.of(split.boundaries, split.embargo, self.bars.days)

    def describe_bar(self, bar: int) -> tuple[str, str]:
        """Return a bar's instrument and local time, as text for a message."""
        instrument = self.bars.instruments[self.bars.first.searchsorted(bar, "right") - 1]
        return instrument, self.columns.clock.text(int(self.bars.times(np.array([bar]))[0]))

    def rows_of(self, table: Table) -> int:
        """Return a table's row count, which is 0 for a text file that --instruments skipped."""
        return table.rows if table.counted else self.scan_counts.rows[table]

    def row_counts(self) -> dict[str, int]:
        """Account for every row of the sources: as a bar, or by the reason for dropping it."""
        total = sum(self.rows_of(mapped.table) for mapped in self.columns.tables)
        known = {reason: self.drop_counts[reason] for reason in DROP_REASONS}
        known["bars"] = int(self.bars.counts.sum())
        return {"total": total, "not_selected": total - sum(known.values()), **known}


def only_columns(columns: Columns, names: tuple[str, ...]) -> Columns:
    """Return a column map that reads only those of its value columns, and adjusts no price."""
    kept = [n for n, name in enumerate(columns.values) if name in names]

    @cache
    def narrowed(positions: ColumnPositions) -> ColumnPositions:
        return replace(positions, values=tuple(positions.values[n] for n in kept))

    tables = [replace(mapped, layout=narrowed(mapped.layout)) for mapped in columns.tables]
    values = tuple(columns.values[n] for n in kept)
    return replace(columns, tables=tables, values=values, factor=None, prices=())


_ScanResult = tuple[Spilled, ScanCounts]


def _add_scan_result(total: _ScanResult, _: ScanTask, result: _ScanResult) -> None:
    total[0].update(result[0])
    total[1].update(result[1])


def read_market(
    workspace: Workspace,
    columns: Columns,
    settings: BuildSettings,
    rule: DayRule,
    until: int | None,
    offsets: UtcOffsets,
    hashed: bool,
    stage: str = "scan",
    wanted: frozenset[str] | None = None,
) -> MarketData:
    """Scan and sort the bars, up to --end and to the day of the local time `until`.

    With `hashed`, each bar keeps its hash. `offsets` are the UTC offsets of earlier bars.
    Only the `wanted` instruments are read, if any are given.

    With --start, Parquet sources are read only from two weeks before the first window, and older
    bars only for instruments that turn out to need them. --every N counts from each instrument's
    first bar, so it reads all of the past, and so does a build with feature rows.
    """
    read, window = settings.read, settings.window
    writer = SpillWriter(workspace, columns, has_nights=rule.has_nights, hashed=hashed)
    total = Spilled.of(columns), ScanCounts(offsets=offsets)
    rows_per_task = columns.total_rows // (4 * workspace.budget.threads)
    rows_per_task = min(_MAX_TASK_ROWS, max(rows_per_task, _MAX_TASK_ROWS // 4))

    def spill(task: ScanTask) -> _ScanResult:
        return writer.write(task, task.rows, scanner.batches(task, counts := ScanCounts())), counts

    def in_caller(task: ScanTask) -> bool:
        """A stream may be tied to the thread that made it, and a frame is not sent to Dask."""
        return task.one_pass or (task.in_memory and not workspace.is_local)

    def scan(stage: str, rows: RowFilter, earlier: SortedBars | None = None) -> MarketData:
        nonlocal total
        tasks, runs = plan_scan_tasks(columns.tables, rows, rows_per_task), len(total[0].runs)
        spilled, counts = total = workspace.fold(
            stage,
            spill,
            tasks,
            lambda task: task.rows,
            total,
            _add_scan_result,
            in_caller=in_caller,
        )
        timed = columns
        if columns.clock.zone == AS_WRITTEN:
            timed = replace(columns, clock=counts.offsets.clock())
        spilled.night_dates.need_moving(settings.market)  # raises a clearer error than the sort
        if not (bars := earlier if len(spilled.runs) == runs else None):
            spill_read = spilled.read(workspace)
            bars = BarSorter(workspace, spill_read, timed, rule, read.duplicates, scanner).sort()
        return MarketData(
            settings=settings,
            columns=timed,
            bars=bars,
            interval=BarInterval(bars.bar_length(), False),
            missing=spilled.missing,
            drop_counts=Counter(
                placeholders=spilled.placeholders,
                equal_duplicates=bars.equal_duplicates,
                overruled_duplicates=bars.overruled_duplicates,
            ),
            scan_counts=counts,
            read_from=first_day,
            bad_values=spilled.bad_values,
            night_dates=spilled.night_dates,
        )

    first_day, can_skip = None, columns.all_parquet and not settings.looks_at_first_days
    if read.start and can_skip and (window.every or 1) == 1 and not settings.has_feature_rows:
        first_day = day_number(read.start) - 14 - window.lookback // 24
    with closing(Scanner(columns, workspace.budget)) as scanner:
        market = scan(stage, RowFilter(first_day, _stop_day(settings, until), wanted))
        if market.bars.instruments and read.start and first_day is not None:
            start = market.bars.days.begins(day_number(read.start))
            if short := _short_of_history(market, start):
                market = scan(f"{stage} history", RowFilter(None, first_day, short), market.bars)
    return market


def _stop_day(settings: BuildSettings, until: int | None) -> int | None:
    """Return the first calendar day that is not read.

    Where trading days are not calendar days, only later bars can show which day the last night
    belongs to. They are read for that alone, and dropped in the conversion to market time.
    """
    spec, end = settings.market, settings.read.end
    days = [*([day_number(end)] if end else []), *([] if until is None else [until // DAY])]
    return min(days) + 1 + (15 if spec.day_start else spec.may_change_day) if days else None


def _short_of_history(market: MarketData, start: int) -> frozenset[str]:
    """Return the instruments whose first window, or a value that fills it, may not be read yet."""
    bars = market.bars
    earliest = bars.first_from(start) - market.window.lookback  # one extra bar, as the tail keeps
    short = earliest < bars.first
    rows = bars.take(np.clip(earliest, bars.first, bars.stops - 1))
    for column in np.flatnonzero(market.missing).tolist():
        short |= np.isnan(rows.column(column))
    return frozenset(bars.instruments[n] for n in np.flatnonzero(short))


def no_bars_error(market: MarketData) -> InputError:
    """Return the error for a scan that found no bar."""
    read, (first, *others) = market.settings.read, market.columns.tables
    where = f"{first.table.name}" + (f" and {counted(len(others), 'other file')}" if others else "")
    if market.drop_counts["placeholders"]:
        return NoWindowError(f"every close in {where} is 0; check that it holds prices")
    instruments = read.instruments and listed(read.instruments, 5)
    given = {"instruments": instruments, "start": read.start, "end": read.end}
    if filters := " ".join(f"--{name} {value}" for name, value in given.items() if value):
        return NoWindowError(f"no bar in {where} matches {filters}; widen the selection")
    return InputError(f"{where} holds no bar; check the export")
