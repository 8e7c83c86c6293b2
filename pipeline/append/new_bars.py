"""Find the new bars among those given to an append, and raise for those that cannot be added."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from barstore.errors import InputError
from barstore.formatting import counted, duration, listed
from barstore.pipeline.append.match_stored import find_unknown_bars
from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.builder.plan import BuildPlan
from barstore.pipeline.builder.stored_settings import stored_interval
from barstore.pipeline.execution.workspace import Workspace
from barstore.pipeline.output.write_hashes import instrument_ids
from barstore.pipeline.sources.sql.query import uses_history
from barstore.pipeline.sources.table import Table
from barstore.store.base.units import DAY, SECOND, Ints
from barstore.store.reader import Store
from barstore.store.tail import AppendState, Tail
from barstore.store.time.clock import AS_WRITTEN, EARLIEST, Clock


def unchanged_since(store: Store) -> Callable[[Table], bool]:
    """Return a test for files that the store read completely, with the same size and mtime."""
    sources = [] if uses_history(store.settings.sql) else store.manifest.sources
    known = {(s["path"], s["bytes"], s["modified_ns"]) for s in sources if s.get("whole")}
    return lambda table: (
        table.file is not None and (table.name, table.file.size, table.file.modified_ns) in known
    )


def plan_like_store(plan: BuildPlan, store: Store, state: AppendState) -> BuildPlan:
    """Return the plan with the store's time zone and bar interval. Raise if the bars differ."""
    if differing := set(plan.columns.values) ^ set(state.values):
        raise InputError(
            f"only one of {store.path} and these bars has {listed(sorted(differing))}; give bars "
            "with the store's columns"
        )
    clock, zone = plan.columns.clock, AS_WRITTEN if state.offsets else state.zone
    if zone == "UTC" and clock.zone == AS_WRITTEN:
        clock = Clock(zone, adopted=True)
    elif zone and clock.zone is None and zone == plan.settings.market.tz:
        clock = Clock(zone)
    elif clock.zone != zone:
        words = {None: "without a zone", AS_WRITTEN: "with offsets in text"}
        stored, given = (words.get(name, f"in {name}") for name in (zone, clock.zone))
        raise InputError(
            f"{store.path} was built from times {stored}, and these are {given}; write them alike, "
            "or build the store again from all the bars with --tz"
        )
    return replace(
        plan, columns=replace(plan.columns, clock=clock), interval=stored_interval(state)
    )


def new_bars(workspace: Workspace, store: Store, tail: Tail, market: MarketData) -> MarketData:
    """Return the bars after each instrument's last stored one. Raise if an earlier one differs.

    Bars before the days that a build with --start read make no difference, and are not compared.
    """
    bars, state = market.bars, tail.state
    ids = instrument_ids(state.instruments, bars.instruments)
    first_new = bars.first_from(np.array([*state.last_read, EARLIEST])[ids] + 1)
    unread = EARLIEST if state.read_from is None else (state.read_from + 1) * DAY
    first_old = np.minimum(bars.first_from(unread), first_new)
    old = replace(bars, first=first_old, counts=first_new - first_old)
    count, example = find_unknown_bars(workspace, store, old, ids)
    if count:
        name = " at ".join(market.describe_bar(example))
        raise too_late(store, f"{counted(count, 'bar')} changed or came late, such as {name}")
    if uses_history(market.settings.file_format.sql):
        _check_query_history(tail, market, ids, first_new)
    market.drop_counts["already_stored"] = int((first_new - bars.first).sum())
    last_read = dict(zip(state.instruments, state.last_read, strict=True))
    new = replace(bars, first=first_new, counts=bars.stops - first_new)
    return replace(market, bars=new, last_read=last_read)


def mismatch_warnings(market: MarketData, state: AppendState) -> list[str]:
    """Return warnings if the bars seem to come from another market than the store's."""
    warnings, names, step = [], market.bars.instruments, market.interval.step
    if not names:
        return []
    if market.differs_in_length(state.step) and market.bars.counts.max() > 16:
        warnings.append(
            f"the store has bars of {duration(state.step / SECOND)}, and these are mostly "
            f"{duration(step / SECOND)} apart; check the source"
        )
    if set(names).isdisjoint(state.instruments):
        warnings.append(
            f"none of the new bars' instruments ({listed(names, 3)}) is among the store's "
            f"({listed(state.instruments, 3)}); check that they are spelled alike"
        )
    return warnings


def too_late(store: Store, problem: str) -> InputError:
    """Return the error for bars that would change what the store holds."""
    return InputError(
        f"{problem}, in a period that {store.path} already holds; nothing was added. Leave that "
        "out, or build the store again from all the bars, with --stats-from for the same statistics"
    )


def _check_query_history(tail: Tail, market: MarketData, ids: Ints, first_new: Ints) -> None:
    """Raise unless --sql had enough history to give each instrument's last stored bar again."""
    bars, spec = market.bars, market.settings.market
    continuing = np.flatnonzero((ids >= 0) & (first_new < bars.stops))
    wrong = (first_new == bars.first)[continuing]
    if not wrong.any() and not (spec.resample or spec.calendar):
        recomputed = bars.take(first_new[continuing] - 1)
        for name, stored in tail.last_bars()[1].items():
            values = recomputed.column(market.columns.values.index(name))
            wrong |= ~np.isclose(values, stored[ids[continuing]], 1e-9, 1e-12, equal_nan=True)
    if wrong.any():
        raise InputError(
            "the store's --sql looks at other bars than each row's own, and from these it does not "
            f"give the last stored bar of {bars.instruments[continuing[wrong.argmax()]]} again; "
            "give the earlier bars that it needs too. If it fails with all of them, the query "
            "looks ahead: see `barstore audit`"
        )
