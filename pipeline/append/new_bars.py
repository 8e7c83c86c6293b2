"""Which of the bars given to an append are new, and the refusal of those that cannot be added."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from barstore.errors import InputError
from barstore.formatting import counted, listed
from barstore.pipeline.append.match_stored import StoredBarMatcher
from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.bars.sorted_bars import Bars
from barstore.pipeline.builder.plan import BuildPlan
from barstore.pipeline.execution.workspace import Workspace
from barstore.pipeline.output.bar_hashes import StoredInstruments
from barstore.pipeline.sources.parsing.utc_offsets import Offsets
from barstore.pipeline.sources.sql.query import uses_history
from barstore.pipeline.sources.table import Table
from barstore.store.base.units import Ints
from barstore.store.reader import Store
from barstore.store.tail import AppendState, Tail
from barstore.store.time.clock import AS_WRITTEN, Clock


def unchanged_since(store: Store) -> Callable[[Table], bool]:
    """Tells the files that were read whole, and have kept their size and time of modification."""
    known = {
        (own["path"], own["bytes"], own["modified_ns"])
        for own in store.manifest.sources
        if own.get("whole") and not uses_history(store.manifest.settings["sql"])
    }
    return lambda table: (
        table.file is not None and (table.name, table.file.size, table.file.modified_ns) in known
    )


def scan_like(job: BuildPlan, space: Workspace, store: Store, memory: AppendState) -> MarketData:
    """On the store's clock, and with its values."""
    if differing := set(job.columns.values) ^ set(memory.values):
        raise InputError(
            f"only one of {store.path} and these bars has {listed(sorted(differing))}; give bars "
            "with the store's columns"
        )
    job.columns = replace(job.columns, clock=_clock(job, store, memory))
    seen = {
        (day, offset): (first, last, "the store") for day, offset, first, last in memory.offsets
    }
    return job.scan(space, hashed=True, offsets=Offsets(seen))


def _clock(job: BuildPlan, store: Store, memory: AppendState) -> Clock:
    clock, zone = job.columns.clock, AS_WRITTEN if memory.offsets else memory.zone
    if clock.zone == zone:
        return clock
    if zone == "UTC" and clock.zone == AS_WRITTEN:
        return Clock(zone, adopted=True)
    if clock.zone is None and zone == job.settings.market.tz:
        return Clock(zone)
    ours, theirs = (
        {None: "without a zone", AS_WRITTEN: "with offsets in text"}.get(own, f"in {own}")
        for own in (zone, clock.zone)
    )
    raise InputError(
        f"{store.path} was built from times {ours}, and these are {theirs}; write them alike, or "
        "build it again from all the bars with --tz"
    )


def fresh_bars(
    job: BuildPlan, space: Workspace, store: Store, tail: Tail, market: MarketData
) -> Bars:
    """Those after each instrument's last stored one. All others must be what was stored."""
    bars, stored_instruments = market.bars, StoredInstruments.of(tail.memory)
    recogniser = StoredBarMatcher(store, stored_instruments, bars, tail.memory.read_from)
    count, example = 0, ""
    for owners, times, unknown in recogniser.strangers(space):
        count += int(np.count_nonzero(unknown))
        if count and not example:
            at = unknown.argmax()
            example = bar_name(market, owners[at], times[at])
    if count:
        raise too_late(store, f"{counted(count, 'bar')} changed or came late, such as {example}")
    old = recogniser.old_counts
    if uses_history(job.settings.form.sql):
        _check_overlap(job, tail, market, old)
    return replace(bars, first=bars.first + old, counts=bars.counts - old)


def bar_name(market: MarketData, instrument: int, time: int) -> str:
    return f"{market.bars.instruments[instrument]} at {market.columns.clock.text(int(time))}"


def too_late(store: Store, problem: str) -> InputError:
    return InputError(
        f"{problem}, in a period that {store.path} already holds; nothing was added. Leave that "
        "out, or build the store again from all the bars, with --stats-from for the same statistics"
    )


def _check_overlap(job: BuildPlan, tail: Tail, market: MarketData, old: Ints) -> None:
    """A query that looks back has had enough history if it gives the last stored bar again."""
    bars, ids = market.bars, StoredInstruments.of(tail.memory).ids(market.bars.instruments)
    going_on = np.flatnonzero((ids >= 0) & (old < bars.counts))
    wrong = old[going_on] == 0
    if not wrong.any() and not (job.settings.market.resample or job.settings.market.calendar):
        again, (_, stored) = bars.take((bars.first + old - 1)[going_on]), tail.last_bars()
        for name, values in stored.items():
            found = again.column(market.columns.values.index(name))
            wrong |= ~np.isclose(found, values[ids[going_on]], 1e-9, 1e-12, equal_nan=True)
    if wrong.any():
        raise InputError(
            "the store's --sql looks at other bars than each row's own, and from these it does not "
            f"give the last stored bar of {bars.instruments[going_on[wrong.argmax()]]} again; "
            "give the earlier bars that it needs too. If it fails with all of them, the query "
            "looks ahead: see `barstore audit`"
        )
