"""Pass sorted bars through a function, block by block, and sort its output into a new spill."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.bars.sorted_bars import SortedBars
from barstore.pipeline.bars.spill.sorter import BarSorter
from barstore.pipeline.bars.spill.writer import Spilled, SpillWriter
from barstore.pipeline.execution.workspace import Workspace
from barstore.pipeline.sources.scan.batches import BarBatch
from barstore.store.base.arrow_numpy import from_numpy, from_texts
from barstore.store.base.sorted_arrays import groups, ranges, search
from barstore.store.base.units import Floats, Ints
from barstore.store.time.trading_days import DayRule

BarRanges = tuple[Ints, Ints, Ints]
"""Some instruments, and for each the number of a first bar and a count of bars."""


@dataclass(frozen=True)
class BarBlock:
    """Bars in memory, ordered by instrument and time."""

    owner: Ints  # each bar's instrument number
    times: Ints
    values: list[Floats]

    def where(self, keep: NDArray[np.bool_]) -> "BarBlock":
        """Return the bars for which `keep` is true."""
        if keep.all():
            return self
        return BarBlock(self.owner[keep], self.times[keep], [row[keep] for row in self.values])


Change = Callable[[BarBlock], tuple[BarBlock, dict[str, int]]]
"""Returns the changed bars, and the number of dropped bars by reason."""


def rewrite_bars(
    workspace: Workspace,
    market: MarketData,
    change: Change,
    rule: DayRule,
    group_key: Callable[[Ints], Ints] = lambda times: times,
    *,
    hashed: bool = False,
    earlier: Iterable[BarBatch] | None = None,
) -> MarketData:
    """Return the market with `change` applied to its bars, and free the old bars.

    Bars whose times have the same `group_key` are always in one block. `earlier` bars are added
    as they are, and a changed bar replaces an earlier one with the same instrument and time.
    """
    bars, columns = market.bars, market.columns
    writer, names = SpillWriter(workspace, columns, hashed=hashed), from_texts(bars.instruments)

    def work(task: BarRanges) -> tuple[Spilled, dict[str, int]]:
        instruments, first, counts = task
        rows = bars.take(ranges(first, counts))
        values = list(rows.columns(range(len(columns.values))))
        new, dropped = change(BarBlock(np.repeat(instruments, counts), rows.times(), values))
        del rows, values
        batch = BarBatch(new.times, names.take(from_numpy(new.owner, pa.int64())), new.values)
        return writer.write(None, len(batch), [batch]), dropped

    tasks = list(bar_ranges(bars, workspace.budget.chunk_rows // 2, group_key))
    spilled = writer.write(None, workspace.budget.run_rows, earlier or ())
    drop_counts = market.drop_counts.copy()
    for written, dropped in workspace.run("retime", work, tasks, lambda task: int(task[2].sum())):
        spilled.update(written)
        drop_counts.update(dropped)
    workspace.release(lambda: bars.release_before(None))
    duplicates = "last" if earlier else "error"
    new = BarSorter(workspace, spilled.read(workspace), columns, rule, duplicates).sort()
    drop_counts["equal_duplicates"] += 0 if earlier else new.equal_duplicates
    return replace(market, bars=new, missing=spilled.missing, drop_counts=drop_counts)


def bar_ranges(
    bars: SortedBars, max_bars: int, group_key: Callable[[Ints], Ints] = lambda times: times
) -> Iterator[BarRanges]:
    """Divide the bars into tasks of about `max_bars`, never between bars with one `group_key`."""
    for group in groups(bars.counts, max_bars):
        instruments = np.arange(group.start, group.stop)
        first, counts = bars.first[instruments], bars.counts[instruments]
        if counts.sum() > max_bars:
            stop = int(first[0] + counts[0])
            cuts = np.arange(first[0] + max_bars, stop, max_bars)
            after, stops = group_key(bars.times(cuts - 1)) + 1, np.full_like(cuts, stop)
            cuts = search(lambda at: group_key(bars.times(at)), cuts, stops, after)
            for start, end in pairwise(sorted({int(first[0]), *cuts.tolist(), stop})):
                yield instruments, np.array([start]), np.array([end - start])
        elif counts.any():
            yield instruments, first, counts
