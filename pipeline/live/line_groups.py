"""Cut a stream of CSV or JSON lines into one small file for each timestamp."""

import codecs
import csv
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from barstore.errors import InputError
from barstore.pipeline.settings.format_options import FormatSpec
from barstore.pipeline.sources.open_sources import open_sources
from barstore.pipeline.sources.scan.column_roles import Header

_IS_BAR = re.compile(rb"\d{4}|\d[.:]\d")  # and so not a header


def timestamp_files(
    lines: Iterable[bytes], spec: FormatSpec, folder: Path
) -> Iterator[tuple[Path, range]]:
    """Yield a file of each timestamp's lines, and their numbers, as soon as it is complete.

    It is complete at a line with another time, at an empty line, and at the end. Each file
    replaces the one before, and is read like any other, so the lines may be written in any way.
    """
    layout, group, key, first = _LineLayout(spec, folder), list[bytes](), None, 0
    for number, text in enumerate(lines, 1):
        line = text.removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n")
        time = layout.time_of(line, number) if line.strip() else None
        if group and time != key:
            yield layout.write(group), range(first, first + len(group))
            group = []
        if time is not None:
            first, key = first if group else number, time
            group.append(line)
    if group:
        yield layout.write(group), range(first, first + len(group))


class _LineLayout:
    """Learns from the first lines which cells hold the time."""

    def __init__(self, spec: FormatSpec, folder: Path) -> None:
        self._spec, self._file = spec, folder / "input.csv"
        self._header: bytes | None = None
        self._time: list[Any] = []  # positions of cells, or keys of a JSON object
        self._separator: str | None = None  # None for JSON
        self._width = 0  # the number of cells

    def write(self, lines: list[bytes]) -> Path:
        self._file.write_bytes(b"\n".join([*filter(None, [self._header]), *lines, b""]))
        return self._file

    def time_of(self, line: bytes, number: int) -> list[Any] | None:
        """Return the cells with the time, or None for a header."""
        is_json = line.lstrip().startswith(b"{")
        if not self._time and not (self._header or is_json or _IS_BAR.search(line)):
            self._header = line
        if line == self._header:
            return None
        if not self._time:
            self._learn(line, is_json)
        with suppress(LookupError, TypeError, ValueError, csv.Error):
            cells = self._cells(line)
            if not self._separator or len(cells) == self._width:  # a file may end with a footer
                return [cells[key] for key in self._time]
        raise InputError(
            f"line {number:,} of the input is not a bar like the first one: "
            f"{line[:100].decode(errors='replace')!r}; give one whole bar on each line"
        )

    def _cells(self, line: bytes) -> Any:
        if not self._separator:
            return json.loads(line)
        if self._separator == " ":
            return line.split()
        return next(csv.reader([line.decode("latin-1")], delimiter=self._separator))

    def _learn(self, line: bytes, is_json: bool) -> None:
        self._file = self._file.with_suffix(".jsonl" if is_json else ".csv")
        [table] = open_sources(self.write([line]), self._spec, (), [], []).tables
        header = Header(table, self._spec)
        if header.instrument is None:
            raise header.lacks("instrument column", "add one, or name it with --instrument-column")
        self._time = [table.schema.names[n] if is_json else n for n in header.time]
        if not is_json:
            first = (self._header or line).decode("latin-1")
            usual = max("\t;|,", key=first.count)
            self._separator = self._spec.separator or (usual if usual in first else " ")
            self._width = len(self._cells(line))
