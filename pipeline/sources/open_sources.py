"""From what a user hands over to tables. A file's kind is told by its first bytes."""

import os
import zipfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa

from barstore.errors import InputError
from barstore.formatting import counted
from barstore.pipeline.settings.format_options import FormatSpec
from barstore.pipeline.sources import find_files
from barstore.pipeline.sources.formats.arrow_ipc import ArrowTable
from barstore.pipeline.sources.formats.csv_dialect import Sniffer
from barstore.pipeline.sources.formats.csv_file import TextTable
from barstore.pipeline.sources.formats.dataframes import StreamTable, is_frame, table_of
from barstore.pipeline.sources.formats.duckdb_file import DatabaseTable
from barstore.pipeline.sources.formats.parquet import ParquetTable
from barstore.pipeline.sources.formats.tdx import TdxTable
from barstore.pipeline.sources.formats.text_decoding import COMPRESSIONS, Archives, Content
from barstore.pipeline.sources.parsing import column_names
from barstore.pipeline.sources.table import File, NotBarsError, Remarks, Table
from barstore.store.base import s3

Source = Any
"""Paths, a frame or a stream; a list of those; or a dict of frames by instrument."""


@dataclass(frozen=True)
class Sources:
    tables: list[Table]
    databases: list[Path]
    inputs: list[str]


class Opener:
    def __init__(self, spec: FormatSpec) -> None:
        self._spec, self._sniffer, self._archives = spec, Sniffer(spec), Archives()
        self._schemas: dict[bytes, pa.Schema] = {}
        self.databases: list[Path] = []
        self._fetched: dict[File, Table] = {}

    def fetch_footers(self, files: list[File]) -> None:
        """Of Parquet objects, side by side: each takes a round trip or two."""
        wanted = [
            own
            for own in files
            if own.url and own.size and find_files.suffix_of(own.path.name) in find_files.PARQUET
        ]
        pool = ThreadPoolExecutor(s3.REQUESTS_AT_ONCE)
        try:
            self._fetched = dict(zip(wanted, pool.map(ParquetTable, wanted), strict=True))
        finally:
            pool.shutdown(cancel_futures=True)

    def tables(self, file: File) -> list[Table]:
        """Equal schemas become one object, so that they are worked out once."""
        tables = list(self._open(file))
        for table in tables:
            key = table.schema.serialize().to_pybytes()
            table.schema = self._schemas.setdefault(key, table.schema)
        return tables

    def _open(self, file: File) -> Iterator[Table]:
        path, suffix = file.name, find_files.suffix_of(file.path.name)
        head = (
            b"PAR1"
            if file.url and file.size and suffix in find_files.PARQUET
            else find_files.head(file)
        )
        if not head:
            kind = NotBarsError if suffix in _ANY_TEXT else InputError
            raise kind(f"{path} is empty (0 bytes); fetch it again, or leave it out")
        if suffix in find_files.TDX:
            yield TdxTable(file)
        elif head.startswith(b"PAR1"):
            yield self._fetched.get(file) or ParquetTable(file)
        elif suffix in find_files.PARQUET:
            raise InputError(f"{path} is not a Parquet file; correct its name, or leave it out")
        elif head.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
            yield ArrowTable(file, is_stream=not head.startswith(b"ARROW1"))
        elif head[8:] == b"DUCK":
            if file.url:
                raise InputError(f"{path} is a DuckDB file, which is read from a disk; download it")
            self.databases.append(file.path)
            yield DatabaseTable(file, self._spec.table)
        elif head.startswith(b"PK\x03\x04") and suffix != ".xlsx":
            yield from self._members(file)
        elif head.startswith((b"\xd0\xcf\x11\xe0", b"PK\x03\x04")):
            raise NotBarsError(f"{path} is a spreadsheet's workbook; save its sheet as CSV")
        else:
            packing = [name for mark, name in COMPRESSIONS.items() if head.startswith(mark)]
            yield self._text(file, Content(file, packing[0] if packing else None))

    def _text(self, file: File, content: Content) -> Table:
        return TextTable(file, content, self._sniffer, self._spec.encoding)

    def _members(self, file: File) -> Iterator[Table]:
        try:
            members = sorted(self._archives[file].namelist())
        except (OSError, zipfile.BadZipFile, ValueError, NotImplementedError) as error:
            raise file.blame(error) from None
        members = [own for own in members if not Path(own).name.startswith(".")]
        if packed := [own for own in members if own.lower().endswith(_NOT_PLAIN)]:
            raise NotBarsError(f"{file.name} holds {packed[0]}, which is not text; unpack it first")
        tables, refusal = [], NotBarsError(f"{file.name} holds no CSV file; leave it out")
        for member in (own for own in members if find_files.suffix_of(own) in find_files.TEXT):
            try:
                tables.append(self._text(file, Content(file, None, (self._archives, member))))
            except NotBarsError as error:
                if find_files.suffix_of(member) != ".txt":  # such as a README
                    raise
                refusal = error
        if not tables:
            raise refusal
        return iter(tables)


