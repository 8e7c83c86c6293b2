"""Parse numbers that may have decimal commas, thousands separators or words for "missing"."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from barstore.pipeline.sources.table import CellError, as_text, is_text
from barstore.store.base.arrow_numpy import from_texts, is_null, to_numpy
from barstore.store.base.units import Floats

_BLANK_WORDS = ("NA", "N/A", "n/a", "na", "NaN", "nan", "null", "NULL", "None", "#N/A", "<NA>")
BLANKS = ("", "-", "--", "\\N", *_BLANK_WORDS)
"""The texts that stand for a missing value."""
NUMBER = re.compile(r"[-+]?(\d+([.,' \xa0\u202f]\d+)*\.?|\.\d+)([eE][-+]?\d+)?")
"""A number with any decimal mark and any thousands separator."""

_PLAIN = r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity|nan)$"
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
"""A number such as 1,234, whose mark may separate either decimals or thousands."""


@dataclass(frozen=True)
class NumberFormat:
    """How a source writes its numbers and its missing values."""

    decimal: str | None = None
    """The decimal mark. If it is unknown, a point is taken as decimal and 1,234 is an error."""
    extra_blanks: tuple[str, ...] = ()
    """The values of --na-values."""

    @property
    def blanks(self) -> list[str]:
        """Every text that stands for a missing value."""
        return [*BLANKS, *self.extra_blanks]

    @cached_property
    def sentinels(self) -> list[float]:
        """The numbers that stand for a missing value, such as -999."""
        return [float(text) for text in self.extra_blanks if re.match(_PLAIN, text)]

    def floats(self, column: pa.Array) -> Floats:
        """Return a column of text or numbers as float64, with NaN where a value is missing."""
        if is_text(column.type):
            column = self.parse(column)
        elif pa.types.is_decimal(column.type):
            column = column.cast(pa.string())  # Arrow's direct cast can miss the nearest float
        if column.type != pa.float64():
            column = column.cast(pa.float64(), safe=False)
        values = to_numpy(column, np.float64)
        if self.sentinels:
            values = np.where(np.isin(values, self.sentinels), np.nan, values)
        return np.where(is_null(column), np.nan, values) if column.null_count else values

    def parse(self, column: pa.Array) -> pa.Array:
        """Parse text as float64, with nulls for blanks. Raise CellError at any other text."""
        written = pc.utf8_trim_whitespace(as_text(column))
        if not pc.all(pc.string_is_ascii(written), min_count=0).as_py():
            written = pc.utf8_normalize(written, "NFKC")  # full-width digits, no-break spaces
            written = pc.replace_substring(written, "\u2212", "-")
        blank = pc.is_in(written, from_texts(self.blanks))
        cells = pc.if_else(blank, pa.nulls(len(written), pa.string()), written)
        if self.decimal != ",":
            with suppress(pa.ArrowInvalid):
                return cells.cast(pa.float64())
        point, groups = {".": (r"\.", ", '"), ",": (",", ". '"), None: (r"\.", " '")}[self.decimal]
        grouped = rf"^[-+]?[1-9]\d{{0,2}}([{groups}]\d{{2,3}})*[{groups}]\d{{3}}({point}\d*)?$"
        joined = pc.replace_substring_regex(cells, f"[{groups}]", "")
        cells = pc.if_else(pc.match_substring_regex(cells, grouped), joined, cells)
        if self.decimal == ",":
            cells = pc.replace_substring(pc.replace_substring(cells, ".", "?"), ",", ".")
        if len(invalid := pc.indices_nonzero(pc.invert(pc.match_substring_regex(cells, _PLAIN)))):
            row = invalid[0].as_py()
            raise CellError(row, self._problem(written[row].as_py()))
        return cells.cast(pa.float64())

    def _problem(self, cell: str) -> str:
        if self.decimal is None and "," in cell and NUMBER.fullmatch(cell):
            return (
                f"holds {cell!r}, whose comma may mark decimals or thousands; "
                "say which with --decimal comma or --decimal point"
            )
        if re.search("[.,]", cell) and NUMBER.fullmatch(cell):
            mark = "comma" if self.decimal == "," else "point"
            return f"holds {cell!r}, but the decimal mark is a {mark}; correct it, or set --decimal"
        return (
            f"holds {cell[:60]!r}, which is not a number; correct it, count it as missing with "
            "--na-values, or leave the column out of --features"
        )


def decimal_mark(cells: Iterable[str]) -> str | None:
    """Return the decimal mark that most of the unambiguous numbers show, or None if none does.

    The last mark in a number is the decimal one, unless it is repeated, as in 1.234.567.
    """
    votes = {".": 0, ",": 0}
    for cell in cells:
        marks = re.findall("[.,]", cell)
        if marks and not _AMBIGUOUS.fullmatch(cell):
            repeated = marks.count(marks[-1]) > 1
            votes[marks[-1] if not repeated else ".,"[marks[-1] == "."]] += 1
    return max(votes, key=votes.__getitem__) if any(votes.values()) else None
