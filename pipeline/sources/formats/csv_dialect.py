"""How a text file is laid out, as its first lines show: separator, header and kinds of column."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from barstore.errors import InputError
from barstore.formatting import counted
from barstore.pipeline.settings.format_options import FormatSpec
from barstore.pipeline.sources.parsing import column_names
from barstore.pipeline.sources.parsing.numbers import NUMBER, NumberFormat, decimal_mark
from barstore.pipeline.sources.parsing.time_text import LOOKS_LIKE_TIME
from barstore.pipeline.sources.table import NotBarsError
from barstore.store.format.index_layout import MAX_FEATURES

_SEPARATORS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas", " ": "spaces"}
_ENCODINGS = {"gb18030": "GBK"}
_KLINES = "open_time open high low close volume close_time quote_volume count taker_buy_volume"
_KLINES += " taker_buy_quote_volume ignore"
_TOTAL = re.compile(r"(?i)\b(totals?|sum|average|mean)\b|合计|总计")
_CODE = re.compile(r"0\d+|\d{16,}")  # what a float would not give back
_MOST_TITLE_LINES = 100
_SAMPLE = 200


@dataclass(frozen=True, eq=False)
class Dialect:
    """Shared by the files that look alike."""

    separator: str
    schema: pa.Schema  # float64 where most cells are numbers, and null where all are blank
    numbers: NumberFormat
    header: tuple[str, ...] | None  # as written
    headerless: bool  # and nothing has named the columns
    assumptions: tuple[str, ...]

    def is_footer(self, line: str) -> bool:
        """Of a last line. A bar that was cut short is not one."""
        row = split(line, self.separator)
        cells = [cell for cell in row if cell]
        if len(cells) > 2 and any(map(LOOKS_LIKE_TIME.match, cells)):
            return False
        if _TOTAL.search(line) or (cells[0].endswith(":") and not cells[0][0].isdigit()):
            return True
        if (len(cells) > 1 and len(row) == len(self.schema)) or any(map(_is_datum, cells)):
            return False
        return bool(re.search(r"[^\W\d]{2}", line)) or not re.search(r"\d", line)


@dataclass(frozen=True, slots=True)
class Sniffed:
    dialect: Dialect
    skip: int  # lines before the first bar
    first_line: str | None  # None where there is no bar
    instrument: str | None


def split(line: str, separator: str) -> list[str]:
    if '"' not in line:
        return [cell.strip() for cell in line.split(separator)]
    try:
        cells = next(csv.reader([line.rstrip()], delimiter=separator, skipinitialspace=True))
    except (csv.Error, ValueError):
        cells = line.split(separator)
    return [cell.strip() for cell in cells]


def _is_datum(cell: str) -> bool:
    return bool(NUMBER.fullmatch(cell) or LOOKS_LIKE_TIME.fullmatch(cell))


class Sniffer:
    def __init__(self, spec: FormatSpec) -> None:
        self._spec = spec
        self._dialects: dict[object, Dialect] = {}

    def sniff(self, name: str, lines: Sequence[str], encoding: str) -> Sniffed:
        probe = [line for line in lines[-12:] if LOOKS_LIKE_TIME.search(line)]
        probe = probe or [line for line in lines[-12:] if line.strip()]
        separator = self._spec.separator or _separator(probe)
        widths = Counter(len(split(line, separator)) for line in probe)
        width = max(widths, key=lambda own: (own > 1, widths[own], own), default=0)
        if width < 2 + (separator == " "):
            raise NotBarsError(
                f"{name} has no rows of separated cells; if it holds bars, give --separator"
            )
        if width > 4 * MAX_FEATURES:
            raise InputError(
                f"{name} has {width:,} columns, above the limit of {4 * MAX_FEATURES:,}; drop some"
            )
        at, header = _find_header(lines, separator, width)
        skip, given, instrument = at + 1 if header else at, list(header or ()), None
        for line in lines[skip:] if header else ():
            cells = split(line, separator)
            filled = [cell for cell in cells if cell]
            if cells[0].lower() == "ticker" and given[0].lower() == "price":  # as yfinance saves
                instrument = _only_ticker(name, filled[1:])
            elif filled == cells[:1] and column_names.folded(cells[0]) in column_names.TIME_NAMES:
                given[0] = cells[0]
            elif any(map(_is_datum, filled)):
                break
            skip += 1
        first_line = lines[skip] if skip < len(lines) else None
        extra = (any(map(str.strip, lines[:at])), header and any(lines[at + 1 : skip]))
        key = (separator, width, *given, encoding, extra, re.sub(r"\d+", "0", first_line or ""))
        if key not in self._dialects:
            rows = [split(line, separator) for line in lines[skip :: len(lines) // _SAMPLE + 1]]
            said = [f"the text is {_ENCODINGS.get(encoding, encoding.upper())}"]
            said = said if encoding != "utf-8" else []
            said += [f"cells are separated by {_SEPARATORS.get(separator, repr(separator))}"]
            said += ["lines above the table were passed over"] * bool(extra[0])
            said += ["lines below the header that hold no bar were passed over"] * bool(extra[1])
            self._dialects[key] = self._dialect(name, separator, width, header, given, rows, said)
        return Sniffed(self._dialects[key], skip, first_line, instrument)

    def _dialect(
        self,
        name: str,
        separator: str,
        width: int,
        header: list[str] | None,
        given: list[str],
        rows: list[list[str]],
        said: list[str],
    ) -> Dialect:
        rows = [row for row in rows if len(row) == width]
        if (wanted := self._spec.columns) and _known(given) < 2:
            given = list(wanted)
            said.append("columns are named by --columns")
        elif wanted:
            said.append("the header names the columns, and not --columns; --rename changes it")
        elif not given and rows and _is_kline(rows[0]):
            given = _KLINES.split()
            said.append("columns are named as in Binance's klines")
        headerless = not given
        given = given or [f"column{number + 1}" for number in range(width)]
        while len(given) > width and not given[-1]:
            given.pop()
        if rows and (len(given) > width or any(any(row[len(given) :]) for row in rows)):
            what = "--columns" if wanted and given == list(wanted) else "its header"
            raise InputError(
                f"{name} has {counted(width, 'cell')} in a row, and {what} has "
                f"{counted(len(given), 'name')}; make them agree, or check --separator"
            )
        given += [""] * (width - len(given))
        blanks = NumberFormat(None, self._spec.na_values or ()).blanks
        columns = [[row[n] for row in rows if row[n] not in blanks] for n in range(len(given))]
        kinds = list(map(_kind, columns))
        decimal = self._spec.decimal or decimal_mark(
            cell
            for own, cells in zip(kinds, columns, strict=True)
            for cell in cells
            if own == pa.float64() and NUMBER.fullmatch(cell)
        )
        said += ["numbers have a decimal comma"] * (decimal == ",")
        if (
            not decimal
            and separator == ";"
            and any("." in cell for row in rows for cell in row[1:])
        ):
            said.append("1.234 is read with a decimal point; if it is 1234, give --decimal comma")
        schema = pa.schema(zip((own.strip("<>") for own in given), kinds, strict=True))
        numbers = NumberFormat(decimal, self._spec.na_values or ())
        return Dialect(separator, schema, numbers, header and tuple(header), headerless, (*said,))  # type: ignore[arg-type]


def _separator(lines: Sequence[str]) -> str:
    """The one that cuts the most whole numbers and times out of these lines."""
    text = "".join(lines)
    present = [mark for mark in "\t;|," if mark in text] or [" "]
    if len(present) == 1:
        return present[0]
    return max(
        present, key=lambda mark: sum(sum(map(_is_datum, split(own, mark))) for own in lines)
    )


def _known(cells: Sequence[str]) -> int:
    return sum(column_names.spelling(cell) in column_names.KNOWN for cell in cells)


def _find_header(lines: Sequence[str], separator: str, width: int) -> tuple[int, list[str] | None]:
    """Its line and its names; or else the line of the first bar."""
    found: list[tuple[int, bool, int, list[str]]] = []
    first_bar = 0
    for at, line in enumerate(lines[:_MOST_TITLE_LINES]):
        cells = split(line, separator)
        data = sum(map(_is_datum, cells))
        if data >= 2 and _known(cells) < 2 and ":" not in cells[0][-1:]:
            first_bar = at
            if 2 * data >= width or found:
                break
            continue
        if len(cells) == 1:  # TDX puts tabs in the header of a file with commas
            cells = max((split(line, mark) for mark in "\t;|,"), key=len)
        known = _known(cells)
        if known >= 2 or (len(cells) == width and not data and sum(map(bool, cells)) > width / 2):
            found.append((known, len(cells) == width, -at, cells))
    if not found:
        dated = (at for at, line in enumerate(lines) if len(split(line, separator)) == width)
        return min(first_bar or len(lines), next(dated)), None
    _, _, at, cells = max(found)
    return -at, [cells[0].lstrip("# "), *cells[1:]]


def _only_ticker(name: str, tickers: Sequence[str]) -> str:
    if len(set(tickers)) != 1:
        raise InputError(
            f"{name} has a set of columns for each ticker; save it with a row for each, as "
            "frame.stack('Ticker').to_csv() does"
        )
    return tickers[0]


def _is_kline(row: Sequence[str]) -> bool:
    """Twelve numbers, of which the seventh is the last tick of the bar that the first opens."""
    if len(row) != 12 or not all(re.fullmatch(r"[0-9]{13,16}", row[n]) for n in (0, 6)):
        return False
    return (length := int(row[6]) - int(row[0]) + 1) > 0 and length % 1000 == 0


def _kind(cells: Sequence[str]) -> pa.DataType:
    if not cells:
        return pa.null()
    numbers = sum(bool(NUMBER.fullmatch(cell)) for cell in cells)
    is_code = any(map(_CODE.fullmatch, cells)) and all(map(str.isalnum, cells))
    return pa.float64() if 2 * numbers >= len(cells) and not is_code else pa.string()
