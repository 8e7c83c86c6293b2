"""Read scores from any source, and hand them out in order of time, a few dates at once.

The rows are read in batches. Each batch is sorted by time, unless it is in order already, and
appended to temporary files. A range of time is then one slice of each batch.
"""

import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from barstore.errors import InputError, OutputError
from barstore.formatting import counted, listed
from barstore.options import parsed, path
from barstore.store.base.flat_files import unnamed_scratch
from barstore.store.base.sorted_arrays import group_starts
from barstore.store.base.units import DAY, Floats, Ints
from barstore.store.format.label_kinds import Horizon
from barstore.store.page_cache import unmap_pages
from barstore.store.time.clock import Clock
from barstore.store.value_table import ValueTable, moment_text
from barstore.train.artifacts.score_file import RECORD_KEY, read_provenance

if TYPE_CHECKING:
    from barstore.pipeline.sources.side_tables.values import ValueReader, ValueRows

ScoreSource = Any
"""A file, folder or glob of scores, a walk-forward's folder, any frame, or a pandas Series."""

_COLUMN_NAMES = ("score", "prediction", "pred", "signal", "factor", "alpha", "y_pred", "0")
_TYPES = {"stamps": "i8", "starts": "i8", "ids": "i4", "values": "f8", "order": "i4"}
_MOST_BLOCK_ROWS = 1 << 17
"""Larger blocks are slower, because their arrays no longer fit the processor's cache."""


class _SortedBatch(NamedTuple):
    """Where a batch is in the temporary arrays.

    `stamps` holds its distinct times and then one more item, and `starts` the first row of each.
    """

    first_row: int
    stamps: slice
    first_order: int | None  # where `order` has its rows' numbers, if sorting moved them


@dataclass(frozen=True, eq=False)
class ScoreBlock:
    """The scores of a range of time. Only the hour that repeats in autumn may have a pair twice."""

    times: Ints  # sorted and distinct
    positions: Ints  # for each score, an index into `times`
    ids: NDArray[np.integer]  # for each score, an index into the table's instruments
    values: Floats  # NaN where the score was blank or infinite
    stamps: Ints  # for each score, the time as written
    instruments: int  # how many the table has
    rows: NDArray[np.int32] | None = None  # by time and id, the index of a score or -1
    table: ValueTable | None = None  # finds scores in place of `rows`
    duplicates: int = 0  # rows that were left out because they equal another

    @property
    def repeats(self) -> int:
        """The number of pairs of time and instrument that have two scores."""
        return int(np.count_nonzero(np.diff(self.table.keys) == 0)) if self.table else 0

    def match(self, times: Ints, ids: Ints) -> NDArray[np.integer]:
        """Return the index of the score for each pair of time and id, or -1. An id may be -1."""
        if self.table:
            return self.table.match(times, ids)
        if self.rows is None or not len(times):
            return np.full(len(times), -1)
        starts = group_starts(times)
        found = np.minimum(self.times.searchsorted(times[starts]), len(self.times) - 1)
        found[self.times[found] != times[starts]] = len(self.times)
        keys = np.repeat(found * (self.instruments + 1) + 1, np.diff(starts, append=len(times)))
        keys += ids
        return self.rows.take(keys)


