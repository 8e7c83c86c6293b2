"""Read and write tail.arrow: each instrument's last bars, and the state that an append needs.

Times are in microseconds, as `store/time/clock.py` describes, and days are counted from 1970.
"""

import base64
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np
import pyarrow as pa

from barstore.errors import InputError
from barstore.store.base.arrow_file import map_ipc
from barstore.store.base.arrow_numpy import from_numpy, to_numpy
from barstore.store.base.sorted_arrays import group_starts
from barstore.store.base.units import DAY, Floats, Ints
from barstore.store.format.index import NOT_A_TIME
from barstore.store.format.manifest import STORE, TAIL
from barstore.store.reader import Store
from barstore.store.time.clock import Clock
from barstore.store.time.trading_days import DayRule, TradingDays

_KEYS = ("instrument", "time", "start", "bars")
_READ_ERRORS = (ValueError, TypeError, KeyError, RecursionError, OSError, pa.ArrowException)
_SPANS_KEY, _DIGESTS_KEY = b"barstore.open_spans", b"barstore.side_digests"

OpenSpans = dict[str, tuple[int, Floats]]
"""For each instrument whose last --resample span is unfinished, its end and its source bars.

The bars have the shape (columns, bars). An append merges them again with the rest of the span,
because a sum that is taken in two parts differs in the last bit.
"""


class BarInterval(NamedTuple):
    """The length of the source's bars. It is stored because a few new bars may not reveal it."""

    step: int  # in microseconds; 0 if unknown
    closed: bool  # whether a bar stamped exactly at the start of a day belongs to the day before


class SideDigest(NamedTuple):
    """Sums of the hashes of a table's rows, which show where a later copy of it differs."""

    until: int  # the local time by which those rows were known
    days: dict[str, int]  # by the number of the rows' date
    instruments: dict[str, int]


SideDigests = dict[str, SideDigest]
"""The digest of the `universe`, and of each side table as `join 0`, `join 1` and so on."""


class TailRows(NamedTuple):
    """A batch of the tail's bars, with one item per bar in each array."""

    instrument: Ints  # an index into AppendState.instruments
    time: Ints
    start: Ints  # the first row of the bar's window if its label may still change, or else -1
    bars: Ints  # the rows of that window that are not padding, or -1
    values: list[Floats]  # one array for each name in AppendState.values
    features: list[Floats]  # one array for each feature, if the store has feature rows


@dataclass(frozen=True, kw_only=True)
class AppendState:
    """What an append must know about the earlier bars, besides those in the tail.

    It is stored as JSON in the tail's metadata. The field names are its keys, so they cannot
    change.
    """

    instruments: list[str]
    """All instruments that were read, in the order in which they first appeared."""
    last_read: list[int]
    """For each instrument, the time of its last bar as the sources gave it."""
    totals: list[int]
    """For each instrument, the number of all its bars after conversion to market time."""
    values: list[str]
    """The names of the tail's value columns."""
    step: int
    """The length of the source's bars: `BarInterval.step`."""
    closed: bool
    """Whether a source bar exactly at the start of a day belongs to the day before."""
    zone: str | None
    """The time zone of the bars, or None if their timestamps are local."""
    offsets: list[list[int]]
    """The UTC offsets seen in timestamps, each as [UTC day, offset, first time, last time]."""
    day_start: int
    """The time of day at which a trading day starts: `DayRule.start`."""
    day_closed: bool
    """Whether a stored bar exactly at `day_start` belongs to the day before: `DayRule.closed`."""
    day_marks: list[int]
    """The days and nights that have bars, as `DayRule.day_codes` encodes them."""
    known_days: list[int] | None
    """The trading days, if there are night sessions and they are known: `DayRule.known`."""
    read_from: int | None
    """With `--start`, a calendar day before which most instruments' bars were not read."""
    open_from: int
    """The time at which the last trading day began. More bars of that day may still arrive."""
    settled: int
    """The number of windows decided before `open_from`. An append can only relabel these."""

    def rule(self) -> DayRule:
        """Return the rule by which the store's bars were assigned to trading days."""
        known = None if self.known_days is None else np.array(self.known_days, np.int64)
        return DayRule(self.day_start, self.day_closed, known)


