"""Describe a build for its manifest and its summary. docs/format.md lists the keys."""

from typing import TYPE_CHECKING, Any

import numpy as np

from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.bars.usual_day import partial_days, usual_day
from barstore.pipeline.builder.plan import BuildPlan
from barstore.pipeline.sources.sql.query import uses_history
from barstore.pipeline.windows.window_set import LEFT_OUT, NOT_CHOSEN, WindowSet
from barstore.store.reader import Store
from barstore.store.time.clock import day_text

if TYPE_CHECKING:  # a plain build starts sooner without these modules
    from barstore.pipeline.features.expressions.program import Program

Report = dict[str, Any]


def describe_build(plan: BuildPlan, market: MarketData, windows: WindowSet) -> Report:
    """Return the part of the report that is known before anything is written."""
    bars, calendar = market.bars, market.bars.calendar
    usual, first_bars = usual_day(market, last := len(calendar) - 1), None
    if windows.history.rows and plan.stats_source:  # an append, to the store of the statistics
        partial = partial_new_days(plan.stats_source, market, windows, by_clock=True)
    else:
        partial = partial_days(market, usual, last, by_clock=True)
    last_day = day_text(calendar[-1])
    if uses_history(plan.settings.file_format.sql):
        first_bars = dict(zip(bars.instruments, bars.times(bars.first).tolist(), strict=True))
    program = plan.feature_plan.program if plan.feature_plan else None
    reasons = (*LEFT_OUT, NOT_CHOSEN) if market.window.where else LEFT_OUT
    return {
        "files": len(plan.sources.tables),
        "inputs": plan.sources.inputs,
        "time_column": plan.columns.time,
        "instrument_column": plan.columns.instrument,
        "zone": plan.columns.clock.zone,
        "instruments": len(market.bars.instruments),
        "days": len(calendar),
        "first_day": day_text(calendar[0]),
        "last_day": last_day,
        "bar_seconds": market.bars.bar_seconds(),
        "market_time": market.time_record,
        "calendar_version": plan.exchange and plan.exchange.version,
        "usual_day": usual,
        "partial_last_day": next((text for text in partial if text.startswith(last_day)), None),
        "first_bars": first_bars,
        "derived": _describe_derived(program, market) if program else None,
        "source_rows": market.row_counts(),
        "decisions": len(windows) + windows.left_out.total(),
        "left_out": {reason: windows.left_out[reason] for reason in reasons},
        "labelled": windows.labelled,
        "padded": windows.padded,
        "notes": plan.diagnostics.notes,
        "warnings": list(plan.diagnostics.warnings),
    }


def _describe_derived(program: "Program", market: MarketData) -> Report:
    """Return how far each derived feature looks back, and the days before its first value."""
    return {
        name: {
            "reach": str(program.reach[name]),
            "warm_up_days": program.warm_up[name].in_days(market.bars_per_day),
        }
        for name in program.outputs
    }


def partial_new_days(
    store: Store, market: MarketData, windows: WindowSet, *, by_clock: bool = False
) -> list[str]:
    """Describe the days of an append that fall short of the store's usual day.

    `market` is the store's tail joined with the new bars. The day before those shows whether the
    market has grown, and stands in for the `usual_day` that an older store lacks.
    """
    report, history = store.manifest.report, windows.history
    first = int(market.bars.days.deadlines()[:, 0].searchsorted(history.first_new_time.min()))
    usual, before = report.get("usual_day"), usual_day(market, first, 1)
    if before and not usual:  # the tail has only some of that day's bars
        stored = history.omitted_bars + market.bars.first_from(history.first_new_time)
        bars = round(float(np.median(stored - market.bars.first)) / report["days"])
        usual = before | {"bars": bars, "fewest_bars": int(0.7 * bars)}
    elif before and usual:
        usual = usual | {"instruments": max(usual["instruments"], before["instruments"])}
    return partial_days(market, usual, first, by_clock=by_clock, stored_day=report["last_day"])


def describe_sources(plan: BuildPlan, market: MarketData) -> list[dict[str, Any]]:
    """Return the manifest's sources. `whole` means that --end left no bar for a later append."""
    whole, spans = plan.settings.read.end is None, market.scan_counts.spans
    return [
        table.to_json(market.rows_of(table)) | {"whole": whole, "span": spans.get(table)}
        for table in plan.sources.tables
    ]
