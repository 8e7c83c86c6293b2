"""Check the windows found: raise if the store would be unusable, and collect warnings."""

from collections.abc import Mapping
from typing import Any

from barstore.errors import InputError, NoWindowError, SettingsError
from barstore.formatting import counted, listed
from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.bars.quality import assess_quality, night_warning
from barstore.pipeline.builder.plan import BuildPlan
from barstore.pipeline.execution.workspace import Workspace
from barstore.pipeline.settings.build_options import SplitSpec
from barstore.pipeline.windows.decision_rule import drifting_decisions
from barstore.pipeline.windows.window_set import NOT_CHOSEN, WindowSet
from barstore.store.base.units import Ints
from barstore.store.format.label_kinds import LABEL_KINDS
from barstore.store.format.schema import StoredSettings
from barstore.store.time.clock import day_number, day_text
from barstore.store.value_table import unmatched_names


def check_windows(plan: BuildPlan, market: MarketData, windows: WindowSet, needs_fit: bool) -> None:
    """Raise if there is no window or none to fit on, and warn of options that matched nothing."""
    if not len(windows):
        raise NoWindowError(_why_no_window(plan, market, windows))
    if not windows.fitted and needs_fit:
        split, first = next(iter(plan.settings.split.boundaries.items()))
        raise SettingsError(
            f"no window is decided before --{split}-from {first}, so there is nothing to fit "
            f"statistics on ({_span(market)}); move it later, or give --stats-from"
        )
    read, days, warnings = plan.settings.read, market.bars.calendar, plan.diagnostics.warnings
    if absent := sorted(set(read.instruments or ()) - set(market.bars.instruments)):
        warnings.append(f"--instruments names some that have no bars: {listed(absent)}")
    if (market.window.every_bars or 1) > 1:
        plan.diagnostics.notes.extend(drifting_decisions(market, windows))
    if universe := plan.universe:
        days = days[days >= day_number(read.start)] if read.start else days
        warn_of_days_without_members(plan, days)
        names = market.bars.instruments
        warnings += filter(None, [unmatched_names("--universe", universe.instrument_ids, names)])
        if absent := sorted(universe.instrument_ids.keys() - market.bars.instruments):
            plan.diagnostics.notes.append(
                f"members of --universe without bars: {listed(absent, 5)}"
            )


def warn_of_days_without_members(plan: BuildPlan, days: Ints) -> None:
    """Warn if --universe has no member on some of these trading days."""
    if plan.universe and len(empty := plan.universe.empty_days(days)):
        plan.diagnostics.warnings.append(
            f"--universe has no member on {counted(len(empty), 'trading day')}, the first on "
            f"{day_text(empty[0])}; a row with one date makes a member for that day only"
        )


def check_labels(plan: BuildPlan, market: MarketData, windows: WindowSet) -> None:
    """Raise if --labels or --label vwap gives no label, and warn of labels that are missing."""
    notes, warnings = plan.diagnostics.notes, plan.diagnostics.warnings
    horizon = market.window.horizons[0]
    if windows.withheld.count and not windows.with_exit:
        raise InputError(f"--label vwap gives no label: {_why_withheld(plan, windows)}")
    warn_of_withheld_labels(plan, windows)
    if given := plan.given_labels:
        if not windows.labelled:
            raise InputError(
                f"no label in {given.source} matches a window: they run from "
                f"{given.describe()}, and {_make_them_agree(market)}"
            )
        names = market.bars.instruments
        warnings += filter(None, [unmatched_names("--labels", given.instruments, names)])
        if (unused := given.count - windows.labelled) > 0:
            notes.append(f"{counted(unused, 'label')} of {given.source} went to no window")
    elif market.columns.close is None and not market.window.label_columns:
        warnings.append("the bars have no close column, so the store has no labels")
    elif not windows.labelled and not windows.withheld.count:
        label = StoredSettings.from_json(market.settings.to_json()).describe_label(horizon)
        warnings.append(
            "no window has an exit --horizon later, so there are no labels: a label is "
            f"{label}, and {_span(market)}"
        )
    if market.window.every and LABEL_KINDS[market.window.label].entry_day:
        notes.append(
            f"with --label {market.window.label}, --horizon {horizon} means "
            f"{counted(int(horizon), 'trading day')}, and all decisions of a day share one label; "
            "to hold for bars or minutes, use --label next-bar"
        )


def warn_of_withheld_labels(plan: BuildPlan, windows: WindowSet) -> None:
    """Warn of the labels that are NaN because `amount / volume` disagrees with the prices."""
    if count := windows.withheld.count:
        plan.diagnostics.warnings.append(
            f"--label vwap left out {counted(count, 'label')}: {_why_withheld(plan, windows)}"
        )


