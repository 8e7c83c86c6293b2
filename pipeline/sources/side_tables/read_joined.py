"""Read side tables block by block, and sort their rows into scratch files."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import DTypeLike, NDArray

from barstore.errors import InputError, SettingsError
from barstore.formatting import listed
from barstore.options import parsed
from barstore.pipeline.settings.format_options import FormatSpec
from barstore.pipeline.settings.join_options import side_tables
from barstore.pipeline.sources.change_check import detecting_changes
from barstore.pipeline.sources.parsing.numbers import NumberFormat
from barstore.pipeline.sources.parsing.time_columns import check_filled
from barstore.pipeline.sources.side_tables.disk_sort import RowSorter
from barstore.pipeline.sources.side_tables.joined import JoinedTable, JoinedTables
from barstore.pipeline.sources.side_tables.open_joined import (
    SideFile,
    SideSource,
    open_side_table,
    without_repeated_columns,
)
from barstore.pipeline.sources.side_tables.side_table import read_times
from barstore.pipeline.sources.table import Block, Remarks, Request, as_text
from barstore.store.base.arrow_numpy import is_null, to_numpy
from barstore.store.base.flat_files import ScratchArray, unnamed_scratch
from barstore.store.base.sorted_arrays import group_starts
from barstore.store.base.units import DAY, Floats, Ints
from barstore.store.time.clock import Clock, time_of_day
from barstore.store.value_table import moment_text

VALUES_AT_ONCE = 1 << 18


@dataclass(frozen=True)
class SideReading:
    """How side tables are read: where scratch files go, and what the bars' times mean."""

    scratch: Callable[[DTypeLike], ScratchArray]
    clock: Clock  # of the bars
    zone: str | None = None  # the exchange's, for bars whose timestamps have none
    duplicates: str = "error"


def read_joined(
    sources: Any,
    clock: Clock | None = None,
    form: FormatSpec | None = None,
    duplicates: str = "error",
    option: str = "--join",
    columns: Collection[str] | None = None,
    zone: str | None = None,
) -> JoinedTables:
    """Open and read the side tables that the user gave to `option`, outside a build.

    `clock`, `form`, `duplicates` and `zone` are those of the bars. With `columns`, the others are
    not read.
    """
    form, warnings = form or FormatSpec(), list[str]()
    specs = parsed(option, sources, side_tables) or ()
    opened = [open_side_table(spec, form, option) for spec in specs]
    if columns is not None:
        found = [name for source in opened for name in source.columns]
        if unknown := [name for name in columns if name not in found]:
            raise SettingsError(
                f"{option} has no column {unknown[0]!r} (it has {listed(found)}); choose one"
            )
        opened = [source.only(columns) for source in opened if set(source.columns) & set(columns)]
    opened = without_repeated_columns(opened, (), warnings)
    with ExitStack() as files:  # the maps outlive their open files
        new_file = partial(unnamed_scratch, None, open_files=files)
        reading = SideReading(new_file, clock or Clock(None), zone, duplicates)
        joined = read_side_tables(opened, reading)
    joined.warnings.extend(warnings)
    return joined


def read_side_tables(sources: Sequence[SideSource], reading: SideReading) -> JoinedTables:
    """Read the rows of opened side tables."""
    joined = JoinedTables([], reading.clock)
    for source in sources:
        reader = _SideReader(source, reading)
        with detecting_changes([file.table for file in source.files]):
            reader.read()
        joined.tables.append(table := reader.sort())
        notes = [*source.notes, *reader.skipped.sentences("line")]
        joined.notes.extend(f"{source.name}: {note}" for note in notes)
        joined.warnings.extend(_similar_groups(table))
        if source.doubtful_date:
            joined.warnings.append(
                f"{source.name}: each row is taken to be known from its {source.doubtful_date!r}, "
                "which looks ahead if that is a listing date or a period's end; if another "
                "column says when a row was known, rename it to date"
            )
        if table.known == "always":
            joined.warnings.append(
                f"{source.name} has no date, so today's classification is being applied to the "
                "past, which may look ahead; add a column named date for when each row was known"
            )
    return joined


