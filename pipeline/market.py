"""Read the sources once, into sorted bars on disk."""

from contextlib import closing
from dataclasses import dataclass

import numpy as np

from barstore.errors import InputError
from barstore.pipeline.arrays import search
from barstore.pipeline.bars import Bars, BarSorter
from barstore.pipeline.clock import Ints, day_number
from barstore.pipeline.columns import Columns
from barstore.pipeline.scan import Scanner, Selection, cut_pieces
from barstore.pipeline.settings import BuildSettings
from barstore.pipeline.spill_writer import Spilled, SpillWriter
from barstore.pipeline.workspace import Workspace
from barstore.wording import counted, listed

_PIECE_ROWS = 1 << 19


@dataclass(frozen=True, eq=False)
class Market:
    columns: Columns
    bars: Bars
    placeholders: int
    missing: Ints  # cells per value column, in every spilled row

    def row_counts(self) -> dict[str, int]:
        """What became of every row of the sources."""
        total = self.columns.total_rows
        return {
            "total": total,
            "not_selected": total - int(self.bars.spill.row_counts.sum()) - self.placeholders,
            "placeholders": self.placeholders,
            "equal_duplicates": self.bars.equal_duplicates,
            "overruled_duplicates": self.bars.overruled_duplicates,
            "bars": int(self.bars.counts.sum()),
        }


def read_market(space: Workspace, columns: Columns, settings: BuildSettings) -> Market:
    read, window = settings.read, settings.window
    writer = SpillWriter(space, len(columns.values), columns.close)
    spilled: list[Spilled] = []
    share = columns.total_rows // (4 * space.budget.threads)
    piece_rows = min(_PIECE_ROWS, max(share, _PIECE_ROWS // 4))

    def scan(selection: Selection) -> Market:
        pieces = cut_pieces(columns.files, selection, piece_rows)
        spilled.extend(
            space.run(
                "scan",
                lambda piece: writer.write(piece, scanner.batches(piece)),
                pieces,
                lambda piece: piece.rows,
            )
        )
        spill = writer.read([run for own in spilled for run in own.runs])
        bars = BarSorter(space, spill, columns, read.duplicates, scanner).sort()
        missing = sum((own.missing for own in spilled), np.zeros(len(columns.values), np.int64))
        return Market(columns, bars, sum(own.placeholders for own in spilled), missing)

    # --every N counts from each instrument's first bar, so it needs all of the past. Otherwise
    # read a holiday's worth of it, and the rest only for instruments that turn out to need it.
    first_day = None
    if read.start and (window.every or 1) == 1:
        first_day = day_number(read.start) - 14 - window.lookback // 24
    stop_day = day_number(read.end) + 1 if read.end else None
    wanted = frozenset(read.instruments) if read.instruments else None
    with closing(Scanner(columns.clock, space.budget)) as scanner:
        market = scan(Selection(first_day, stop_day, wanted))
        if not market.bars.instruments:
            raise _no_bars(market, settings)
        if read.start and first_day is not None:
            start = columns.clock.midnight(day_number(read.start))
            if short := _short_of_history(market, start, window.lookback):
                market = scan(Selection(None, first_day, short))
    return market


def _short_of_history(market: Market, start: int, lookback: int) -> frozenset[str]:
    """Instruments whose first window, or a value that fills it, may lie further back."""
    bars = market.bars
    stops = bars.first + bars.counts
    decides = search(bars.times, bars.first, stops, start)
    earliest = decides - (lookback - 1)
    short = earliest < bars.first
    rows = bars.take(np.clip(earliest, bars.first, stops - 1))
    for column in np.flatnonzero(market.missing).tolist():
        short |= np.isnan(rows.column(column))
    return frozenset(bars.instruments[n] for n in np.flatnonzero(short & (decides < stops)))


def _no_bars(market: Market, settings: BuildSettings) -> InputError:
    read, (first, *others) = settings.read, market.columns.files
    where = f"{first.file.path}" + (f" and {counted(len(others), 'other file')}" if others else "")
    if market.placeholders:
        return InputError(f"no window: every close in {where} is 0; check that it holds prices")
    filters = [f"--instruments {listed(read.instruments, 5)}"] if read.instruments else []
    filters += [
        f"--{name} {day}" for name, day in (("start", read.start), ("end", read.end)) if day
    ]
    return InputError(f"no window: no bar in {where} matches {' '.join(filters)}; widen that")
