"""Define `Table`, the interface that every file format and in-memory source implements.

The rest of the pipeline reads a source only through `Table.blocks`, which yields Arrow columns.
`open_sources.py` says how to add a format.
"""

import io
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from barstore.errors import BarstoreError, InputError
from barstore.formatting import counted, first_line
from barstore.store.base import s3

UNKNOWN_ROWS = 1 << 24
"""The number of rows assumed for a stream, when threads and buffers are planned."""


class NotBarsError(InputError):
    """The file is not a table of bars. It is skipped if it was only found in a folder."""


class CellError(Exception):
    """A value that cannot be read, with its row in the block.

    `Table.locating_errors` turns it into an `InputError` that names the file, row and column.
    """

    def __init__(self, row: int, problem: str) -> None:
        self.row, self.problem = row, problem


@dataclass(frozen=True, slots=True)
class File:
    """A local file or an S3 object, with the metadata that shows whether it has changed."""

    path: Path  # for an S3 object, its bucket and key
    size: int  # in bytes
    modified_ns: int
    inode: int
    changed_ns: int  # ctime: unlike the modification time, no program can set it back
    depth: int  # how many of the path's last parts may name its instrument
    found: bool  # True if found in a folder or by a glob; False if the user named it
    url: str | None = None  # of an S3 object
    entry: str | None = None  # the source whose listing contains that object
    aside: bool = False  # a workbook or JSON file that was found among files of other formats

    @property
    def name(self) -> str:
        """The URL or path, as messages show it."""
        return self.url or str(self.path)

    def open(self) -> pa.NativeFile:
        """Open the file for Arrow's readers, without a buffer."""
        return s3.open_object(self.url) if self.url else pa.OSFile(str(self.path))

    def buffered(self) -> IO[bytes]:
        """Open the file as a buffered Python stream."""
        return io.BufferedReader(self.open(), 1 << 16) if self.url else self.path.open("rb")

    def read_error(self, error: Exception, state: str = "truncated or damaged") -> BarstoreError:
        """Return the error to show the user when reading this file raised `error`."""
        if self.url and s3.is_request_error(error):
            return s3.request_error(self.url, error)
        return InputError(f"{self.name} is {state} ({first_line(error)}); fetch it again")


@dataclass
class Remarks:
    """Counts notes, so that each is shown once however many files or lines it applies to."""

    counts: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)

    def add(self, remark: str, where: str, count: int = 1) -> None:
        """Count a note. The first `where` is kept as its example."""
        self.counts[remark] += count
        self.examples.setdefault(remark, where)

    def update(self, other: "Remarks") -> None:
        """Add all notes of `other`."""
        for remark, count in other.counts.items():
            self.add(remark, other.examples[remark], count)

    def sentences(self, noun: str) -> Iterator[str]:
        """Yield each note with its example and its count of `noun`, such as "file"."""
        for remark, count in self.counts.items():
            which = f"{counted(count, noun)}, such as " if count > 1 else ""
            yield f"{remark} ({which}{self.examples[remark]})"


@dataclass(frozen=True)
class Bounds:
    """The days and instruments wanted. A table may skip rows outside them, but need not."""

    time: int | None = None  # the position of a column of timestamps or dates
    first_day: float = -math.inf
    stop_day: float = math.inf  # the day after the last
    instrument: int | None = None  # the position of the instrument column
    instruments: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Request:
    """The columns and rows that `Table.blocks` is asked for."""

    positions: tuple[int, ...]  # of the columns, in the order wanted
    numbers: frozenset[int] = frozenset()  # the positions to parse as numbers
    span: range | None = None  # one of `Table.parts`; None for all rows
    batch_rows: int = 1 << 13
    duckdb_bytes: int = 64 << 20
    skipped: Remarks = field(default_factory=Remarks)  # receives the lines that hold no bar
    bounds: Bounds = field(default_factory=Bounds)
    encoded: frozenset[int] = frozenset()  # the positions of text that may come as a dictionary


@dataclass(frozen=True)
class Block:
    """Consecutive rows of a table, as the requested columns."""

    columns: list[pa.Array]
    place: Callable[[int], str]  # from a row of the block to where it is, such as "line 12"


