"""Open the files of a table of labels or scores, and find their time, instrument and value."""

import glob
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, product
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import pyarrow as pa

from barstore.errors import InputError
from barstore.formatting import counted, listed
from barstore.pipeline.settings.format_options import FormatSpec
from barstore.pipeline.sources import find_files
from barstore.pipeline.sources.formats.dataframes import as_one_array, table_of
from barstore.pipeline.sources.formats.text_decoding import Content
from barstore.pipeline.sources.open_sources import Opener
from barstore.pipeline.sources.parsing.column_names import INSTRUMENT_NAMES, TIME_NAMES, folded
from barstore.pipeline.sources.scan.column_roles import Header
from barstore.pipeline.sources.side_tables import side_table
from barstore.pipeline.sources.table import Block, Request, Table, without_advice
from barstore.store.base.arrow_numpy import from_texts

_INSTRUMENT_NAMES = (*INSTRUMENT_NAMES, "asset")  # alphalens calls it that
_DATE_IN_PATH = re.compile(
    r"(?<!\d)((?:19|20)\d\d)[-_/.]?(0[1-9]|1[0-2])[-_/.]?([0-3]\d)( \d\d:[\d:.]+)?(?!\d)"
)


class ValueBlock(NamedTuple):
    """Consecutive rows of one table. Its columns are the time, the instrument and the value."""

    table: Table
    request: Request
    sources: tuple[int | str, ...]  # of each column: a position, or a text from the file's path
    block: Block


class ValueFiles:
    """The tables of a frame or a file, or with `several` also of a folder or a glob.

    The value column is `preferred` if a table has it, or else the first of `value_names`.
    """

    def __init__(
        self, source: object, value_names: tuple[str, ...], preferred: str | None, several: bool
    ) -> None:
        self._value_names, self._preferred = value_names, preferred
        self._frame, self.notes = table_of(source, "the DataFrame"), list[str]()
        self.name = self._frame.name if self._frame else str(source)
        is_glob = glob.has_magic(self.name) and not Path(self.name).exists()
        self.is_several = several and not self._frame and (is_glob or Path(self.name).is_dir())

    def blocks(self, rows: int) -> Iterator[ValueBlock | None]:
        """Yield blocks of about `rows` rows. None means that the reading starts again.

        Ignored columns must not stop a CSV file from being read. One that holds lists such as
        `1,2,3` can mislead the detection of the separator, and one that holds notes may have line
        breaks. So after a failure, each usual separator is tried, and then joined lines. If all
        fail, the first error is raised.
        """
        if self._frame or self.is_several:
            yield from self._read([self._frame] if self._frame else self._open_folder(), rows)
            return
        errors, table = [], None
        for content, separator in product((Content, side_table.JoinedLines), (None, *",;\t|")):
            try:
                table = side_table.open_file(Path(self.name), separator, content)
                if content is not Content:
                    table.assumptions += ("line breaks inside quoted cells are read as spaces",)
                yield from self._read([table], rows)
                return
            except InputError as error:
                problem = re.sub(f"^{re.escape(self.name)} ", "it ", without_advice(error))
                unreadable = InputError(f"cannot read {self.name} ({problem}); {self._advice}")
                errors.append(error if table else unreadable)
                yield None
        raise errors[0]

    @property
    def _advice(self) -> str:
        return f"it must be a Parquet or CSV file of date, instrument and {self._value_names[0]}"

    def _open_folder(self) -> list[Table]:
        """Open each file. Text and JSON files beside other kinds are taken for notes."""
        others: list[Path] = []
        files = sorted(find_files.expand(self.name, others), key=lambda file: file.name)
        notes = {f for f in files if find_files.suffix_of(f.name) in (".txt", *find_files.JSON)}
        if len(notes) < len(files):
            files, others = [f for f in files if f not in notes], others + [f.path for f in notes]
        if not files:
            raise InputError(f"{self.name} holds no table; {self._advice}, or a folder of them")
        skipped = f", and {listed(sorted(path.name for path in others), 3)} left out"
        self.notes.append(f"{counted(len(files), 'file')} read" + skipped * bool(others))
        opener = Opener(FormatSpec(decimal="."))
        return [table for file in files for table in opener.tables(file)]

    def _read(self, tables: Sequence[Table], rows: int) -> Iterator[ValueBlock]:
        has_rows = False
        for table in tables:
            if self.is_several and not table.rows:
                continue
            names = (*(x for x in table.schema.names if x == self._preferred), *self._value_names)
            value = _choose_column(table, names, len(names))
            time, instrument = _key_columns(table, value, self.is_several)
            sources = (*time, instrument, value)
            positions = tuple(n for n in sources if isinstance(n, int))
            encoded = frozenset(positions).intersection([instrument])
            request = Request(positions, batch_rows=min(rows, 1 << 30), encoded=encoded)
            for block in _enlarged(table.blocks(request) if table.rows else iter(()), rows):
                read, count, has_rows = iter(block.columns), len(block.columns[0]), True
                columns = [
                    next(read) if isinstance(n, int) else pa.repeat(from_texts([n])[0], count)
                    for n in sources
                ]
                yield ValueBlock(table, request, sources, Block(columns, block.place))
        if not has_rows:
            raise InputError(f"{self.name} has no rows; check what wrote it")


