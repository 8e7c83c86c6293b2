"""Evaluate the steps of a program on one block of bars."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from barstore.pipeline.features.expressions.graph import Node, SpanUnit
from barstore.pipeline.features.expressions.history import History
from barstore.pipeline.features.expressions.operators import ACROSS
from barstore.pipeline.features.expressions.positions import CrossSections, number_block
from barstore.pipeline.features.expressions.program import Program
from barstore.pipeline.features.expressions.steps import EngineStep, count_reads
from barstore.store.base.sorted_arrays import ranges
from barstore.store.base.units import Floats, Ints

if TYPE_CHECKING:
    from barstore.kernels import series as kernels
else:
    try:
        import barstore.kernels.compiled_series as kernels
    except ImportError:
        from barstore.kernels import series as kernels

__all__ = ["BlockEvaluation", "Carried", "EngineBlock", "kernels"]

# C's library rounds exp, log and power differently from numpy, so they are no kernels.
_IN_NUMPY = ("sqrt", "exp", "log", "log1p", "power")
_EVERY_BAR = np.zeros(0, np.bool_)


@dataclass(frozen=True)
class EngineBlock:
    """All bars of a range of time, ordered by instrument and then by time."""

    owner: Ints
    """Each bar's index into the engine's instruments."""
    times: Ints
    days: Ints
    """Each bar's trading day, in days since 1970."""
    columns: Mapping[str, Floats]
    """NaN is missing. A group is a number, which needs to be the same only within one block."""
    minutes: Ints | None = None
    """Each bar's local minute of the day, if the program needs it."""
    members: NDArray[np.bool_] | None = None
    """Whether each bar is in the universe. None means that all are."""


@dataclass(kw_only=True)
class Carried:
    """What lasts from block to block. Only `history` affects the results."""

    program: Program
    steps: list[EngineStep]
    history: History
    owners: dict[str, int]
    """The index of each instrument that `of` names, or -1 if it has no more bars."""
    max_age: int | None
    caches: dict[int, tuple[int, Floats, Floats]] = field(default_factory=dict)
    """For each operator over a span: its length, and the numbers and the cache of its kernel."""
    spare: list[Floats] = field(default_factory=list)
    """Work arrays. They are reused because the first write to new memory is slow."""


