"""Passing sorted bars through a change, into a new spill."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from barstore.pipeline.arrays import groups, ranges, search
from barstore.pipeline.bars import Bars, BarSorter
from barstore.pipeline.clock import Floats, Ints
from barstore.pipeline.days import DayRule
from barstore.pipeline.market import Market
from barstore.pipeline.reading.batches import Batch
from barstore.pipeline.spill_writer import Spilled, SpillWriter
from barstore.pipeline.workspace import Workspace
from barstore.store.arrow import from_numpy, from_texts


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
) -> Market:
    """Uses up `market`. Bars whose times `together` maps to one number are changed at once."""
    bars, columns = market.bars, market.columns
    writer, names = SpillWriter(space, columns), from_texts(bars.instruments)

    def work(task: tuple[Ints, Ints, Ints]) -> tuple[Spilled, dict[str, int]]:
        instruments, first, counts = task
        rows = bars.take(ranges(first, counts))
        values = [rows.column(column) for column in range(len(columns.values))]
        new, fates = change(Stretch(np.repeat(instruments, counts), rows.times(), values))
        del rows, values
        batch = Batch(new.times, names.take(from_numpy(new.owner, pa.int64())), new.values)
        return writer.write(None, len(batch), [batch]), fates

    tasks = list(_tasks(bars, space.budget.chunk_rows // 2, together))
    spilled, fates = Spilled.of(columns), market.fates.copy()
    for own, counts in space.run("retime", work, tasks, lambda task: int(task[2].sum())):
        spilled.update(own)
        fates.update(counts)
    bars.spill.discard_before(None)
    new = BarSorter(space, writer.read(spilled.runs), columns, rule, "error", None).sort()
    fates["equal_duplicates"] += new.equal_duplicates
    return replace(market, bars=new, missing=spilled.missing, fates=fates)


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
