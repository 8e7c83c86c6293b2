"""Find the new bars among those given to an append, and raise for those that cannot be added."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from barstore.errors import InputError
from barstore.formatting import counted, duration, listed
from barstore.pipeline.append.changes import Change, changed_bars
from barstore.pipeline.append.match_stored import find_unknown_bars, stored_parts, stored_records
from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.bars.query_history import UNKNOWN_REACH, WarmUp
from barstore.pipeline.bars.resample import merge_rule
from barstore.pipeline.builder.plan import BuildPlan
from barstore.pipeline.builder.stored_settings import stored_interval
from barstore.pipeline.execution.workspace import Workspace
from barstore.pipeline.settings.build_options import BuildSettings
from barstore.pipeline.sources.sql.query import uses_history
from barstore.pipeline.sources.sql.reach import reach_of
from barstore.pipeline.sources.table import Table
from barstore.pipeline.windows.decisions import Mask
from barstore.store.base.units import SECOND, Ints
from barstore.store.reader import Store
from barstore.store.tail import AppendState, Tail
from barstore.store.time.clock import AS_WRITTEN, Clock


def unchanged_since(store: Store) -> Callable[[Table], bool]:
    """Return a test for files that the store read completely, with the same size and mtime."""
    sources = [] if uses_history(store.settings.sql) else store.manifest.sources
    known = {(s["path"], s["bytes"], s["modified_ns"]) for s in sources if s.get("whole")}
    return lambda table: (
        table.file is not None and (table.name, table.file.size, table.file.modified_ns) in known
    )


def reads_alike(store: Store, settings: BuildSettings) -> bool:
    """Return whether these are the store's settings, but for the paths of other files and --end."""
    stored, now = store.manifest.settings, settings.to_json()
    names = (stored.keys() | now.keys()) - {"stats_from", "universe", "labels", "join", "end"}
    return all(stored.get(name) == now.get(name) for name in names)


def plan_like_store(plan: BuildPlan, store: Store, state: AppendState) -> BuildPlan:
    """Return the plan with the store's time zone and bar interval. Raise if the bars differ."""
    plan = replace(plan, columns=plan.columns.like_store(state.values))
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


def new_bars(
    workspace: Workspace, store: Store, tail: Tail, market: MarketData, *, keep: bool
) -> tuple[MarketData, Change]:
    """Return the bars that can be added, and the changed and late ones that `keep` ignores.

    Without `keep`, raise if there is such a bar.
    """
    bars, state, settings = market.bars, tail.state, market.settings
    old, late, ids = stored_parts(state, market)
    if settings.market.calendar and not keep:  # only `join_tail` knows if they lie in its hours
        late = replace(late, counts=np.zeros_like(late.counts))
    unknown = find_unknown_bars(workspace, store, old, late, ids)
    if (change := changed_bars(store, tail, market, unknown)) and not keep:
        bar = " at ".join(market.describe_bar(unknown.first))
        if unknown.count == late.counts.sum():
            raise too_late(store, f"the bar of {bar} came late", change)
        raise too_late(
            store, f"{counted(change.count, 'bar')} changed or came late, such as {bar}", change
        )
    first_new = np.where(late.counts > 0, late.stops, old.stops)
    if uses_history(settings.file_format.sql):
        if change:
            raise InputError(
                f"{change}. The store's --sql would compute the new bars from those, so they "
                "cannot be ignored; nothing was added. Use --on-change rebuild"
            )
        _check_query_history(store, tail, market, ids, first_new)
    market.drop_counts["already_stored"] = int((first_new - bars.first).sum()) - change.count
    last_read = dict(zip(state.instruments, state.last_read, strict=True))
    new = replace(bars, first=first_new, counts=bars.stops - first_new)
    return replace(market, bars=new, last_read=last_read), change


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


