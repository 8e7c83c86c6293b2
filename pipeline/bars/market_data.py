"""Read the sources once, into sorted bars on disk."""

from collections import Counter
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from barstore.errors import InputError, NoWindowError
from barstore.formatting import counted, listed
from barstore.pipeline.bars.exchange_calendar import Schedule
from barstore.pipeline.bars.sorted_bars import Bars, BarSorter
from barstore.pipeline.bars.spill.writer import Spilled, SpillWriter
from barstore.pipeline.execution.workspace import Workspace
from barstore.pipeline.settings.build_options import BuildSettings
from barstore.pipeline.sources.parsing.night_dates import NightDates
from barstore.pipeline.sources.parsing.utc_offsets import Offsets
from barstore.pipeline.sources.scan.batches import RowFilter, ScanCounts
from barstore.pipeline.sources.scan.column_map import Columns
from barstore.pipeline.sources.scan.scanner import Scanner, ScanTask, plan_scan_tasks
from barstore.pipeline.sources.table import Table
from barstore.store.base.sorted_arrays import search
from barstore.store.base.units import DAY, Ints
from barstore.store.time.clock import AS_WRITTEN, day_number
from barstore.store.time.trading_days import DayRule

DROP_REASONS = (
    "placeholders",
    "equal_duplicates",
    "overruled_duplicates",
    "outside_hours",
    "merged",
)
_PIECE_ROWS = 1 << 19
_LONG_BARS = 100


@dataclass(frozen=True, kw_only=True, eq=False)
class MarketData:
    columns: Columns
    bars: Bars
    missing: Ints  # cells per value column, in every spilled row
    drop_counts: Counter[str]  # of the rows that were selected and are not bars
    tally: ScanCounts
    inverted: bool  # some high is below its low
    night_dates: NightDates
    read_from: int | None  # a calendar day before which most instruments' bars were not read
    schedule: Schedule | None = None
    earlier: Ints | None = None  # in an append, how many stored bars of each are not here

    def rows_of(self, table: Table) -> int:
        """0 for a text file that --instruments kept from being read."""
        return table.rows if table.counted else self.tally.rows[table]

    def at_the_end(self, column: int) -> int:
        """Values of a column with gaps in the instruments' last bars, which charts fill alone."""
        if not self.missing[column] or self.bars.counts.max() < _LONG_BARS:
            return 0
        values = self.bars.take(self.bars.first + self.bars.counts - 1).column(column)
        return int(np.count_nonzero(~np.isnan(values)))

    def row_counts(self) -> dict[str, int]:
        """What became of every row of the sources."""
        total = sum(self.rows_of(own.table) for own in self.columns.tables)
        known = {fate: self.drop_counts[fate] for fate in DROP_REASONS} | {
            "bars": int(self.bars.counts.sum())
        }
        return {"total": total, "not_selected": total - sum(known.values()), **known}


@dataclass
class _Scanned:
    spilled: Spilled
    tally: ScanCounts

    def absorb(self, _: ScanTask, result: tuple[Spilled, ScanCounts]) -> None:
        self.spilled.update(result[0])
        self.tally.update(result[1])


