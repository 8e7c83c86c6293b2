"""The windows that `predict` finds in raw bars, with their normalised rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.execution.workspace import Workspace
from barstore.pipeline.output.write_rows import warn_of_overflows
from barstore.pipeline.windows.decisions import Mask
from barstore.pipeline.windows.normalised_rows import normalised_rows
from barstore.pipeline.windows.time_order import TimeOrder
from barstore.pipeline.windows.window_set import WindowSet
from barstore.store.base.units import Ints
from barstore.store.format.index import bar_mask
from barstore.store.format.manifest import ROW_TYPE, Stats
from barstore.store.reader import windows_by_start

Floats32 = NDArray[np.float32]
_RowsAndRecords = tuple[Floats32, NDArray[np.void]]
_WINDOWS_AT_ONCE = 1 << 14


class WindowArrays(NamedTuple):
    """Some windows, their mask of real bars if they are padded, and their trading days."""

    x: Floats32
    mask: Mask | None
    days: Ints


class WindowKeys(NamedTuple):
    """Consecutive windows in a store's order."""

    times: Ints  # local
    days: Ints
    ids: NDArray[np.int32]  # positions in `RawWindows.order.instruments`
    positions: Ints  # in the order of `RawWindows.batches`


@dataclass(frozen=True, eq=False)
class RawWindows:
    """The windows of some bars. Read them once, with either `batches` or `at`."""

    workspace: Workspace
    market: MarketData
    windows: WindowSet
    stats: Stats

    @cached_property
    def order(self) -> TimeOrder:
        """The order that a store of these windows would have."""
        return TimeOrder(self.windows, self.market.bars.instruments, _WINDOWS_AT_ONCE)

    def in_time_order(self) -> Iterator[WindowKeys]:
        """Yield the keys of all windows in parts, in a store's order."""
        for _, fields, positions, ids in map(self.order.windows_in, self.order.spans):
            times = self.market.columns.clock.local(fields["time"])
            yield WindowKeys(times, self.market.bars.days.of_local(times), ids, positions)

    def batches(self, size: int) -> Iterator[WindowArrays]:
        """Yield all windows, by instrument and time.

        Batches are filled across chunks, so that not even a score's rounding depends on the chunks.
        """
        parts, room = list[_RowsAndRecords](), size
        for rows, records in self._rows_by_chunk():
            by_start = windows_by_start(rows, self.market.window.lookback)
            while len(taken := records[:room]):
                parts.append((by_start[taken["start"]], taken))
                records, room = records[room:], room - len(taken) or size
                if room == size:
                    yield self._arrays(*map(np.concatenate, zip(*parts, strict=True)))
                    parts.clear()
        if parts:
            yield self._arrays(*map(np.concatenate, zip(*parts, strict=True)))

    def at(self, positions: Ints) -> WindowArrays:
        """Return the windows at these positions. The first call writes all rows to scratch."""
        records = self.windows.records[positions]
        return self._arrays(np.ascontiguousarray(self._by_start[records["start"]]), records)

    @cached_property
    def _by_start(self) -> Floats32:
        file = self.workspace.scratch(np.float32)
        for rows in self._new_rows():
            file.append(rows.ravel())
        rows = file.mapped().reshape(-1, len(self.stats.mean))
        return windows_by_start(rows, self.market.window.lookback)

    def _arrays(self, x: Floats32, records: NDArray[np.void]) -> WindowArrays:
        window, days = self.market.window, self.market.bars.days
        mask = bar_mask(records["bars"], window.lookback) if window.padded else None
        local = self.market.columns.clock.local(np.ascontiguousarray(records["time"]))
        return WindowArrays(x, mask, days.of_local(local))

    def _rows_by_chunk(self) -> Iterator[_RowsAndRecords]:
        """Yield each chunk's rows, and its windows with starts that count from the first row."""
        rows, windows = np.empty((0, len(self.stats.mean)), ROW_TYPE), self.windows
        for placed, new_rows in zip(windows.chunks, self._new_rows(), strict=True):
            earlier = rows[-self.market.window.lookback :]  # a window may begin in the last chunk
            rows = np.concatenate([earlier, new_rows])
            if len(records := windows.records[placed.records].copy()):
                records["start"] -= placed.first_row - len(earlier)
                yield rows, records

    def _new_rows(self) -> Iterator[Floats32]:
        """Yield the normalised rows of each chunk, and free its bars."""
        workspace, chunks, overflows = self.workspace, self.windows.chunks, 0
        work = partial(normalised_rows, self.market, self.windows, self.stats)
        results = workspace.run("score", work, chunks, lambda placed: placed.chunk.rows)
        for placed, (rows, count) in zip(chunks, results, strict=True):
            workspace.release(partial(self.market.release_before, placed.chunk.instruments[-1]))
            overflows += count
            yield rows
        warn_of_overflows(workspace, overflows)
