"""State that has one row for each instrument, so that it can be saved and can gain instruments."""

from copy import copy
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from barstore.store.base.units import Ints

Arrays = dict[str, NDArray[Any]]


class InstrumentArrays:
    """The base of objects whose arrays all have the instruments as their first axis.

    A new instrument's row is all zeros.
    """

    def arrays(self) -> Arrays:
        """Return the arrays by their attribute names."""
        return {name: x for name, x in vars(self).items() if isinstance(x, np.ndarray)}

    def restore(self, saved: Arrays) -> None:
        """Take over saved arrays. Raise ValueError if one has another shape or type."""
        for name, own in self.arrays().items():
            if (found := saved[name]).shape != own.shape or found.dtype != own.dtype:
                raise ValueError(name)
            setattr(self, name, found)

    def renumbered(self, places: Ints, count: int) -> Self:
        """Return a copy for `count` instruments, among which the present ones are at `places`."""
        other = copy(self)
        for name, own in self.arrays().items():
            setattr(other, name, grown := np.zeros((count, *own.shape[1:]), own.dtype))
            grown[places] = own
        return other
