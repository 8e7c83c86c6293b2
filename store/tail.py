"""tail.arrow: the last bars of each instrument, and all else that an append must remember."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from barstore.errors import InputError
from barstore.store.base.arrow_file import map_ipc
from barstore.store.base.arrow_numpy import from_numpy, to_numpy
from barstore.store.base.units import DAY, Floats, Ints
from barstore.store.format.index import NOT_A_TIME
from barstore.store.format.manifest import STORE, TAIL
from barstore.store.reader import Store
from barstore.store.time.clock import Clock
from barstore.store.time.trading_days import DayRule, TradingDays

_KEYS = ("instrument", "time", "start", "bars")


class BarInterval(NamedTuple):
    """Of the bars as the sources have them. A few new ones may not show it."""

    step: int
    closed: bool  # one at the day's very start ends the day before


class TailRows(NamedTuple):
    instrument: Ints  # a place in Memory.instruments
    time: Ints
    start: Ints  # of the bar's window, if that may yet change its label; or else -1
    bars: Ints
    values: list[Floats]


@dataclass(frozen=True, kw_only=True)
class AppendState:
    """Lists of numbers have one for each instrument."""

    instruments: list[str]  # in the order in which they first came
    last_read: list[int]  # the time of its last bar as the sources have it
    totals: list[int]  # its bars in market time, in the tail or not
    values: list[str]
    step: int
    closed: bool
    zone: str | None
    offsets: list[list[int]]  # the day, the offset, and the first and last time with it
    day_start: int
    day_closed: bool
    day_marks: list[int]
    known_days: list[int] | None
    read_from: int | None
    open_from: int  # when the last trading day began
    settled: int  # windows before that

    def rule(self) -> DayRule:
        known = None if self.known_days is None else np.array(self.known_days, np.int64)
        return DayRule(self.day_start, self.day_closed, known)


@dataclass(frozen=True)
class Tail:
    memory: AppendState
    _reader: Any

    @classmethod
    def read(cls, store: Store) -> Self:
        if TAIL not in store.manifest.files:
            raise InputError(
                f"{store.path} has format version {store.manifest.format_version}, which keeps no "
                f"tail of bars; build it again once, with --stats-from {store.path} for the same "
                "statistics"
            )
        store.check_whole(TAIL)
        try:
            reader, _ = map_ipc(store.path / TAIL)
            memory = AppendState(**json.loads(reader.schema.metadata[b"barstore"]))
            sizes = {len(own) for own in (memory.instruments, memory.last_read, memory.totals)}
            if reader.schema != _schema(len(memory.values)) or len(sizes) > 1:
                raise ValueError("it has other columns than a tail")
            if not 0 <= memory.settled <= len(store) or max(map(abs, memory.day_marks)) > 1 << 23:
                raise ValueError("its numbers are out of range")
            tail = cls(memory, reader)
            for rows in tail.rows():
                if rows.instrument.view(np.uint64).max() >= len(memory.instruments):
                    raise ValueError("it has bars of an unknown instrument")
        except (
            ValueError,
            TypeError,
            KeyError,
            RecursionError,
            OSError,
            pa.ArrowException,
        ) as error:
            raise STORE.damaged(store.path, f"{TAIL} is unreadable ({error})") from None
        return tail

    def rows(self) -> Iterator[TailRows]:
        """By instrument and time within each batch."""
        for number in range(self._reader.num_record_batches):
            (batch := self._reader.get_batch(number)).validate()
            keys = [to_numpy(own, np.int64) for own in batch.columns[: len(_KEYS)]]
            values = [to_numpy(own, np.float64) for own in batch.columns[len(_KEYS) :]]
            yield TailRows(keys[0], keys[1], keys[2], keys[3], values)

    def last_bars(self) -> tuple[Ints, dict[str, Floats]]:
        """The time and the values of each instrument's last."""
        times = np.full(len(self.memory.instruments), NOT_A_TIME)
        values = {name: np.full(len(times), np.nan) for name in self.memory.values}
        for rows in self.rows():
            last = np.flatnonzero(np.diff(rows.instrument, append=-1))
            times[rows.instrument[last]] = rows.time[last]
            for own, column in zip(values.values(), rows.values, strict=True):
                own[rows.instrument[last]] = column[last]
        return times, values


def write_tail(path: Path, memory: AppendState, batches: Iterator[TailRows]) -> None:
    schema = _schema(len(memory.values)).with_metadata({"barstore": json.dumps(vars(memory))})
    with path.open("wb") as file, pa.ipc.new_file(file, schema) as writer:
        for *keys, values in batches:
            columns = map(from_numpy, [*keys, *values], schema.types)
            writer.write_batch(pa.RecordBatch.from_arrays(list(columns), schema=schema))


def _schema(values: int) -> pa.Schema:
    columns = dict.fromkeys(_KEYS, pa.int64()) | {str(n): pa.float64() for n in range(values)}
    return pa.schema(columns)


def local_days(store: Store) -> TradingDays:
    """A store's trading days, for its local times. Without a tail, those that its index shows."""
    if TAIL in store.manifest.files:
        memory = Tail.read(store).memory
        return memory.rule().trading_days(set(memory.day_marks), Clock(None))
    store.check_entries()
    days: set[int] = set()
    for first in range(0, len(store), 1 << 20):
        entries = store.entries[first : first + (1 << 20)]
        exits = entries.exit_time.view(np.int64)
        days.update(np.unique(np.append(entries.date, exits[exits != NOT_A_TIME] // DAY)).tolist())
    return DayRule().trading_days({2 * day + 1 for day in days}, Clock(None))
