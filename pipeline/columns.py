"""Which column of each file is the time, the instrument and each feature."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from urllib.parse import unquote

import pyarrow as pa

from barstore.errors import InputError, SettingsError
from barstore.pipeline.clock import Clock
from barstore.pipeline.settings import ReadSpec, WindowSpec
from barstore.pipeline.sources import SourceFile
from barstore.pipeline.timestamps import TimeFormat, choose_clock, is_text, time_format
from barstore.store.keyed import INSTRUMENT_NAMES, TIME_NAMES
from barstore.wording import listed

SPELLINGS = {
    "open": ("open", "open_price", "开盘", "开盘价"),
    "high": ("high", "high_price", "最高", "最高价"),
    "low": ("low", "low_price", "最低", "最低价"),
    "close": ("close", "close_price", "收盘", "收盘价"),
    "volume": ("volume", "vol", "成交量"),
    "amount": ("amount", "money", "turnover", "成交额"),
}
_SIZE_WORDS = {"volume", "amount", "count", "trades", "transactions", "size", "qty", "quantity"}
_RATIO_WORDS = {"ratio", "rate", "pct", "percent", "log", "imbalance", "change", "return"}
_PANDAS_INDEX = re.compile(r"__index_level_\d+__|Unnamed: \d+|index|")
_NOT_AN_INSTRUMENT = re.compile(
    r"(.*\D)?(19|20)\d\d([-_.]\d\d([-_.]\d\d)?|[01]\d[0-3]\d)(\D.*)?"
    r"|(part|data|chunk|bars)([-_.]?\d.*)?",
)


class MissingFeatureError(InputError):
    @property
    def problem(self) -> str:
        """The message without its advice, which is for a build."""
        return str(self).rpartition("; ")[0]


@dataclass(frozen=True)
class Layout:
    """Where a file keeps what is read, by position: DuckDB folds the case of names."""

    names: tuple[str, ...]  # of all its columns
    time: int
    time_format: TimeFormat
    instrument: int | None  # None when the path names the instrument
    values: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class MappedFile:
    file: SourceFile
    layout: Layout
    instrument: str | None  # from the path


@dataclass(frozen=True)
class Columns:
    """How all files are read."""

    files: list[MappedFile]
    clock: Clock
    features: tuple[str, ...]
    log1p: tuple[str, ...]
    values: tuple[
        str, ...
    ]  # the features, then close and the label's columns if they are not among them
    time: str  # as the first file names it
    instrument: str

    @property
    def total_rows(self) -> int:
        return sum(own.file.rows for own in self.files)

    @property
    def close(self) -> int | None:
        return self.values.index("close") if "close" in self.values else None


def map_columns(
    files: Sequence[SourceFile], read: ReadSpec, window: WindowSpec, notes: list[str]
) -> Columns:
    by_schema: dict[int, _Table] = {}
    for file in files:
        if id(file.schema) not in by_schema:
            by_schema[id(file.schema)] = _Table(file, read)
    tables = list(by_schema.values())
    first = tables[0]
    forms = [time_format(file, by_schema[id(file.schema)].time, read.tz) for file in files]
    if window.features is None:
        features = _default_features(tables, notes)
    else:
        features = tuple(first.standard_name(name) for name in window.features)
        if repeated := {name for name in features if features.count(name) > 1}:
            raise SettingsError(f"--features names {listed(repeated)} twice; name each once")
    has_close = any("close" in table.positions for table in tables)
    for table, name in product(tables, window.label_columns):
        if name not in table.positions:
            raise table.lacks(f"column {name!r}", f"--label {window.label} needs it")
    values = tuple(dict.fromkeys([*features, *["close"] * has_close, *window.label_columns]))
    notes += [
        f"column {first.names[position]!r} is read as {name}"
        for name, position in first.positions.items()
        if name in values and name != first.names[position].lower() and name in SPELLINGS
    ]

    @cache
    def layout(table: _Table, form: TimeFormat) -> Layout:
        positions = tuple(table.value_position(name) for name in values)
        return Layout(table.names, table.time, form, table.instrument, positions)

    mapped = []
    for file, form in zip(files, forms, strict=True):
        table = by_schema[id(file.schema)]
        named = _instrument_in_path(file, read)[0] if table.instrument is None else None
        mapped.append(MappedFile(file, layout(table, form), named))
    if first.instrument is None:
        instrument = _instrument_in_path(files[0], read)[1]
    else:
        instrument = first.names[first.instrument]
    clock = choose_clock(dict(zip(forms, files, strict=True)), read.tz, notes)
    log1p = _choose_log1p(window.log1p, features, first)
    return Columns(mapped, clock, features, log1p, values, first.names[first.time], instrument)


class _Table:
    """One schema, with a file that has it to name in errors."""

    def __init__(self, file: SourceFile, read: ReadSpec) -> None:
        self.path = file.path
        self.names = tuple(file.schema.names)
        self.types: list[pa.DataType] = file.schema.types
        self._folded = [name.strip().lower().replace(" ", "_") for name in self.names]
        self.time = self._find_time(read.time_column)
        self.instrument = self._find_instrument(read.instrument_column)
        self.positions = self._name_values()

    def _named(self, name: str) -> list[int]:
        exact = [position for position, own in enumerate(self.names) if own == name]
        folded = name.strip().lower().replace(" ", "_")
        return exact or [position for position, own in enumerate(self._folded) if own == folded]

    def lacks(self, what: str, advice: str) -> InputError:
        return InputError(f"{self.path} has no {what} (it has {listed(self.names)}); {advice}")

    def _find_time(self, wanted: str | None) -> int:
        advice = "name the timestamps with --time-column"
        stamps = [n for n, kind in enumerate(self.types) if pa.types.is_timestamp(kind)]
        if wanted:
            found = self._named(wanted)
        else:
            found = [n for n, name in enumerate(self._folded) if name in TIME_NAMES]
            found = found or [n for n in stamps if _PANDAS_INDEX.fullmatch(self.names[n])]
            # Beside another time column, `date` may be just the day, whatever its type.
            found = [n for n in found if n in stamps and self._folded[n] != "date"] or found
        if not found:
            raise self.lacks(f"column {wanted!r}" if wanted else "time column", advice)
        if len(found) > 1:
            both = " and ".join(repr(self.names[n]) for n in found)
            raise InputError(f"{self.path}: {both} could each be the bar's time; {advice}")
        return found[0]

    def _find_instrument(self, wanted: str | None) -> int | None:
        found = [
            n for name in ([wanted] if wanted else INSTRUMENT_NAMES) for n in self._named(name)
        ]
        if not found:
            return None
        kind = self.types[found[0]]
        if not is_text(kind) and not pa.types.is_integer(kind):
            raise InputError(
                f"{self.path}: column {self.names[found[0]]!r} has type {kind}, but instruments "
                "are text; convert it, or name another with --instrument-column"
            )
        return found[0]

    def _name_values(self) -> dict[str, int]:
        """The other columns, by the name that each has as a feature."""
        names = {
            n: name for n, name in enumerate(self.names) if n not in (self.time, self.instrument)
        }
        for standard, spellings in SPELLINGS.items():
            found = [n for spelling in spellings for n in self._named(spelling) if n in names]
            if found:
                names[found[0]] = standard
        positions = {name: n for n, name in names.items()}
        if repeated := [name for n, name in names.items() if positions[name] != n]:
            raise InputError(f"{self.path} has two columns named {repeated[0]!r}; rename one")
        return positions

    def standard_name(self, name: str) -> str:
        if name in self.positions:
            return name
        found = self._named(name)
        return next((own for own, n in self.positions.items() if [n] == found), name)

    def value_position(self, name: str) -> int:
        if name not in self.positions:
            advice = "add it" if name == "close" else "choose among those with --features"
            error = self.lacks(f"value column {name!r}", f"{advice}, or leave the file out")
            raise MissingFeatureError(str(error))
        kind = self.types[self.positions[name]]
        if not (_is_number(kind) or pa.types.is_boolean(kind) or pa.types.is_null(kind)):
            advice = "" if name == "close" else ", or leave it out of --features"
            raise InputError(
                f"{self.path}: column {self.names[self.positions[name]]!r} has type {kind}, "
                f"which is not numeric; convert it{advice}"
            )
        return self.positions[name]


def _is_number(kind: pa.DataType) -> bool:
    return any(
        test(kind) for test in (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
    )


def _default_features(tables: Sequence[_Table], notes: list[str]) -> tuple[str, ...]:
    """Numeric anywhere, or a price or size: a file in which such a column is text is an error."""
    chosen: dict[str, bool] = {}
    for table in tables:
        for name, position in table.positions.items():
            kind = table.types[position]
            is_key = name.lower() in TIME_NAMES + INSTRUMENT_NAMES or _PANDAS_INDEX.fullmatch(name)
            wanted = _is_number(kind) or (name in SPELLINGS and not pa.types.is_null(kind))
            chosen[name] = chosen.get(name, False) or (wanted and not is_key)
    if not any(chosen.values()):
        raise InputError(
            f"{tables[0].path} has no numeric column to make windows from "
            f"(it has {listed(tables[0].names)}); convert the prices to numbers"
        )
    if others := [name for name, wanted in chosen.items() if not wanted]:
        notes.append(f"columns that are not numeric values were left out: {listed(others)}")
    return tuple(name for name, wanted in chosen.items() if wanted)


def _choose_log1p(
    wanted: Sequence[str] | None, features: Sequence[str], table: _Table
) -> tuple[str, ...]:
    if wanted is None:
        return tuple(name for name in features if _is_size(name))
    names = [table.standard_name(name) for name in wanted]
    if unknown := [name for name in names if name not in features]:
        raise SettingsError(
            f"--log1p names {listed(unknown)}, but the features are {listed(features)}; "
            "choose among those"
        )
    return tuple(name for name in features if name in names)


def _is_size(name: str) -> bool:
    words = {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}
    return bool(words & _SIZE_WORDS or {"open", "interest"} <= words) and not words & _RATIO_WORDS


def _instrument_in_path(file: SourceFile, read: ReadSpec) -> tuple[str, str]:
    """The instrument of a file without such a column, and where it was found."""
    wanted = read.instrument_column
    for folder in reversed(file.path.parent.parts):
        key, _, value = folder.partition("=")
        if key.lower() in ([wanted.lower()] if wanted else INSTRUMENT_NAMES) and value:
            if value == "__HIVE_DEFAULT_PARTITION__":
                raise InputError(f"{file.path} holds rows with no instrument; leave it out")
            return unquote(value), f"{key}= folders"
    if wanted or _NOT_AN_INSTRUMENT.fullmatch(file.path.stem):
        what = f"column {wanted!r}" if wanted else "instrument column"
        raise InputError(
            f"{file.path} has no {what} (it has {listed(file.schema.names)}); name one with "
            "--instrument-column, or put the file in a folder such as symbol=AAPL"
        )
    return file.path.stem, "file names"
