"""Find the instrument of a table that has no instrument column, mostly from its path."""

import re
from collections.abc import Sequence
from functools import cached_property
from urllib.parse import unquote

from barstore.errors import InputError
from barstore.formatting import duration, listed
from barstore.pipeline.settings.format_options import FormatSpec
from barstore.pipeline.sources.find_files import COMPRESSED, SUFFIXES, TDX, suffix_of
from barstore.pipeline.sources.formats.parquet import ParquetTable
from barstore.pipeline.sources.parsing import column_names
from barstore.pipeline.sources.parsing.path_dates import END, START, DateRemover, FirstDate
from barstore.pipeline.sources.table import Table

_BAR_LENGTH = re.compile(
    rf"{START}(?:(\d{{1,3}})[-_ ]?((?i:min(?:ute)?s?|hours?|h)|m|分钟线?)"
    rf"|(?<=[-_#. ])([MH])(1|2|3|4|5|10|15|30)){END}"
)
_GENERIC_NAME = re.compile(
    r"(?i)(part|data|chunk|bars?|file|batch|shard|export|output|ohlcv?|klines?|candles|minutes?"
    r"|quotes|prices|history|csv|parquet|raw|spot|daily|monthly|sheet|工作表)"
    r"([-_. ]?\d.*)?|\w+=.*|\d+_\d+|\.*"
)
_VENDOR_PREFIX = re.compile(r"^(?:HISTDATA_COM|DAT)_(?:ASCII|MT|NT|XLSX)_")
_GENERIC_ENDING = re.compile(
    r"(?i)[-_#. ](minutes?|bars|data|klines?|ohlcv|candles|part[-_]?\d+"
    r"|(minute|second)_(trade|quote))$"
)


class InstrumentNamer:
    """Names the instrument of each table, and checks that its files have one bar length.

    Without `by_folder`, only a file's name can give the instrument, not its folder's name. That
    is for sources in which other files have an instrument column.
    """

    def __init__(self, spec: FormatSpec, tables: Sequence[Table], *, by_folder: bool) -> None:
        self._spec, self._single_table, self._by_folder = spec, len(tables) == 1, by_folder
        self._tables = tables
        self._bar_seconds: dict[str, tuple[int, Table]] = {}

    @cached_property
    def _dates(self) -> DateRemover:
        paths = filter(None, (table.instrument_path_parts for table in self._tables))
        return DateRemover(_stem(parts[-1]) for parts in paths)

    def name(self, table: Table, first_date: FirstDate, affix: str | None) -> tuple[str, str]:
        """Return the instrument, and a phrase that says where it was found.

        `affix` is the instrument that the names of the columns give, if any.
        """
        instrument, origin = self._find(table, first_date, affix)
        if seconds := _bar_seconds_in_path(table):
            known, other = self._bar_seconds.setdefault(instrument, (seconds, table))
            if known != seconds:
                raise InputError(
                    f"{other.name} holds bars of {duration(known)} and {table.name} bars of "
                    f"{duration(seconds)}, which mixes bar lengths for {instrument}; give the "
                    "files of one length"
                )
        return instrument, origin

    def _find(self, table: Table, first_date: FirstDate, affix: str | None) -> tuple[str, str]:
        wanted, pattern = self._spec.instrument_column, self._spec.instrument_pattern
        if pattern and table.file:
            return _by_pattern(table, pattern), "--instrument-pattern"
        if table.instrument is not None:
            return table.instrument, "the Ticker line" if table.file else "the dict's keys"
        keys = [column_names.folded(wanted)] if wanted else column_names.INSTRUMENT_NAMES
        folders = (
            table.file.path.parent.parts if table.file else ()
        ) + table.instrument_path_parts[:-1]
        for key, _, value in (folder.partition("=") for folder in reversed(folders)):
            if column_names.folded(key) in keys and value:
                if value == "__HIVE_DEFAULT_PARTITION__":
                    raise InputError(f"{table.name} holds rows with no instrument; leave it out")
                return unquote(value), f"{key}= folders"
        if affix and not wanted:
            return affix, "the names of the columns"
        if (
            not wanted
            and table.instrument_path_parts
            and (found := self._in_path(table, first_date))
        ):
            return found
        if not wanted and self._single_table:
            name = (
                _stem(table.instrument_path_parts[-1]) if table.instrument_path_parts else "unnamed"
            )
            return name, "nowhere: all rows are one instrument"
        what = f"column {wanted!r}" if wanted else "instrument column"
        advice = "or its place in the path with --instrument-pattern"
        raise InputError(
            f"{table.name} has no {what} (it has {listed(table.schema.names)}); name one with "
            f"--instrument-column, {advice if table.file else 'or give a dict by instrument'}"
        )

    def _in_path(self, table: Table, first_date: FirstDate) -> tuple[str, str] | None:
        """Use the path's last part that is more than a date, a bar length or a generic word."""
        *folders, stem = map(_stem, table.instrument_path_parts)
        *folders, last = self._dates.without_dates("/".join([*folders, stem]), first_date).split(
            "/"
        )
        if isinstance(table, ParquetTable) and last == stem and not _GENERIC_NAME.fullmatch(stem):
            return stem, "file names"  # unshortened, as in the stores of earlier releases
        if name := _instrument_in(last):
            return name, "file names"
        if self._by_folder and not (self._single_table and last == stem):
            for name in filter(None, map(_instrument_in, reversed(folders))):
                return name, "folder names"
        return None


def _stem(name: str) -> str:
    """Remove the suffixes of formats and compressions, but keep others, as in `000001.SZ`."""
    stem, _, suffix = name.rpartition(".")
    return _stem(stem) if stem and f".{suffix.lower()}" in SUFFIXES + COMPRESSED else name


def _instrument_in(part: str) -> str:
    """Return a part of a path without bar lengths and generic words. It may be empty."""
    name = _BAR_LENGTH.sub("", _VENDOR_PREFIX.sub("", part))
    name = _GENERIC_ENDING.sub("", re.sub(r"([-_#. ])[-_#. ]+", r"\1", name).strip("-_#. "))
    return "" if _GENERIC_NAME.fullmatch(name) else name


def _by_pattern(table: Table, pattern: str) -> str:
    """Try the pattern on the file's name, and then with one more parent folder at a time."""
    parts = table.name.replace("\\", "/").split("/")
    for depth in range(1, len(parts) + 1):
        if (found := re.search(pattern, "/".join(parts[-depth:]))) and found[1]:
            return found[1]
    raise InputError(
        f"--instrument-pattern {pattern!r} finds nothing in {table.name}; correct the pattern, "
        "or leave the file out"
    )


def _bar_seconds_in_path(table: Table) -> int | None:
    """Return the bar length that the path states, such as 300 for `5min` or `.lc5`."""
    if (
        table.instrument_path_parts
        and (suffix := suffix_of(table.instrument_path_parts[-1])) in TDX
    ):
        return 60 * int(suffix[-1])
    if found := _BAR_LENGTH.search("/".join(table.instrument_path_parts[::-1]).replace("=", "_")):
        unit = (found[2] or found[3]).lower()
        return int(found[1] or found[4]) * (3_600 if unit.startswith("h") else 60)
    return None
