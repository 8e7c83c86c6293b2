"""Describe a build for its manifest and its summary. docs/format.md lists the keys."""

from typing import Any

from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.builder.plan import BuildPlan
from barstore.pipeline.windows.window_set import LEFT_OUT, WindowSet
from barstore.store.time.clock import day_text

Report = dict[str, Any]


def describe_build(plan: BuildPlan, market: MarketData, windows: WindowSet) -> Report:
    """Return the part of the report that is known before anything is written."""
    calendar = market.bars.calendar
    return {
        "files": len(plan.sources.tables),
        "inputs": plan.sources.inputs,
        "time_column": plan.columns.time,
        "instrument_column": plan.columns.instrument,
        "zone": plan.columns.clock.zone,
        "instruments": len(market.bars.instruments),
        "days": len(calendar),
        "first_day": day_text(calendar[0]),
        "last_day": day_text(calendar[-1]),
        "bar_seconds": market.bars.bar_seconds(),
        "market_time": market.time_record,
        "source_rows": market.row_counts(),
        "decisions": len(windows) + windows.left_out.total(),
        "left_out": {reason: windows.left_out[reason] for reason in LEFT_OUT},
        "labelled": windows.labelled,
        "padded": windows.padded,
        "notes": plan.diagnostics.notes,
        "warnings": list(plan.diagnostics.warnings),
    }


def describe_sources(plan: BuildPlan, market: MarketData) -> list[dict[str, Any]]:
    """Return the manifest's sources. `whole` means that --end left no bar for a later append."""
    whole = {"whole": plan.settings.read.end is None}
    return [table.to_json(market.rows_of(table)) | whole for table in plan.sources.tables]
