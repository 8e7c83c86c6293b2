"""What a survey comes to: the refusals, the warnings and the report."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from barstore.errors import InputError, NoWindowError, SettingsError
from barstore.formatting import counted, listed
from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.bars.quality import assess, night_warning
from barstore.pipeline.builder.plan import BuildPlan
from barstore.pipeline.execution.workspace import Workspace
from barstore.pipeline.settings.build_options import SplitSpec
from barstore.pipeline.windows.find_windows import LEFT_OUT, WindowSet
from barstore.store.base.units import SECOND
from barstore.store.time.clock import day_text


def check_windows(
    job: BuildPlan, market: MarketData, window_set: WindowSet, *, needs_fit: bool
) -> None:
    """Refuse a store that would be useless, and warn of what was asked for in vain."""
    if not len(window_set.windows):
        raise NoWindowError(_why_no_window(job, market, window_set))
    if not window_set.fitted and needs_fit:
        split, first = next(iter(job.settings.split.boundaries.items()))
        raise SettingsError(
            f"no window is decided before --{split}-from {first}, so there is nothing to fit "
            f"statistics on ({_span(market)}); move it later, or give --stats-from"
        )
    wanted = job.settings.read.instruments or ()
    if absent := sorted(set(wanted) - set(market.bars.instruments)):
        job.warnings.append(f"--instruments names some that have no bars: {listed(absent)}")
    if universe := job.universe:
        days = market.bars.calendar[market.bars.calendar >= (job.first_day or -(1 << 30))]
        if len(empty := universe.empty_days(days)):
            job.warnings.append(
                f"--universe has no member on {counted(len(empty), 'trading day')}, the first on "
                f"{day_text(empty[0])}; a date stands for that day alone"
            )
        if absent := sorted(universe.numbers.keys() - market.bars.instruments):
            job.notes.append(f"members of --universe without bars: {listed(absent, 5)}")


def note_clipped(job: BuildPlan, cells: int) -> None:
    if cells:
        job.warnings.append(f"{counted(cells, 'value')} beyond float32 were set to its limit")


def check_labels(job: BuildPlan, market: MarketData, window_set: WindowSet) -> None:
    if given := job.given_labels:
        if not window_set.labelled:
            raise InputError(
                f"no label in {given.source} matches a window: they run from "
                f"{given.describe()}, and {_span(market)}, with "
                f"{listed(map(repr, market.bars.instruments), 3)}; make the two agree"
            )
        if (unused := int(np.count_nonzero(~np.isnan(given.values))) - window_set.labelled) > 0:
            job.notes.append(f"{counted(unused, 'label')} of {given.source} went to no window")
    elif market.columns.close is None and not job.settings.window.label_columns:
        job.warnings.append("the bars have no close column, so the store has no labels")
    elif not window_set.labelled:
        job.warnings.append("no window has an exit --horizon later, so there are no labels")


def _why_no_window(job: BuildPlan, market: MarketData, window_set: WindowSet) -> str:
    window, left_out = job.settings.window, window_set.left_out
    if job.universe and 0 < left_out["not_in_universe"] == left_out.total():
        return (
            f"no decision is of a member of --universe {job.universe.path}: it has "
            f"{listed(map(repr, job.universe.numbers), 3)}, and {_span(market)}, with "
            f"{listed(map(repr, market.bars.instruments), 3)}; make the two agree"
        )
    if left_out["missing_cell"]:
        [(name, cells)] = window_set.missing_cells.most_common(1)
        return (
            f"each one that is long enough has a missing cell ({name} lacks {cells:,} values); "
            "leave that out of --features, or use another --missing"
        )
    if left_out["long_gap"]:
        return "each one that is long enough spans a pause above --max-gap; raise that"
    if left_out["short_history"] or market.bars.counts.max() < window.fewest_bars:
        flag = "--min-lookback" if window.padded else "--lookback"
        return (
            f"no decision has the {counted(window.fewest_bars, 'bar')} that {flag} asks for "
            f"(the longest instrument has {market.bars.counts.max():,}, by "
            f"{market.columns.instrument}); lower it"
        )
    return f"no bar is a decision ({_span(market)}); check --start, --at and --every"


def report(job: BuildPlan, market: MarketData, window_set: WindowSet) -> dict[str, Any]:
    """What a dry run and a build both say. docs/format.md describes the keys."""
    calendar, left_out = market.bars.calendar, window_set.left_out
    return {
        "files": len(job.tables),
        "inputs": job.inputs,
        "time_column": job.columns.time,
        "instrument_column": job.columns.instrument,
        "zone": job.columns.clock.zone,
        "instruments": len(market.bars.instruments),
        "days": len(calendar),
        "first_day": day_text(calendar[0]),
        "last_day": day_text(calendar[-1]),
        "bar_seconds": market.bars.bar_seconds(),
        "source_rows": market.row_counts(),
        "decisions": len(window_set.windows) + left_out.total(),
        "left_out": {reason: left_out[reason] for reason in LEFT_OUT},
        "labelled": window_set.labelled,
        "padded": window_set.padded,
        "notes": job.notes,
        "warnings": list(job.warnings),
    }


def _span(market: MarketData) -> str:
    first, last = market.bars.calendar[[0, -1]]
    return f"the bars read run from {day_text(first)} to {day_text(last)}"


def check_quality(
    job: BuildPlan, space: Workspace, market: MarketData, first_day: int | None
) -> dict[str, dict[str, Any]]:
    """Returns the findings, and warns of those that can spoil labels."""
    quality, spec = assess(space, market, first_day), job.settings.market
    jumps, mixed, missing = (
        quality[own] for own in ("price_jumps", "mixed_bar_lengths", "missing_days")
    )
    if jumps["count"] and not spec.adjust:
        job.warnings.append(
            f"prices jump overnight as in a split ({counted(jumps['count'], 'time')}, such as "
            f"{jumps['example']}), and labels take that for a return; give --adjust a column of "
            "factors, or use adjusted prices"
        )
    if mixed["count"] and spec.stamp == "start":
        job.warnings.append(
            f"--stamp start took all bars for one length, unlike {mixed['example']}"
        )
    if missing["count"] and spec.calendar:
        job.warnings.append(
            f"{counted(missing['count'], 'trading day')} of {spec.calendar} had no bar, the first "
            f"on {missing['example']}; windows and labels reach across them"
        )
    if (schedule := market.schedule) and market.drop_counts[
        "outside_hours"
    ] > market.bars.counts.sum():
        hours, bars = schedule.hours, market.bars
        a_day = (hours.closes - hours.opens).sum() / len(schedule.days) / SECOND
        if bars.counts.max() * (bars.bar_seconds() or 0) < 0.6 * a_day * len(bars.calendar):
            job.warnings.append(
                f"most bars lie outside the hours of {spec.calendar}, and the rest do not fill "
                "them; if the times are not the exchange's, name their zone with --tz"
            )
    if warning := night_warning(market):
        job.warnings.append(warning)
    return quality


def note_empty_splits(counts: Mapping[str, int], spec: SplitSpec, warnings: list[str]) -> None:
    warnings += [
        f"the {own} split has no windows" for own in ("train", *spec.boundaries) if not counts[own]
    ]


def sources(job: BuildPlan, market: MarketData) -> list[dict[str, Any]]:
    """With `whole` where no bar was left for a later append."""
    whole = job.settings.read.end is None
    return [table.to_json(market.rows_of(table)) | {"whole": whole} for table in job.tables]
