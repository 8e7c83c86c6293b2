"""Turn raw bars into a model's input, with the build's own stages and no store."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from barstore.errors import InputError
from barstore.formatting import counted, duration, listed
from barstore.machine import release_free_memory
from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.builder.checks import check_windows
from barstore.pipeline.builder.plan import plan_build
from barstore.pipeline.builder.report import describe_build
from barstore.pipeline.builder.resume import temporary_workspace
from barstore.pipeline.builder.stages import find_windows, read_bars
from barstore.pipeline.builder.stored_settings import (
    EARLIER_DEFAULTS,
    features_needed_by,
    replay,
    run_interval,
)
from barstore.pipeline.execution.workspace import Workspace
from barstore.pipeline.output.write_rows import warn_of_overflows
from barstore.pipeline.settings.build_options import options_with_role
from barstore.pipeline.sources.find_files import checksum_of
from barstore.pipeline.sources.open_sources import Source
from barstore.pipeline.windows.decisions import Mask
from barstore.pipeline.windows.normalised_rows import normalised_rows
from barstore.pipeline.windows.time_order import TimeOrder
from barstore.pipeline.windows.window_set import WindowSet
from barstore.store.base.units import DAY, SECOND, Ints
from barstore.store.format.index import bar_mask
from barstore.store.format.manifest import ROW_TYPE, Stats
from barstore.store.format.schema import StoredSettings
from barstore.store.reader import windows_by_start

Floats32 = NDArray[np.float32]
Batches = Iterator[tuple[Floats32, Mask | None]]
"""Batches of windows, each with its mask of real bars if the windows are padded."""
_RowsAndRecords = tuple[Floats32, NDArray[np.void]]

_ROWS_AT_ONCE = 1 << 15  # the model takes the time here, so a build's larger chunks gain nothing
_WINDOWS_AT_ONCE = 1 << 14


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
        settings, replayed = replay(stored, {**given, **lifted})
        with features_needed_by("run", settings):
            plan = stack.enter_context(plan_build(source, settings, scratch, replayed=replayed))
        budget = plan.budget.limited_to(max(_ROWS_AT_ONCE, 8 * settings.window.lookback))
        interval = None if given.keys() & {"stamp", "day_start"} else run_interval(store)
        self._plan = replace(plan, budget=budget, interval=interval, needs_labels=False)
        self._scratch = scratch
        self._stats, self._bar_seconds = Stats.of(store["stats"]), store.get("bar_seconds")
        self._daily = StoredSettings.from_json(store["settings"]).is_daily
        self.warnings, self.report = plan.diagnostics.warnings, dict[str, Any]()
        if settings.read.instruments and "instruments" not in given:
            note = "only the run's --instruments are scored; --instruments '*' takes all"
            plan.diagnostics.notes.append(note)

    def checksum(self) -> dict[str, Any]:
        """Return the number of source files, and one checksum of their contents."""
        files = list({table.file: None for table in self._plan.sources.tables if table.file})
        return {"files": len(files), "checksum": checksum_of(files, self._plan.budget.threads)}

    def scored(
        self, score: Callable[[Batches], Iterator[Floats32]], batch_size: int
    ) -> Iterator[tuple[Ints, list[str], NDArray[np.int32], Floats32]]:
        """Pass all windows through `score`, and yield the scores in parts, in a store's order.

        A part has the dates, all instrument names, each score's index into them, and the scores.
        """
        with temporary_workspace(self._plan, self._scratch) as workspace:
            market = read_bars(self._plan, workspace)
            windows = find_windows(self._plan, workspace, market)
            self._check(market, windows)
            file = workspace.scratch(np.float32)
            release_free_memory()  # what the scan freed, before the model allocates its own
            for part in score(self._batches(self._rows(workspace, market, windows), batch_size)):
                file.append(part)
            order = TimeOrder(windows, market.bars.instruments, _WINDOWS_AT_ONCE)
            scores = file.mapped()
            for _, positions, instruments in map(order.windows_in, order.spans):
                times = market.columns.clock.local(windows.times_at(positions))
                dates = market.bars.days.of_local(times) * DAY if self._daily else times
                yield dates, order.instruments, instruments, scores[positions]

    def _check(self, market: MarketData, windows: WindowSet) -> None:
        if not len(windows):
            left_out = windows.left_out.items()
            reasons = [f"{n:,} for {reason.replace('_', ' ')}" for reason, n in left_out if n]
            raise InputError(
                f"no window to score (decisions left out: {listed(reasons)}); the run needs "
                f"{counted(market.window.fewest_bars, 'bar')} of an instrument up to a decision, "
                "so add earlier bars, and check --start and --end"
            )
        check_windows(self._plan, market, windows, needs_fit=False)
        self.report = describe_build(self._plan, market, windows)
        trained, found = self._bar_seconds, self.report["bar_seconds"]
        if market.differs_in_length(round((trained or 0) * SECOND)):
            self.warnings.append(
                f"the run was trained on bars of {duration(trained)}, and these are "
                f"of {duration(found)}; check the source"
            )

    def _rows(
        self, workspace: Workspace, market: MarketData, windows: WindowSet
    ) -> Iterator[_RowsAndRecords]:
        """Yield each chunk's rows, and its windows with starts that count from the first row."""
        rows, overflows = np.empty((0, len(self._stats.mean)), ROW_TYPE), 0
        work = partial(normalised_rows, market, windows, self._stats)
        results = workspace.run("score", work, windows.chunks, lambda placed: placed.chunk.rows)
        for placed, (new_rows, count) in zip(windows.chunks, results, strict=True):
            workspace.release(partial(market.bars.release_before, placed.chunk.instruments[-1]))
            earlier = rows[-market.window.lookback :]  # windows may begin in the previous chunk
            rows, overflows = np.concatenate([earlier, new_rows]), overflows + count
            if len(records := windows.records[placed.records].copy()):
                records["start"] -= placed.first_row - len(earlier)
                yield rows, records
        warn_of_overflows(workspace, overflows)

    def _batches(self, chunks: Iterator[_RowsAndRecords], size: int) -> Batches:
        """Fill batches across chunks, so that not even a score's rounding depends on the chunks."""
        window, parts, room = self._plan.settings.window, list[_RowsAndRecords](), size

        def batch() -> tuple[Floats32, Mask | None]:
            x, records = map(np.concatenate, zip(*parts, strict=True))
            parts.clear()
            return x, bar_mask(records["bars"], window.lookback) if window.padded else None

        for rows, records in chunks:
            by_start = windows_by_start(rows, window.lookback)
            while len(taken := records[:room]):
                parts.append((by_start[taken["start"]], taken))
                records, room = records[room:], room - len(taken) or size
                if room == size:
                    yield batch()
        if parts:
            yield batch()
