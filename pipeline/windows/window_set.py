"""The result of the window search, which the later stages read."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from barstore.pipeline.windows.chunks import Chunk
from barstore.store.base.flat_files import ScratchArray
from barstore.store.base.units import Ints
from barstore.store.stats.moments import RunningStats

LEFT_OUT = ("not_in_universe", "short_history", "long_gap", "missing_cell")
"""The reasons why a decision gets no window."""
NOT_CHOSEN = "where"
"""One more reason, which only a store with --where reports."""


@dataclass(frozen=True, eq=False)
class StoredHistory:
    """What the store holds already. The arrays have one item for each instrument.

    Decisions before `first_new_time` are only labelled, and their `start` means nothing.
    """

    rows: int  # in the data file
    first_new_time: Ints
    omitted_bars: Ints  # stored bars that are not among the bars at hand

    @classmethod
    def empty(cls, instruments: int) -> Self:
        """Return the history of a new store."""
        return cls(0, np.full(instruments, np.iinfo(np.int64).min), np.zeros(instruments, np.int64))


@dataclass(frozen=True, eq=False)
class Padding:
    """The rows of zeros that are inserted among a chunk's kept bars."""

    before: Ints  # the kept bars that have zeros before them
    total: Ints  # 0, and then the number of zero rows up to each of those


@dataclass(frozen=True, eq=False)
class PlacedChunk:
    """A chunk, and where its results are in the data file and in the `WindowSet`."""

    chunk: Chunk
    first_row: int  # in the data file
    first_kept_byte: int
    first_coverage: int
    padding: Padding
    records: slice  # the windows that are decided in this chunk


@dataclass
class WithheldLabels:
    """The labels that are NaN because `amount / volume` disagrees with the prices."""

    count: int = 0
    example: str = ""

    def add(self, count: int, example: str) -> None:
        """Count more labels, and keep the example that sorts first."""
        self.count += count
        self.example = min(filter(None, (self.example, example)), default="")


@dataclass(eq=False)
class WindowSet:
    """All windows with their labels, their statistics, and counts for the report.

    The three arrays that grow with the bars are mapped from scratch files.
    """

    history: StoredHistory
    stats: RunningStats
    counts: Ints  # windows of each instrument
    rows: int  # in the data file, the stored ones included
    # One record for each window, by instrument and time. Its fields have 8 bytes; "time" is first.
    records: NDArray[np.void] = field(init=False)
    record_file: ScratchArray = field(init=False)
    kept: NDArray[np.uint8] = field(init=False)  # one bit for each bar: whether it is in a window
    coverage: NDArray[np.int32] = field(init=False)  # training windows that contain each bar
    chunks: list[PlacedChunk] = field(default_factory=list)  # those with rows to write
    labelled: int = 0  # windows with a label at the first horizon
    with_exit: int = 0  # windows with a label at any horizon
    withheld: WithheldLabels = field(default_factory=WithheldLabels)
    padded: int = 0
    fitted: int = 0  # windows before the first split boundary
    left_out: Counter[str] = field(default_factory=Counter)  # decisions, by reason
    missing_cells: Counter[str] = field(default_factory=Counter)  # values, by feature

    def __len__(self) -> int:
        return len(self.records)

    def times_at(self, positions: Ints) -> Ints:
        """Return the decision times of the records at these positions."""
        return self.records["time"][positions]
