"""The stages that build, append, audit and predict share: read the bars, then find the windows."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import TYPE_CHECKING

import numpy as np

from barstore.errors import InputError, NoWindowError
from barstore.formatting import listed
from barstore.pipeline.bars import market_time
from barstore.pipeline.bars.market_data import MarketData, no_bars_error, only_columns, read_market
from barstore.pipeline.bars.market_time import MarketTimePlan
from barstore.pipeline.bars.resample import merge_days, merge_note
from barstore.pipeline.builder.plan import BuildPlan
from barstore.pipeline.execution.workspace import Workspace
from barstore.pipeline.output.write_hashes import write_hashes
from barstore.pipeline.sources.change_check import detecting_changes
from barstore.pipeline.sources.formats.dataframes import StreamTable
from barstore.pipeline.sources.parsing.utc_offsets import UtcOffsets
from barstore.pipeline.sources.table import Request
from barstore.pipeline.windows.choose_rows import choose_rows
from barstore.pipeline.windows.find_windows import WindowFinder
from barstore.pipeline.windows.labels.kinds import labeller_class
from barstore.pipeline.windows.window_set import StoredHistory, WindowSet
from barstore.store.base.units import DAY, SECOND
from barstore.store.format.manifest import FEATURE_STATE
from barstore.store.time.clock import AS_WRITTEN

if TYPE_CHECKING:  # a plain build starts sooner without these modules
    from barstore.pipeline.features.derive_rows import EarlierFeatures

_LONG_HISTORY_BARS = 100


def read_bars(plan: BuildPlan, workspace: Workspace, store: Path | None = None) -> MarketData:
    """Return the bars in market time, with their features.

    What an append needs of these stages is written to the folder `store`, if one is given.
    """
    return add_features(plan, workspace, read_clean_bars(plan, workspace, store), store)


def add_features(
    plan: BuildPlan,
    workspace: Workspace,
    market: MarketData,
    store: Path | None = None,
    earlier: "EarlierFeatures | None" = None,
) -> MarketData:
    """Return the market with its joined and derived features, if the plan has any."""
    if not plan.feature_plan:
        return market
    from barstore.pipeline.features.derive_rows import derive_rows

    keep, state_file = (
        choose_rows(workspace, market, plan.windowed),
        store and store / FEATURE_STATE,
    )
    return derive_rows(
        workspace, market, plan.feature_plan, plan.members, keep, earlier, state_file
    )


def read_clean_bars(
    plan: BuildPlan, workspace: Workspace, hashes_in: Path | None = None
) -> MarketData:
    """Return the bars in market time. Write their hashes to the folder `hashes_in`, if given."""
    market = scan_bars(plan, workspace, UtcOffsets(), hashed=hashes_in is not None)
    if not market.bars.instruments:
        raise no_bars_error(market)
    if plan.on_scan:
        plan.on_scan(market)
    conversion = plan_market_time(plan, market)
    if hashes_in:
        counts = conversion.selected_counts(market) if conversion else market.bars.counts
        market = write_hashes(workspace, hashes_in, market, counts)
    market = conversion.apply(workspace, market) if conversion else market
    if not market.bars.instruments:
        calendar, end = plan.settings.market.calendar, plan.settings.read.end
        raise NoWindowError(
            f"no bar lies in the hours of --calendar {calendar}; check the calendar and --tz"
            if market.drop_counts["outside_hours"]
            else f"no bar is of a day up to --end {end}; choose a later --end"
        )
    if whole := market.all_instruments:
        workspace.release(lambda: whole.bars.release_before(None))
        market = replace(market, all_instruments=None)
    if market.settings.market.merges_days:
        market = merge_days(workspace, market, market.bars.days)
        plan.diagnostics.notes.append(merge_note(DAY // SECOND, market.columns.values))
    return _without_empty_features(plan, market) if plan.default_features else market


def scan_bars(
    plan: BuildPlan, workspace: Workspace, offsets: UtcOffsets, hashed: bool
) -> MarketData:
    """Return the bars with the sources' own times, except that night bars are in true order."""
    columns, settings, notes = plan.columns, plan.settings, plan.diagnostics.notes
    with detecting_changes(plan.sources.tables):
        whole = _scan_all_instruments(plan, workspace, offsets)
        offsets = whole.scan_counts.offsets if whole else offsets
        wanted = plan.instruments_to_read
        market = read_market(
            workspace, columns, settings, plan.rule, plan.until, offsets, hashed, wanted=wanted
        )
    if not (market := market.within(whole)).whole.bars.instruments:
        return market
    if columns.clock.adopted or columns.clock.zone == AS_WRITTEN:
        zone = market.columns.clock.zone
        notes.append(f"days and times follow {zone}, as the timestamps do; --tz sets another zone")
    notes += market.scan_counts.skipped.sentences("line")
    if plan.exchange:
        market = market_time.with_schedule(market, plan.exchange)
    if market_time.nights_need_moving(market):
        market = market_time.with_true_nights(workspace, market, hashed=hashed)
        notes.append("night bars carry their trading day's date, and were moved to their own dates")
    return market


