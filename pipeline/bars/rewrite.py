"""Passing sorted bars through a change, into a new spill."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from barstore.pipeline.bars.market_data import Market
from barstore.pipeline.bars.sorted_bars import Bars, BarSorter
from barstore.pipeline.bars.spill.writer import Spilled, SpillWriter
from barstore.pipeline.execution.workspace import Workspace
from barstore.pipeline.sources.scan.batches import Batch
from barstore.pipeline.sources.scan.column_map import Columns
from barstore.store.base.arrow_numpy import from_numpy, from_texts
from barstore.store.base.sorted_arrays import groups, ranges, search
from barstore.store.base.units import Floats, Ints
from barstore.store.time.trading_days import DayRule


@dataclass(frozen=True)
class Stretch:
    """Bars in order of instrument and time."""

    owner: Ints
    times: Ints
    values: list[Floats]

    def where(self, keep: NDArray[np.bool_]) -> "Stretch":
        if keep.all():
            return self
        return Stretch(self.owner[keep], self.times[keep], [own[keep] for own in self.values])


Change = Callable[[Stretch], tuple[Stretch, dict[str, int]]]
"""Also counts the bars that it leaves out, by their fate."""


def respill(
    space: Workspace,
    market: Market,
    change: Change,
    rule: DayRule,
    together: Callable[[Ints], Ints] = lambda times: times,
    *,
    marked: bool = False,
    joined: tuple[Columns, Iterable[Batch]] | None = None,
) -> Market:
    """Uses up `market`. Bars whose times `together` maps to one number are changed at once.

    `joined` gives the columns after the change, and other bars, which the changed ones overrule.
    """
    bars, columns = market.bars, market.columns
    new_columns, others = joined or (columns, ())
    writer, names = SpillWriter(space, new_columns, marked=marked), from_texts(bars.instruments)

    def work(task: tuple[Ints, Ints, Ints]) -> tuple[Spilled, dict[str, int]]:
        instruments, first, counts = task
        rows = bars.take(ranges(first, counts))
        values = list(rows.columns(range(len(columns.values))))
        new, fates = change(Stretch(np.repeat(instruments, counts), rows.times(), values))
        del rows, values
        batch = Batch(new.times, names.take(from_numpy(new.owner, pa.int64())), new.values)
        return writer.write(None, len(batch), [batch]), fates

    tasks = list(_tasks(bars, space.budget.chunk_rows // 2, together))
    spilled, fates = writer.write(None, space.budget.run_rows, others), market.fates.copy()
    for own, counts in space.run("retime", work, tasks, lambda task: int(task[2].sum())):
        spilled.update(own)
        fates.update(counts)
    space.release(lambda: bars.spill.discard_before(None))
    duplicates = "last" if joined else "error"
    new = BarSorter(space, spilled.read(space), new_columns, rule, duplicates, None).sort()
    fates["equal_duplicates"] += 0 if joined else new.equal_duplicates
    return replace(market, columns=new_columns, bars=new, missing=spilled.missing, fates=fates)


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
