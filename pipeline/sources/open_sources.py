"""Open the user's sources as tables. A file's first bytes decide its format.

To add a file format:

1. Subclass `Table` in a new module of `formats/`. `formats/tdx.py` is a short example.
2. Add a branch for its first bytes to `Opener._open_by_format`, below.
3. Add its suffixes to `find_files.SUFFIXES`, so that its files are found in folders.

A new kind of in-memory source goes in `formats/dataframes.py` instead.
"""

import os
import zipfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa

from barstore.errors import InputError
from barstore.formatting import listed
from barstore.pipeline.settings.format_options import FormatSpec
from barstore.pipeline.sources import find_files
from barstore.pipeline.sources.find_files import (
    BINARY,
    COMPRESSED,
    DOCUMENTS,
    JSON,
    PARQUET,
    TDX,
    TEXT,
    is_document,
    suffix_of,
)
from barstore.pipeline.sources.formats.arrow_ipc import ArrowTable
from barstore.pipeline.sources.formats.csv_dialect import Sniffer
from barstore.pipeline.sources.formats.csv_file import TextTable
from barstore.pipeline.sources.formats.dataframes import StreamTable, is_frame, table_of
from barstore.pipeline.sources.formats.documents import Document, is_workbook, sheet_names
from barstore.pipeline.sources.formats.duckdb_file import DatabaseTable
from barstore.pipeline.sources.formats.json_rows import JSON_START
from barstore.pipeline.sources.formats.parquet import ParquetTable
from barstore.pipeline.sources.formats.table_logs import check_table_logs
from barstore.pipeline.sources.formats.tdx import TdxTable
from barstore.pipeline.sources.formats.text_decoding import COMPRESSIONS, Archives, Content
from barstore.pipeline.sources.skip_files import MAYBE_NOTES, SkippedFiles, has_prices, may_be_bars
from barstore.pipeline.sources.table import File, NotBarsError, Remarks, Table
from barstore.store.base import s3

Source = Any
"""A path, a frame or a stream; a list of those; or a dict of frames by instrument."""


@dataclass(frozen=True)
class Sources:
    """The opened sources of one build."""

    tables: list[Table]
    databases: list[Path]  # DuckDB files, whose other tables --sql may read
    inputs: list[str]  # the paths and patterns that were given, made absolute