_ANY_TEXT = (".txt", ".dat")  # as likely to be notes as bars
_NOT_PLAIN = tuple(
    own for own in find_files.SUFFIXES + find_files.PACKED if own not in find_files.TEXT
)


def open_sources(
    source: Source, spec: FormatSpec, but: Collection[Path], notes: list[str], warnings: list[str]
) -> Sources:
    """The tables, empty ones too. Files in `but`, such as the labels, are not looked at."""
    entries, tables = _entries(source)
    others: list[Path] = []
    files = find_files.find_files(entries, others)
    opener, from_files = Opener(spec), []
    refusals: list[tuple[Path, NotBarsError]] = []
    opener.fetch_footers(files)
    for file in files:
        if file.found and but and file.path.resolve() in but:
            continue
        try:
            from_files += opener.tables(file)
        except NotBarsError as error:
            if spec.sql and not spec.table and file.path in opener.databases:
                continue  # the query names the tables that it wants
            if not file.found:
                raise
            refusals.append((file.path, error))
    tables = [*_with_prices(from_files, spec, refusals), *tables]
    if not tables and not (spec.sql and opener.databases):
        raise refusals[0][1] if refusals else InputError("the sources hold no bars; check the path")
    others += [path for path, _ in refusals if find_files.suffix_of(path.name) in _ANY_TEXT]
    if others:
        notes.append(f"files of other kinds were passed over, such as {min(others)}")
    if odd := [
        error for path, error in refusals if find_files.suffix_of(path.name) not in _ANY_TEXT
    ]:
        first = str(odd[0]).rpartition("; ")[0]
        warnings.append(f"passed over {counted(len(odd), 'file')} without bars: {first}")
    said = Remarks()
    for table in tables:
        for assumption in table.assumptions:
            said.add(assumption, table.short_name)
    notes += said.sentences("file")
    return Sources(tables, opener.databases, [find_files.absolute(own) for own in entries])


def _with_prices(
    tables: list[Table], spec: FormatSpec, refusals: list[tuple[Path, NotBarsError]]
) -> list[Table]:
    """Leaves out a list of instruments, or of scores, that lies in a folder of bars."""
    values = set(chain(*column_names.SPELLINGS.values()))
    values |= {column_names.spelling(pair.rpartition("=")[0]) for pair in spec.rename or ()}
    priced = {
        id(schema): not values.isdisjoint(map(column_names.spelling, schema.names))
        for schema in {id(own.schema): own.schema for own in tables}.values()
    }
    if not any(priced.values()):
        return tables
    kept = []
    for table in tables:
        sure = isinstance(table, ParquetTable) or (table.file and not table.file.found)
        might_be = table.headerless and sum(own == pa.float64() for own in table.schema.types) > 1
        if sure or might_be or priced[id(table.schema)]:
            kept.append(table)
        else:
            error = NotBarsError(f"{table.name} has no prices or volumes; leave it out")
            refusals.append((Path(table.name), error))
    return kept


def _entries(source: Source) -> tuple[list[Any], list[Table]]:
    """The paths, and the tables of everything else."""
    if isinstance(source, str | os.PathLike):
        return [source], []
    if isinstance(source, Mapping) and source and all(isinstance(key, str) for key in source):
        tables = [_table(own, f"the bars of {key}") for key, own in source.items()]
        for key, table in zip(source, tables, strict=True):
            table.instrument = key
        return [], tables
    if isinstance(source, Mapping):
        raise InputError("a dict of bars needs instruments as its keys, as text; give str(code)")
    if only := table_of(source, f"the {type(source).__name__}"):
        return [], [only]
    if not isinstance(source, Iterable) or isinstance(source, bytes):
        raise _not_a_source(source)
    rest = iter(source)
    first = next(rest, None)
    if isinstance(first, pa.RecordBatch) or (
        is_frame(first) and not isinstance(source, list | tuple)
    ):
        return [], [StreamTable(chain([first], rest), "the stream")]
    entries, tables = [], []
    for number, own in enumerate(chain([first], rest), start=1):
        if isinstance(own, str | os.PathLike):
            entries.append(own)
        else:
            tables.append(_table(own, f"source {number}, a {type(own).__name__}"))
    return entries, tables


def _table(value: Any, name: str) -> Table:
    if (table := table_of(value, name)) is None:
        raise _not_a_source(value)
    return table


def _not_a_source(value: Any) -> InputError:
    what = "nothing" if value is None else f"a {type(value).__name__}"
    return InputError(
        "a source is a file, a folder, a glob, a frame, an Arrow table, dataset or stream, or a "
        f"list of them, and this gives {what}; pass one of those"
    )
