"""Decide which of the files that were found in a folder hold no bars, and report them."""

import shlex
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

import pyarrow as pa

from barstore.errors import InputError
from barstore.formatting import counted
from barstore.pipeline.settings.format_options import FormatSpec
from barstore.pipeline.sources.find_files import DOCUMENTS, is_document, suffix_of
from barstore.pipeline.sources.formats.parquet import ParquetTable
from barstore.pipeline.sources.parsing.column_names import SPELLINGS, affixes, folded_without_unit
from barstore.pipeline.sources.table import File, NotBarsError, Table, without_advice

MAYBE_NOTES = (".txt", ".dat")
"""The suffixes of files that are as likely to hold notes as bars."""
_PROBED_FILES, _PROBED_BYTES = 8, 1 << 20  # parsing more would slow a build that does not use them


@dataclass
class SkippedFiles:
    """The files that are not read because of their names, and those with an error that says why."""

    others: list[Path] = field(default_factory=list)
    errors: list[tuple[Path, InputError]] = field(default_factory=list)

    def set_aside(
        self, files: list[File], holds_prices: Callable[[File], bool], bars: list[Table]
    ) -> list[str]:
        """Skip workbooks and JSON files that lie among the `bars` of other formats.

        They are usually notes, results or copies. Return a warning if one may hold other bars.
        """
        self.others += [file.path for file in files]
        stems = {_without_suffix(table.file) for table in bars if table.file}
        files = [file for file in files if _without_suffix(file) not in stems]
        for file in sorted(files, key=lambda file: -file.size)[:_PROBED_FILES]:
            with suppress(InputError):
                if file.size > _PROBED_BYTES or holds_prices(file):
                    folder = file.name.removesuffix(file.path.name)
                    pattern = shlex.quote(f"{folder}*{file.path.suffix}")
                    return [
                        f"{file.name} was skipped, because the other bars are not in workbooks or "
                        f"JSON; if it holds bars, add {pattern} as a source"
                    ]
        return []

    def add(self, file: File, error: InputError) -> None:
        """Skip a file that could not be opened, or raise its error if it must hold bars."""
        if not (file.found and (isinstance(error, NotBarsError) or is_document(file))):
            raise error
        self.errors.append((file.path, error))

    def with_prices(self, tables: list[Table], spec: FormatSpec) -> list[Table]:
        """Drop the tables without prices or volumes, such as a list of instruments among the bars.

        Parquet files and files that the user named are always kept. If no table has a known name
        for a price or volume, so is everything but workbooks and JSON beside files of other kinds.
        """
        examples = {id(table.schema): table for table in tables}
        priced = {key for key, table in examples.items() if has_prices(table, spec)}
        if not priced and all(is_document(table.file) for table in tables):
            return tables

        def is_kept(table: Table) -> bool:
            if id(table.schema) in priced or isinstance(table, ParquetTable):
                return True
            is_named = table.file is not None and not table.file.found
            has_numbers = _has_bare_numbers(table)
            return is_named or ((has_numbers or not priced) and not is_document(table.file))

        kept = []
        for table in tables:
            if is_kept(table):
                kept.append(table)
            else:
                error = NotBarsError(f"{table.name} has no prices or volumes; leave it out")
                self.errors.append((Path(table.name), error))
        return kept

    def report(self, tables: list[Table], notes: list[str], warnings: list[str]) -> None:
        """Warn of skipped files that may hold bars, and note the others. `tables` are those read.

        Workbooks and JSON are taken for notes, unless some of the bars are in such files. Then a
        damaged one is an error.
        """
        has_documents = bool(self.errors) and any(is_document(table.file) for table in tables)
        others, problems = list(self.others), []
        for path, error in self.errors:
            if not isinstance(error, NotBarsError) and (has_documents or not tables):
                raise error
            is_note = suffix_of(path.name) in MAYBE_NOTES + DOCUMENTS * (not has_documents)
            if is_note and isinstance(error, NotBarsError):
                others.append(path)
            else:
                problems.append(without_advice(error))
        if others:
            notes.append(f"files of other kinds were skipped, such as {min(others)}")
        if problems:
            warnings.append(f"skipped {counted(len(problems), 'file')} without bars: {problems[0]}")


def may_be_bars(table: Table, spec: FormatSpec) -> bool:
    """Return whether a table is Parquet, has prices, or has numbers and no header."""
    return isinstance(table, ParquetTable) or _has_bare_numbers(table) or has_prices(table, spec)


def _has_bare_numbers(table: Table) -> bool:
    return table.headerless and table.schema.types.count(pa.float64()) > 1


def has_prices(table: Table, spec: FormatSpec) -> bool:
    """Return whether a table has a known name for a price or a volume, or one for --rename."""
    names = set(chain(*SPELLINGS.values()))
    names |= {folded_without_unit(pair.rpartition("=")[0]) for pair in spec.rename or ()}
    found = set(map(folded_without_unit, table.schema.names))
    return bool(names & found or affixes(table.schema.names)) or {*"ohlc"} <= found


def _without_suffix(file: File) -> str:
    return file.name.lower().rpartition(suffix_of(file.path.name))[0]
