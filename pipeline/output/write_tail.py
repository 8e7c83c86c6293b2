"""Choose and write the tail: the bars that a store keeps for its next append.

They are each instrument's last `lookback` bars; the bars that give a recent window its label; the
decision bars of the last day, since more of that day may come; and the bars that fill gaps.
With feature rows, they also include every bar of the last day and the `lookback` rows before it.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.output.write_hashes import instrument_ids
from barstore.pipeline.windows.labels.kinds import labeller_class
from barstore.pipeline.windows.window_set import WindowSet
from barstore.store.base.sorted_arrays import group_starts, groups, offsets_of, ranges, search
from barstore.store.base.units import Ints
from barstore.store.tail import AppendState, SideDigests, TailRows, write_tail


def write_tail_file(
    path: Path,
    market: MarketData,
    windows: WindowSet,
    total_windows: int,
    max_rows: int,
    digests: SideDigests,
) -> None:
    """Write tail.arrow for a store of `total_windows`, in batches of at most `max_rows`."""
    bars, columns, window, rule = market.bars, market.columns, market.window, market.bars.days.rule
    needed = {*(window.features or ()), "close", *window.label_columns}
    needed |= set(columns.values if window.derive or window.where else ())
    kept = [n for n, name in enumerate(columns.values) if name in needed or n == columns.factor]
    totals = dict(zip(bars.instruments, bars.counts + windows.history.omitted_bars, strict=True))
    offsets, last_day = offsets_of(windows.counts), market.last_day_begins
    on_last_day = offsets[1:] - search(windows.times_at, offsets[:-1], offsets[1:], last_day)
    state = AppendState(
        instruments=list(market.last_read),
        last_read=list(market.last_read.values()),
        totals=[int(totals.get(name, 0)) for name in market.last_read],
        values=[columns.values[n] for n in kept],
        step=market.interval.step,
        closed=market.interval.closed,
        zone=columns.clock.zone,
        offsets=sorted([*key, *span[:2]] for key, span in market.scan_counts.offsets.seen.items()),
        day_start=rule.start,
        day_closed=rule.closed,
        day_marks=sorted(bars.day_codes),
        known_days=None if rule.known is None or not rule.has_nights else rule.known.tolist(),
        read_from=market.read_from,
        open_from=last_day,
        settled=total_windows - int(on_last_day.sum()),
    )
    ids = instrument_ids(state.instruments, bars.instruments)
    pending, deadlines = labeller_class(window)(market).tail_bars_needed()
    last_rows = _last_rows(market)

    def batch(chosen: Ints) -> TailRows:
        owner, rows = bars.first.searchsorted(chosen, "right") - 1, bars.take(chosen)
        times, (starts, lengths) = rows.times(), np.full((2, len(chosen)), -1)
        recent = np.flatnonzero(chosen >= pending[owner])
        stops = offsets[owner[recent] + 1]
        at = search(windows.times_at, offsets[owner[recent]], stops, times[recent])
        recent, records = recent[at < stops], windows.records[at[at < stops]]
        decides = records["time"] == times[recent]
        starts[recent[decides]] = records["start"][decides]
        lengths[recent[decides]] = records["bars"][decides] if window.padded else window.lookback
        kept_rows = ranges(*(array[owner[0] : owner[-1] + 1] for array in last_rows))
        features = list(market.rows.values_of(chosen, kept_rows)) if market.rows else []
        return TailRows(ids[owner], times, starts, lengths, list(rows.columns(kept)), features)

    last_times = dict(zip(bars.instruments, bars.times(bars.stops - 1).tolist(), strict=True))
    spans = {
        name: (end, values[kept])
        for name, (end, values) in market.open_spans.items()
        if last_day <= end == last_times.get(name)
    }
    batches = map(batch, _tail_bars(market, pending, deadlines, last_rows, max_rows))
    write_tail(
        path, state, batches, spans, len(market.rows.features) if market.rows else 0, digests
    )


def _last_rows(market: MarketData) -> tuple[Ints, Ints]:
    """Return the first and the count of each instrument's feature rows that the tail keeps.

    An append computes those of the last day again, so they are the last `lookback` before it.
    """
    if not market.rows:
        return (none := np.zeros_like(market.bars.counts)), none
    stops = market.rows.first_from(market.last_day_begins)
    counts = np.minimum(stops - market.rows.first, market.window.lookback)
    return stops - counts, counts


def _tail_bars(
    market: MarketData,
    pending: Ints,
    deadlines: Ints | None,
    last_rows: tuple[Ints, Ints],
    max_rows: int,
) -> Iterator[Ints]:
    """Yield the numbers of the tail's bars, in order, from what `tail_bars_needed` returned."""
    bars, stops = market.bars, market.bars.stops
    all_from = stops - market.window.lookback  # every bar from here on is kept
    if deadlines is None:
        all_from, deadlines = np.minimum(all_from, pending), np.empty(0, np.int64)
    first_rows, row_counts = last_rows
    if rows := market.rows:
        all_from = np.minimum(all_from, bars.first_from(market.last_day_begins))
    all_from = np.maximum(all_from, bars.first)
    counts, earliest = stops - all_from, np.maximum(pending, bars.first)
    for group in groups(counts + row_counts + 2 * len(deadlines), max_rows):
        instruments = np.arange(group.start, group.stop)
        owner = np.repeat(instruments, len(deadlines))
        after = search(bars.times, pending[owner], stops[owner], np.tile(deadlines + 1, len(group)))
        single = np.concatenate([after - 1, after, pending[instruments]])
        owner = np.concatenate([owner, owner, instruments])
        single = single[(single >= earliest[owner]) & (single < all_from[owner])]
        if rows:
            more = [rows.bar_numbers(rows.take(ranges(first_rows[group], row_counts[group])))]
        else:
            more = list(_last_valid_bars(market, bars.first[group], all_from[group] + 1, max_rows))
        chosen = np.sort(np.concatenate([ranges(all_from[group], counts[group]), single, *more]))
        chosen = chosen[group_starts(chosen)]
        yield from (chosen[n : n + max_rows] for n in range(0, len(chosen), max_rows))


def _last_valid_bars(
    market: MarketData, firsts: Ints, stops: Ints, max_rows: int
) -> Iterator[Ints]:
    """Yield, for each feature that is filled forward, the last bar with a value in each range."""
    for name in market.window.features or () if market.window.missing == "ffill" else ():
        column, first, stop, reach = market.columns.values.index(name), firsts, stops, 1
        while len(first) and market.missing[column]:
            start = np.maximum(stop - reach, first)
            looked = ranges(start, stop - start)
            known = np.where(np.isnan(market.bars.take(looked).column(column)), -1, looked)
            found = np.maximum.reduceat(known, offsets_of(stop - start)[:-1])
            yield found[found >= 0]
            further = (found < 0) & (start > first)
            first, stop = first[further], start[further]
            reach = min(4 * reach, max_rows // max(len(first), 1) + 1)
