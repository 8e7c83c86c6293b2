"""Scoring bars without a store: the build's own stages, with a model in place of the files."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from barstore.errors import InputError
from barstore.formatting import counted, duration, listed
from barstore.machine import release_free_memory
from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.builder import checks
from barstore.pipeline.builder.plan import BuildPlan, prepared
from barstore.pipeline.builder.stored_settings import needed_by, replay
from barstore.pipeline.execution.workspace import Workspace
from barstore.pipeline.settings.build_options import MarketSpec
from barstore.pipeline.settings.format_options import FormatSpec
from barstore.pipeline.sources.find_files import checksum_of
from barstore.pipeline.sources.open_sources import Source
from barstore.pipeline.windows.decisions import Mask
from barstore.pipeline.windows.find_windows import WindowSet
from barstore.pipeline.windows.normalised_rows import chunk_rows
from barstore.pipeline.windows.time_order import TimeOrder
from barstore.store.base.units import DAY, Ints
from barstore.store.format.index import real_bars
from barstore.store.format.index_layout import is_daily
from barstore.store.format.manifest import ROW_TYPE, Stats
from barstore.store.reader import windows_by_start

Floats32 = NDArray[np.float32]
Batches = Iterator[tuple[Floats32, Mask | None]]
Score = Callable[[Batches], Iterator[Floats32]]
"""From batches of windows and their masks to their scores, in pieces of any length."""

_REPLAYED = (
    *("features", "log1p", "lookback", "min_lookback", "at", "every", "missing", "max_gap"),
    *("instruments", "duplicates"),
    *(entry.name for group in (FormatSpec, MarketSpec) for entry in fields(group)),
)
_ROWS_AT_ONCE = 1 << 15  # the model takes the time here, so a build's larger chunks buy nothing
_WINDOWS_A_PIECE = 1 << 14


class RawBars:
    """Sources, to be read as the store was that a run was trained on."""

    def __init__(
        self,
        source: Source,
        store: Mapping[str, Any],
        given: Mapping[str, Any],
        scratch: Path,
        stack: ExitStack,
    ) -> None:
        """`stack` holds the scratch files of --sql."""
        values = {name: store["settings"].get(name) for name in _REPLAYED}
        lifted = [
            name
            for name in ("instruments", "universe", "sql")
            if given.get(name) in ("*", ["*"], ("*",))
        ]
        settings, replayed = replay(values, {**given, **dict.fromkeys(lifted)})
        self._scratch = scratch
        with needed_by("run", settings):
            job = stack.enter_context(prepared(source, settings, scratch, replayed=replayed))
        self._job: BuildPlan = job
        job.budget = job.budget.narrowed(max(_ROWS_AT_ONCE, 8 * settings.window.lookback))
        self._stats = Stats.of(store["stats"])
        if settings.read.instruments and "instruments" not in given:
            job.notes.append("only the run's --instruments are scored; --instruments '*' takes all")
        self._bar_seconds: Any = store.get("bar_seconds")
        self._daily = is_daily(store["settings"])
        self.warnings, self.report = job.warnings, dict[str, Any]()

    def checksum(self) -> dict[str, Any]:
        files = list({table.file: None for table in self._job.tables if table.file})
        return {"files": len(files), "checksum": checksum_of(files, self._job.budget.threads)}

    def scored(
        self, score: Score, batch_size: int
    ) -> Iterator[tuple[Ints, list[str], NDArray[np.int32], Floats32]]:
        """Pieces in a store's order: dates, all instruments, places in them, and scores."""
        job = self._job
        with job.workspace(self._scratch) as space:
            market = job.read(space)
            window_set = job.window_set(space, market, labels=False, fit=False)
            self._check(market, window_set)
            self.report = checks.report(job, market, window_set)
            if len(lengths := {self._bar_seconds, self.report["bar_seconds"]} - {None}) > 1:
                job.warnings.append(
                    f"the run was trained on bars of {duration(self._bar_seconds)}, and these are "
                    f"of {duration(*lengths - {self._bar_seconds})}; check the source"
                )
            scores = space.scratch(np.float32)
            release_free_memory()  # the scan's, before the model wants its own
            for piece in score(self._batches(self._chunks(space, market, window_set), batch_size)):
                scores.append(piece)
            order, kept = TimeOrder(market, window_set, _WINDOWS_A_PIECE), scores.mapped()
            for stretch in map(order.stretch, order.spans):
                times = market.columns.clock.local(window_set.windows["time"][stretch.places])
                if self._daily:
                    times = market.bars.days.of_local(times) * DAY
                yield times, order.instruments, stretch.instruments, kept[stretch.places]

    def _check(self, market: MarketData, window_set: WindowSet) -> None:
        if not len(window_set.windows):
            lookback = self._job.settings.window.fewest_bars
            reasons = [
                f"{n:,} for {why.replace('_', ' ')}" for why, n in window_set.left_out.items() if n
            ]
            raise InputError(
                f"no window to score (decisions left out: {listed(reasons)}); the run needs "
                f"{counted(lookback, 'bar')} of an instrument up to a decision, so add earlier "
                "bars, and check --start and --end"
            )
        checks.check_windows(self._job, market, window_set, needs_fit=False)

    def _chunks(
        self, space: Workspace, market: MarketData, window_set: WindowSet
    ) -> Iterator[tuple[Floats32, NDArray[np.void]]]:
        """Rows, and the windows that are decided in them, with starts that count from the first."""
        window, clipped = self._job.settings.window, 0
        rows = np.empty((0, len(self._stats.mean)), ROW_TYPE)
        results = space.run(
            "score",
            partial(chunk_rows, market, window, window_set, stats=self._stats),
            window_set.chunks,
            lambda placed: placed.chunk.rows,
        )
        for placed, (own, count) in zip(window_set.chunks, results, strict=True):
            space.release(partial(market.bars.spill.discard_before, placed.chunk.instruments[-1]))
            tail = rows[-window.lookback :]  # where an instrument is cut, windows begin in it
            rows, clipped = np.concatenate([tail, own]), clipped + count
            if len(windows := window_set.windows[placed.windows].copy()):
                windows["start"] -= placed.first_row - len(tail)
                yield rows, windows
        checks.note_clipped(self._job, clipped)

    def _batches(self, chunks: Iterator[tuple[Floats32, NDArray[np.void]]], size: int) -> Batches:
        """Full across chunks, so that not even the rounding depends on how those were cut."""
        window = self._job.settings.window
        parts: list[tuple[Floats32, NDArray[np.void]]] = []

        def joined() -> tuple[Floats32, Mask | None]:
            x, records = (np.concatenate(own) for own in zip(*parts, strict=True))
            parts.clear()
            return x, real_bars(records["bars"], window.lookback) if window.padded else None

        room = size
        for rows, windows in chunks:
            by_start = windows_by_start(rows, window.lookback)
            while len(own := windows[:room]):
                parts.append((by_start[own["start"]], own))
                windows, room = windows[room:], room - len(own) or size
                if room == size:
                    yield joined()
        if parts:
            yield joined()