def _scan_all_instruments(
    plan: BuildPlan, workspace: Workspace, offsets: UtcOffsets
) -> MarketData | None:
    """With --instruments, read the times of all bars, if any result depends on the others.

    The close is read too, to recognise placeholder rows.
    """
    read = plan.settings.read
    infers = plan.interval is None and plan.settings.looks_at_first_days
    if not plan.instruments_to_read or not (plan.needs_labels or plan.rule.has_nights or infers):
        return None
    settings = replace(plan.settings, read=replace(read, instruments=None, duplicates="first"))
    columns, offsets = only_columns(plan.columns, ("close",)), UtcOffsets(dict(offsets.seen))
    for mapped in plan.columns.tables:
        if isinstance(mapped.table, StreamTable):
            file = TemporaryFile(dir=workspace.folder)  # noqa: SIM115 (the workspace closes it)
            request = Request(mapped.layout.positions, batch_rows=workspace.budget.batch_rows)
            mapped.table.save(request, workspace.open_files.enter_context(file))
    try:
        stage = "scan all instruments"
        return read_market(
            workspace, columns, settings, plan.rule, plan.until, offsets, False, stage
        )
    except InputError as error:
        plan.diagnostics.warnings.append(
            "only the bars of --instruments make the trading days, so a label may span a "
            f"suspension. The other instruments cannot be read: {error}"
        )
        return None


def plan_market_time(plan: BuildPlan, market: MarketData) -> MarketTimePlan | None:
    """Return how to convert the scanned bars to market time, or None if they are in it already."""
    spec = market.settings.market
    needs_exact_end = plan.until is not None or (spec.day_start and market.settings.read.end)
    merges_within_days = spec.resample and not spec.merges_days
    needs_sessions = merges_within_days or market.window.spans
    if not (spec.stamp or needs_sessions or plan.exchange or needs_exact_end):
        return None
    return MarketTimePlan(market, plan.exchange, plan.diagnostics.notes, plan.interval, plan.until)


def find_windows(
    plan: BuildPlan,
    workspace: Workspace,
    market: MarketData,
    history: StoredHistory | None = None,
    *,
    fit: bool = False,
) -> WindowSet:
    """Return the windows, with their labels and, with `fit`, the sums for the statistics."""
    kind = labeller_class(market.window)
    labeller = kind(market, plan.given_labels) if plan.needs_labels else None
    history = history or StoredHistory.empty(len(market.bars.instruments))
    return WindowFinder(market, history, labeller, plan.universe, fit=fit).find(workspace)


def _without_empty_features(plan: BuildPlan, market: MarketData) -> MarketData:
    """Drop default features without values, or with values only in the instruments' last bars.

    Charting programs export the latter.
    """
    bars, features = market.bars, plan.columns.features
    empty, last_only = list[str](), list[str]()
    for column, name in enumerate(features):
        if not (values := bars.rows_read - market.missing[column]):
            empty.append(name)
        elif market.missing[column] and bars.counts.max() >= _LONG_HISTORY_BARS:
            in_last_bars = np.count_nonzero(~np.isnan(bars.take(bars.stops - 1).column(column)))
            last_only += [name] * int(values == in_last_bars)
    if not (kept := tuple(n for n in market.window.features or () if n not in empty + last_only)):
        return market
    reasons = {"without a single value": empty, "with a value in the last bar alone": last_only}
    plan.diagnostics.notes.extend(
        f"columns {why} were left out: {listed(names)}" for why, names in reasons.items() if names
    )
    return market.with_features(kept)
