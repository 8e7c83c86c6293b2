"""Read `--universe`: the trading days on which each instrument is a member."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from barstore.errors import InputError
from barstore.formatting import listed
from barstore.pipeline.settings.format_options import FormatSpec
from barstore.pipeline.sources.parsing import column_names
from barstore.pipeline.sources.parsing.detect_time_format import role_of, time_formats
from barstore.pipeline.sources.parsing.numbers import BLANKS
from barstore.pipeline.sources.parsing.time_columns import check_filled
from barstore.pipeline.sources.parsing.time_text import parse_date, split_timestamp
from barstore.pipeline.sources.scan.column_roles import Header
from barstore.pipeline.sources.side_tables import side_table
from barstore.pipeline.sources.table import CellError, Request, Table, as_text
from barstore.store.base.arrow_numpy import to_numpy
from barstore.store.base.units import DAY, Ints
from barstore.store.time.clock import Clock, is_zone

_KEYS_PER_INSTRUMENT = 1 << 24
_KEY_OF_DAY_ZERO = _KEYS_PER_INSTRUMENT // 2  # leaves room for days before 1970
_NO_END = _KEY_OF_DAY_ZERO - 2  # the last day of a membership that has not ended
_FLAG_NAMES = ("member", "ismember", "inuniverse", "inindex", "active", "included")
_ROWS_BEFORE_MERGING = 1 << 18


@dataclass(frozen=True, eq=False)
class Universe:
    """Periods of membership, as sorted ranges of keys that do not overlap.

    A key combines an instrument's id and a day in one integer. Days are counted from 1970.
    """

    path: Path
    instrument_ids: dict[str, int]  # from instrument to id
    firsts: Ints  # the key of each period's first day
    lasts: Ints  # the key of each period's last day

    @classmethod
    def read(cls, path: Path, time_format: str | None, zone: str | None = None) -> Self:
        """Read a table of date and instrument, or of instrument, start and end.

        Periods are merged while reading, so a table with a row for each day needs little memory.
        `time_format` and `zone` are those of the bars.
        """
        if not (table := side_table.open_file(path)).rows:
            raise InputError(f"--universe {path} must hold one table with rows; check the file")
        numbers: dict[str, int] = {}
        periods, unmerged = [np.empty((2, 0), np.int64)], 0
        for instruments, first, last in _read_periods(table, time_format, zone):
            encoded = instruments.dictionary_encode()
            known = [numbers.setdefault(n, len(numbers)) for n in encoded.dictionary.to_pylist()]
            ids = np.array(known)[to_numpy(encoded.indices, np.int32)]
            periods.append(np.array([_keys(ids, first), _keys(ids, last)]))
            if (unmerged := unmerged + len(first)) > max(_ROWS_BEFORE_MERGING, periods[0].shape[1]):
                periods, unmerged = [_merge(periods)], 0
        return cls(path, numbers, *_merge(periods))

    def ids(self, instruments: list[str]) -> Ints:
        """Return the id that `holds` takes for each instrument, or -1 if it is never a member."""
        return np.array([self.instrument_ids.get(name, -1) for name in instruments], np.int64)

    def holds(self, ids: Ints, days: Ints) -> NDArray[np.bool_]:
        """Return whether each instrument is a member on the day beside it."""
        keys = _keys(ids, days)
        period = self.firsts.searchsorted(keys, "right") - 1
        return (period >= 0) & (keys <= self.lasts[period])

    @property
    def span(self) -> tuple[int, int]:
        """The first and the last day with a member. Without an end, the last is far ahead."""
        firsts, lasts = np.array([self.firsts, self.lasts]) % _KEYS_PER_INSTRUMENT
        return int(firsts.min()) - _KEY_OF_DAY_ZERO, int(lasts.max()) - _KEY_OF_DAY_ZERO

    def empty_days(self, days: Ints) -> Ints:
        """Return those of `days` on which the universe has no member."""
        firsts, lasts = np.sort(np.array([self.firsts, self.lasts]) % _KEYS_PER_INSTRUMENT)
        keys = days + _KEY_OF_DAY_ZERO
        return days.compress(firsts.searchsorted(keys, "right") == lasts.searchsorted(keys))


def _keys(ids: Ints, days: Ints) -> Ints:
    return ids * _KEYS_PER_INSTRUMENT + days + _KEY_OF_DAY_ZERO


def _merge(periods: list[Ints]) -> Ints:
    """Sort arrays of (first keys, last keys), and join the periods that overlap or touch."""
    firsts, lasts = np.concatenate(periods, axis=1)
    order = np.argsort(firsts)
    firsts, reach = firsts[order], np.maximum.accumulate(lasts[order])
    starts = np.flatnonzero(np.append(True, firsts[1:] > reach[:-1] + 1))
    return np.array([firsts[starts], reach[np.append(starts[1:], len(reach)) - 1]])


def _choose_columns(table: Table) -> tuple[int, ...]:
    """Return the positions of (instrument, date) or of (instrument, start, end)."""
    width = len(table.schema)
    if table.headerless and width in (2, 3):  # as in qlib's lists of instruments
        return (1, 0) if width == 2 and role_of(table, 0) == "date" else tuple(range(width))
    if flags := side_table.find_columns(table, _FLAG_NAMES):
        raise InputError(
            f"--universe {table.name} has a column {table.schema.names[flags[0]]!r}, but every "
            "row counts as a member; keep only the members' rows, without that column"
        )
    instrument = side_table.find_columns(table, ("concode", *column_names.INSTRUMENT_NAMES))
    first = side_table.find_columns(table, column_names.FIRST_DAY_NAMES)
    last = side_table.find_columns(table, column_names.LAST_DAY_NAMES)
    day = side_table.find_columns(table, column_names.TIME_NAMES)
    if not (day or first or last):
        with suppress(InputError):  # any other name that bars may have
            day = list(Header(table, FormatSpec()).time)
    if instrument and first and last:
        return instrument[0], first[0], last[0]
    if instrument and day and not (first or last):
        return instrument[0], day[0]
    raise InputError(
        f"--universe {table.name} has the columns {listed(table.schema.names)}; name them date and "
        "instrument, or instrument, start and end"
    )


def _read_periods(
    table: Table, wanted: str | None, zone: str | None
) -> Iterator[tuple[pa.Array, Ints, Ints]]:
    """Yield the instruments, first days and last days of each block."""
    positions = _choose_columns(table)
    [time_format] = time_formats([(table, positions[1:2])], wanted)
    date_order = time_format.detail if time_format.kind == "text" else "ymd"
    for block in table.blocks(Request(positions, batch_rows=1 << 15)):
        with table.locating_errors(block, positions[:1]):
            check_filled(instruments := as_text(block.columns[0]))
        with table.locating_errors(block, positions[1:2]):
            times, written = side_table.read_times(block.columns[1:2], time_format)
        converts = time_format.zone and zone and is_zone(zone) and (written % DAY).any()
        first = (Clock(zone).local(times) if converts else written) // DAY
        with table.locating_errors(block, positions[2:]):
            last = _last_days(block.columns[2], first, date_order) if positions[2:] else first
        yield instruments, first, last


def _last_days(column: pa.Array, first: Ints, date_order: str) -> Ints:
    """Return the last day of each period. A blank, or a date in the year 9999, means no end."""
    days = np.full(len(first), _NO_END)
    texts = pc.replace_substring_regex(as_text(column), r"^(\d{8})\.0$", r"\1")
    for row, text in enumerate(texts.to_pylist()):
        try:
            if text not in (None, "NaT", *BLANKS) and not text.startswith("9999"):
                days[row] = parse_date(split_timestamp(text)[0], date_order)
        except ValueError:
            raise CellError(row, f"holds {text!r}, which is not a date; correct it") from None
        if days[row] < first[row]:
            raise CellError(row, f"holds {text!r}, which is before the start; correct it")
    return days


class Members(NamedTuple):
    """Who counts in a cross-section: the instruments that both of these allow."""

    universe: Universe | None = None
    names: Collection[str] | None = None
