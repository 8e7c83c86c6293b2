"""The graph of all expressions, in which equal parts are one node, and the reach of each node."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from barstore.formatting import counted

SpanUnit = Literal["bars", "days", "today"]
EMA_SPANS = 4  # ema(x, N) weighs this many times N values


@dataclass(frozen=True, slots=True)
class FeatureReach:
    """How far before a bar a feature reads: its instrument's previous days, and bars besides."""

    bars: int = 0
    days: int = 0
    today: bool = False
    """Whether it also reads back to the start of a day."""

    @classmethod
    def longest(cls, reaches: Iterable["FeatureReach"]) -> "FeatureReach":
        """Return a reach that covers all of these."""
        parts = [(0, 0, False), *((reach.bars, reach.days, reach.today) for reach in reaches)]
        bars, days, today = zip(*parts, strict=True)
        return cls(max(bars), max(days), any(today))

    def in_days(self, bars_per_day: int) -> int:
        """Return the number of earlier trading days that hold the reach."""
        return self.days - (-self.bars // max(bars_per_day, 1))

    def __str__(self) -> str:
        parts = [counted(n, unit) for n, unit in ((self.days, "day"), (self.bars, "bar")) if n]
        return " and ".join(parts + ["today"] * (self.today and not self.days)) or "this bar"


@dataclass(frozen=True, slots=True)
class Node:
    """One operation. Its inputs are the numbers of earlier nodes.

    Besides the operators there are "column", "constant", and "sections", which divides the bars
    into cross-sections.
    """

    operator: str
    inputs: tuple[int, ...] = ()
    unit: SpanUnit | None = None  # set for the operators over a span
    span: int = 0
    number: float = 0.0  # a constant's value, or a quantile's q
    name: str = ""  # of a column, or of the instrument in `of`

    @property
    def needed(self) -> int:
        """The number of values, this bar's included, without which the result is missing."""
        return self.span + (self.operator == "lag")

    @property
    def length(self) -> int:
        """The largest number of values that the result depends on. It is 0 for "today"."""
        return EMA_SPANS * self.span if self.operator == "ema" else self.needed


class Graph:
    """Nodes in an order in which they can be evaluated."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.reach: list[FeatureReach] = []
        self.warm_up: list[FeatureReach] = []
        self.keys: list[str] = []
        """A hash of what each node computes, which names its part of a saved state."""
        self._numbers: dict[Node, int] = {}

    def add(self, node: Node) -> int:
        """Return the number of a node, which is added unless an equal one is there."""
        if node.operator in ("add", "mul"):
            node = replace(node, inputs=tuple(sorted(node.inputs, key=self.keys.__getitem__)))
        if node not in self._numbers:
            self._numbers[node] = len(self.nodes)
            self.nodes.append(node)
            self.reach.append(_extended(self.reach, node, node.length))
            self.warm_up.append(_extended(self.warm_up, node, node.needed))
            inputs = [self.keys[number] for number in node.inputs]
            meaning = ascii((node.operator, inputs, node.unit, node.span, node.number, node.name))
            self.keys.append(hashlib.sha256(meaning.encode()).hexdigest()[:16])
        return self._numbers[node]

    def used_by(self, results: Iterable[int]) -> list[int]:
        """Return the numbers of the nodes that these results need, in order."""
        used = set(results)
        for number in reversed(range(len(self.nodes))):
            if number in used:
                used.update(self.nodes[number].inputs)
        return sorted(used)


def _extended(reaches: list[FeatureReach], node: Node, values: int) -> FeatureReach:
    """Return the reach of a node that reads `values` values of its inputs."""
    reach = FeatureReach.longest(reaches[number] for number in node.inputs)
    if node.unit == "bars":
        return replace(reach, bars=reach.bars + values - 1)
    if node.unit == "days":
        return replace(reach, days=reach.days + values - 1)
    return replace(reach, today=True) if node.unit or node.operator == "bar_of_day" else reach