class BlockEvaluation:
    """Holds the values of each node until its last reader has run. `run` is safe on threads."""

    def __init__(self, carried: Carried, block: EngineBlock, result: Floats) -> None:
        self._carried, self._block, self._result = carried, block, result
        self._history, self._rows = carried.history, len(block.owner)
        self._runs = number_block(block.owner, block.times, block.days, self._history.counters)
        _, self._day_firsts, self._day_bars, self._bars_earlier = self._runs["today"].table.T
        self._history.make_room_for_today(int((self._bars_earlier + self._day_bars).max()))
        if carried.owners:
            self._history.calendar = np.union1d(
                self._history.calendar, block.days[self._day_firsts]
            )
        carried.spare[:] = [array for array in carried.spare if len(array) >= self._rows]
        self._values: dict[int, Any] = {}
        self._borrowed: dict[int, Floats] = {}
        self._unread, self._lock = count_reads(carried.steps), threading.Lock()
        self._places: dict[int, list[int]] = {}
        for place, number in enumerate(carried.program.results.values()):
            self._places.setdefault(number, []).append(place)

    def run(self, step: EngineStep) -> None:
        """Run a step, and free the arrays that no later step reads."""
        if step.remember:
            ring = self._history.rings[step.node, step.remember]
            kernels.remember(self._full(step.node), ring, *self._runs[step.remember])
        else:
            self._values[step.node] = self._evaluate(step.node)
            for place in self._places.get(step.node, ()):
                self._result[place] = self._values[step.node]  # no copy if they are one array
        with self._lock:
            for number in step.reads:
                self._unread[number] -= 1
            for number in {step.node, *step.reads}:
                if not self._unread[number]:
                    del self._values[number]
                    if number in self._borrowed:
                        self._carried.spare.append(self._borrowed.pop(number))

    def _evaluate(self, number: int) -> Floats | CrossSections:
        node, block = self._carried.program.nodes[number], self._block
        inputs = [self._values[index] for index in node.inputs]
        if node.operator == "constant":
            return np.array([node.number])
        if node.operator == "sections":
            if not inputs:
                return CrossSections.of_times(block.times)
            return CrossSections.within(inputs[0], self._full(node.inputs[1]))
        out = self._array_for(number)
        if node.unit:
            self._over_span(number, node, node.unit, out)
        elif node.operator in ACROSS:
            members = _EVERY_BAR if block.members is None else np.ascontiguousarray(block.members)
            x, sections = self._full(node.inputs[0]), inputs[1]
            kernels.across(node.operator, x, sections.order, sections.offsets, members, out)
        elif node.operator == "of":
            self._of(node, self._history.latest[number], out)
        elif node.operator in _IN_NUMPY:
            self._in_numpy(node, inputs, out)
        elif inputs:
            kernels.per_bar(node.operator, inputs, out)
        else:
            kernels.per_bar("copy", [np.ascontiguousarray(self._given(node), np.float64)], out)
        return out

    def _given(self, node: Node) -> NDArray[Any]:
        """Return a column or a value of the clock."""
        match node.operator:
            case "column":
                return self._block.columns[node.name]
            case "bar_of_day":
                return ranges(self._bars_earlier, self._day_bars)
            case "weekday":
                return (self._block.days + 3) % 7  # day 0 was a Thursday
        if self._block.minutes is None:
            raise ValueError("the program needs the block's minutes")
        return self._block.minutes

    def _in_numpy(self, node: Node, inputs: list[Floats], out: Floats) -> None:
        nodes = self._carried.program.nodes
        with np.errstate(all="ignore"):
            if self._rows == 1 and nodes[node.inputs[-1]].operator != "constant":
                # For a single exponent numpy takes shortcuts, which round differently.
                out[:] = getattr(np, node.operator)(*(np.repeat(x, 2) for x in inputs))[0]
            else:
                getattr(np, node.operator)(*(x if len(x) > 1 else x[0] for x in inputs), out=out)
        if node.operator == "power":  # numpy's NaN ** 0 and 1 ** NaN are 1
            np.copyto(out, np.nan, where=np.isnan(inputs[0]) | np.isnan(inputs[1]))
        kernels.per_bar("copy", [out], out)

    def _over_span(self, number: int, node: Node, unit: SpanUnit, out: Floats) -> None:
        rings, caches = self._history.rings, self._carried.caches
        operands = [part for x in node.inputs for part in (self._full(x), rings[x, unit])]
        length = node.length or min(ring.shape[1] for ring in operands[1::2])
        if number not in caches or caches[number][0] != length:
            cache = np.zeros((len(operands[1]), kernels.cache_width(node.operator, length)))
            numbers = _ema_weights(node) if node.operator == "ema" else np.array([node.number])
            caches[number] = length, numbers, cache
        (_, numbers, cache), (runs, day_rows) = caches[number], self._runs[unit]
        kernels.over_span(
            node.operator, operands, runs, day_rows, length, node.needed, numbers, cache, out
        )

    def _of(self, node: Node, latest: Floats, out: Floats) -> None:
        block, owner = self._block, self._carried.owners[node.name]
        rows = slice(*block.owner.searchsorted([owner, owner + 1]))
        values = np.append(latest[0], self._full(node.inputs[0])[rows])
        days = np.append(latest[1], block.days[rows])
        known = block.times[rows].searchsorted(block.times, "right")
        values.take(known, out=out, mode="clip")
        if self._carried.max_age is not None:
            calendar = self._history.calendar
            today = np.repeat(calendar.searchsorted(block.days[self._day_firsts]), self._day_bars)
            out[today - calendar.searchsorted(days)[known] > self._carried.max_age] = np.nan
        latest[:] = values[-1], days[-1]

    def _full(self, number: int) -> Floats:
        """Return a node's value for each bar, even if it is a constant."""
        values: Floats = self._values[number]
        return values if len(values) == self._rows else np.full(self._rows, values[0])

    def _array_for(self, number: int) -> Floats:
        if number in self._places:
            row: Floats = self._result[self._places[number][0]]
            return row
        with self._lock:
            spare = self._carried.spare
            self._borrowed[number] = spare.pop() if spare else np.empty(self._rows)
            return self._borrowed[number][: self._rows]


def _ema_weights(node: Node) -> Floats:
    """Return the weights around an anchor. Products, unlike powers, round alike everywhere."""
    decay = np.cumprod(np.full(node.length - 1, 1 - 2 / (node.span + 1)))
    return np.concatenate([decay[::-1], [1.0], 1 / decay])
