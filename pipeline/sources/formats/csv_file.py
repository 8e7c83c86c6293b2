"""CSV and its kin, parsed a block at a time by Arrow, and line by line where that fails."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import PurePosixPath

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from barstore.errors import InputError
from barstore.formatting import counted
from barstore.pipeline.sources.formats.csv_dialect import Sniffer, split
from barstore.pipeline.sources.formats.text_decoding import (
    BLOCK_BYTES,
    MOST_EXPANSION,
    Coding,
    Content,
)
from barstore.pipeline.sources.table import Block, CellError, File, Request, Table
from barstore.store.base.arrow_numpy import from_texts, text_bytes, text_offsets

_HEAD_BYTES = 1 << 15
_HEAD_LINES = 120
_MOST_FOOTER_LINES = 20
_PACKED_SHARE = 5  # about how many times larger compressed bars are as text

LineOf = Callable[[int], int]
"""From a line's place in a block to its number in the file."""


class TextTable(Table):
    counted = typed = False

    def __init__(
        self, file: File, content: Content, sniffer: Sniffer, encoding: str | None
    ) -> None:
        self.file, self.name, self._content = file, content.name, content
        with content.opened() as stream:
            head = stream.read(_HEAD_BYTES)
            if not (whole := len(head) < _HEAD_BYTES) and head.count(b"\n") < _HEAD_LINES:
                head += stream.read(BLOCK_BYTES - _HEAD_BYTES)
                whole = len(head) < BLOCK_BYTES
        if not head.strip():
            raise InputError(f"{self.name} is empty; fetch it again, or leave it out")
        self._coding, text = Coding.of(head, encoding, self.name)
        lines = text.split("\n")
        if len(lines) == 1 and not whole:
            raise InputError(
                f"cannot read {self.name}: it has a line of over {BLOCK_BYTES:,} bytes, the "
                "limit; check that it holds bars"
            )
        if not whole or not lines[-1]:
            lines.pop()
        sniffed = sniffer.sniff(self.name, lines, self._coding.encoding)
        self._dialect, self._skip, self._first = sniffed.dialect, sniffed.skip, sniffed.first_line
        self.schema, self.headerless = self._dialect.schema, self._dialect.headerless
        self.assumptions, self.instrument = self._dialect.assumptions, sniffed.instrument
        size = file.size * (_PACKED_SHARE if content.compression else 1)
        if content.member:
            size = content.member[0][file].getinfo(content.member[1]).file_size
        self._most_bytes = MOST_EXPANSION * file.size + 16 * BLOCK_BYTES
        self.rows = len(lines) - self._skip if whole else size * len(lines) // len(head)

    @property
    def first_place(self) -> str:  # type: ignore[override]
        return f"line {self._skip + 1}"

    @property
    def naming(self) -> tuple[str, ...]:
        member = self._content.member
        return (*super().naming, *(PurePosixPath(member[1]).parts if member else ()))

    def first(self, position: int) -> str:
        cells = split(self._first or "", self._dialect.separator)
        return _unwrapped(cells[position]) if position < len(cells) else ""

    def parts(self, rows: int) -> list[tuple[range | None, int]]:
        """Spans of bytes."""
        content, size = self._content, self.file.size if self.file else 0
        count = min(self.rows // rows, size // (2 * BLOCK_BYTES))
        if count < 2 or content.compression or content.member or not self._coding.splittable:
            return [(None, self.rows)]
        cuts = [0]
        with content.opened() as file:
            for number in range(1, count):
                file.seek(size * number // count)
                file.readline(BLOCK_BYTES)
                cuts.append(file.tell())
        return [(range(a, b), self.rows // count) for a, b in pairwise([*cuts, size])]

    def blocks(self, request: Request) -> Iterator[Block]:
        span, done = request.span, 0
        ends_file = span is None or self.file is None or span.stop == self.file.size
        with self._content.opened() as file:
            if span:
                file.seek(span.start)
            blocks = self._coding.blocks(file, len(span) if span else None, self._most_bytes)
            for number, (data, last) in enumerate(blocks):
                if not number and not (span and span.start):
                    data = data.removeprefix(b"\xef\xbb\xbf")
                    data, done = b"".join(data.split(b"\n", self._skip)[self._skip :]), self._skip
                line_of = self._numbering(span, done)
                if last and ends_file:
                    data = self._without_footer(data, request)
                lines = int(np.count_nonzero(np.frombuffer(data, np.uint8) == 10))
                if data and len((block := self._parse(data, lines, request, line_of)).columns[0]):
                    yield block
                done += lines

    def _numbering(self, span: range | None, done: int) -> LineOf:
        def line_of(place: int) -> int:
            before = 0
            if span:  # counted only now, for a message
                with self._content.opened() as file:
                    before = sum(
                        own.count(b"\n") for own, _ in self._coding.blocks(file, span.start)
                    )
            return before + done + place + 1

        return line_of

    def _without_footer(self, data: bytes, request: Request) -> bytes:
        """Ends in one newline, or is empty."""
        stop, footer = len(data), list[str]()
        while stop > 0 and len(footer) < _MOST_FOOTER_LINES:
            start = data.rfind(b"\n", 0, stop) + 1
            line = data[start:stop].decode(errors="replace").strip("\x1a\r ")
            if any(split(line, self._dialect.separator)):
                if not self._dialect.is_footer(line):
                    break
                footer.append(line)
            stop = start - 1
        if footer:
            where = f"{footer[-1][:60]!r} in {self.short_name}"
            request.skipped.add("lines below the table were passed over", where, len(footer))
        return data[:stop] + b"\n" if stop > 0 else b""

    def _parse(self, data: bytes, lines: int, request: Request, line_of: LineOf) -> Block:
        paired = b'"' not in data or data.count(b'"') % 2 == 0
        for numbers in (request.numbers, frozenset[int]()) if paired else ():
            with suppress(pa.ArrowInvalid, CellError):
                columns = self._by_arrow(data, request.positions, numbers)
                # An open quote swallows lines, and a blank row would pass for a bar.
                if len(columns[0]) == lines and _is_full(columns[0]):
                    columns = [
                        self._finished(*own, request)
                        for own in zip(request.positions, columns, strict=True)
                    ]
                    return Block(columns, lambda row: f"line {line_of(row):,}")
        rows, places = self._by_line(data, request, line_of)
        block = Block([], lambda row: f"line {line_of(places[row]):,}")
        for position in request.positions:
            cells = from_texts([row[position] for row in rows])
            try:
                block.columns.append(self._finished(position, cells, request))
            except CellError as error:
                raise self.refusal(block.place(error.row), [position], error.problem) from None
        return block

    def _by_arrow(
        self, data: bytes, positions: tuple[int, ...], numbers: frozenset[int]
    ) -> list[pa.Array]:
        style = self._dialect.numbers
        kinds = {str(n): pa.float64() if n in numbers else pa.string() for n in positions}
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(
                use_threads=False,
                block_size=len(data) + 1,
                column_names=[str(n) for n in range(len(self.schema))],
            ),
            pyarrow.csv.ParseOptions(delimiter=self._dialect.separator),
            pyarrow.csv.ConvertOptions(
                column_types=kinds,
                include_columns=list(kinds),
                null_values=style.blanks,
                decimal_point=style.decimal or ".",
            ),
        )
        columns = [table[str(n)] for n in positions]
        return [own.chunk(0) if own.num_chunks == 1 else own.combine_chunks() for own in columns]

    def _by_line(
        self, data: bytes, request: Request, line_of: LineOf
    ) -> tuple[list[list[str]], list[int]]:
        """The rows that hold something, and the place of each one's line."""
        dialect, width = self._dialect, len(self.schema)
        named = max(n + 1 for n, name in enumerate(self.schema.names) if name or not n)
        rows, places = [], []
        for place, lines in enumerate(data.decode(errors="replace").split("\n")):
            for line in lines.removeprefix("\ufeff").split("\r"):
                if not any(cells := split(line, dialect.separator)):
                    continue
                if tuple(cells) == dialect.header:
                    request.skipped.add("repeats of the header were passed over", self.short_name)
                    continue
                if line.count('"') % 2 and re.search(
                    rf'(^|{re.escape(dialect.separator)}) *"', line
                ):
                    problem = "a quote is opened and not closed"
                elif len(cells) < named or any(cells[width:]):
                    problem = f"it has {counted(len(cells), 'cell')}, where a row has {width}"
                else:
                    rows.append(cells + [""] * (width - len(cells)))
                    places.append(place)
                    continue
                raise InputError(
                    f"{self.name}, line {line_of(place):,}: {problem} ({line.strip()[:80]!r}); "
                    "correct or remove that line"
                )
        return rows, places

    def _finished(self, position: int, column: pa.Array, request: Request) -> pa.Array:
        if position in request.numbers:
            return column if column.type == pa.float64() else self._dialect.numbers.parse(column)
        letters = text_bytes(column)
        if letters.max(initial=0) >= 0x80:
            garbled = pc.indices_nonzero(pc.match_substring(column, "\ufffd"))
            if len(garbled):
                problem = f"is not {self._coding.encoding} text; name the file's --encoding"
                raise CellError(garbled[0].as_py(), problem)
            column = pc.utf8_trim_whitespace(column)
        elif len(letters) and _is_padded(column, letters):
            column = pc.ascii_trim_whitespace(column)
        if (letters == ord('"')).any():
            column = pc.replace_substring_regex(column, _WRAPPED, r"\1")
        return column


_WRAPPED = r'^=?"(.*)"$'  # as ="000001", which keeps its zeros in a spreadsheet


def _unwrapped(cell: str) -> str:
    return re.sub(_WRAPPED, r"\1", cell)


def _is_padded(column: pa.Array, letters: NDArray[np.uint8]) -> bool:
    bounds = text_offsets(column) - text_offsets(column)[0]
    return any(letters.take(own, mode="clip").min() <= ord(" ") for own in (bounds, bounds - 1))


def _is_full(column: pa.Array) -> bool:
    if column.type != pa.string():
        return not column.null_count
    return bool((np.diff(text_offsets(column)) > 1).all())
