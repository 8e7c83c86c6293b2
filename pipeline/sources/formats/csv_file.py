"""Read CSV and other delimited text.

Arrow parses one block of lines at a time. Where it fails, the block is parsed again line by line,
which handles irregular lines and lets an error name its line.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from barstore.errors import InputError
from barstore.formatting import counted
from barstore.pipeline.sources.formats import text_decoding
from barstore.pipeline.sources.formats.csv_dialect import Sniffer, split_cells
from barstore.pipeline.sources.formats.dataframes import as_one_array
from barstore.pipeline.sources.formats.text_decoding import BLOCK_BYTES, Content, TextDecoder
from barstore.pipeline.sources.table import Block, CellError, File, Request, Table
from barstore.store.base.arrow_numpy import from_texts, text_bytes, text_offsets

_HEAD_BYTES = 1 << 15
_HEAD_LINES = 120
_MAX_FOOTER_LINES = 20
_QUOTED = r'^=?"(.*)"$'
"""A quoted cell, or a formula such as ="000001", which keeps its zeros in a spreadsheet."""

LinePlace = Callable[[int], str]
"""Converts the index of a line within a block to its place in the file, such as "line 12"."""


class TextTable(Table):
    """A delimited text file. Its schema and its row count are estimated from its first lines."""

    decoding_bytes = 0  # a block has the same size however many columns there are
    file: File
    counted = typed = False

    def __init__(
        self, file: File, content: Content, sniffer: Sniffer, encoding: str | None
    ) -> None:
        self.file, self.name, self._content = file, content.name, content
        with content.opened() as stream:
            head = stream.read(_HEAD_BYTES)
            if not (at_end := len(head) < _HEAD_BYTES) and head.count(b"\n") < _HEAD_LINES:
                head += stream.read(BLOCK_BYTES - _HEAD_BYTES)
                at_end = len(head) < BLOCK_BYTES
            if not head.strip():
                raise InputError(f"{self.name} is empty; fetch it again, or leave it out")
            self._decoder, text = TextDecoder.from_head(head, encoding, self.name)
            if "\n" not in text and not at_end:
                raise text_decoding.line_too_long()
        lines = text.split("\n")
        if not at_end or not lines[-1]:
            lines.pop()
        dialect, skip, self.instrument = sniffer.sniff(self.name, lines, self._decoder.encoding)
        self._dialect, self._skip, self._first_bar = dialect, skip, "".join(lines[skip : skip + 1])
        self.schema, self.headerless = dialect.schema, dialect.headerless
        self.assumptions, self.first_place = dialect.assumptions, content.place(skip + 1)
        self.rows = len(lines) - skip if at_end else content.size * len(lines) // len(head)

    @property
    def instrument_path_parts(self) -> tuple[str, ...]:
        """The parts of the path that may name the instrument, with those inside the file."""
        return (*super().instrument_path_parts, *self._content.inner_parts)

    def first(self, position: int) -> str:
        """Return a cell of the first bar as text, without opening the file again."""
        cells = split_cells(self._first_bar, self._dialect.separator)
        return re.sub(_QUOTED, r"\1", cells[position]) if position < len(cells) else ""

    def parts(self, rows: int) -> list[tuple[range | None, int]]:
        """Split a large uncompressed file into ranges of bytes that start and end with a line."""
        content, size = self._content, self.file.size
        count = min(self.rows // rows, size // (2 * BLOCK_BYTES))
        if count < 2 or not content.is_plain or not self._decoder.splittable:
            return [(None, self.rows)]
        cuts = [0]
        with content.opened() as stream:
            for number in range(1, count):
                stream.seek(size * number // count)
                stream.readline(BLOCK_BYTES)
                cuts.append(stream.tell())
        return [(range(*ends), self.rows // count) for ends in pairwise([*cuts, size])]

    def blocks(self, request: Request) -> Iterator[Block]:
        """Yield the rows that lie between the header and any footer."""
        span, lines_read = request.span, 0
        max_bytes = text_decoding.MAX_EXPANSION * self.file.size + 16 * BLOCK_BYTES
        with self._content.opened() as stream:
            if offset := span.start if span else 0:
                stream.seek(offset)
            blocks = self._decoder.blocks(stream, len(span) if span else None, max_bytes)
            for number, (data, is_last) in enumerate(blocks):
                if not number and not offset:
                    data, lines_read = data.removeprefix(b"\xef\xbb\xbf"), self._skip
                    data = b"".join(data.split(b"\n", self._skip)[self._skip :])
                place_of = partial(self._place, offset, lines_read)
                if is_last and (span is None or span.stop == self.file.size):
                    data = self._without_footer(data, request)
                lines = int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))
                if data and len((block := self._parse(data, lines, request, place_of)).columns[0]):
                    yield block
                lines_read += lines

    def _place(self, offset: int, lines_read: int, index: int) -> str:
        """Return a line's place for an error message. This counts the lines before `offset`."""
        with self._content.opened() as stream:
            earlier = sum(data.count(b"\n") for data, _ in self._decoder.blocks(stream, offset))
        return self._content.place(earlier + lines_read + index + 1)

    def _without_footer(self, data: bytes, request: Request) -> bytes:
        """Drop totals, notes and blank lines from the end. What is left ends in one newline."""
        stop, footer = len(data), list[str]()
        while stop > 0 and len(footer) < _MAX_FOOTER_LINES:
            start = data.rfind(b"\n", 0, stop) + 1
            line = data[start:stop].decode(errors="replace").strip("\x1a\r ")
            if any(split_cells(line, self._dialect.separator)):
                if not self._dialect.is_footer(line):
                    break
                footer.append(line)
            stop = start - 1
        if footer:
            example = f"{footer[-1][:60]!r} in {self.short_name}"
            request.skipped.add("lines below the table were skipped", example, len(footer))
        return data[:stop] + b"\n" if stop > 0 else b""

    def _parse(self, data: bytes, lines: int, request: Request, place_of: LinePlace) -> Block:
        """Parse a block in the fastest way that works.

        Arrow first tries to parse the numbers itself, and then to leave them as text. Its result
        counts only if it has a filled row for each line: an unclosed quote would join lines, and a
        blank row would look like a bar. The last way is to split each line in Python.
        """
        positions = request.positions
        quotes_are_paired = b'"' not in data or data.count(b'"') % 2 == 0
        for numbers in (request.numbers, frozenset[int]()) if quotes_are_paired else ():
            with suppress(pa.ArrowInvalid, CellError):
                columns = self._parse_with_arrow(data, positions, numbers)
                if len(columns[0]) == lines and _is_filled(columns[0]):
                    columns = list(map(partial(self._clean, request), positions, columns))
                    return Block(columns, place_of)
        rows, indices = self._parse_lines(data, request, place_of)
        block = Block([], lambda row: place_of(indices[row]))
        for position in positions:
            cells = from_texts([row[position] for row in rows])
            try:
                block.columns.append(self._clean(request, position, cells))
            except CellError as error:
                raise self.column_error(block.place(error.row), [position], error.problem) from None
        return block

    def _parse_with_arrow(
        self, data: bytes, positions: tuple[int, ...], numbers: frozenset[int]
    ) -> list[pa.Array]:
        """Return the columns at `positions`: as floats if they are in `numbers`, else as text."""
        names = [str(n) for n in range(len(self.schema))]
        types = {names[n]: pa.float64() if n in numbers else pa.string() for n in positions}
        table = pa.csv.read_csv(
            pa.BufferReader(data),
            pa.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
            pa.csv.ParseOptions(delimiter=self._dialect.separator),
            pa.csv.ConvertOptions(
                column_types=types,
                include_columns=list(types),
                null_values=self._dialect.numbers.blanks,
                decimal_point=self._dialect.numbers.decimal or ".",
            ),
        )
        return [as_one_array(table[names[n]]) for n in positions]

    def _parse_lines(
        self, data: bytes, request: Request, place_of: LinePlace
    ) -> tuple[list[list[str]], list[int]]:
        """Return the cells of each row that is not blank, and the index of each row's line."""
        separator, width = self._dialect.separator, len(self.schema)
        min_width = max(n + 1 for n, name in enumerate(self.schema.names) if name or not n)
        rows, indices = [], []
        for index, text in enumerate(data.decode(errors="replace").split("\n")):
            for line in text.removeprefix("\ufeff").split("\r"):
                if not any(cells := split_cells(line, separator)):
                    continue
                if tuple(cells) == self._dialect.header:
                    request.skipped.add("repeats of the header were skipped", self.short_name)
                    continue
                if line.count('"') % 2 and re.search(rf'(^|{re.escape(separator)}) *"', line):
                    problem = "a quote is opened and not closed"
                elif len(cells) < min_width or any(cells[width:]):
                    problem = f"it has {counted(len(cells), 'cell')}, where a row has {width}"
                else:
                    rows.append(cells + [""] * (width - len(cells)))
                    indices.append(index)
                    continue
                raise InputError(
                    f"{self.name}, {place_of(index)}: {problem} ({line.strip()[:80]!r}); "
                    "correct or remove that line"
                )
        return rows, indices

    def _clean(self, request: Request, position: int, column: pa.Array) -> pa.Array:
        """Return a column of numbers as floats, and any other without padding or quotes."""
        if position in request.numbers:
            return column if column.type == pa.float64() else self._dialect.numbers.parse(column)
        raw_bytes = text_bytes(column)
        if raw_bytes.max(initial=0) >= 0x80:
            if len(garbled := pc.indices_nonzero(pc.match_substring(column, "\ufffd"))):
                problem = f"is not {self._decoder.encoding} text; name the file's --encoding"
                raise CellError(garbled[0].as_py(), problem)
            column = pc.utf8_trim_whitespace(column)
        elif len(raw_bytes) and _is_padded(column, raw_bytes):
            column = pc.ascii_trim_whitespace(column)
        if (raw_bytes == ord('"')).any():
            column = pc.replace_substring_regex(column, _QUOTED, r"\1")
        return column


def _is_padded(column: pa.Array, raw_bytes: NDArray[np.uint8]) -> bool:
    """Return whether any cell starts or ends with white space."""
    starts = text_offsets(column) - text_offsets(column)[0]
    return any(raw_bytes.take(at, mode="clip").min() <= ord(" ") for at in (starts, starts - 1))


def _is_filled(column: pa.Array) -> bool:
    """Return whether no cell may be blank. Text of one byte may be a space, so it counts too."""
    if column.type != pa.string():
        return not column.null_count
    return bool((np.diff(text_offsets(column)) > 1).all())
