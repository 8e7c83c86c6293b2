"""Evaluate a program on blocks of bars, advancing through time.

The engine sees each bar once and never sees a later block, and no kernel reads a later row. The
results have the same bytes however time is cut into blocks, and on any number of threads.
"""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from barstore.errors import InputError
from barstore.formatting import listed
from barstore.pipeline.features.expressions.evaluation import (
    BlockEvaluation,
    Carried,
    EngineBlock,
    kernels,
)
from barstore.pipeline.features.expressions.history import EngineState, History, ring_widths
from barstore.pipeline.features.expressions.operators import nearest
from barstore.pipeline.features.expressions.positions import COUNTERS, NEVER
from barstore.pipeline.features.expressions.program import Program
from barstore.pipeline.features.expressions.steps import most_arrays, plan_steps, run_steps
from barstore.store.base.sorted_arrays import group_starts
from barstore.store.base.units import Floats

__all__ = ["Engine", "EngineBlock"]

_ROWS_FOR_THREADS = 10_000  # in a smaller block, handing over a step takes longer than running it
_SORTING_ARRAYS = 8  # for the runs and the cross-sections


class Engine:
    """Evaluates a program on one block after another.

    `instruments` must be sorted, so that sums across them have one order. `state` continues an
    earlier engine, which may have had other instruments. `of` gives no value that is over
    `max_age` trading days old.
    """

    def __init__(
        self,
        program: Program,
        instruments: Sequence[str],
        state: EngineState | None = None,
        *,
        threads: int = 1,
        max_age: int | None = None,
    ) -> None:
        self.program, self.instruments, self._threads = program, list(instruments), threads
        index = {name: at for at, name in enumerate(instruments)}
        owners = {name: index.get(name, -1) for name in program.instruments}
        if state is None and (absent := [name for name in owners if name not in index]):
            similar = nearest(absent[0], instruments)
            hint = (
                f"did you mean {similar!r}?" if similar else f"they have {listed(instruments, 5)}"
            )
            raise InputError(f"of({absent[0]!r}, ...): the bars have no such instrument; {hint}")
        self._history, self._steps = History(program, instruments), plan_steps(program)
        if state is not None:
            self._history.load(state)
        self._carried = Carried(
            program=program,
            steps=self._steps,
            history=self._history,
            owners=owners,
            max_age=max_age,
        )

    def state(self, *, copy: bool = True) -> dict[str, NDArray[Any]]:
        """Return the plain arrays from which another engine can continue.

        Without `copy` they are valid only until the next `advance`.
        """
        return {name: x.copy() if copy else x for name, x in self._history.arrays().items()}

    def preview(self) -> "Engine":
        """Return an engine that evaluates only the next block, and leaves this one unchanged."""
        other, history = copy.copy(self), copy.copy(self._history)
        history.counters, history.rings = history.counters.copy(), dict(history.rings)
        history.latest = {number: latest.copy() for number, latest in history.latest.items()}
        other._history, other._steps = history, [step for step in self._steps if not step.remember]
        other._carried = replace(self._carried, history=history, steps=other._steps, caches={})
        other._threads = 1  # without the steps that remember, the others have new numbers
        return other

    def memory_bytes(self, rows: int, bars_per_day: int) -> int:
        """Estimate the memory for blocks of `rows` bars: the state, the work and the result."""
        carried = sum(width or bars_per_day for width in ring_widths(self.program).values()) + sum(
            kernels.cache_width(node.operator, node.length or max(bars_per_day, 1))
            for node in self.program.nodes.values()
            if node.unit
        )
        arrays = most_arrays(self._steps, self._threads) + len(self.program.results)
        return 8 * (carried * len(self.instruments) + (arrays + _SORTING_ARRAYS) * rows)

    def advance(self, block: EngineBlock, out: Floats | None = None) -> Floats:
        """Return the features of the block's bars, in the shape (features, bars).

        A block that is not later than those before it is refused, and changes nothing.
        """
        rows = len(block.owner)
        result = np.empty((len(self.program.results), rows)) if out is None else out
        if rows:
            self._check_order(block)
            evaluation = BlockEvaluation(self._carried, block, result)
            run_steps(
                evaluation.run, self._steps, self._threads if rows >= _ROWS_FOR_THREADS else 1
            )
        return result

    def _check_order(self, block: EngineBlock) -> None:
        first = group_starts(block.owner)
        owners, rises = block.owner[first], block.times[1:] > block.times[:-1]
        rises[first[1:] - 1] = True
        if not rises.all() or (np.diff(owners) < 0).any():
            raise ValueError("a block must be ordered by instrument and then by time")
        last = self._history.counters[:, COUNTERS.index("last_time")]
        late = block.times[first] <= (
            last.max(initial=NEVER) if self.program.crosses else last[owners]
        )
        if late.any():
            raise InputError(
                f"the derived features are already past a new bar of "
                f"{self.instruments[owners[late.argmax()]]}; bars must come in time order, "
                "with all bars of one time together"
            )
