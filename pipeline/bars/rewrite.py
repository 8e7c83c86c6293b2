"""Passing sorted bars through a change, into a new spill."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.bars.sorted_bars import Bars, BarSorter
from barstore.pipeline.bars.spill.writer import Spilled, SpillWriter
from barstore.pipeline.execution.workspace import Workspace
from barstore.pipeline.sources.scan.batches import BarBatch
from barstore.pipeline.sources.scan.column_map import Columns
from barstore.store.base.arrow_numpy import from_numpy, from_texts
from barstore.store.base.sorted_arrays import groups, ranges, search
from barstore.store.base.units import Floats, Ints
from barstore.store.time.trading_days import DayRule


@dataclass(frozen=True)
class BarBlock:
    """Bars in order of instrument and time."""

    owner: Ints
    times: Ints
    values: list[Floats]

    def where(self, keep: NDArray[np.bool_]) -> "BarBlock":
        if keep.all():
            return self
        return BarBlock(self.owner[keep], self.times[keep], [own[keep] for own in self.values])


Change = Callable[[BarBlock], tuple[BarBlock, dict[str, int]]]
"""Also counts the bars that it leaves out, by their fate."""


def rewrite_bars(
    space: Workspace,
    market: MarketData,
    change: Change,
    rule: DayRule,
    together: Callable[[Ints], Ints] = lambda times: times,
    *,
    hashed: bool = False,
    joined: tuple[Columns, Iterable[BarBatch]] | None = None,
) -> MarketData:
    """Uses up `market`. Bars whose times `together` maps to one number are changed at once.

    `joined` gives the columns after the change, and other bars, which the changed ones overrule.
    """
    bars, columns = market.bars, market.columns
    new_columns, others = joined or (columns, ())
    writer, names = SpillWriter(space, new_columns, hashed=hashed), from_texts(bars.instruments)

    def work(task: tuple[Ints, Ints, Ints]) -> tuple[Spilled, dict[str, int]]:
        instruments, first, counts = task
        rows = bars.take(ranges(first, counts))
        values = list(rows.columns(range(len(columns.values))))
        new, drop_counts = change(BarBlock(np.repeat(instruments, counts), rows.times(), values))
        del rows, values
        batch = BarBatch(new.times, names.take(from_numpy(new.owner, pa.int64())), new.values)
        return writer.write(None, len(batch), [batch]), drop_counts

    tasks = list(_tasks(bars, space.budget.chunk_rows // 2, together))
    spilled, drop_counts = (
        writer.write(None, space.budget.run_rows, others),
        market.drop_counts.copy(),
    )
    for own, counts in space.run("retime", work, tasks, lambda task: int(task[2].sum())):
        spilled.update(own)
        drop_counts.update(counts)
    space.release(lambda: bars.spill.discard_before(None))
    duplicates = "last" if joined else "error"
    new = BarSorter(space, spilled.read(space), new_columns, rule, duplicates, None).sort()
    drop_counts["equal_duplicates"] += 0 if joined else new.equal_duplicates
    return replace(
        market, columns=new_columns, bars=new, missing=spilled.missing, drop_counts=drop_counts
    )


def _tasks(
    bars: Bars, most: int, together: Callable[[Ints], Ints]
) -> Iterator[tuple[Ints, Ints, Ints]]:
    """Instruments, and the first bar and the count of each."""
    for own in groups(bars.counts, most):
        instruments = np.arange(own.start, own.stop)
        first, counts = bars.first[instruments], bars.counts[instruments]
        if counts.sum() <= most:
            yield instruments, first, counts
            continue
        stop = int(first[0] + counts[0])
        cuts = np.arange(first[0] + most, stop, most)
        after = together(bars.times(cuts - 1)) + 1
        cuts = search(lambda at: together(bars.times(at)), cuts, np.full_like(cuts, stop), after)
        for start, end in pairwise(sorted({int(first[0]), *cuts.tolist(), stop})):
            yield instruments, np.array([start]), np.array([end - start])