def _choose_column(table: Table, names: tuple[str, ...], plain_count: int) -> int:
    """Return the position of the one column that has the best of `names`.

    An exact match for one of the first `plain_count` names wins over a loose one, so that
    `label` is preferred to `value (usd)`.
    """
    exact = [name.strip().lower() for name in table.schema.names]
    found = [exact.index(name) for name in names[:plain_count] if name in exact]
    found = found or side_table.find_columns(table, names)
    if not found or exact.count(exact[found[0]]) > 1:
        raise InputError(
            f"{table.name} needs one column named {names[0]!r} (it has "
            f"{listed(table.schema.names)}); rename yours, or add a header line"
        )
    return found[0]


def _key_columns(table: Table, value: int, by_path: bool) -> tuple[Sequence[int | str], int | str]:
    """Return where the time (one column, or a date and a time of day) and the instrument are.

    Where the usual names do not settle it, they are found as in a table of bars. With `by_path`,
    the file's path gives one that has no column.
    """
    header, time = Header(table, FormatSpec()), list[int | str]()
    instrument: int | str | None = None
    with suppress(InputError):
        time += header.time if table.rows and value not in header.time else ()
    if len(time) < 2 and side_table.find_columns(table, TIME_NAMES):
        time = [_choose_column(table, TIME_NAMES, 4)]
    if side_table.find_columns(table, _INSTRUMENT_NAMES):
        instrument = _choose_column(table, _INSTRUMENT_NAMES, 4)
    else:
        with suppress(InputError):
            instrument = header.instrument
    if by_path:
        parts = [unquote(part) for part in table.instrument_path_parts]
        if instrument is None:
            pairs = (part.partition("=") for part in parts)
            named = (text for key, _, text in pairs if folded(key) in _INSTRUMENT_NAMES and text)
            stem = parts[-1][: parts[-1].lower().rfind(find_files.suffix_of(parts[-1]))]
            instrument = next(named, stem if time else None)
        if not time and (dates := _DATE_IN_PATH.findall("/".join(parts[1:] or parts))):
            time = ["{}-{}-{}{}".format(*dates[-1])]
    time = time or [_choose_column(table, TIME_NAMES, 4)]
    return time, _choose_column(table, _INSTRUMENT_NAMES, 4) if instrument is None else instrument


def _enlarged(blocks: Iterator[Block], rows: int) -> Iterator[Block]:
    """Join blocks, so that each but the last has at least `rows` rows."""
    count, waiting = 0, []
    for block in blocks:
        waiting.append(block)
        if (count := count + len(block.columns[0])) >= rows:
            yield _joined(waiting)
            count, waiting = 0, []
    if waiting:
        yield _joined(waiting)


def _joined(blocks: Sequence[Block]) -> Block:
    firsts = [0, *accumulate(len(block.columns[0]) for block in blocks)]
    places = [block.place for block in blocks]
    parts = zip(*(block.columns for block in blocks), strict=True)
    columns = [as_one_array(pa.chunked_array(part)) for part in parts]

    def place(row: int) -> str:
        number = bisect_right(firsts, row) - 1
        return places[number](row - firsts[number])

    return Block(columns, place)
