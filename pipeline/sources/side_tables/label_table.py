"""Read `--labels` into temporary files, and look its values up by time and instrument."""

import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from barstore.formatting import listed
from barstore.pipeline.sources.side_tables.disk_sort import RowSorter
from barstore.pipeline.sources.side_tables.values import ValueReader
from barstore.store.base.flat_files import unnamed_scratch
from barstore.store.base.sorted_arrays import group_order, group_starts, offsets_of
from barstore.store.base.units import DAY, Floats, Ints
from barstore.store.value_table import ValueTable, moment_text

ROWS_AT_ONCE = 1 << 17
_RECORD = np.dtype([("instrument", "i8"), ("time", "i8"), ("value", "f8"), ("row", "i8")])


@dataclass(frozen=True, kw_only=True, eq=False)
class LabelTable:
    """Labels on disk, sorted by instrument and local time.

    The files are mapped only during a look-up. So the table takes no memory between look-ups, and
    it can be sent to a Dask worker.
    """

    source: str  # the name of the file, for messages
    folder: Path  # holds the files `time` and `value`
    instruments: dict[str, int]  # from name to id
    offsets: Ints  # where each id's rows begin, and then the number of rows
    rows_by_day: Counter[int]
    count: int  # of the labels that are not blank
    span: tuple[int, int]  # the first and the last time
    daily: bool  # whether every time is a date without a time of day
    notes: tuple[str, ...]  # what the reader skipped or assumed

    def ids(self, instruments: list[str]) -> Ints:
        """Return the id that `values_at` takes for each instrument, or -1 if it has no row."""
        return np.array([self.instruments.get(name, -1) for name in instruments], np.int64)

    def values_at(self, times: Ints, ids: Ints, default: Floats | float = np.nan) -> Floats:
        """Return the label of each pair of time and id, or `default` where there is no row."""
        result = np.full(len(times), default, np.float64)
        if not len(wanted := np.flatnonzero(ids >= 0)):
            return result
        wanted = wanted[group_order(ids[wanted])]
        stored_times = np.asarray(np.memmap(self.folder / "time", np.int64, "r"))
        values = np.asarray(np.memmap(self.folder / "value", np.float64, "r"))
        for rows in np.split(wanted, group_starts(ids[wanted])[1:]):
            first, stop = self.offsets[ids[rows[0]] :][:2]
            at = first + stored_times[first : stop - 1].searchsorted(times[rows])
            found = stored_times[at] == times[rows]
            result[rows[found]] = values[at[found]]
        return result

    def rows_after(self, day: int) -> int:
        """Return how many rows have a later date."""
        return sum(count for date, count in self.rows_by_day.items() if date > day)

    def describe(self) -> str:
        """Return the range of times and a few instruments, for a message."""
        span = " to ".join(map(moment_text, self.span))
        return f"{span}, with instruments such as {listed(map(repr, self.instruments), 3)}"


@contextmanager
def read_labels(
    path: Path, scratch: Path, time_format: str | None = None, zone: str | None = None
) -> Iterator[LabelTable]:
    """Give the labels of a file, which are kept in a temporary folder inside `scratch`.

    `time_format` and `zone` are those of the bars.
    """
    reader = ValueReader(path, ("value", "label"), time_format, zone)
    with tempfile.TemporaryDirectory(".partial", ".labels.", scratch, True) as folder:
        yield _write(reader, Path(folder).absolute())


def _write(reader: ValueReader, folder: Path) -> LabelTable:
    with ExitStack() as files:
        for first, times, ids, values in reader.batches(ROWS_AT_ONCE):
            if not first:
                sorter = RowSorter(unnamed_scratch(folder, _RECORD, files), ROWS_AT_ONCE)
            records = np.empty(len(times), _RECORD)
            records["instrument"], records["time"], records["value"] = ids, times, values
            records["row"] = np.arange(first, first + len(times))
            sorter.add(records)
        counts, days = np.zeros(len(reader.instruments), np.int64), Counter[int]()
        count, daily, ends = 0, True, list[int]()
        out = {name: files.enter_context((folder / name).open("wb")) for name in ("time", "value")}
        for part in sorter.parts():
            part = _without_repeats(part, reader)
            for name, file in out.items():
                file.write(part[name].tobytes())
            counts += np.bincount(part["instrument"], minlength=len(counts))
            dates, rows = np.unique(part["time"] // DAY, return_counts=True)
            days.update(dict(zip(dates.tolist(), rows.tolist(), strict=True)))
            count += int(np.count_nonzero(~np.isnan(part["value"])))
            daily = daily and not (part["time"] % DAY).any()
            ends += int(part["time"].min()), int(part["time"].max())
    return LabelTable(
        source=reader.name,
        folder=folder,
        instruments=reader.instruments,
        offsets=offsets_of(counts),
        rows_by_day=days,
        count=count,
        span=(min(ends), max(ends)),
        daily=daily,
        notes=reader.notes,
    )


def _without_repeats(part: NDArray[Any], reader: ValueReader) -> NDArray[Any]:
    """Keep one of the rows with the same instrument and time. Raise if their values differ."""
    is_new = np.append(True, (np.diff(part["instrument"]) != 0) | (np.diff(part["time"]) != 0))
    if is_new.all():
        return part
    ValueTable.from_rows(  # for its error, which names both rows
        reader.name,
        list(reader.instruments),
        (part["time"], part["instrument"], part["value"]),
        by_day=False,
        clock=None,
        value_name=reader.value_name,
        place=lambda row: reader.place(int(part["row"][row])),
    )
    return part.compress(is_new)
