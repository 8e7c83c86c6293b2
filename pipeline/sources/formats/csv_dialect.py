"""Detect the layout of a text file from its first lines: separator, header and column types.

`csv.Sniffer` is no substitute. It picks the comma for a semicolon file with decimal commas and no
header, and it fails on exports from TDX.
"""

import csv
import re
import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import dropwhile

import pyarrow as pa

from barstore.errors import InputError
from barstore.formatting import counted
from barstore.pipeline.settings.format_options import FormatSpec
from barstore.pipeline.sources.parsing import column_names
from barstore.pipeline.sources.parsing.numbers import NUMBER, NumberFormat, decimal_mark
from barstore.pipeline.sources.parsing.time_text import DATE, LOOKS_LIKE_TIME
from barstore.pipeline.sources.table import NotBarsError
from barstore.store.format.index_layout import MAX_FEATURES

_SEPARATOR_NAMES = {"\t": "tabs", ";": "semicolons", "|": "pipes", ",": "commas", " ": "spaces"}
_KLINE_COLUMNS = """open_time open high low close volume close_time quote_volume count
    taker_buy_volume taker_buy_quote_volume ignore"""
_TOTAL = re.compile(r"(?i)\b(totals?|sum|average|mean)\b|合计|总计")
_CODE = re.compile(r"0\d+|\d{16,}")
"""Digits that a float would not preserve: they have a leading zero, or are too many."""
_CLOCK = re.compile(r"\d\d?:\d.*|[0-2]\d([0-5]\d){1,2}")
_MAX_TITLE_LINES = 100
_SAMPLE_ROWS = 200


@dataclass(frozen=True, eq=False)
class Dialect:
    """The layout of a text file. Files that look alike share one instance."""

    separator: str
    schema: pa.Schema
    """A column is float64 if most of its cells are numbers, null if all are blank, else text."""
    numbers: NumberFormat
    header: tuple[str, ...] | None
    """The cells of the header line, as written."""
    headerless: bool
    """Whether nothing names the columns: no header, no --columns and no known vendor layout."""
    assumptions: tuple[str, ...]
    """The notes that tell the user what was detected."""

    def is_footer(self, line: str) -> bool:
        """Return whether a line at the end of a file is a total or a note.

        A bar that was cut short is not a footer, so that it is reported as an error.
        """
        row = split_cells(line, self.separator)
        cells = [cell for cell in row if cell]
        if len(cells) > 2 and any(map(LOOKS_LIKE_TIME.match, cells)):
            return False
        if _TOTAL.search(line) or (cells[0].endswith(":") and not cells[0][0].isdigit()):
            return True
        if (len(cells) > 1 and len(row) == len(self.schema)) or any(map(_is_datum, cells)):
            return False
        return bool(re.search(r"[^\W\d]{2}", line)) or not re.search(r"\d", line)


def split_cells(line: str, separator: str) -> list[str]:
    """Return the cells of one line, without their quotes or the spaces around them."""
    if '"' not in line:
        return [cell.strip() for cell in line.split(separator)]
    try:
        cells = next(csv.reader([line.rstrip()], delimiter=separator, skipinitialspace=True))
    except (csv.Error, ValueError):
        cells = line.split(separator)
    return [cell.strip() for cell in cells]


