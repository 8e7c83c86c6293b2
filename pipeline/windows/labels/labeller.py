"""The base class of all kinds of label, and the decisions that it is given."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.sources.side_tables.label_table import LabelTable
from barstore.pipeline.windows.chunks import LoadedChunk
from barstore.pipeline.windows.window_set import WithheldLabels
from barstore.store.base.units import Floats, Ints
from barstore.store.format.index import NOT_A_TIME
from barstore.store.format.label_kinds import horizon_size

Labels = Iterator[tuple[Floats, Ints]]
"""For each horizon, the labels and their exit times.

An exit without a bar has the time at which it was due, or the end of the last trading day if that
time is not known yet.
"""


class Decisions(NamedTuple):
    """The decisions of one chunk that need labels."""

    chunk: LoadedChunk
    rows: Ints  # in the chunk
    instruments: Ints
    slots: Ints  # each one's deadline, as a flat index into (days, deadlines of a day)
    new_from: Ints  # for each instrument of the market, the time of its first bar not stored yet
    withheld: WithheldLabels  # the labeller adds to this


class Labeller(ABC):
    """Computes one kind of label. `table` holds the user's own labels, if there are any."""

    reads_whole_days = False
    """Whether a label needs every bar of a day, and not only the first and the decision bars."""

    def __init__(self, market: MarketData, table: LabelTable | None = None) -> None:
        self._bars, self._columns, self._window = market.bars, market.columns, market.window
        self._deadlines = market.bars.days.deadlines(self._window.at or ())
        self._horizons = list(map(horizon_size, self._window.horizons))
        self._table, self._has_end = table, market.settings.read.end is not None
        self._table_ids = table.ids(market.bars.instruments) if table else np.empty(0, np.int64)

    @property
    def required_columns(self) -> list[int]:
        """The positions of the columns that this kind of label cannot do without."""
        return [self._columns.values.index(name) for name in self._window.label_columns]

    @abstractmethod
    def compute(self, decisions: Decisions) -> Labels:
        """Yield the labels of each horizon, with NaN where there is none."""

    def entries(self, decisions: Decisions) -> tuple[Floats, Ints] | None:
        """Return the price and the time at which each label begins, if it has a price."""
        return None

    def each_horizon(self, decisions: Decisions) -> Labels:
        """Yield what `compute` does, less the labels that --same-day leaves out."""
        if not self._window.same_day:
            yield from self.compute(decisions)
            return
        times, day_ends = decisions.chunk.times[decisions.rows], self._deadlines[:, -1]
        closes = day_ends[day_ends.searchsorted(times)]
        for labels, exits in self.compute(decisions):
            labels[exits > closes] = np.nan
            yield labels, np.where(np.isnan(labels), times, exits)

    def labels(self, decisions: Decisions) -> tuple[Floats, Ints]:
        """Return the labels as (horizons, decisions), and each decision's latest exit time.

        The exits of missing labels count too, or a suspension after a split boundary would decide
        which windows are purged. A decision without any label has no exit time.
        """
        result = np.full((len(self._window.horizons), len(decisions.rows)), np.nan)
        latest = np.full(len(decisions.rows), NOT_A_TIME)
        for row, (labels, exits) in enumerate(self.each_horizon(decisions) if len(latest) else ()):
            result[row] = labels
            np.maximum(latest, exits, out=latest)
        latest[np.isnan(result).all(axis=0)] = NOT_A_TIME
        return result, latest

    def tail_bars_needed(self) -> tuple[Ints, Ints | None]:
        """Say which bars an append needs to complete the labels of recent windows.

        Return each instrument's first bar whose label may still change. Also return the
        deadlines if only the bars next to them are needed, or None if every later bar is.
        """
        bars, days = self._bars, max(self._horizons) + 2
        first = bars.first_from(bars.days.begins(int(bars.calendar[-days:][0])))
        needs_all = self._window.every or self.reads_whole_days
        return first, None if needs_all else self._deadlines[-days:].ravel()


def returns_between(entry: Floats, exit: Floats) -> Floats:
    """Return `exit / entry - 1`, and NaN unless both prices are positive."""
    with np.errstate(all="ignore"):
        labels = exit / entry - 1
    labels[~((entry > 0) & (exit > 0) & np.isfinite(labels))] = np.nan
    return labels
