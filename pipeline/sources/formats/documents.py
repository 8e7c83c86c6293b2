"""Read workbooks and JSON files, by writing their rows as text for the CSV reader.

So titles, totals, numbers stored as text and every spelling of a time are read as in a CSV file.
"""

import datetime as dt
import io
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from barstore.errors import InputError
from barstore.formatting import first_line, size
from barstore.pipeline.sources.formats.json_rows import json_rows
from barstore.pipeline.sources.formats.text_decoding import BLOCK_BYTES, MAX_EXPANSION, Content

MAX_BYTES = 256 << 20
"""The size of the largest workbook or JSON file, once unpacked. Each is parsed in memory."""
_BREAKS = re.compile(r'[\t\r\n"]')
_ROUNDING = dt.timedelta(milliseconds=50)


@dataclass(frozen=True, slots=True)
class Document(Content):
    """One sheet of a workbook, or the table in a JSON file, as lines of cells between tabs."""

    sheet: str | None = None  # None for JSON
    one_of_many: bool = False  # whether other sheets hold bars too, so that names must tell which
    decimal: str = "."

    @property
    def source(self) -> Content:
        """The bytes of the workbook or the JSON file."""
        return Content(self.file, self.compression, self.member)

    @property
    def inner_parts(self) -> tuple[str, ...]:
        """The path inside a zip file, and then the name of the sheet if it is one of many."""
        return (*self.source.inner_parts, *[str(self.sheet)] * self.one_of_many)

    @property
    def is_plain(self) -> bool:
        """Always False: these are not the file's own bytes."""
        return False

    @property
    def size(self) -> int:
        """The number of bytes of the text."""
        return len(_text(self.source, self.sheet, self.decimal))

    def place(self, line: int) -> str:
        """Return the row of the sheet, or the record, that a line of the text stands for."""
        return f"row {line:,}" if self.sheet else f"record {line - 1:,}"

    def _open(self) -> io.BytesIO:
        return io.BytesIO(_text(self.source, self.sheet, self.decimal))


def is_workbook(members: Sequence[str]) -> bool:
    """Return whether a zip file with these members is an .xlsx, .xlsb or .ods file."""
    return "content.xml" in members or any(name.startswith("xl/workbook") for name in members)


def sheet_names(source: Content) -> list[str]:
    """Return the names of a workbook's visible sheets."""
    from python_calamine import SheetTypeEnum, SheetVisibleEnum

    with _workbook(source) as workbook:
        wanted = SheetTypeEnum.WorkSheet, SheetVisibleEnum.Visible
        return [s.name for s in workbook.sheets_metadata if (s.typ, s.visible) == wanted]


@contextmanager
def _workbook(source: Content) -> Iterator[Any]:
    import python_calamine  # here, so that other builds start without it

    try:
        if zipfile.is_zipfile(data := io.BytesIO(_bytes_of(source))):
            _check_size(source, sum(part.file_size for part in zipfile.ZipFile(data).infolist()))
        data.seek(0)
        yield python_calamine.CalamineWorkbook.from_filelike(data)
    except (python_calamine.CalamineError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{source.name} cannot be read as a workbook ({first_line(error)}); fetch it again, "
            "remove its password, or save its sheet as CSV"
        ) from None


def _bytes_of(source: Content) -> bytes:
    _check_size(source, source.size if source.is_plain else 0)
    data = bytearray()
    with source.opened() as stream:
        while chunk := stream.read(BLOCK_BYTES):
            data += chunk
            _check_size(source, len(data))
    return bytes(data)


def _check_size(source: Content, unpacked_bytes: int) -> None:
    if unpacked_bytes > min(MAX_BYTES, MAX_EXPANSION * source.file.size + 16 * BLOCK_BYTES):
        raise InputError(
            f"{source.name} unpacks to over {size(MAX_BYTES)} or {MAX_EXPANSION} times its size, "
            "the limits for a workbook or JSON; split it, or convert it to Parquet or CSV"
        )


@lru_cache(maxsize=1)  # detection opens a table several times in a row
def _text(source: Content, sheet: str | None, decimal: str) -> bytes:
    if sheet is None:
        return _lines(json_rows(_bytes_of(source), source.name), decimal)
    with _workbook(source) as workbook:
        cells = workbook.get_sheet_by_name(sheet)
        return _lines(cells.iter_rows() if cells.start else (), decimal)


def _lines(rows: Iterable[Iterable[Any]], decimal: str) -> bytes:
    lines = ("\t".join([_cell(value, decimal) for value in row]) + "\n" for row in rows)
    return "".join(lines).encode(errors="replace")


def _cell(value: Any, decimal: str) -> str:
    """Write a value. Times are rounded to 0.1 s, because a workbook has them as inexact days."""
    if isinstance(value, float):
        return repr(value).removesuffix(".0").replace(".", decimal)
    if isinstance(value, str):
        return _BREAKS.sub(" ", value)
    if isinstance(value, dt.time):
        return _cell(dt.datetime.combine(dt.date.min, value), decimal)[11:]
    if isinstance(value, dt.datetime):
        value += _ROUNDING
        return str(value.replace(microsecond=value.microsecond // 100_000 * 100_000))
    return "" if value is None or isinstance(value, list | dict) else str(value)