def check_quality(
    workspace: Workspace, market: MarketData, first_day: int | None = None
) -> dict[str, dict[str, Any]]:
    """Return the quality findings from `first_day` (or --start) on; warn of the harmful ones."""
    spec, start, bars = market.settings.market, market.settings.read.start, market.bars
    quality = assess_quality(workspace, market, first_day or (day_number(start) if start else None))
    warnings = workspace.diagnostics.warnings
    if (jumps := quality["price_jumps"])["count"] and not spec.adjust:
        warnings.append(
            f"prices jump overnight as in a split ({counted(jumps['count'], 'time')}, such as "
            f"{jumps['example']}), and labels take that for a return; give --adjust a column of "
            "factors, or use adjusted prices"
        )
    if (mixed := quality["mixed_bar_lengths"])["count"] and spec.stamp == "start":
        warnings.append(f"--stamp start assumed one length for all bars, unlike {mixed['example']}")
    if (missing := quality["missing_days"])["count"] and spec.calendar:
        warnings.append(
            f"{counted(missing['count'], 'trading day')} of {spec.calendar} had no bar, the first "
            f"on {missing['example']}; windows and labels reach across them"
        )
    if (schedule := market.schedule) and market.drop_counts["outside_hours"] > bars.counts.sum():
        open_per_day = (schedule.hours.closes - schedule.hours.opens).sum() / len(schedule.days)
        if bars.counts.max() * bars.bar_length() < 0.6 * open_per_day * len(bars.calendar):
            warnings.append(
                f"most bars lie outside the hours of {spec.calendar}, and the rest do not fill "
                "them; if the times are not the exchange's, name their zone with --tz"
            )
    if schedule and bars.calendar[-1] > schedule.last_known_day:
        warnings.append(
            f"--calendar {spec.calendar} ends on {day_text(schedule.last_known_day)}, so later "
            "days are taken to have its usual hours and no holidays; upgrade exchange_calendars"
        )
    warnings += filter(None, [night_warning(market)])
    return quality


def empty_split_warnings(counts: Mapping[str, int], spec: SplitSpec) -> list[str]:
    """Return a warning for each requested split that has no windows."""
    names = ("train", *spec.boundaries)
    return [f"the {name} split has no windows" for name in names if not counts[name]]


def _why_no_window(plan: BuildPlan, market: MarketData, windows: WindowSet) -> str:
    window, left_out = market.window, windows.left_out
    if plan.universe and 0 < left_out["not_in_universe"] == left_out.total():
        return (
            f"no decision is of a member of --universe {plan.universe.path}: it has "
            f"{listed(map(repr, plan.universe.instrument_ids), 3)}, and {_make_them_agree(market)}"
        )
    if count := left_out[NOT_CHOSEN]:
        return (
            f"--where is false or missing at all of the {counted(count, 'decision')} that could "
            "have a window; check the expression, and that the bars cover its spans"
        )
    if left_out["missing_cell"]:
        [(name, count)] = windows.missing_cells.most_common(1)
        program = plan.feature_plan.program if plan.feature_plan else None
        if program and name in program.outputs and program.warm_up[name].in_days(1):
            return (
                f"every full-length window has a missing value ({name} lacks {count:,} values, "
                f"and needs {program.warm_up[name]} before its first); give earlier bars, or use "
                "shorter spans, a shorter --lookback or --missing mean"
            )
        return (
            f"every full-length window has a missing value ({name} lacks {count:,} values); "
            "leave that column out of --features, or use another --missing"
        )
    if left_out["long_gap"]:
        return "every full-length window contains a gap longer than --max-gap; increase --max-gap"
    longest = (market.window_bars if window.window_of else market.bars).counts.max()
    if left_out["short_history"] or longest < window.fewest_bars:
        noun = "decision bar" if window.window_of else "bar"
        flag = "--min-lookback" if window.padded else "--lookback"
        return (
            f"no decision has the {counted(window.fewest_bars, noun)} that {flag} asks for "
            f"(the longest instrument has {longest:,}, by "
            f"{market.columns.instrument}); lower {flag}"
        )
    return f"no bar is a decision ({_span(market)}); check --start, --at and --every"


def _why_withheld(plan: BuildPlan, windows: WindowSet) -> str:
    per_factor = f" / {adjust}" if (adjust := plan.settings.market.adjust) else ""
    return (
        f"amount / volume disagrees with the prices ({windows.withheld.example}). Perhaps only "
        "the prices are adjusted, or the units differ (lots, thousands, contracts, an index); use "
        "--label next-open, or correct the amount, as with "
        f'--sql "SELECT * REPLACE (close * volume{per_factor} AS amount) FROM bars"'
    )


def _span(market: MarketData) -> str:
    first, last = market.bars.calendar[[0, -1]]
    return f"the bars read run from {day_text(first)} to {day_text(last)}"


def _make_them_agree(market: MarketData) -> str:
    names = listed(map(repr, market.bars.instruments), 3)
    return f"{_span(market)}, with {names}; make the two agree"
