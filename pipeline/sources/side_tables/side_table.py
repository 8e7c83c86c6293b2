"""Open a table that does not hold bars, and find its columns by name."""

import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa

from barstore.errors import InputError
from barstore.pipeline.settings.format_options import FormatSpec
from barstore.pipeline.sources.find_files import local_file
from barstore.pipeline.sources.formats.text_decoding import MAX_EXPANSION, Content, TextDecoder
from barstore.pipeline.sources.open_sources import Opener
from barstore.pipeline.sources.parsing.column_names import folded_without_unit
from barstore.pipeline.sources.parsing.time_columns import TimeFormat
from barstore.pipeline.sources.table import Table
from barstore.store.base.units import Ints
from barstore.store.time.clock import Clock


class JoinedLines(Content):
    """A text file in which each line break inside a quoted cell is replaced by a space.

    The CSV reader needs each row on one line, but a spreadsheet may save a note of several.
    This holds the entire file in memory.
    """

    @contextmanager
    def opened(self) -> Iterator[io.BytesIO]:
        """Open the changed text, as UTF-8."""
        with super().opened() as stream:
            decoder, _ = TextDecoder.from_head(stream.read(1 << 15), None, self.name)
        with super().opened() as stream:
            blocks = decoder.blocks(stream, None, MAX_EXPANSION * self.file.size)
            data = b"".join(block for block, _ in blocks)
        quoted_cell = rb'(?<![^,;\t|\n])"(?:[^"]|"")*+"'
        yield io.BytesIO(re.sub(quoted_cell, lambda cell: re.sub(rb"\r?\n", b" ", cell[0]), data))


def open_file(path: Path, separator: str | None = None, content: type[Content] = Content) -> Table:
    """Return the only table in a file. The content decides the format, whatever the file's name.

    The options that describe the bars' files, such as `--encoding`, do not apply to it.
    """
    opener = Opener(
        FormatSpec(separator=separator, decimal="."), trust_suffix=False, content_class=content
    )
    table, *others = opener.tables(local_file(path))
    if others:
        raise InputError(f"{path} must hold one table, but has {len(others) + 1}; unpack it first")
    return table


def find_columns(table: Table, names: Sequence[str]) -> list[int]:
    """Return the positions of the columns spelled like one of `names`, in the order of `names`."""
    spellings = [folded_without_unit(name) for name in table.schema.names]
    return [n for name in names for n, found in enumerate(spellings) if found == name]


def read_times(columns: Sequence[pa.Array], time_format: TimeFormat) -> tuple[Ints, Ints]:
    """Return times in microseconds: in UTC if they have a zone, and then as they are written."""
    times, offsets = time_format.read(columns, Clock(None))
    return times, Clock(time_format.zone).local(times) if offsets is None else times + offsets
