"""Compute the features of one block of bars after another: join, derive, then fill forward."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from barstore.pipeline.features.expressions.program import Program
from barstore.pipeline.features.feature_plan import WHERE
from barstore.pipeline.sources.side_tables.joined import Coverage, JoinLookup
from barstore.pipeline.sources.side_tables.universe import Members
from barstore.store.base.sorted_arrays import group_starts
from barstore.store.base.units import DAY, MINUTE, Floats, Ints
from barstore.store.time.trading_days import TradingDays

if TYPE_CHECKING:  # a build without --derive does not load the engine and its kernels
    from barstore.pipeline.features.expressions.engine import Engine

State = Mapping[str, NDArray[Any]]
"""All that is carried from one block to the next, as plain arrays."""


class FeatureMaker:
    """Turns blocks of bars into features. It needs no files, so it can also serve live bars.

    A block holds all bars of a range of time that follows the earlier blocks, ordered by instrument
    and time. With the `state` of another maker, this one continues where that one stopped, with
    the same results as if it had never stopped; it may have more instruments.
    """

    def __init__(
        self,
        features: Sequence[str],
        instruments: Sequence[str],
        days: TradingDays,
        *,
        program: Program | None,
        lookup: JoinLookup | None,
        members: Members,
        max_age: int | None = None,
        state: State | None = None,
        threads: int = 1,
    ) -> None:
        self._features, self._instruments, self._days = features, instruments, days
        self._program, self._lookup, self._universe = program, lookup, members.universe
        self._universe_ids = members.universe.ids(list(instruments)) if members.universe else None
        self._named = None if members.names is None else np.isin(instruments, list(members.names))
        self._last = np.full((len(features), len(instruments)), np.nan)  # values, for filling
        self._results = np.empty(0)  # reused, because the first write to new memory is slow
        self.coverage: Coverage | None = None
        """How many of the bars so far had a value from each side table."""
        self.chosen: NDArray[np.bool_] | None = None
        """With --where, whether it is true at each bar of the last block."""
        self.engine: Engine | None = None
        if state:
            ids = {name: number for number, name in enumerate(instruments)}
            self._last[:, [ids[name] for name in state["fill_instruments"].tolist()]] = state[
                "fill_values"
            ]
        if program:
            from barstore.pipeline.features.expressions import engine

            self.engine = engine.Engine(
                program, instruments, state, threads=threads, max_age=max_age
            )

    def state(self) -> State:
        """Return what this maker carries. The next block changes these arrays."""
        saved = self.engine.state(copy=False) if self.engine else {}
        return saved | {"fill_instruments": np.array(self._instruments), "fill_values": self._last}

    def advance(self, owner: Ints, times: Ints, columns: Mapping[str, Floats]) -> list[Floats]:
        """Return each feature of a block, with NaN where it is missing.

        `owner` has each bar's position in `instruments`. A feature that is one of the bars'
        `columns` is returned as that same array, and the next call overwrites the derived ones.
        """
        local, columns = self._days.clock.local(times), dict(columns)
        days = self._days.of_local(local)
        if lookup := self._lookup:
            names, bars = [*lookup.joined.numeric, *lookup.joined.text], (owner, local, days, times)
            columns |= zip(names, lookup.values(names, *bars), strict=True)
            found = lookup.coverage(*bars)
            self.coverage = self.coverage + found if self.coverage else found
        if self.engine and (program := self._program):
            from barstore.pipeline.features.expressions.engine import EngineBlock

            minutes = local % DAY // MINUTE if program.needs_minutes else None
            members = self._members(owner, days) if program.crosses else None
            if len(self._results) < (size := len(program.outputs) * len(owner)):
                self._results = np.empty(size + size // 8)
            values = self._results[:size].reshape(len(program.outputs), len(owner))
            self.engine.advance(
                EngineBlock(owner, times, days, columns, minutes, members), out=values
            )
            columns |= zip(program.outputs, values, strict=True)
            if WHERE in program.outputs:
                self.chosen = abs(columns[WHERE]) > 0
        return [columns[name] for name in self._features]

    def fill_forward(
        self, feature: int, values: Floats, gaps: Ints, owner: Ints, lasts: Ints
    ) -> None:
        """Give the missing `values` of one feature their instrument's previous value, in place.

        `gaps` are their positions, and `lasts` those of each instrument's last bar in the block.
        Call it once for each feature of each block. Different features may use different threads.
        """
        if len(gaps):
            starts = group_starts(gaps - np.arange(len(gaps)) + owner[gaps])
            first = gaps[starts]  # of each series of missing values within one instrument
            begins_block = (first == 0) | (owner[first - 1] != owner[first])
            previous = np.where(begins_block, self._last[feature, owner[first]], values[first - 1])
            values[gaps] = np.repeat(previous, np.diff(starts, append=len(gaps)))
        self._last[feature, owner[lasts]] = values[lasts]

    def _members(self, owner: Ints, days: Ints) -> NDArray[np.bool_] | None:
        members = None if self._named is None else self._named[owner]
        if self._universe and self._universe_ids is not None:
            starts = np.union1d(group_starts(owner), group_starts(days))
            holds = self._universe.holds(self._universe_ids[owner[starts]], days[starts])
            holds = np.repeat(holds, np.diff(starts, append=len(owner)))
            members = holds if members is None else members & holds
        return members
