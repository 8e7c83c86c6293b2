"""What the engine carries from one block to the next, as plain arrays."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from barstore.errors import InputError
from barstore.pipeline.features.expressions.graph import SpanUnit
from barstore.pipeline.features.expressions.positions import COUNTERS, new_counters
from barstore.pipeline.features.expressions.program import Program
from barstore.store.base.units import Floats, Ints

EngineState = Mapping[str, NDArray[Any]]
Operand = tuple[int, SpanUnit]
"""A node whose earlier values are read, and the unit in which they are counted."""
_MAX_BARS = 1 << 48
_TODAY_STEP = 16  # the rings of "today" grow by multiples of this many bars


def ring_widths(program: Program) -> dict[Operand, int]:
    """Return how many values of each operand an instrument keeps. For "today" it is 0."""
    widths: dict[Operand, int] = {}
    for node in program.nodes.values():
        for number in node.inputs:
            if node.unit:
                widths[number, node.unit] = max(node.length, widths.get((number, node.unit), 0))
    return widths


class History:
    """Each instrument's counters and last values. Operators on one operand share its ring."""

    def __init__(self, program: Program, instruments: Sequence[str]) -> None:
        self._keys, self._instruments = program.keys, list(instruments)
        self.counters = new_counters(len(instruments))
        self.rings: dict[Operand, Floats] = {
            operand: np.zeros((len(instruments), width))
            for operand, width in ring_widths(program).items()
        }
        self.latest: dict[int, Floats] = {
            number: np.array([np.nan, 0])
            for number, node in program.nodes.items()
            if node.operator == "of"
        }
        """For each `of`, its instrument's last value and the trading day of that value."""
        self.calendar: Ints = np.zeros(0, np.int64)
        """The trading days so far, if the program has an `of`."""

    def make_room_for_today(self, bars: int) -> None:
        """Widen the rings of "today" to hold a day of this many bars."""
        width = (bars // _TODAY_STEP + 1) * _TODAY_STEP
        for operand, ring in self.rings.items():
            if operand[1] == "today" and ring.shape[1] < width:
                self.rings[operand] = np.pad(ring, ((0, 0), (0, width - ring.shape[1])))

    def arrays(self) -> dict[str, NDArray[Any]]:
        """Return the arrays by names that depend only on what they hold."""
        return {
            "instruments": np.frombuffer(json.dumps(self._instruments).encode(), np.uint8),
            "counters": self.counters,
            "calendar": self.calendar,
            **{self._name(operand): ring for operand, ring in self.rings.items()},
            **{f"of_{self._keys[number]}": latest for number, latest in self.latest.items()},
        }

    def load(self, state: EngineState) -> None:
        """Take over the `arrays` of the same program. Instruments are matched by name."""

        def checked(name: str, *shape: int | None) -> NDArray[Any]:
            array = state[name]
            sizes = zip(array.shape, shape, strict=True)
            if array.dtype != own[name].dtype or any(n not in (size, None) for size, n in sizes):
                raise ValueError(name)
            return array

        own = self.arrays()
        try:
            names = json.loads(checked("instruments", None).tobytes())
            saved = {name: at for at, name in enumerate(names)}
            here = [at for at, name in enumerate(self._instruments) if name in saved]
            there = [saved[self._instruments[at]] for at in here]
            self.counters[here] = checked("counters", len(names), len(COUNTERS))[there]
            self.calendar = checked("calendar", None).copy()
            counts = self.counters[:, :3]
            if ((counts < 0) | (counts > counts[:, :1]) | (counts > _MAX_BARS)).any():
                raise ValueError("counters")
            for operand, ring in self.rings.items():
                values = checked(self._name(operand), len(names), ring.shape[1] or None)
                if operand[1] == "today":
                    if counts[:, 2].max(initial=0) > values.shape[1]:
                        raise ValueError("counters")
                    ring = self.rings[operand] = np.zeros((len(ring), values.shape[1]))
                ring[here] = values[there]
            for number, latest in self.latest.items():
                latest[:] = checked(f"of_{self._keys[number]}", 2)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"the saved state of the derived features is damaged, or is of other expressions "
                f"({error}); build the store again"
            ) from None

    def _name(self, operand: Operand) -> str:
        return f"{operand[1]}_{self._keys[operand[0]]}"
