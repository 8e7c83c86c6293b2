"""What every kind of source is to the scan: a table that gives blocks of Arrow columns."""

import io
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from barstore.errors import BarstoreError, InputError
from barstore.formatting import counted, first_line
from barstore.store.base import s3

UNKNOWN_ROWS = 1 << 24
"""Stands in for the length of a stream, when threads and buffers are planned."""


class NotBarsError(InputError):
    """The file is no table at all. One that was merely found in a folder can be passed over."""


class CellError(Exception):
    """A cell that cannot be read, by its row in the block. Whoever knows the file names it."""

    def __init__(self, row: int, problem: str) -> None:
        self.row, self.problem = row, problem


@dataclass(frozen=True, slots=True)
class File:
    path: Path
    size: int
    modified_ns: int
    inode: int
    changed_ns: int  # which, unlike the time of modification, no program can set back
    depth: int  # how many of the path's last parts may name its instrument
    found: bool  # in a folder or by a glob, and not named outright
    url: str | None = None  # of an object, whose `path` is then its bucket and key
    entry: str | None = None  # the source whose listing has that object

    @property
    def name(self) -> str:
        return self.url or str(self.path)

    def open(self) -> pa.NativeFile:
        return s3.open_object(self.url) if self.url else pa.OSFile(str(self.path))

    def buffered(self) -> IO[bytes]:
        return io.BufferedReader(self.open(), 1 << 16) if self.url else self.path.open("rb")

    def blame(self, error: Exception, state: str = "truncated or damaged") -> BarstoreError:
        """For what went wrong in reading it."""
        if self.url and s3.is_refusal(error):
            return s3.refusal(self.url, error)
        return InputError(f"{self.name} is {state} ({first_line(error)}); fetch it again")


@dataclass
class Remarks:
    """Assumptions, each said once however many files it holds for."""

    counts: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)

    def add(self, remark: str, where: str, count: int = 1) -> None:
        self.counts[remark] += count
        self.examples.setdefault(remark, where)

    def update(self, other: "Remarks") -> None:
        for remark, count in other.counts.items():
            self.add(remark, other.examples[remark], count)

    def sentences(self, noun: str) -> Iterator[str]:
        for remark, count in self.counts.items():
            which = f"{counted(count, noun)}, such as " if count > 1 else ""
            yield f"{remark} ({which}{self.examples[remark]})"


@dataclass(frozen=True)
class Bounds:
    """Rows outside these are not wanted, so a table may leave out any of them."""

    time: int | None = None  # the position of a column of timestamps or dates
    first_day: float = -math.inf
    stop_day: float = math.inf
    instrument: int | None = None
    instruments: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Request:
    positions: tuple[int, ...]
    numbers: frozenset[int] = frozenset()  # those of them that are wanted as numbers
    span: range | None = None  # one of the table's parts
    batch_rows: int = 1 << 13
    duckdb_bytes: int = 64 << 20
    skipped: Remarks = field(default_factory=Remarks)  # lines that hold no bar
    bounds: Bounds = field(default_factory=Bounds)


@dataclass(frozen=True)
class Block:
    columns: list[pa.Array]
    place: Callable[[int], str]  # of a row, such as "line 12"


class Table(ABC):
    name: str
    schema: pa.Schema
    rows: int  # an estimate, unless `counted`
    file: File | None = None
    counted = True
    typed = True  # or else its schema is a guess from its first cells
    one_pass = False
    headerless = False
    levels = 0  # of a pandas index, which are its first columns
    first_place = "row 1"
    instrument: str | None = None  # where something other than a column or the path says
    assumptions: tuple[str, ...] = ()

    @property
    def in_memory(self) -> bool:
        """Then only this process can read it."""
        return self.file is None

    @abstractmethod
    def blocks(self, request: Request) -> Iterator[Block]:
        """In the table's order, and none of them empty."""

    def parts(self, rows: int) -> list[tuple[range | None, int]]:
        """Spans of about `rows` rows that can be read side by side, and their lengths."""
        return [(None, self.rows)]

    def head(self, position: int) -> pa.Array:
        """A column's first values."""
        with closing(self.blocks(Request((position,), batch_rows=256))) as blocks:  # type: ignore[type-var]
            return next(blocks).columns[0][:256]

    def first(self, position: int) -> Any:
        return self.head(position)[0].as_py()

    @property
    def naming(self) -> tuple[str, ...]:
        """The parts of its path that may name its instrument."""
        return self.file.path.parts[-self.file.depth :] if self.file else ()

    @property
    def short_name(self) -> str:
        return "/".join(self.naming[-2:]) or self.name

    def refusal(self, place: str, positions: Iterable[int], problem: str) -> InputError:
        column = " with ".join(repr(self.schema.names[n]) for n in positions)
        return InputError(f"{self.name}, {place}: column {column} {problem}")

    def to_json(self, rows: int | None) -> dict[str, Any]:
        size, modified = (self.file.size, self.file.modified_ns) if self.file else (None, None)
        return {"path": self.name, "bytes": size, "modified_ns": modified, "rows": rows}


def numbered(batches: Iterable[list[pa.Array]], request: Request) -> Iterator[Block]:
    """Columns as blocks that know their rows' numbers, where the span counts rows."""

    def place(first: int) -> Callable[[int], str]:
        return lambda row: f"row {first + row + 1:,}"

    first, size = request.span.start if request.span else 0, request.batch_rows
    for columns in batches:
        for start in range(0, len(columns[0]), size):
            yield Block([own[start : start + size] for own in columns], place(first + start))
        first += len(columns[0])


def even_parts(total: int, rows: int) -> list[tuple[range | None, int]]:
    spans = [range(first, min(first + rows, total)) for first in range(0, total, rows)]
    return [(span, len(span)) for span in spans] if total > rows else [(None, total)]


def is_text(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return bool(kind in (pa.string(), pa.large_string(), pa.string_view()))


def is_number(kind: pa.DataType) -> bool:
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
    return any(test(kind) for test in tests)


def as_text(column: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(column.type):
        return as_text(column.dictionary).take(column.indices)
    return column if column.type == pa.string() else column.cast(pa.string())