class Table(ABC):
    """One source of rows. A subclass sets `name`, `schema` and `rows`, and defines `blocks`."""

    name: str
    schema: pa.Schema
    rows: int
    file: File | None = None
    counted = True  # False if `rows` is an estimate
    typed = True  # False if the schema's types are guessed from the first cells
    one_pass = False  # True if the rows can be read only once
    headerless = False
    levels = 0  # how many of the first columns come from a pandas index
    first_place = "row 1"  # where the first row is, for messages
    instrument: str | None = None  # if given by something other than a column or the path
    assumptions: tuple[str, ...] = ()  # notes on what was detected
    computed: frozenset[str] = frozenset()  # the columns that --sql defines, in lower case
    decoding_bytes = math.inf  # the most that a reader of all columns holds at once, if known

    @property
    def in_memory(self) -> bool:
        """Whether the rows are in this process's memory, so that no Dask worker can read them."""
        return self.file is None

    @abstractmethod
    def blocks(self, request: Request) -> Iterator[Block]:
        """Yield the requested columns in the table's order. No block is empty."""

    def parts(self, rows: int) -> list[tuple[range | None, int]]:
        """Return spans of about `rows` rows that can be read in parallel, with their lengths."""
        return [(None, self.rows)]

    def head(self, position: int) -> pa.Array:
        """Return up to 256 first values of a column."""
        with closing(self.blocks(Request((position,), batch_rows=256))) as blocks:  # type: ignore[type-var]
            return next(blocks).columns[0][:256]

    def first(self, position: int) -> Any:
        """Return the first value of a column."""
        return self.head(position)[0].as_py()

    @property
    def instrument_path_parts(self) -> tuple[str, ...]:
        """The parts of the path that may name the instrument."""
        return self.file.path.parts[-self.file.depth :] if self.file else ()

    @property
    def short_name(self) -> str:
        """The file's name and at most one folder, for notes."""
        return "/".join(self.instrument_path_parts[-2:]) or self.name

    def column_error(self, place: str, positions: Iterable[int], problem: str) -> InputError:
        """Return an error that names this table, a row or line, and the columns at fault."""
        column = " with ".join(repr(self.schema.names[n]) for n in positions)
        return InputError(f"{self.name}, {place}: column {column} {problem}")

    @contextmanager
    def locating_errors(self, block: Block, positions: Iterable[int]) -> Iterator[None]:
        """Turn a `CellError` in these columns of `block` into an error that says where it is."""
        try:
            yield
        except CellError as error:
            raise self.column_error(block.place(error.row), positions, error.problem) from None

    def to_json(self, rows: int | None) -> dict[str, Any]:
        """Return this table's entry in the manifest's list of sources."""
        size, modified = (self.file.size, self.file.modified_ns) if self.file else (None, None)
        return {"path": self.name, "bytes": size, "modified_ns": modified, "rows": rows}


def without_advice(error: Exception) -> str:
    """Return an error's message without the advice that follows its last semicolon."""
    return str(error).rpartition("; ")[0]


def numbered(batches: Iterable[list[pa.Array]], request: Request) -> Iterator[Block]:
    """Cut batches of columns into blocks that know their row numbers.

    This is for tables whose spans count rows, not bytes.
    """

    def place(first: int) -> Callable[[int], str]:
        return lambda row: f"row {first + row + 1:,}"

    first, size = request.span.start if request.span else 0, request.batch_rows
    for columns in batches:
        for start in range(0, len(columns[0]), size):
            yield Block([column[start : start + size] for column in columns], place(first + start))
        first += len(columns[0])


def even_parts(total: int, rows: int) -> list[tuple[range | None, int]]:
    """Return `Table.parts` for a table of `total` rows that can be read from any row."""
    spans = [range(first, min(first + rows, total)) for first in range(0, total, rows)]
    return [(span, len(span)) for span in spans] if total > rows else [(None, total)]


def is_text(kind: pa.DataType) -> bool:
    """Return whether an Arrow type holds strings, dictionary-encoded or not."""
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return bool(kind in (pa.string(), pa.large_string(), pa.string_view()))


def is_number(kind: pa.DataType) -> bool:
    """Return whether an Arrow type holds integers, floats or decimals."""
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
    return any(test(kind) for test in tests)


def as_text(column: pa.Array) -> pa.Array:
    """Return a column as plain Arrow strings."""
    if pa.types.is_dictionary(column.type):
        return as_text(column.dictionary).take(column.indices)
    return column if column.type == pa.string() else column.cast(pa.string())