class Sniffer:
    """Detects the dialects of text files, doing the slow part once for files that look alike.

    With `text_rows`, a table without a time column may have rows that hold no number at all.
    """

    def __init__(self, spec: FormatSpec, *, text_rows: bool = False) -> None:
        self._spec, self._text_rows = spec, text_rows
        self._dialects: dict[object, Dialect] = {}

    def sniff(self, name: str, lines: list[str], encoding: str) -> tuple[Dialect, int, str | None]:
        """Inspect the first `lines` of the file `name`.

        Return its dialect, the number of lines before its first bar, and the instrument if a line
        below the header names one, as in the files that yfinance saves.
        """
        separator, width = self._separator_and_width(name, lines[-12:])
        start, header = _find_header(lines, separator, width)
        skip, names, instrument = start + 1 if header else start, list(header or ()), None
        has_time = any(column_names.folded(cell) in column_names.TIME_NAMES for cell in names)
        for line in lines[skip:] if header else ():
            cells = split_cells(line, separator)
            filled = [cell for cell in cells if cell]
            if cells[0].lower() == "ticker" and names[0].lower() == "price":
                instrument = _only_ticker(name, filled[1:])
            elif filled == cells[:1] and column_names.folded(cells[0]) in column_names.TIME_NAMES:
                names[0] = cells[0]
            elif any(map(_is_datum, filled)) or (filled and self._text_rows and not has_time):
                break
            skip += 1
        has_title = any(map(str.strip, lines[:start]))
        has_subheader = bool(header) and any(lines[start + 1 : skip])
        first_bar_shape = re.sub(r"\d+", "0", "".join(lines[skip : skip + 1]))
        key = (separator, width, *names, encoding, has_title, has_subheader, first_bar_shape)
        if key not in self._dialects:
            label = "GBK" if encoding == "gb18030" else encoding.upper()
            notes = [f"the text is {label}"] * (encoding != "utf-8")
            notes += [f"cells are separated by {_SEPARATOR_NAMES.get(separator, repr(separator))}"]
            notes += ["lines above the table were skipped"] * has_title
            notes += ["lines between the header and the first bar were skipped"] * has_subheader
            sample = lines[skip :: len(lines) // _SAMPLE_ROWS + 1]
            rows = [row for line in sample if len(row := split_cells(line, separator)) == width]
            names, headerless = self._name_columns(name, names, width, rows, notes)
            schema, numbers = self._type_columns(names, separator, rows, notes)
            self._dialects[key] = Dialect(separator, schema, numbers, header, headerless, (*notes,))
        return self._dialects[key], skip, instrument

    def _separator_and_width(self, name: str, lines: list[str]) -> tuple[str, int]:
        """Return the separator and the usual number of cells in a row."""
        with_times = [line for line in lines if LOOKS_LIKE_TIME.search(line)]
        if self._text_rows and 2 * len(with_times) <= len(lines):  # they may be titles
            with_times = []
        lines = with_times or [line for line in lines if line.strip()]
        separator = self._spec.separator or _detect_separator(lines)
        widths = Counter(len(split_cells(line, separator)) for line in lines)
        width = max(widths, key=lambda width: (width > 1, widths[width], width), default=0)
        if width < 2 + (separator == " "):
            raise NotBarsError(
                f"{name} has no rows of separated cells; if it holds bars, give --separator"
            )
        if width > (limit := 4 * MAX_FEATURES):
            raise InputError(
                f"{name} has {width:,} columns, above the limit of {limit:,}; drop some"
            )
        return separator, width

    def _name_columns(
        self, name: str, names: list[str], width: int, rows: list[list[str]], notes: list[str]
    ) -> tuple[list[str], bool]:
        """Return `width` column names, and whether they had to be made up. Add to `notes`."""
        used = max((n + 1 for row in rows for n, cell in enumerate(row) if cell), default=0)
        is_short = used > len(names)
        if (requested := self._spec.columns) and (_count_known(names) < 2 or is_short):
            names = list(requested)
            notes.append("columns are named by --columns")
        elif requested:
            notes.append("--columns is ignored because the file has a header; use --rename")
        elif not names and rows and _is_kline(rows[0]):
            names = _KLINE_COLUMNS.split()
            notes.append("columns are named as in Binance's klines")
        elif names and (completed := _with_missing_name(names, used, rows)):
            names = completed
            notes.append("the header has no name for the time, which is a column of its own")
        if not names:
            return [f"column{number + 1}" for number in range(width)], True
        while len(names) > width and not names[-1]:
            names.pop()
        if rows and (len(names) > width or used > len(names)):
            origin = "--columns" if requested and names == list(requested) else "its header"
            advice = "make them agree, or check --separator"
            if used > len(names):
                padded = [*names, *[""] * (used - len(names))]
                flag = ",".join(cell or f"column{n + 1}" for n, cell in enumerate(padded))
                advice = f"if the last columns lack their names, give --columns {shlex.quote(flag)}"
            raise InputError(
                f"{name} has {counted(width, 'cell')} in a row, and {origin} has "
                f"{counted(len(names), 'name')}; {advice}"
            )
        return names + [""] * (width - len(names)), False

    def _type_columns(
        self, names: list[str], separator: str, rows: list[list[str]], notes: list[str]
    ) -> tuple[pa.Schema, NumberFormat]:
        """Return the schema and the number format that the sample `rows` show. Add to `notes`."""
        na_values = self._spec.na_values or ()
        blanks = NumberFormat(None, na_values).blanks
        columns = [[row[n] for row in rows if row[n] not in blanks] for n in range(len(names))]
        types = list(map(_column_type, columns))
        cells = (c for n, column in enumerate(columns) if types[n] == pa.float64() for c in column)
        decimal = self._spec.decimal or decimal_mark(filter(NUMBER.fullmatch, cells))
        notes += ["numbers have a decimal comma"] * (decimal == ",")
        if not decimal and separator == ";" and any("." in "".join(row[1:]) for row in rows):
            notes.append("1.234 is read with a decimal point; if it is 1234, give --decimal comma")
        schema = pa.schema(zip((name.strip("<>") for name in names), types, strict=True))
        return schema, NumberFormat(decimal, na_values)


def _is_datum(cell: str) -> bool:
    """Return whether a cell is a number or a time."""
    return bool(NUMBER.fullmatch(cell) or LOOKS_LIKE_TIME.fullmatch(cell))


def _detect_separator(lines: Sequence[str]) -> str:
    """Return the separator that splits these lines into the most numbers and times.

    Among equals, one that every line has is preferred.
    """
    text = "".join(lines)
    present = [mark for mark in "\t;|," if mark in text] or [" "]
    if len(present) == 1:
        return present[0]

    def merit(mark: str) -> tuple[int, bool]:
        rows = [split_cells(line, mark) for line in lines]
        return sum(sum(map(_is_datum, row)) for row in rows), min(map(len, rows)) > 1

    return max(present, key=merit)


def _count_known(cells: Sequence[str]) -> int:
    """Return how many cells are column names that barstore knows."""
    return sum(column_names.folded_without_unit(cell) in column_names.KNOWN for cell in cells)


def _find_header(
    lines: list[str], separator: str, width: int
) -> tuple[int, tuple[str, ...] | None]:
    """Return the index and the cells of the header line, or the index of the first bar and None.

    The header is the earliest of the lines with the most known names. It may have another
    separator than the bars: TDX puts tabs in the header of a file with commas.
    """
    candidates: list[tuple[int, bool, int, list[str]]] = []
    first_bar = 0
    for index, line in enumerate(lines[:_MAX_TITLE_LINES]):
        cells = split_cells(line, separator)
        data = sum(map(_is_datum, cells))
        if data >= 2 and _count_known(cells) < 2 and not cells[0].endswith(":"):
            first_bar = index
            if 2 * data >= width or candidates:
                break
            continue
        if len(cells) == 1:
            cells = max((split_cells(line, mark) for mark in "\t;|,"), key=len)
        known = _count_known(cells)
        if known >= 2 or (len(cells) == width and not data and sum(map(bool, cells)) > width / 2):
            candidates.append((known, len(cells) == width, -index, cells))
    if not candidates:
        full = (n for n, line in enumerate(lines) if len(split_cells(line, separator)) == width)
        return min(first_bar or len(lines), next(full)), None
    _, _, negated_index, cells = max(candidates)
    return -negated_index, (cells[0].lstrip("# "), *cells[1:])


def _with_missing_name(header: list[str], used: int, rows: list[list[str]]) -> list[str] | None:
    """Return the names of `used` columns, if the header lacks just the one of the time.

    It may have one name for a date and a time of day, or none for a first column of times, as R
    writes it.
    """
    names = list(dropwhile(lambda name: not name, header[::-1]))[::-1]
    if used != len(names) + 1:
        return None
    times = [n for n, name in enumerate(names) if name and column_names.suggests_time(name)]
    if not times:
        return ["", *names] if all(LOOKS_LIKE_TIME.fullmatch(row[0]) for row in rows) else None
    n, *others = times
    clocks = [row[n + 1] for row in rows if DATE.fullmatch(row[n])]
    is_clock = 2 * len(clocks) > len(rows) and all(map(_CLOCK.fullmatch, clocks))
    is_clear = any(":" in clock or clock.startswith("0") for clock in clocks if clock)
    if is_clock and is_clear and not others:
        return [*names[:n], "date", "time", *names[n + 1 :]]
    return None


def _only_ticker(name: str, tickers: Sequence[str]) -> str:
    if len(set(tickers)) != 1:
        raise InputError(
            f"{name} has a set of columns for each ticker; save it with a row for each ticker "
            "instead, as frame.stack('Ticker').to_csv() does"
        )
    return tickers[0]


def _is_kline(row: Sequence[str]) -> bool:
    """Return whether a row is a Binance kline.

    A kline has twelve cells. The first is the epoch time at which the bar opens, and the seventh
    is the last millisecond or microsecond of the bar.
    """
    if len(row) != 12 or not all(re.fullmatch(r"[0-9]{13,16}", row[n]) for n in (0, 6)):
        return False
    return (length := int(row[6]) - int(row[0]) + 1) > 0 and length % 1000 == 0


def _column_type(cells: Sequence[str]) -> pa.DataType:
    """Return the type of a column from its cells that are not blank. Codes stay text."""
    if not cells:
        return pa.null()
    numbers = sum(bool(NUMBER.fullmatch(cell)) for cell in cells)
    is_code = any(map(_CODE.fullmatch, cells)) and all(map(str.isalnum, cells))
    return pa.float64() if 2 * numbers >= len(cells) and not is_code else pa.string()
