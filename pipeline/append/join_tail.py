"""Join a store's tail and the new bars, so that the window search can continue the store."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from barstore.pipeline.append.new_bars import too_late
from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.bars.resample import merge_bars, merge_days
from barstore.pipeline.bars.rewrite import BarBlock, rewrite_bars
from barstore.pipeline.execution.workspace import Workspace
from barstore.pipeline.features.derive_rows import EarlierFeatures
from barstore.pipeline.output.write_hashes import instrument_ids
from barstore.pipeline.sources.scan.batches import BarBatch
from barstore.pipeline.windows.window_set import StoredHistory
from barstore.store.base.arrow_numpy import from_numpy, from_texts
from barstore.store.base.units import Ints
from barstore.store.format.manifest import FEATURE_STATE
from barstore.store.reader import Store
from barstore.store.tail import AppendState, Tail
from barstore.store.time.clock import EARLIEST, LATEST, Clock
from barstore.store.time.trading_days import DayRule


class JoinedBars(NamedTuple):
    """The tail and the new bars as one market."""

    market: MarketData
    history: StoredHistory
    added: int  # new bars, in market time
    completed: int  # of those, the resampled bars whose first part was stored
    new_days: bool  # whether there is a new trading day, if only of other --instruments
    whole: bool = True  # false if bars after the end of --universe were left for later


def join_tail(
    workspace: Workspace, store: Store, tail: Tail, new: MarketData, given_days: Ints, crosses: bool
) -> JoinedBars:
    """Join `new`, which is in market time but for --resample 1d.

    `given_days` are the days of all the bars read. `crosses` says whether a feature of one
    instrument depends on the bars of another.
    """
    state, bars, columns = tail.state, new.bars, new.columns
    ids, (last_times, last_values) = (
        instrument_ids(state.instruments, bars.instruments),
        tail.last_bars(),
    )
    is_daily = new.settings.market.merges_days
    rule, day_time = _joint_rule(bars.days.rule, given_days, state), int(last_times.max())
    if is_daily and bars.counts.any():
        days = rule.trading_days(bars.day_codes | set(state.day_marks), columns.clock)
        new = merge_days(workspace, new, days, day_time)
        bars, day_ends = new.bars, days.deadlines()[:, 0]
        ids = instrument_ids(state.instruments, bars.instruments)
        earliest = int(bars.times(bars.first).min())
        if earliest <= day_ends[day_ends.searchsorted(day_time)]:  # the store's last day goes on
            day_time = max(day_time, earliest)

    def retimed(times: Ints) -> Ints:
        """Move the daily bars of the store's last day to the time that it has now reached."""
        return np.where(times >= state.open_from, day_time, times) if is_daily else times

    last_times = retimed(last_times)
    added, present = _count_added(store, state, new, ids), np.flatnonzero(bars.counts)
    first_times = bars.times(bars.first[present])
    continues = (ids[present] >= 0) & (first_times == last_times[ids[present]])
    # An older tail has only the merged first part of a span, so the two parts are merged here.
    merged_already, spans = tail.open_spans(columns.values), dict(new.open_spans)
    in_parts = [n for n in present[continues] if bars.instruments[n] not in merged_already]
    for n in in_parts:
        if spans.get(bars.instruments[n], (None,))[0] == last_times[ids[n]]:
            del spans[bars.instruments[n]]  # it lacks the source bars of the first part

    def complete_resampled(block: BarBlock) -> tuple[BarBlock, dict[str, int]]:
        owner, skip_missing = ids[block.owner], new.window.skips_missing
        rows = np.flatnonzero((owner >= 0) & (block.times == last_times[owner]))
        if len(rows := rows[np.isin(block.owner[rows], in_parts)]):
            pairs = [
                np.column_stack([last_values[name][owner[rows]], values[rows]]).ravel()
                for name, values in zip(columns.values, block.values, strict=True)
            ]
            full = merge_bars(
                columns.values, pairs, 2 * np.arange(len(rows)), skip_missing=skip_missing
            )
            for values, merged_values in zip(block.values, full, strict=True):
                values[rows] = merged_values
        return block, {}

    def tail_batches() -> Iterator[BarBatch]:
        names, order = from_texts(state.instruments), list(map(state.values.index, columns.values))
        for rows in tail.rows():
            instruments = names.take(from_numpy(rows.instrument, pa.int64()))
            yield BarBatch(retimed(rows.time), instruments, [rows.values[n] for n in order])

    market = rewrite_bars(workspace, new, complete_resampled, rule, earlier=tail_batches())
    codes, names = market.bars.day_codes | set(state.day_marks), market.bars.instruments
    codes |= bars.day_codes if new.all_instruments or is_daily else set()
    joined = replace(market.bars, day_codes=codes, days=rule.trading_days(codes, columns.clock))
    omitted = np.array([*state.totals, 0])  # the last item serves new instruments
    for rows in tail.rows():
        omitted -= np.bincount(rows.instrument, minlength=len(omitted))
    first_new = np.full(len(names), LATEST)
    first_new[instrument_ids(names, bars.instruments)[present]] = first_times
    if (is_daily or crosses) and len(present):  # new bars change the others' from their time on
        first_new = np.minimum(first_new, max(first_times.min(), state.open_from))
    omitted = omitted[instrument_ids(state.instruments, names)]
    history = StoredHistory(store.manifest.rows, first_new, omitted)
    market = replace(market, bars=joined, read_from=state.read_from, all_instruments=None)
    market, completed = replace(market, open_spans=spans), int(continues.sum())
    return JoinedBars(market, history, added, completed, max(codes) > max(state.day_marks))


def earlier_features(store: Store, tail: Tail, joined: JoinedBars) -> EarlierFeatures:
    """Return the store's features before its last day, and the state that continues them."""
    ids = instrument_ids(joined.market.bars.instruments, tail.state.instruments)
    since = tail.state.open_from
    blocks = (BarBlock(ids[rows.instrument], rows.time, rows.features) for rows in tail.rows())
    rows = (block.where(block.times < since) for block in blocks)
    store.check_checksums(FEATURE_STATE)
    return EarlierFeatures(since, store.path / FEATURE_STATE, rows, joined.history.first_new_time)


def _count_added(store: Store, state: AppendState, new: MarketData, ids: Ints) -> int:
    """Count the new bars from the store's last day on, and raise for any of an earlier day.

    An exception are instruments that had stopped before the days that a build with --start read.
    """
    bars, clock = new.bars, new.columns.clock
    unread = EARLIEST if state.read_from is None else clock.midnight(state.read_from)
    relevant = bars.first_from(np.where(ids >= 0, EARLIEST, unread))
    from_last_day = bars.first_from(state.open_from)
    if len(late := relevant[relevant < from_last_day]):
        raise too_late(store, f"the bar of {' at '.join(new.describe_bar(late[0]))} came late")
    return int((bars.stops - from_last_day).sum())


def _joint_rule(rule: DayRule, given_days: Ints, state: AppendState) -> DayRule:
    """Return the rule for trading days that knows the days of both the store and the new bars."""
    old = state.rule()
    if not rule.has_nights or (rule.known is None and old.known is None):
        return rule
    stored_days = old.trading_days(set(state.day_marks), Clock(None)).calendar
    new_days = given_days if rule.known is None else rule.known
    return replace(
        rule, known=np.union1d(new_days, stored_days if old.known is None else old.known)
    )