class Opener:
    """Opens files as tables, and shares detection work between files that look alike.

    Without `trust_suffix`, a name that ends in `.parquet` or `.lc1` does not decide the format.
    `content_class` supplies the bytes of text files that are not inside a zip file.
    `text_rows` is for side tables, whose rows may hold nothing but text.
    """

    def __init__(
        self,
        spec: FormatSpec,
        *,
        trust_suffix: bool = True,
        content_class: type[Content] = Content,
        text_rows: bool = False,
    ) -> None:
        self._spec, self._archives = spec, Archives()
        self._sniffer = Sniffer(spec, text_rows=text_rows)
        self._document_sniffer = Sniffer(replace(spec, separator=None), text_rows=text_rows)
        self._trust_suffix, self._content_class = trust_suffix, content_class
        self._schemas: dict[bytes, pa.Schema] = {}
        self._fetched: dict[File, Table] = {}
        self.databases: list[Path] = []

    def fetch_footers(self, files: list[File]) -> None:
        """Open the Parquet objects on S3 in parallel, because each takes a round trip or two."""
        wanted = [f for f in files if f.url and f.size and suffix_of(f.path.name) in PARQUET]
        pool = ThreadPoolExecutor(s3.REQUESTS_AT_ONCE)
        try:
            tables = pool.map(lambda file: ParquetTable(file, self._spec.int96), wanted)
            self._fetched = dict(zip(wanted, tables, strict=True))
        finally:
            pool.shutdown(cancel_futures=True)

    def tables(self, file: File) -> list[Table]:
        """Return the tables of a file: one, or one for each sheet or each member of a zip file.

        Equal schemas become one object, so that later steps examine each schema only once.
        """
        tables = [self._fetched[file]] if file in self._fetched else [*self._open_by_format(file)]
        for table in tables:
            key = table.schema.serialize().to_pybytes()
            table.schema = self._schemas.setdefault(key, table.schema)
        return tables

    def _open_by_format(self, file: File) -> Iterator[Table]:
        """Choose the reader of a file. Text has no signature, so it comes last."""
        path, suffix, head = file.name, suffix_of(file.path.name), find_files.head(file)
        if not head:
            kind = NotBarsError if suffix in MAYBE_NOTES else InputError
            raise kind(f"{path} is empty (0 bytes); fetch it again, or leave it out")
        if suffix in TDX and self._trust_suffix:
            yield TdxTable(file)
        elif head.startswith(b"PAR1"):
            yield ParquetTable(file, self._spec.int96)
        elif suffix in PARQUET and self._trust_suffix:
            raise InputError(f"{path} is not a Parquet file; correct its name, or leave it out")
        elif head.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
            yield ArrowTable(file, is_stream=not head.startswith(b"ARROW1"))
        elif head[8:] == b"DUCK":
            if file.url:
                raise InputError(f"{path} is a DuckDB file, which is read from a disk; download it")
            self.databases.append(file.path)
            yield DatabaseTable(file, self._spec.table)
        elif head.startswith(b"PK\x03\x04"):
            yield from self._open_zip(file)
        elif head.startswith(b"\xd0\xcf\x11\xe0"):
            yield from self._open_workbook(Content(file))
        else:
            compressions = (name for start, name in COMPRESSIONS.items() if head.startswith(start))
            content = self._content_class(file, next(compressions, None))
            if suffix in JSON and self._trust_suffix:
                yield self._open_document(content)
                return
            if JSON_START.match(head) or suffix in JSON:
                with suppress(InputError):  # it may be the title of a text file
                    yield self._open_document(content)
                    return
            yield self._open_text(content)

    def _open_text(self, content: Content) -> Table:
        return TextTable(content.file, content, self._sniffer, self._spec.encoding)

    def _open_document(
        self, source: Content, sheet: str | None = None, *, one_of_many: bool = False
    ) -> Table:
        file, decimal = source.file, self._spec.decimal or "."
        content = Document(file, source.compression, source.member, sheet, one_of_many, decimal)
        if not content.size:
            raise NotBarsError(f"{content.name} has no cells; leave it out")
        table = TextTable(file, content, self._document_sniffer, "utf-8")
        table.assumptions = tuple(note for note in table.assumptions if "by tabs" not in note)
        return table

    def _open_workbook(self, source: Content) -> list[Table]:
        """Open the sheet that --table names, or else those with prices, or else all with rows."""
        sheets, wanted = sheet_names(source), self._spec.table
        if wanted and wanted not in sheets:
            problem = f"has no sheet {wanted!r}; it has {listed(sheets)}"
            raise NotBarsError(f"{source.name} {problem}; choose one with --table")
        tables = {}
        for sheet in [wanted] if wanted else sheets:
            with suppress(NotBarsError):
                tables[sheet] = self._open_document(source, sheet, one_of_many=True)
        tables = {s: t for s, t in tables.items() if has_prices(t, self._spec)} or tables
        if not tables:
            raise NotBarsError(f"{source.name} has no sheet with a table; leave it out")
        chosen = [*tables.values()] if len(tables) > 1 else [self._open_document(source, *tables)]
        if len(tables) < len(sheets):
            chosen[0].assumptions += (f"only these sheets are read: {listed(tables)}",)
        return chosen

    def _open_zip(self, file: File) -> list[Table]:
        try:
            members = sorted(self._archives[file].namelist())
        except (OSError, zipfile.BadZipFile, ValueError, NotImplementedError) as error:
            raise file.read_error(error) from None
        if is_workbook(members):
            return self._open_workbook(Content(file))
        members = [member for member in members if not Path(member).name.startswith(".")]
        if binary := [member for member in members if member.lower().endswith(BINARY + COMPRESSED)]:
            raise NotBarsError(f"{file.name} holds {binary[0]}, which is not text; unpack it first")
        tables, last_error = [], NotBarsError(f"{file.name} holds no CSV file; leave it out")
        for suffixes in (TEXT, DOCUMENTS):  # the latter only if there is no table of text
            for member in (member for member in members if suffix_of(member) in suffixes):
                try:
                    tables += self._open_member(Content(file, None, (self._archives, member)))
                except NotBarsError as error:
                    if suffix_of(member) not in (".txt", *DOCUMENTS):  # those may be notes
                        raise
                    last_error = error
            if tables:
                break
        if not tables:
            raise last_error
        return tables

    def _open_member(self, content: Content) -> list[Table]:
        if (suffix := suffix_of(content.name)) in TEXT:
            return [self._open_text(content)]
        return [self._open_document(content)] if suffix in JSON else self._open_workbook(content)


