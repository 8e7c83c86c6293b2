"""A store's tail and the new bars as one market, from which a survey finds what has changed."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from barstore.pipeline.append.new_bars import bar_name, too_late
from barstore.pipeline.bars import market_time
from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.bars.resample import merged
from barstore.pipeline.bars.rewrite import BarBlock, rewrite_bars
from barstore.pipeline.bars.sorted_bars import Bars
from barstore.pipeline.builder.plan import BuildPlan
from barstore.pipeline.execution.workspace import Workspace
from barstore.pipeline.output.bar_hashes import StoredInstruments
from barstore.pipeline.sources.scan.batches import BarBatch
from barstore.pipeline.windows.find_windows import STORED_BARS, STORED_START
from barstore.store.base.arrow_numpy import from_numpy, from_texts
from barstore.store.reader import Store
from barstore.store.tail import Tail
from barstore.store.time.clock import EARLIEST, Clock
from barstore.store.time.trading_days import DayRule


class Joiner:
    def __init__(self, job: BuildPlan, store: Store, tail: Tail, scanned: MarketData) -> None:
        self._job, self._store, self._tail, self._scanned = job, store, tail, scanned
        self.plan = job.plan(scanned)
        self._ids = StoredInstruments.of(tail.memory).ids(scanned.bars.instruments)
        self._last_times, self._last_values = tail.last_bars()

    def join(self, space: Workspace, fresh: Bars) -> MarketData:
        """Its fates also count the bars that were `added`, and those that `completed` another."""
        memory, scanned, rule = self._tail.memory, self._scanned, self._rule()
        values = (*scanned.columns.values, STORED_START, STORED_BARS)
        market = rewrite_bars(
            space,
            replace(scanned, bars=fresh),
            self._change,
            rule,
            self.plan.ends if self.plan else lambda times: times,
            joined=(replace(scanned.columns, values=values), self._stored_bars()),
        )
        day_codes = market.bars.day_codes | set(memory.day_marks)
        bars = replace(
            market.bars,
            day_codes=day_codes,
            days=rule.trading_days(day_codes, market.columns.clock),
        )
        earlier = np.array([*memory.totals, 0])  # the last is for new instruments
        for rows in self._tail.rows():
            earlier -= np.bincount(rows.instrument, minlength=len(earlier))
        earlier = earlier[StoredInstruments.of(memory).ids(bars.instruments)]
        market = replace(market, bars=bars, earlier=earlier, read_from=memory.read_from)
        if exchange := self._job.exchange:
            market = market_time.with_schedule(market, self._job.settings, exchange)
        return market

    def _rule(self) -> DayRule:
        memory, days = self._tail.memory, self._scanned.bars.days
        rule, old = self.plan.rule if self.plan else days.rule, memory.rule()
        if not rule.has_nights or (rule.known is None and old.known is None):
            return rule
        stored = old.trading_days(set(memory.day_marks), Clock(None))
        ours = days.calendar if rule.known is None else rule.known
        return replace(
            rule, known=np.union1d(ours, stored.calendar if old.known is None else old.known)
        )

    def _stored_bars(self) -> Iterator[BarBatch]:
        memory = self._tail.memory
        names = from_texts(memory.instruments)
        places = [memory.values.index(name) for name in self._scanned.columns.values]
        for rows in self._tail.rows():
            values = [rows.values[n] for n in places]
            values += [rows.start.astype(np.float64), rows.bars.astype(np.float64)]
            yield BarBatch(rows.time, names.take(from_numpy(rows.instrument, pa.int64())), values)

    def _change(self, bars: BarBlock) -> tuple[BarBlock, dict[str, int]]:
        bars, drop_counts = self.plan.change(bars) if self.plan else (bars, {})
        memory, ids = self._tail.memory, self._ids[bars.owner]
        closed = bars.times < memory.open_from
        # A build with --start never saw instruments that had stopped long before it.
        clock = self._scanned.columns.clock
        unread = EARLIEST if memory.read_from is None else clock.midnight(memory.read_from)
        if (late := closed & ((ids >= 0) | (bars.times >= unread))).any():
            name = bar_name(self._scanned, bars.owner[late.argmax()], bars.times[late.argmax()])
            raise too_late(self._store, f"the bar of {name} came late")
        drop_counts |= {"added": int(np.count_nonzero(~closed)), "completed": self._complete(bars)}
        new = np.full(len(bars.times), np.nan)
        return replace(bars, values=[*bars.values, new, new]), drop_counts

    def _complete(self, bars: BarBlock) -> int:
        """In place: merges in the first part of a resampled bar, where that is stored."""
        ids, names = self._ids[bars.owner], self._scanned.columns.values
        parts = np.flatnonzero((ids >= 0) & (bars.times == self._last_times[ids]))
        if len(parts):
            pairs = [
                np.column_stack([self._last_values[name][ids[parts]], own[parts]]).ravel()
                for name, own in zip(names, bars.values, strict=True)
            ]
            skip = self._job.settings.window.skips_missing
            whole = merged(names, pairs, 2 * np.arange(len(parts)), skip_missing=skip)
            for own, values in zip(bars.values, whole, strict=True):
                own[parts] = values
        return len(parts)