@dataclass
class Tail:
    """A store's mapped tail, with its append state."""

    state: AppendState
    side_digests: SideDigests  # empty in older stores
    _reader: Any
    _span_rows: Floats  # each has an instrument's number, then the values of a source bar

    @classmethod
    def read(cls, store: Store) -> Self:
        """Map and check a store's tail. Raise InputError if its format version has none."""
        if TAIL not in store.manifest.files:
            raise InputError(
                f"{store.path} has format version {store.manifest.format_version}, which cannot "
                f"be appended to; build it again once, with --stats-from {store.path} to keep its "
                "statistics"
            )
        store.check_checksums(TAIL)
        try:
            reader, _ = map_ipc(store.path / TAIL)
            state = AppendState(**json.loads(reader.schema.metadata[b"barstore"]))
            lengths = {len(state.instruments), len(state.last_read), len(state.totals)}
            width = len(state.values) + len(store.features) * store.settings.has_feature_rows
            if reader.schema != _schema(width) or len(lengths) > 1:
                raise ValueError("it does not have the columns of a tail")
            if not 0 <= state.settled <= len(store) or max(map(abs, state.day_marks)) > 1 << 23:
                raise ValueError("its numbers are out of range")
            spans = np.frombuffer(base64.b64decode(reader.schema.metadata.get(_SPANS_KEY, b"")))
            saved = reader.schema.metadata.get(_DIGESTS_KEY, b"{}")
            digests = msgspec.json.decode(saved, type=SideDigests)
            tail = cls(state, digests, reader, spans.reshape(-1, 1 + len(state.values)))
            if not np.isin(tail._span_rows[:, 0], np.arange(len(state.instruments))).all():
                raise ValueError("it has a span of an unknown instrument")
            for rows in tail.rows():
                if rows.instrument.view(np.uint64).max() >= len(state.instruments):
                    raise ValueError("it has bars of an unknown instrument")
        except _READ_ERRORS as error:
            raise STORE.damaged(store.path, f"{TAIL} is unreadable ({error})") from None
        return tail

    def unmap(self) -> None:
        """Let go of the mapped file. Only `state` can be used afterwards."""
        self._reader = None

    def rows(self) -> Iterator[TailRows]:
        """Yield the bars in batches, each sorted by instrument and time."""
        for number in range(self._reader.num_record_batches):
            (batch := self._reader.get_batch(number)).validate()
            keys = [to_numpy(column, np.int64) for column in batch.columns[: len(_KEYS)]]
            values = [to_numpy(column, np.float64) for column in batch.columns[len(_KEYS) :]]
            width = len(self.state.values)
            yield TailRows(keys[0], keys[1], keys[2], keys[3], values[:width], values[width:])

    def last_bars(self) -> tuple[Ints, dict[str, Floats]]:
        """Return the time of each instrument's last bar, and its values by column name."""
        times = np.full(len(self.state.instruments), NOT_A_TIME)
        values = {name: np.full(len(times), np.nan) for name in self.state.values}
        for rows in self.rows():
            last = np.flatnonzero(np.diff(rows.instrument, append=-1))
            times[rows.instrument[last]] = rows.time[last]
            for latest, column in zip(values.values(), rows.values, strict=True):
                latest[rows.instrument[last]] = column[last]
        return times, values

    def open_spans(self, columns: tuple[str, ...]) -> OpenSpans:
        """Return the unfinished spans, with these value columns. Older tails have none."""
        ids, order = self._span_rows[:, 0], [1 + self.state.values.index(n) for n in columns]
        if not len(ids):
            return {}
        starts, ends = group_starts(ids := ids.astype(np.int64)), self.last_bars()[0]
        parts = zip(ids[starts], np.split(self._span_rows[:, order], starts[1:]), strict=True)
        return {self.state.instruments[n]: (int(ends[n]), rows.T) for n, rows in parts}


def write_tail(
    path: Path,
    state: AppendState,
    batches: Iterator[TailRows],
    spans: OpenSpans,
    features: int,
    digests: SideDigests,
) -> None:
    """Write a tail file from the append state, batches of bars, and the unfinished spans.

    `features` is the number of `TailRows.features`.
    """
    metadata = {b"barstore": json.dumps(vars(state)).encode()}
    if digests:
        metadata[_DIGESTS_KEY] = json.dumps(digests, sort_keys=True).encode()
    if spans:
        rows = (
            np.insert(spans[name][1].T, 0, number, axis=1).tobytes()
            for number, name in enumerate(state.instruments)
            if name in spans
        )
        metadata[_SPANS_KEY] = base64.b64encode(b"".join(rows))
    schema = _schema(len(state.values) + features).with_metadata(metadata)
    with path.open("wb") as file, pa.ipc.new_file(file, schema) as writer:
        for *keys, values, computed in batches:
            columns = map(from_numpy, [*keys, *values, *computed], schema.types)
            writer.write_batch(pa.RecordBatch.from_arrays(list(columns), schema=schema))


def _schema(values: int) -> pa.Schema:
    columns = dict.fromkeys(_KEYS, pa.int64()) | {str(n): pa.float64() for n in range(values)}
    return pa.schema(columns)


def local_days(store: Store) -> TradingDays:
    """Return a store's trading days, in local time.

    A store without a tail gives only the days on which its index has a decision or an exit.
    """
    if TAIL in store.manifest.files:
        state = Tail.read(store).state
        return state.rule().trading_days(set(state.day_marks), Clock(None))
    store.check_entries()
    days: set[int] = set()
    for first in range(0, len(store), 1 << 20):
        entries = store.entries[first : first + (1 << 20)]
        exits = entries.exit_time.view(np.int64)
        days.update(np.unique(np.append(entries.date, exits[exits != NOT_A_TIME] // DAY)).tolist())
    return DayRule().trading_days({2 * day + 1 for day in days}, Clock(None))