def open_sources(
    source: Source,
    spec: FormatSpec,
    but: Collection[Path],
    notes: list[str],
    warnings: list[str],
    *,
    text_rows: bool = False,
) -> Sources:
    """Open every source as tables, empty ones included, and report the files that were skipped.

    Files in `but`, such as the labels, are ignored where they lie in a folder of bars.
    """
    paths, memory_tables = _paths_and_tables(source, spec.int96)
    skipped, opener = SkippedFiles(), Opener(spec, text_rows=text_rows)
    files = find_files.find_files(paths, skipped.others)
    warnings += check_table_logs(files)
    opener.fetch_footers(files)
    files = [file for file in files if not (file.found and but and file.path.resolve() in but)]

    def tables_of(file: File) -> list[Table]:
        try:
            return opener.tables(file)
        except InputError as error:
            query_names_tables = spec.sql and not spec.table and file.path in opener.databases
            if not (query_names_tables and isinstance(error, NotBarsError)):
                skipped.add(file, error)
            return []

    def holds_prices(file: File) -> bool:
        return any(has_prices(table, spec) for table in opener.tables(file))

    opened = {file: tables_of(file) for file in files if not file.aside}
    if aside := [file for file in files if file.aside]:
        others = [table for file in opened if not is_document(file) for table in opened[file]]
        if any(may_be_bars(table, spec) for table in others):
            warnings += skipped.set_aside(aside, holds_prices, others)
        else:
            opened |= {file: tables_of(file) for file in aside}
    file_tables = [table for file in files for table in opened.get(file, ())]
    tables = [*skipped.with_prices(file_tables, spec), *memory_tables]
    skipped.report(tables, notes, warnings)
    if not tables and not (spec.sql and opener.databases):
        no_bars = InputError("the sources hold no bars; check the path")
        raise skipped.errors[0][1] if skipped.errors else no_bars
    assumptions = Remarks()
    for table in tables:
        for assumption in table.assumptions:
            assumptions.add(assumption, table.short_name)
    notes += assumptions.sentences("file")
    return Sources(tables, opener.databases, [find_files.absolute(path) for path in paths])


def _paths_and_tables(source: Source, int96: str | None) -> tuple[list[Any], list[Table]]:
    """Return the paths in `source`, and a table for each of its frames and streams."""
    if isinstance(source, str | os.PathLike):
        return [source], []
    if isinstance(source, Mapping):
        if not source or not all(isinstance(key, str) for key in source):
            raise InputError("a dict of bars needs instruments as its keys, as text; use str(code)")
        tables = [_memory_table(bars, f"the bars of {key}", int96) for key, bars in source.items()]
        for key, table in zip(source, tables, strict=True):
            table.instrument = key
        return [], tables
    if only := table_of(source, f"the {type(source).__name__}", int96):
        return [], [only]
    if not isinstance(source, Iterable) or isinstance(source, bytes):
        raise _not_a_source(source)
    first = next(rest := iter(source), None)
    items, is_list = chain([first], rest), isinstance(source, list | tuple)
    if isinstance(first, pa.RecordBatch) or (is_frame(first) and not is_list):
        return [], [StreamTable(items, "the stream")]
    paths, tables = [], []
    for number, item in enumerate(items, start=1):
        if isinstance(item, str | os.PathLike):
            paths.append(item)
        else:
            tables.append(_memory_table(item, f"source {number}, a {type(item).__name__}", int96))
    return paths, tables


def _memory_table(value: Any, name: str, int96: str | None) -> Table:
    if (table := table_of(value, name, int96)) is None:
        raise _not_a_source(value)
    return table


def _not_a_source(value: Any) -> InputError:
    what = "nothing" if value is None else f"a {type(value).__name__}"
    return InputError(
        "a source is a file, a folder, a glob, a frame, an Arrow table, dataset or stream, or a "
        f"list of them, and this gives {what}; pass one of those"
    )
