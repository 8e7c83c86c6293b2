"""The instrument of a table that has no such column, from its path."""

import re
from collections.abc import Callable, Sequence
from urllib.parse import unquote

from barstore.errors import InputError
from barstore.formatting import duration, listed
from barstore.pipeline.settings.format_options import FormatSpec
from barstore.pipeline.sources import find_files
from barstore.pipeline.sources.formats.parquet import ParquetTable
from barstore.pipeline.sources.parsing import column_names
from barstore.pipeline.sources.table import Table

UNNAMED = "unnamed"

_EDGE, _END = r"(?:^|(?<=[-_#./ ]))", r"(?=$|[-_#./ ])"
_YEAR, _MONTH, _DAY = r"(?:19|20)\d\d", r"(?:0[1-9]|1[0-2])", r"(?:0[1-9]|[12]\d|3[01])"
_DATE = re.compile(
    rf"(?<!\d){_YEAR}(?:{_MONTH}{_DAY}(?:[T_]?\d{{4}}(?:\d\d)?(?!\d))?|[-_./]{_MONTH}(?:[-_./]{_DAY})?"
    rf"|-?Q[1-4])(?!\d)|(?<!\d)\d\d([-.])\d\d\1{_YEAR}(?!\d)"
)
_PERIOD = re.compile(rf"{_EDGE}({_YEAR}){_MONTH}?{_END}")  # or else a code, such as 200012
_LENGTH = re.compile(
    rf"{_EDGE}(?:(\d{{1,3}})[-_ ]?((?i:min(?:ute)?s?|hours?|h)|m|分钟线?)"
    rf"|(?<=[-_#. ])([MH])(1|2|3|4|5|10|15|30)){_END}"
)
_FILLER = re.compile(
    r"(?i)(part|data|chunk|bars?|file|batch|shard|export|output|ohlcv?|klines?|candles|minutes?"
    r"|quotes|prices|history|csv|parquet|raw|spot|daily|monthly)([-_. ]?\d.*)?|\w+=.*|\d+_\d+|\.*"
)
_PREFIX = re.compile(r"^(?:HISTDATA_COM|DAT)_(?:ASCII|MT|NT|XLSX)_")
_SUFFIX = re.compile(r"(?i)[-_#. ](minutes?|bars|data|klines?|ohlcv|candles|part[-_]?\d+)$")

FirstYear = Callable[[], int]


class InstrumentNamer:
    def __init__(self, spec: FormatSpec, tables: Sequence[Table], *, by_folder: bool) -> None:
        """Without `by_folder`, a file's own name must say: other files have a column for it."""
        self._spec, self._alone, self._by_folder = spec, len(tables) == 1, by_folder
        stems = (_stem(table.naming[-1]) for table in tables if table.naming)
        self._codes = any(
            stem.isdigit() and len(stem) in (4, 6) and not _PERIOD.match(stem) for stem in stems
        )
        self._lengths: dict[str, tuple[int, Table]] = {}

    def name(self, table: Table, first_year: FirstYear) -> tuple[str, str]:
        """The instrument, and where it was found."""
        instrument, origin = self._find(table, first_year)
        if seconds := _declared_seconds(table):
            known, other = self._lengths.setdefault(instrument, (seconds, table))
            if known != seconds:
                raise InputError(
                    f"{other.name} holds bars of {duration(known)} and {table.name} bars of "
                    f"{duration(seconds)}, which mixes bar lengths for {instrument}; give the "
                    "files of one length"
                )
        return instrument, origin

    def _find(self, table: Table, first_year: FirstYear) -> tuple[str, str]:
        wanted, pattern = self._spec.instrument_column, self._spec.instrument_pattern
        if pattern and table.file:
            return _by_pattern(table, pattern), "--instrument-pattern"
        if table.instrument is not None:
            return table.instrument, "the Ticker line" if table.file else "the dict's keys"
        keys = [column_names.folded(wanted)] if wanted else column_names.INSTRUMENT_NAMES
        for folder in reversed(
            (table.file.path.parent.parts if table.file else ()) + table.naming[:-1]
        ):
            key, _, value = folder.partition("=")
            if column_names.folded(key) in keys and value:
                if value == "__HIVE_DEFAULT_PARTITION__":
                    raise InputError(f"{table.name} holds rows with no instrument; leave it out")
                return unquote(value), f"{key}= folders"
        if not wanted and table.naming and (found := self._in_path(table, first_year)):
            return found
        if not wanted and self._alone:
            return _stem(table.naming[-1]) if table.naming else UNNAMED, "nowhere: all are one"
        what = f"column {wanted!r}" if wanted else "instrument column"
        advice = "or its place in the path with --instrument-pattern"
        raise InputError(
            f"{table.name} has no {what} (it has {listed(table.schema.names)}); name one with "
            f"--instrument-column, {advice if table.file else 'or give a dict by instrument'}"
        )

    def _in_path(self, table: Table, first_year: FirstYear) -> tuple[str, str] | None:
        """The last part that says more than a date, a bar length or a word such as `data`."""

        def without_period(found: re.Match[str]) -> str:
            is_code = self._codes and found[0] == stem
            return "" if not is_code and abs(int(found[1]) - first_year()) <= 1 else found[0]

        *folders, stem = (_stem(part) for part in table.naming)
        whole = "/".join([*folders, stem])
        undated = _PERIOD.sub(without_period, _DATE.sub(lambda own: "/" * own[0].count("/"), whole))
        *folders, last = undated.split("/")
        if isinstance(table, ParquetTable) and last == stem and not _FILLER.fullmatch(stem):
            return stem, "file names"  # whole, as stores built by earlier releases have it
        if name := _bare(last):
            return name, "file names"
        if self._by_folder and not (self._alone and last == stem):
            return next(
                ((name, "folder names") for name in map(_bare, folders[::-1]) if name), None
            )
        return None


def _stem(name: str) -> str:
    while (
        suffix := "." + name.rpartition(".")[2].lower()
    ) in find_files.SUFFIXES + find_files.PACKED:
        if len(name) <= len(suffix):
            break
        name = name[: -len(suffix)]
    return name


def _bare(part: str) -> str:
    name = re.sub(r"([-_#. ])[-_#. ]+", r"\1", _LENGTH.sub("", _PREFIX.sub("", part)))
    name = _SUFFIX.sub("", name.strip("-_#. "))
    return "" if _FILLER.fullmatch(name) else name


def _by_pattern(table: Table, pattern: str) -> str:
    """Tried on the file's name, and then on ever more of the folders above it."""
    parts = table.name.replace("\\", "/").split("/")
    for depth in range(1, len(parts) + 1):
        if (found := re.search(pattern, "/".join(parts[-depth:]))) and found[1]:
            return found[1]
    raise InputError(
        f"--instrument-pattern {pattern!r} finds nothing in {table.name}; correct the pattern, "
        "or leave the file out"
    )


def _declared_seconds(table: Table) -> int | None:
    if table.naming and (suffix := find_files.suffix_of(table.naming[-1])) in find_files.TDX:
        return 60 * int(suffix[-1])
    if found := _LENGTH.search("/".join(table.naming[::-1]).replace("=", "_")):
        unit = (found[2] or found[3]).lower()
        return int(found[1] or found[4]) * (3_600 if unit.startswith("h") else 60)
    return None