def read_market(
    space: Workspace,
    columns: Columns,
    settings: BuildSettings,
    rule: DayRule,
    *,
    stop_day: int | None,
    hashed: bool,
    offsets: Offsets,
) -> MarketData:
    """`offsets` are those of earlier bars, which the clock must fit too."""
    read, window = settings.read, settings.window
    writer = SpillWriter(space, columns, has_nights=rule.has_nights, hashed=hashed)
    state = _Scanned(Spilled.of(columns), ScanCounts(offsets=offsets))
    share = columns.total_rows // (4 * space.budget.threads)
    piece_rows = min(_PIECE_ROWS, max(share, _PIECE_ROWS // 4))

    def spill(_: _Scanned, piece: ScanTask) -> tuple[Spilled, ScanCounts]:
        return writer.write(piece, piece.rows, scanner.batches(piece, own := ScanCounts())), own

    def scan(selection: RowFilter) -> MarketData:
        nonlocal state
        pieces = plan_scan_tasks(columns.tables, selection, piece_rows)
        # A stream may be tied to the thread that made it, as a database's cursor is.
        state = space.fold(
            "scan",
            spill,
            pieces,
            lambda own: own.rows,
            state,
            _Scanned.absorb,
            stays=lambda own: (
                own.one_pass or (own.in_memory and space.executor is not space.threads)
            ),
        )
        spilled, tally = state.spilled, state.tally
        timed = (
            replace(columns, clock=tally.offsets.clock())
            if columns.clock.zone == AS_WRITTEN
            else columns
        )
        # Its refusal says more than that of a duplicate would.
        spilled.night_dates.need_moving(settings.market)
        bars = BarSorter(space, spilled.read(space), timed, rule, read.duplicates, scanner).sort()
        drop_counts = Counter(
            placeholders=spilled.placeholders,
            equal_duplicates=bars.equal_duplicates,
            overruled_duplicates=bars.overruled_duplicates,
        )
        return MarketData(
            columns=timed,
            bars=bars,
            missing=spilled.missing,
            drop_counts=drop_counts,
            tally=tally,
            read_from=first_day,
            inverted=spilled.inverted,
            night_dates=spilled.night_dates,
        )

    # --every N counts from each instrument's first bar, so it needs all of the past. Otherwise
    # read a holiday's worth of it, and the rest only for instruments that turn out to need it.
    first_day = None
    if (
        read.start
        and (window.every or 1) == 1
        and columns.all_parquet
        and not settings.market.retimes
    ):
        first_day = day_number(read.start) - 14 - window.lookback // 24
    wanted = frozenset(read.instruments) if read.instruments else None
    with closing(Scanner(columns, space.budget)) as scanner:
        market = scan(RowFilter(first_day, stop_day, wanted))
        if not market.bars.instruments:
            raise _no_bars(market, settings)
        if read.start and first_day is not None:
            start = market.bars.days.begins(day_number(read.start))
            if short := _short_of_history(market, start, window.lookback):
                market = scan(RowFilter(None, first_day, short))
    return market


def stop_day(settings: BuildSettings, until: int | None) -> int | None:
    """The first calendar day that is not read.

    Where trading days are not calendar days, only later bars can show which day the last night
    belongs to. They are read for that alone, and `retime` drops them.
    """
    spec, end = settings.market, settings.read.end
    days = [*([day_number(end)] if end else []), *([] if until is None else [until // DAY])]
    return min(days) + 1 + (15 if spec.day_start else spec.retimes) if days else None


def _short_of_history(market: MarketData, start: int, lookback: int) -> frozenset[str]:
    """Instruments whose first window, or a value that fills it, may lie further back."""
    bars = market.bars
    stops = bars.first + bars.counts
    decides = search(bars.times, bars.first, stops, start)
    earliest = decides - lookback  # one more than a window needs, as a store's tail does
    short = earliest < bars.first
    rows = bars.take(np.clip(earliest, bars.first, stops - 1))
    for column in np.flatnonzero(market.missing).tolist():
        short |= np.isnan(rows.column(column))
    return frozenset(bars.instruments[n] for n in np.flatnonzero(short))


def _no_bars(market: MarketData, settings: BuildSettings) -> InputError:
    read, (first, *others) = settings.read, market.columns.tables
    where = f"{first.table.name}" + (f" and {counted(len(others), 'other file')}" if others else "")
    if market.drop_counts["placeholders"]:
        return NoWindowError(f"every close in {where} is 0; check that it holds prices")
    if not (read.instruments or read.start or read.end):
        return InputError(f"{where} holds no bar; check the export")
    filters = [f"--instruments {listed(read.instruments, 5)}"] if read.instruments else []
    filters += [
        f"--{name} {day}" for name, day in (("start", read.start), ("end", read.end)) if day
    ]
    return NoWindowError(f"no bar in {where} matches {' '.join(filters)}; widen that")
