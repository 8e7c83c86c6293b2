"""Find the instrument of a table that has no instrument column, mostly from its path."""

import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cached_property
from urllib.parse import unquote

from barstore.errors import InputError
from barstore.formatting import duration, listed
from barstore.pipeline.settings.format_options import FormatSpec
from barstore.pipeline.sources.find_files import COMPRESSED, SUFFIXES, TDX, suffix_of
from barstore.pipeline.sources.formats.parquet import ParquetTable
from barstore.pipeline.sources.parsing import column_names
from barstore.pipeline.sources.parsing.path_dates import (
    END,
    START,
    DateRemover,
    FirstDate,
    shape_of,
)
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
_DOWNLOAD = r"(?: \(\d+\)|(?<=\d)_[0-9a-f]{5})"  # what a browser or TradingView adds to a name
_GENERIC_ENDING = re.compile(
    r"(?i)[-_#. ](minutes?|bars|data|klines?|ohlcv|candles|part[-_]?\d+"
    r"|(minute|second)_(trade|quote))$"
)

Named = tuple[str, str]
"""An instrument, and a phrase that says where it was found."""


class InstrumentNamer:
    """Names the instrument of each table, and checks that its files have one bar length.

    Without `by_folder`, only a file's name can give the instrument, not its folder's name. That
    is for sources in which other files have an instrument column. `known` are the instruments of
    the store that the bars are for: where a name can be read in two ways, the store's is used.
    """

    def __init__(
        self, spec: FormatSpec, tables: Sequence[Table], known: Collection[str], *, by_folder: bool
    ) -> None:
        self._spec, self._single_table, self._by_folder = spec, len(tables) == 1, by_folder
        self._tables, self._known = tables, frozenset(known)
        self._whole_names: dict[Table, str] = {}  # with a date that may be an expiry
        self._bar_seconds: dict[str, tuple[int, Table]] = {}

    @cached_property
    def _dates(self) -> DateRemover:
        paths = filter(None, (table.instrument_path_parts for table in self._tables))
        return DateRemover(_stem(parts[-1]) for parts in paths)

    def names(self, clues: dict[Table, tuple[FirstDate, str | None]]) -> dict[Table, Named]:
        """Name these tables, given each one's first date and the instrument in its column names.

        A date that fits the first bar is still an expiry if a like name's does not: CL_Mar2024
        stays whole beside a CL_Apr2024 that starts in March.
        """
        found = {table: self._find(table, *clue) for table, clue in clues.items()}
        by_shape = defaultdict[str, list[str]](list)
        for name in {name for name, _ in found.values()} if self._whole_names else ():
            by_shape[shape_of(name)].append(name)
        for table, (name, origin) in found.items():
            if (whole := self._whole_names.get(table)) and name not in self._known:
                is_contract = any(name in other for other in by_shape[shape_of(whole)])
                found[table] = whole if is_contract or whole in self._known else name, origin
            self._check_bar_length(table, found[table][0])
        return found

    def _check_bar_length(self, table: Table, instrument: str) -> None:
        if seconds := _bar_seconds_in_path(table):
            known, other = self._bar_seconds.setdefault(instrument, (seconds, table))
            if known != seconds:
                raise InputError(
                    f"{other.name} holds bars of {duration(known)} and {table.name} bars of "
                    f"{duration(seconds)}, which mixes bar lengths for {instrument}; give the "
                    "files of one length"
                )

    def _find(self, table: Table, first_date: FirstDate, affix: str | None) -> Named:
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
        in_path = None
        if table.instrument_path_parts and not wanted and (self._known or not affix):
            in_path = self._in_path(table, first_date)
        if affix and not wanted and (affix in self._known or not self._is_known(in_path)):
            return affix, "the names of the columns"
        if in_path:
            return in_path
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

    def _is_known(self, found: Named | None) -> bool:
        return found is not None and found[0] in self._known

    def _in_path(self, table: Table, first_date: FirstDate) -> Named | None:
        path = "/".join(map(_stem, table.instrument_path_parts))
        short, whole = self._dates.without_dates(path, first_date)
        if whole != short and (found := self._in_parts(table, whole)):
            self._whole_names[table] = found[0]
        return self._in_parts(table, short)

    def _in_parts(self, table: Table, dateless: str) -> Named | None:
        """Use the path's last part that is more than a date, a bar length or a generic word."""
        stem, (*folders, last) = _stem(table.instrument_path_parts[-1]), dateless.split("/")
        if isinstance(table, ParquetTable) and last == stem and not _GENERIC_NAME.fullmatch(stem):
            return stem, "file names"  # unshortened, as in the stores of earlier releases
        if name := _instrument_in(last):
            return name, "file names"
        if self._by_folder and not (self._single_table and last == stem):
            for name in filter(None, map(_instrument_in, reversed(folders))):
                return name, "folder names"
        return None


def download_notes(names: Collection[str]) -> list[str]:
    """Return a note if two instruments may be two downloads of one, as A and A (1) may."""
    seen: dict[str, str] = {}
    for name in sorted(names):
        if (other := seen.setdefault(re.sub(f"{_DOWNLOAD}$", "", name), name)) != name:
            pattern = shlex.quote(rf"^(.+?){_DOWNLOAD}?\.\w+$")
            advice = f"if they are one, give --instrument-pattern {pattern}"
            return [f"{other!r} and {name!r} are read as two instruments; {advice}"]
    return []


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
