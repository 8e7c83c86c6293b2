"""Turn raw bars into a model's input, with the build's own stages and no store."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import asdict

from barstore.errors import InputError
from barstore.formatting import counted, duration, listed
from barstore.options import day
from barstore.pipeline.bars.market_data import MarketData, only_columns, read_market
from barstore.pipeline.bars.query_history import UNKNOWN_REACH, WarmUp
from barstore.pipeline.bars.sorted_bars import SortedBars
from barstore.pipeline.bars.usual_day import partial_days, partial_warning, usual_day
from barstore.pipeline.builder.checks import check_windows
from barstore.pipeline.builder.feature_checks import lacking_history, lacking_instruments
from barstore.pipeline.builder.plan import plan_build
from barstore.pipeline.builder.report import describe_build
from barstore.pipeline.builder.resume import temporary_workspace
from barstore.pipeline.builder.stages import find_windows, read_bars, read_clean_bars
from barstore.pipeline.builder.stored_settings import (
    EARLIER_DEFAULTS,
    features_needed_by,
    replay,
    run_interval,
)
from barstore.pipeline.execution.workspace import Workspace
from barstore.pipeline.output.write_hashes import instrument_ids
from barstore.pipeline.predict_input_windows import RawWindows
from barstore.pipeline.settings.build_options import ReadSpec, options_with_role
from barstore.pipeline.sources.find_files import checksum_of
from barstore.pipeline.sources.open_sources import Source
from barstore.pipeline.sources.parsing.utc_offsets import UtcOffsets
from barstore.pipeline.sources.sql.query import uses_history
from barstore.pipeline.sources.sql.reach import reach_of
from barstore.pipeline.windows.decisions import Mask
from barstore.pipeline.windows.window_set import WindowSet
from barstore.store.base.sorted_arrays import offsets_of, search
from barstore.store.base.units import SECOND
from barstore.store.format.manifest import Stats
from barstore.store.format.schema import BarRecord, convert
from barstore.store.time.clock import EARLIEST, day_number, day_text

_ROWS_AT_ONCE = 1 << 15  # the model takes the time here, so a build's larger chunks gain nothing


class RawBars:
    """Sources that are read in the same way as the store that a run was trained on.

    `store` is the run's record of that store, and `given` are the user's options, in which "*"
    lifts a restriction of the run. `stack` keeps the plan's temporary files and cluster open.
    """

    def __init__(
        self,
        source: Source,
        store: Mapping[str, Any],
        given: Mapping[str, Any],
        scratch: Path,
        stack: ExitStack,
    ) -> None:
        recorded = EARLIER_DEFAULTS | store["settings"]
        stored = {name: recorded.get(name) for name in options_with_role("feature", "window")}
        restrictions = ("instruments", "universe", "sql")
        lifted = {name: None for name in restrictions if given.get(name) in ("*", ["*"], ("*",))}
        reading = {**given, **lifted}
        reading.pop("instruments", None)  # cross-sections keep the run's members
        settings, replayed = replay(stored, reading)
        chosen = ReadSpec.pick({**given, **lifted}) if "instruments" in given else settings.read
        with features_needed_by("run", settings):
            plan = stack.enter_context(plan_build(source, settings, scratch, replayed=replayed))
        plan = plan.only_for(chosen.instruments)
        budget = plan.budget.limited_to(max(_ROWS_AT_ONCE, 8 * settings.window.lookback))
        interval = None if given.keys() & {"stamp", "day_start"} else run_interval(store)
        self.plan = replace(plan, budget=budget, interval=interval, needs_labels=False)
        self._scratch, self._chosen = scratch, bool(given.get("instruments") and not lifted)
        self._record, self._train_windows = convert(store, BarRecord), store.get("train_windows")
        boundaries = filter(None, map(recorded.get, ("valid_from", "test_from", "end")))
        self._first_boundary = min(map(day, boundaries), default=None)
        self._stats, self._bar_seconds = Stats.of(store["stats"]), store.get("bar_seconds")
        self.warnings, self.report = plan.diagnostics.warnings, dict[str, Any]()
        if settings.read.instruments and "instruments" not in given:
            note = "only the run's --instruments are scored; --instruments '*' takes all"
            plan.diagnostics.notes.append(note)

    def checksum(self) -> dict[str, Any]:
        """Return the number of source files, and one checksum of their contents."""
        files = list({table.file: None for table in self.plan.sources.tables if table.file})
        return {"files": len(files), "checksum": checksum_of(files, self.plan.budget.threads)}

    def last_days(self) -> dict[str, str]:
        """Read the bars, and return the trading day of each instrument's last one."""
        with temporary_workspace(self.plan, self._scratch) as workspace:
            bars = read_clean_bars(self.plan, workspace).bars
            days = bars.days.of_local(bars.days.clock.local(bars.times(bars.stops - 1)))
            return dict(zip(bars.instruments, map(day_text, days), strict=True))

    @contextmanager
    def opened(self) -> Iterator[RawWindows]:
        """Read the bars, and yield their windows. The scratch files last as long as the block."""
        with temporary_workspace(self.plan, self._scratch) as workspace:
            market = read_bars(self.plan, workspace)
            windows = find_windows(self.plan, workspace, market)
            self._check(market, windows)
            if uses_history(self.plan.settings.file_format.sql):
                self._check_history(workspace, market, windows)
            yield RawWindows(workspace, market, windows, self._stats)

    def _check(self, market: MarketData, windows: WindowSet) -> None:
        if lacking := lacking_history(self.plan, market, windows, self._record.first_day):
            if not len(windows):
                raise InputError(f"no window to score: {lacking}")
            self.warnings.append(lacking)
        if not len(windows):
            bar = "decision bar" if self.plan.settings.window.window_of == "decisions" else "bar"
            left_out = windows.left_out.items()
            reasons = [f"{n:,} for {reason.replace('_', ' ')}" for reason, n in left_out if n]
            raise InputError(
                f"no window to score (decisions left out: {listed(reasons)}); the run needs "
                f"{counted(market.window.fewest_bars, bar)} of an instrument up to a decision, "
                "so add earlier bars, and check --start and --end"
            )
        check_windows(self.plan, market, windows, needs_fit=False)
        self.report = describe_build(self.plan, market, windows)
        trained, found = self._bar_seconds, self.report["bar_seconds"]
        if trained and market.differs_in_length(round(trained * SECOND)):
            self.warnings.append(
                f"the run was trained on bars of {duration(trained)}, and these are "
                f"of {duration(found)}; check the source"
            )
        self._check_days(market)

    def _check_days(self, market: MarketData) -> None:
        """Warn if the last day, or a day after the store's last, falls short of the usual day."""
        record, calendar, start = self._record, market.bars.calendar, self.plan.settings.read.start
        if record.usual_day:
            self.warnings += lacking_instruments(self.plan, market, record.usual_day.instruments)
        first = last = len(calendar) - 1
        is_new = record.last_day and calendar[-1] > day_number(record.last_day)
        if record.last_day and is_new:
            since = max(day_number(record.last_day) + 1, day_number(start or record.last_day))
            first = min(max(int(calendar.searchsorted(since)), 1), last)  # the first is history
        recent = usual_day(market, last)
        usual = asdict(record.usual_day) if record.usual_day else recent
        if usual and (self._chosen or (recent and not is_new)):  # there may be fewer on purpose
            names = min(usual["instruments"], recent["instruments"] if recent else 0)
            usual = usual | {"instruments": names}
        advice = "scores from it may be wrong, so check the source, or leave it out with --end"
        self.warnings += partial_warning(partial_days(market, usual, first, by_clock=True), advice)

    def _check_history(self, workspace: Workspace, market: MarketData, windows: WindowSet) -> None:
        """Warn of windows for which --sql had fewer earlier bars than it had in the store."""
        reach, bars = reach_of(self.plan.settings.file_format.sql or ""), market.bars
        if reach.known and not reach.chains:
            return
        source = self._source_times(workspace)
        warm_up = WarmUp.of(source, reach)
        ids = instrument_ids(source.instruments, bars.instruments)
        is_cut = self._cut_short(source, len(windows))[ids] & (windows.counts > 0)
        last_short = source.times(np.maximum(warm_up.stops - 1, source.first))[ids]
        workspace.release(lambda: source.release_before(None))
        if not reach.known and is_cut.any():
            self.warnings.append(
                f"the run's --sql may look at earlier bars ({UNKNOWN_REACH}), and these begin "
                "later than the store's; the first scores may differ from the store's, so give "
                "all the history that it needs before --start"
            )
        is_cut &= (warm_up.stops > source.first)[ids]
        row = bars.first_from(last_short + (market.settings.market.stamp == "start"))
        until = bars.times(np.minimum(row + market.window.lookback, bars.stops) - 1)
        offsets = offsets_of(windows.counts)
        stops = search(windows.times_at, offsets[:-1], offsets[1:], until + 1)
        if not (counts := (stops - offsets[:-1]) * is_cut).any():
            return
        latest = windows.times_at(stops[counts > 0] - 1).max(keepdims=True)
        later = bars.calendar[bars.calendar > bars.days.of_local(bars.days.clock.local(latest))]
        advice = f", or score from --start {day_text(later[0])}" if len(later) else ""
        total = warm_up.rows + market.window.lookback
        can_add = (
            warm_up.reach == counted(warm_up.rows, "bar") and not market.settings.market.resample
        )
        in_all = f" ({total:,} of each instrument in all)" if can_add else ""
        self.warnings.append(
            f"the run's --sql looks back over {warm_up.reach}, and these bars begin too late for "
            f"{counted(int(counts.sum()), 'window')}, such as the first of "
            f"{bars.instruments[int(counts.argmax())]}, so those scores may differ from the "
            f"store's; give {warm_up.reach} before the {market.window.lookback:,} bars of the "
            f"first window that you need{in_all}, and its day as --start{advice}"
        )

    def _cut_short(self, bars: SortedBars, windows: int) -> Mask:
        """Return for each instrument whether it seems to have had bars before these.

        The run knows the first bar of its store's instruments. Any other counts as newly listed
        if it begins on a later day than most. A run that does not know its store's first day
        takes bars for the whole history if they begin before its store's splits and --end, and give
        as many windows as it was trained on.
        """
        record = self._record
        days = bars.days.of_local(bars.days.clock.local(firsts := bars.times(bars.first)))
        is_late = windows < (self._train_windows or 0)
        if began_by := record.first_day or self._first_boundary:
            is_late = days.min() > day_number(began_by) or (is_late and not record.first_day)
        guess = is_late & (days <= np.sort(days)[(len(days) - 1) // 2])
        stored = np.array([(record.first_bars or {}).get(n, EARLIEST) for n in bars.instruments])
        return np.where(stored == EARLIEST, guess, firsts > stored)

    def _source_times(self, workspace: Workspace) -> SortedBars:
        """Read the result of --sql again, with the sources' own times and whatever --start is."""
        plan, read = self.plan, replace(self.plan.settings.read, start=None, duplicates="first")
        settings, columns = (
            replace(plan.settings, read=read),
            only_columns(plan.columns, ("close",)),
        )
        stage = "scan for the history of --sql"
        return read_market(
            workspace, columns, settings, plan.rule, None, UtcOffsets(), False, stage
        ).bars