class _SideReader:
    """Copies one side table's rows to a scratch file, and then sorts them into another."""

    def __init__(self, source: SideSource, reading: SideReading) -> None:
        self._source, self._reading, width = source, reading, len(source.columns)
        self._at_once = max(VALUES_AT_ONCE // (width + 3), 1)
        keys = [(name, "i8") for name in ("instrument", "written", "time")]
        self._record = np.dtype([*keys, ("value", "f8", (width,))])
        self._sorter = RowSorter(reading.scratch(self._record), self._at_once)
        self._instruments = dict[str, int]()
        self._times = {key: set[int]() for key in ("written", "time")}  # the distinct ones
        self._groups = {name: dict[str, int]() for name in source.columns if name in source.text}
        self._in_utc, self.skipped = False, Remarks()

    def read(self) -> None:
        for file in self._source.files:
            wanted = {
                name: file.values[name] for name in self._source.columns if name in file.values
            }
            keys = (*file.time, *([file.instrument] if isinstance(file.instrument, int) else []))
            numbers = frozenset(n for name, n in wanted.items() if name not in self._groups)
            positions = (*keys, *wanted.values())
            request = Request(positions, numbers, batch_rows=self._at_once, skipped=self.skipped)
            for block in file.table.blocks(request):
                self._sorter.add(self._records(file, block, positions))
        if not self._times["time"]:
            raise InputError(f"{self._source.name} has no rows; check what wrote it")

    def _records(self, file: SideFile, block: Block, positions: tuple[int, ...]) -> NDArray[Any]:
        table, columns = file.table, dict(zip(positions, block.columns, strict=True))
        records = np.zeros(len(block.columns[0]), self._record)
        with table.locating_errors(block, file.time):
            self._read_times(file, [columns[n] for n in file.time], records)
        if isinstance(file.instrument, int):
            with table.locating_errors(block, [file.instrument]):
                check_filled(names := as_text(columns[file.instrument]))
            records["instrument"] = _codes(names, self._instruments, ())
        elif file.instrument is not None:
            known = self._instruments
            records["instrument"] = known.setdefault(file.instrument, len(known))
        for key, distinct in self._times.items():
            distinct.update(np.unique(records[key]).tolist())
        numbers = NumberFormat(None, self._source.na_values)
        for name, values in zip(self._source.columns, records["value"].T, strict=True):
            if (position := file.values.get(name)) is None:
                values[:] = np.nan
            elif name in self._groups:
                blanks = ("", *numbers.extra_blanks) if table.typed else numbers.blanks
                # NFKC gives one spelling to texts that look alike, such as full-width letters.
                text = pc.utf8_normalize(as_text(columns[position]), "NFKC")
                text = pc.utf8_trim_whitespace(text)
                values[:] = _codes(text, self._groups[name], blanks)
            else:
                with table.locating_errors(block, [position]):
                    values[:] = numbers.floats(columns[position])
                values[np.isinf(values)] = np.nan
        return records

    def _read_times(self, file: SideFile, columns: list[pa.Array], records: NDArray[Any]) -> None:
        """Fill in each row's time as it is written, and its time on the bars' clock."""
        if (form := file.time_format) is None:
            return
        clock, zone = self._reading.clock, self._reading.zone
        times, written = read_times(columns, form)
        if not form.zone:
            times = clock.times(written)
        elif not clock.zone:
            times = Clock(zone).local(times) if zone else written
            self._in_utc |= not zone and form.zone in ("UTC", "+00:00")
        records["written"], records["time"] = written, times

    def _known(self) -> tuple[str, str, Callable[[Ints], Ints]]:
        """Return when rows are known, the field that tells, and how it gives the table's times."""
        name, at, clock = self._source.name, self._source.spec.at, self._reading.clock
        if not self._source.files[0].time:
            return "always", "time", np.asarray
        for key, to_local in (("written", Clock(None).local), ("time", clock.local)):
            if not (to_local(np.array(list(self._times[key]))) % DAY).any():
                if at is None:
                    return "next day", key, to_local
                return "at", key, lambda times: clock.times(to_local(times) + time_of_day(at))  # noqa: B023 (the loop ends here)
        if at is not None:
            raise SettingsError(f"{name} has times of day of its own; drop the @{at:%H:%M}")
        if self._in_utc:
            raise InputError(
                f"{name} is in UTC and the bars in local time; name the exchange's zone "
                "with --tz, or write the table in local time"
            )
        return "time", "time", np.asarray

    def sort(self) -> JoinedTable:
        known, key, convert = self._known()
        scratch, width = self._reading.scratch, len(self._source.columns)
        as_read = np.array(sorted(self._times[key]))
        times = convert(as_read)
        local = times if known == "next day" else self._reading.clock.local(times)
        keys = scratch(np.int64)
        rows = scratch([("value", "f8", (width,)), ("since", "i4", (width,))])
        previous_key, previous = np.array([-1]), np.zeros(1, rows.dtype)
        sorted_codes = {  # so that the codes do not depend on the order of the rows
            self._source.columns.index(name): np.append(_ranks(list(codes)), np.nan)
            for name, codes in self._groups.items()
        }
        for part in self._sorter.parts():
            part_keys = part["instrument"] * len(times) + as_read.searchsorted(part[key])
            if self._reading.duplicates == "first":  # of equal rows, a look-up finds the last
                order = np.lexsort((-np.arange(len(part)), part_keys))
                part, part_keys = part[order], part_keys[order]
            new = np.empty(len(part), rows.dtype)
            new["value"], new["since"] = part["value"], part_keys[:, None] % len(times)
            for column, ranks in sorted_codes.items():
                codes = new["value"][:, column]
                codes[:] = ranks[np.nan_to_num(codes, nan=-1).astype(np.int64)]
            both = np.append(previous_key, part_keys), np.append(previous, new)
            new = self._filled(*both, local if known != "always" else None)[1:]
            keys.append(part_keys)
            rows.append(new)
            previous_key, previous = part_keys[-1:], new[-1:]
        return JoinedTable(
            name=self._source.name,
            columns=self._source.columns,
            groups={name: sorted(codes) for name, codes in self._groups.items()},
            instruments=self._instruments or None,
            known=known,
            times=times,
            local=local,
            keys=keys.mapped(),
            rows=rows.mapped(),
        )

    def _filled(self, keys: Ints, rows: NDArray[Any], local: Ints | None) -> NDArray[Any]:
        """Fill each missing value from the instrument's earlier rows. Raise if two conflict."""
        count = 1 if local is None else len(local)
        values, firsts = rows["value"].copy(), group_starts(keys // count)
        source = np.where(np.isnan(values), 0, np.arange(len(keys))[:, None])
        source[firsts] = firsts[:, None]
        np.maximum.accumulate(source, out=source)
        for name in ("value", "since"):
            rows[name] = np.take_along_axis(rows[name], source, 0)
        repeats = (keys[1:] == keys[:-1])[:, None] & (rows["since"][:-1] == keys[1:, None] % count)
        conflicts = repeats & (abs(values[1:] - rows["value"][:-1]) > 0)
        if self._reading.duplicates == "error" and conflicts.any():
            row, column = np.argwhere(conflicts)[0]
            instrument, time = divmod(int(keys[row]), count)
            whose = f" for {list(self._instruments)[instrument]}" if self._instruments else ""
            when = "" if local is None else f" on {moment_text(local[time])}"
            keys_found = {"date": local is not None, "instrument": bool(self._instruments)}
            lacking = [
                f", or name its {key} column {key}" for key, ok in keys_found.items() if not ok
            ]
            raise InputError(
                f"{self._source.name} has two values of {self._source.columns[column]!r}{whose}"
                f"{when}; keep one{''.join(lacking)}"
            )
        return rows


def _codes(text: pa.Array, known: dict[str, int], blanks: Collection[str]) -> Floats:
    """Return the number of each text in `known`, to which new ones are added. A blank is NaN."""
    encoded = text.dictionary_encode()
    words = encoded.dictionary.to_pylist()
    codes = [np.nan if word in blanks else known.setdefault(word, len(known)) for word in words]
    indices = to_numpy(encoded.indices, np.int32)
    if encoded.null_count:
        indices = np.where(is_null(encoded.indices), -1, indices)
    return np.array([*codes, np.nan], np.float64).take(indices)


def _similar_groups(table: JoinedTable) -> Iterator[str]:
    """Yield a warning for each text column with groups that differ in case, spaces or a dot."""
    for column, texts in table.groups.items():
        first: dict[str, str] = {}
        for text in texts:
            if (other := first.setdefault(re.sub(r"\s|\.$", "", text.casefold()), text)) != text:
                yield (
                    f"{table.name} has both {other!r} and {text!r} in {column!r}, which count as "
                    "two groups; if they are one, spell them alike"
                )
                break


def _ranks(words: list[str]) -> Ints:
    return np.argsort(sorted(range(len(words)), key=words.__getitem__))