def too_late(store: Store, problem: str, change: Change | None = None) -> InputError:
    """Return the error for bars that would change what the store holds."""
    account = (
        f"The changes are{change.details()}. "
        if change and (change.count > 1 or change.examples)
        else ""
    )
    return InputError(
        f"{problem}, in a period that {store.path} already holds; nothing was added. {account}"
        "Use --on-change keep to add only the new bars, or --on-change rebuild with the bars of "
        "all days to take the changes in"
    )


def _check_query_history(
    store: Store, tail: Tail, market: MarketData, ids: Ints, first_new: Ints
) -> None:
    """Raise unless --sql had all the earlier bars that it reads for the new ones.

    Where possible, it must also give each instrument's last stored bar again.
    """
    bars, spec = market.bars, market.settings.market
    if not (continuing := (ids >= 0) & (first_new < bars.stops)).any():
        return
    reach, given = reach_of(market.settings.file_format.sql or ""), first_new - bars.first
    warm_up, stored = WarmUp.of(bars, reach), _stored_counts(store, tail)[ids]
    is_plain, is_exact = not (spec.resample or spec.calendar), reach.known and not reach.drops_rows
    in_rows = all(step.rows < np.inf for chain in reach.chains for step in chain)
    is_short = (given < stored) & (first_new - is_plain < warm_up.stops)
    # The last stored bar is a better test than a time span, which may begin in a weekend.
    wrong = is_short & (not reach.drops_rows and (in_rows or not is_plain))
    last, differs = _last_bar_again(tail, market, ids, first_new)
    wrong |= differs & (is_plain | ((given < stored) & ((last >= warm_up.stops) | (not is_exact))))
    if not (wrong := wrong & continuing).any():
        return
    n = int(wrong.argmax())
    name, needed = bars.instruments[n], int(warm_up.stops[n] - bars.first[n]) + is_plain
    if is_short[n] and warm_up.reach:
        needed = warm_up.rows + is_plain if in_rows else needed
        amount = f"at least {needed:,}" if in_rows or warm_up.stops[n] < bars.stops[n] else "more"
        raise InputError(
            f"the store's --sql looks back over {warm_up.reach}, but {name} has only "
            f"{counted(given[n], 'bar')} here before its first new one; nothing was added. Give "
            f"earlier bars too: {amount} of each instrument, or all that the store has "
            f"({stored[n]:,} of {name})"
        )
    raise InputError(
        "the store's --sql looks at other bars than each row's own"
        f"{'' if reach.known else f' ({UNKNOWN_REACH})'}, and from these it does not give the last "
        f"stored bar of {name} again; give the earlier bars that it needs too (the store has "
        f"{stored[n]:,}). If it fails with all of them, the query looks ahead: see `barstore audit`"
    )


def _stored_counts(store: Store, tail: Tail) -> Ints:
    """Return how many source bars of each instrument the store has read."""
    records = stored_records(store)
    counts = np.zeros(len(tail.state.instruments), np.int64)
    np.add.at(counts, records["instrument"] % len(counts), records["count"])
    return counts


def _last_bar_again(
    tail: Tail, market: MarketData, ids: Ints, first_new: Ints
) -> tuple[Ints, Mask]:
    """Return the bar that should equal each instrument's last stored one, and whether it differs.

    With --resample, only the columns that keep the value of the last source bar can be compared.
    """
    bars, spec, names = market.bars, market.settings.market, market.columns.values
    (times, last_values), stops = tail.last_bars(), first_new
    if spec.calendar:  # the last bars that were read may lie outside its hours
        stops = np.minimum(stops, bars.first_from(times[ids] + (spec.stamp != "start")))
    wrong = stops == bars.first
    again = bars.take(np.maximum(stops - 1, bars.first))
    for name, stored in last_values.items():
        if not spec.resample or merge_rule(name, names) == "last":
            values = again.column(names.index(name))
            differs = ~np.isclose(values, stored[ids], 1e-9, 1e-12, equal_nan=True)
            wrong |= differs & ~(np.isnan(stored[ids]) & bool(spec.resample))
    return stops - 1, wrong
