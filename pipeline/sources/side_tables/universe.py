"""--universe: on which trading days each instrument is a member."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from barstore.errors import InputError
from barstore.formatting import listed
from barstore.pipeline.settings.format_options import FormatSpec
from barstore.pipeline.sources.find_files import described
from barstore.pipeline.sources.open_sources import Opener
from barstore.pipeline.sources.parsing import column_names
from barstore.pipeline.sources.parsing.detect_time_format import role_of, time_formats
from barstore.pipeline.sources.parsing.numbers import BLANKS
from barstore.pipeline.sources.parsing.time_columns import check_filled
from barstore.pipeline.sources.parsing.time_text import day_of, halves
from barstore.pipeline.sources.scan.batches import in_cells
from barstore.pipeline.sources.table import Block, CellError, Request, Table, as_text
from barstore.store.base.arrow_numpy import to_numpy
from barstore.store.base.units import DAY, Ints
from barstore.store.time.clock import Clock

_DAYS = 1 << 24  # a key is an instrument's number times this, plus a day from the middle of it
_LAST_DAY = _DAYS // 2 - 2
_FLAGS = ("member", "ismember", "inuniverse", "inindex", "active", "included")
_SPELLS_AT_ONCE = 1 << 18


@dataclass(frozen=True, eq=False)
class Universe:
    """Spells of membership, as sorted keys that do not overlap."""

    path: Path
    numbers: dict[str, int]
    firsts: Ints
    lasts: Ints

    @classmethod
    def read(cls, path: Path, time_format: str | None) -> Self:
        table, *others = Opener(FormatSpec()).tables(described(path))
        if others or not table.rows:
            raise InputError(f"--universe {path} must hold one table with rows; check the file")
        numbers: dict[str, int] = {}
        spells, fresh = [np.empty((2, 0), np.int64)], 0
        for instruments, first, last in _spells(table, time_format):
            encoded = instruments.dictionary_encode()
            own = [
                numbers.setdefault(name, len(numbers)) for name in encoded.dictionary.to_pylist()
            ]
            owners = np.array(own)[to_numpy(encoded.indices, np.int32)]
            spells.append(np.array([_keys(owners, first), _keys(owners, last)]))
            if (fresh := fresh + len(first)) > max(_SPELLS_AT_ONCE, spells[0].shape[1]):
                spells, fresh = [_joined(spells)], 0
        return cls(path, numbers, *_joined(spells))

    def ids(self, instruments: list[str]) -> Ints:
        return np.array([self.numbers.get(name, -1) for name in instruments], np.int64)

    def holds(self, ids: Ints, days: Ints) -> NDArray[np.bool_]:
        keys = _keys(ids, days)
        spell = self.firsts.searchsorted(keys, "right") - 1
        return (spell >= 0) & (keys <= self.lasts[spell])

    def empty_days(self, days: Ints) -> Ints:
        """Those of them on which it has no member at all."""
        firsts, lasts = (np.sort(own % _DAYS - _DAYS // 2) for own in (self.firsts, self.lasts))
        return days.compress(firsts.searchsorted(days, "right") == lasts.searchsorted(days))


def _keys(ids: Ints, days: Ints) -> Ints:
    return ids * _DAYS + days + _DAYS // 2


def _joined(spells: list[Ints]) -> Ints:
    firsts, lasts = np.concatenate(spells, axis=1)
    order = np.argsort(firsts)
    firsts, reach = firsts[order], np.maximum.accumulate(lasts[order])
    starts = np.flatnonzero(np.append(True, firsts[1:] > reach[:-1] + 1))
    return np.array([firsts[starts], reach[np.append(starts[1:], len(reach)) - 1]])


def _columns(table: Table) -> tuple[int, ...]:
    """The instrument; then the day, or the first and the last."""
    spelled = [column_names.spelling(name) for name in table.schema.names]
    if table.headerless and len(spelled) in (2, 3):  # as qlib lists its instruments
        days = [n for n in range(len(spelled)) if role_of(table, n) == "date"][:1] or [1]
        return (1, 0) if days == [0] and len(spelled) == 2 else tuple(range(len(spelled)))
    if flags := [own for own in spelled if own in _FLAGS]:
        raise InputError(
            f"--universe {table.name} has a column {flags[0]!r}, but every row counts as a "
            "member; keep only the members' rows, without that column"
        )
    kinds = (
        ("concode", *column_names.INSTRUMENT_NAMES),
        column_names.FIRST_DAY_NAMES,
        column_names.LAST_DAY_NAMES,
        column_names.TIME_NAMES,
    )
    instrument, first, last, day = (
        [spelled.index(own) for own in kind if own in spelled] for kind in kinds
    )
    if instrument and first and last:
        return instrument[0], first[0], last[0]
    if instrument and day and not (first or last):
        return instrument[0], day[0]
    raise InputError(
        f"--universe {table.name} has the columns {listed(table.schema.names)}; name them date and "
        "instrument, or instrument, start and end"
    )


def _spells(table: Table, time_format: str | None) -> Iterator[tuple[pa.Array, Ints, Ints]]:
    positions = _columns(table)
    [form] = time_formats([(table, positions[1:2])], time_format)
    order = form.detail if form.kind == "text" else "ymd"

    def first_days(block: Block) -> Ints:
        times, offsets = form.read(block.columns[1:2], Clock(None))
        return (Clock(form.zone).local(times) if offsets is None else times + offsets) // DAY

    for block in table.blocks(Request(positions, batch_rows=1 << 15)):
        instruments = as_text(block.columns[0])
        in_cells(table, block, positions[:1], partial(check_filled, instruments))
        last = first = in_cells(table, block, positions[1:2], partial(first_days, block))
        if len(positions) > 2:
            last = in_cells(table, block, positions[2:], partial(_last_days, block, first, order))
        yield instruments, first, last


def _last_days(block: Block, first: Ints, order: str) -> Ints:
    """A blank one has no end."""
    days = np.full(len(first), _LAST_DAY)
    texts = pc.replace_substring_regex(as_text(block.columns[2]), r"^(\d{8})\.0$", r"\1")
    for row, text in enumerate(texts.to_pylist()):
        try:
            if text not in (None, "NaT", *BLANKS):
                days[row] = _LAST_DAY if text.startswith("9999") else day_of(halves(text)[0], order)
        except ValueError:
            raise CellError(row, f"holds {text!r}, which is not a date; correct it") from None
        if days[row] < first[row]:
            raise CellError(row, f"holds {text!r}, which is before the start; correct it")
    return days