class ScoreTable:
    """Scores on disk, by time and instrument. All times are local, in microseconds.

    `instruments` has the names in order of first appearance, and an id is an index into it.
    `provenance` is what `predict` recorded with the scores. `block_rows` is a good size of a block.
    """

    def __init__(
        self, reader: "ValueReader", provenance: dict[str, Any], memory_bytes: int
    ) -> None:
        self._reader, self.provenance = reader, provenance
        self.block_rows = min(max(memory_bytes >> 12, 1 << 12), _MOST_BLOCK_ROWS)
        with temporary_files() as files:
            self._write(files)
        if self._lowest > self._highest:
            raise InputError(
                f"every score in {reader.name} is blank or not finite; check what wrote it"
            )
        self.name, self.notes = reader.name, list(reader.notes)
        self.instruments, self.all_equal = list(reader.instruments), self._lowest == self._highest
        self._sample = np.sort(np.concatenate(self._samples))  # with each batch's first and last
        self.first_time, self.last_time = self._sample[[0, -1]].tolist()

    @classmethod
    def read(
        cls,
        source: ScoreSource,
        memory_bytes: int,
        time_format: str | None = None,
        zone: str | None = None,
        horizon: Horizon | None = None,
    ) -> Self:
        """Read and check the scores in `source`, using a part of `memory_bytes`.

        Times that are written in UTC are converted to `zone`, the exchange's. A table with a
        column for each horizon gives that of `horizon`.
        """
        from barstore.pipeline.sources.side_tables.values import ValueReader

        if _is_in_memory(source):
            record = getattr(source, "attrs", {}).get(RECORD_KEY)
            source = _with_column_names(source)
        else:
            source = parsed("the scores", source, path)
            if (source / "scores.parquet").is_file():
                source /= "scores.parquet"
            record = read_provenance(source)
        own = f"score_{horizon}" if horizon else None
        reader = ValueReader(source, _COLUMN_NAMES, time_format, zone, preferred=own, several=True)
        table = cls(reader, record if isinstance(record, dict) else {}, memory_bytes)
        if reader.value_name == own:
            table.notes.append(f"{table.name}: the scores are its column {own}")
        return table

    def _write(self, files: ExitStack) -> None:
        for first, stamps, ids, values in _read_ahead(self._reader.batches(4 * self.block_rows)):
            if not first:
                arrays = {name: unnamed_scratch(None, t, files) for name, t in _TYPES.items()}
                self._batches: list[_SortedBatch] = []
                self._samples: list[Ints] = []
                self._lowest, self._highest, self.has_times = np.inf, -np.inf, False
            first_order = None
            if (stamps[1:] < stamps[:-1]).any():
                order = stamps.argsort(kind="stable")
                stamps, ids, values = stamps.take(order), ids.take(order), values.take(order)
                first_order = arrays["order"].append(order)
            starts = group_starts(stamps)
            at = arrays["stamps"].append(np.append(stamps[starts], 0))
            arrays["starts"].append(first + np.append(starts, len(stamps)))
            arrays["ids"].append(ids)
            arrays["values"].append(values)
            self._batches.append(_SortedBatch(first, slice(at, at + len(starts)), first_order))
            self._samples.append(np.append(stamps[::256], stamps[-1]))
            self._lowest = np.fmin.reduce(values, initial=self._lowest)
            self._highest = np.fmax.reduce(values, initial=self._highest)
            self.has_times |= bool((stamps[starts] % DAY).any())
        self.rows = arrays["values"].count
        self._arrays = {name: array.mapped() for name, array in arrays.items()}

    @property
    def retrained(self) -> list[str]:
        """The first day of each period of a walk-forward. Other scores have none."""
        return [period["first_day"] for period in self.provenance.get("periods") or ()]

    def ids(self, instruments: Sequence[str]) -> Ints:
        """Return the id of each of these instruments, or -1 if it has no score."""
        return np.array([self._reader.instruments.get(name, -1) for name in instruments], np.int64)

    def describe(self) -> str:
        """Return the range of times and a few instruments, for a message."""
        span = f"{moment_text(self.first_time)} to {moment_text(self.last_time)}"
        return f"{span}, with instruments such as {listed(map(repr, self.instruments), 3)}"

    def duplicates_text(self, count: int) -> str:
        """Return the message for `count` rows that equal another."""
        return f"{self.name} has {counted(count, 'duplicate')} of another row; a score counts once"

    def cuts(self, *, by_day: bool) -> Ints:
        """Return times, or with `by_day` midnights, that have about `block_rows` scores between."""
        cuts = self._sample[:: self.block_rows // 256]
        return np.unique(cuts // DAY * DAY if by_day else cuts)

    def blocks(self, *, by_day: bool) -> Iterator[ScoreBlock]:
        """Yield all scores in order of time. No block splits a time, or with `by_day` a day."""
        for first, stop in pairwise([*self.cuts(by_day=by_day).tolist(), self.last_time + 1]):
            yield self.between(first, stop, by_day=by_day)

    def between(
        self, first: int, stop: int, *, by_day: bool, clock: Clock | None = None
    ) -> ScoreBlock:
        """Return the scores from the time `first` up to `stop`. Any thread may call this.

        `by_day` ignores the time of day. Equal duplicates count once, and conflicting ones raise,
        except in the hour that `clock` repeats.
        """
        arrays, parts = self._arrays, []
        for batch in self._batches:
            low, high = batch.stamps.start + arrays["stamps"][batch.stamps].searchsorted(
                [first, stop]
            )
            if low < high:
                starts = arrays["starts"][low : high + 1]
                rows = slice(starts[0], starts[-1])
                parts.append((batch, rows, arrays["stamps"][low:high], np.diff(starts)))
        distinct = _joined([part[2] for part in parts], "i8")
        counts = _joined([part[3] for part in parts], "i8")
        ids, values = (
            _joined([arrays[name][part[1]] for part in parts], _TYPES[name])
            for name in ("ids", "values")
        )
        unmap_pages(*(arrays[name] for name in ("stamps", "starts", "ids", "values")))
        times, found = np.unique(distinct // DAY * DAY if by_day else distinct, return_inverse=True)
        positions, stamps = np.repeat(found, counts), np.repeat(distinct, counts)
        width = len(self.instruments)
        if not len(times):
            return ScoreBlock(times, positions, ids, values, stamps, width)
        repeats_an_hour = clock and clock.is_repeated(times).any()
        if len(times) * width <= 16 * max(len(ids), self.block_rows) and not repeats_an_hour:
            # The first column stands for an unknown instrument, and the last row for a time.
            index = np.full((len(times) + 1) * (width + 1), -1, np.int32)
            index[positions * (width + 1) + (ids + 1)] = np.arange(len(ids), dtype=np.int32)
            if np.count_nonzero(index >= 0) == len(ids):
                return ScoreBlock(times, positions, ids, values, stamps, width, rows=index)

        def place(row: int) -> str:
            numbers = np.concatenate([self._row_numbers(*part[:2]) for part in parts])
            return self._reader.place(int(numbers[row]))

        table = ValueTable.from_rows(
            self.name,
            self.instruments,
            (stamps, ids, values),
            by_day=by_day,
            clock=clock,
            value_name=self._reader.value_name,
            place=place,
        )
        keys, duplicates = np.divmod(table.keys, width), len(ids) - len(table.keys)
        return ScoreBlock(times, *keys, table.values, table.stamps, width, None, table, duplicates)

    def _row_numbers(self, batch: _SortedBatch, rows: slice) -> Ints:
        """Return the numbers that these sorted rows had in the source."""
        numbers = np.arange(rows.start, rows.stop)
        if batch.first_order is not None:
            moved = self._arrays["order"][numbers - batch.first_row + batch.first_order]
            numbers = moved.astype(np.int64) + batch.first_row
        return numbers


@contextmanager
def temporary_files() -> Iterator[ExitStack]:
    """Hold open the temporary files of scores, and say what to do if they cannot be written."""
    try:
        with ExitStack() as files:
            yield files
    except OSError as error:
        raise OutputError(
            f"cannot sort the scores in {tempfile.gettempdir()}: {error.strerror or error}; "
            "free 60 bytes for each score there, or set TMPDIR to another folder"
        ) from None


def _read_ahead(batches: Iterator["ValueRows"]) -> Iterator["ValueRows"]:
    """Yield the batches, and read the next one on another thread meanwhile."""
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(next, batches, None)
        while (batch := reading.result()) is not None:
            reading = pool.submit(next, batches, None)
            yield batch


def _is_in_memory(source: ScoreSource) -> bool:
    """Return whether `source` is a frame, a Series or an Arrow object, and not a path or a list."""
    kinds = ("columns", "to_frame", "count_rows", "collect_batches", "__arrow_c_stream__")
    return any(hasattr(type(source), name) for name in kinds)


def _with_column_names(source: Any) -> Any:
    """Name the parts of a pandas object that has only a two-level index and one column."""
    if getattr(getattr(source, "index", None), "nlevels", 0) != 2:
        return source
    frame = source.to_frame() if source.ndim == 1 else source
    if frame.shape[1] != 1:
        return frame
    is_time = [level.dtype.kind == "M" for level in frame.index.levels]
    if sum(is_time) == 1:
        frame = frame.rename_axis(["date" if found else "instrument" for found in is_time])
    return frame.set_axis(["score"], axis=1)


def _joined(parts: Sequence[NDArray[Any]], kind: str) -> NDArray[Any]:
    return np.concatenate([np.empty(0, kind), *parts])
