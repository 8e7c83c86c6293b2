"""The types of the values in a store's manifest, and the check that a manifest has them.

A manifest may come from anyone, so it is checked before use. A key with a default may be absent,
because older releases did not write it. Unknown keys are ignored.
"""

import datetime as dt
import re
import reprlib
import sys
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

import msgspec
from msgspec import Meta, Struct

from barstore.formatting import counted
from barstore.store.format.index_layout import (
    MAX_FEATURES,
    MAX_LOOKBACK,
    IndexLayout,
)
from barstore.store.format.label_kinds import LABEL_KINDS, SPAN_PATTERN, Horizon, LabelKind

_T = TypeVar("_T")
_Positive = Annotated[int, Meta(ge=1, le=2**31 - 1)]
_NumberOrSpan = _Positive | Annotated[str, Meta(pattern=SPAN_PATTERN)]
_Counts = dict[str, int]
_LARGEST = sys.float_info.max


class _JoinSchema(Struct):
    path: str | None
    at: str | None
    prefix: str | None
    columns: Annotated[list[str], Meta(min_length=1)]


class StoredSettings(Struct, frozen=True, kw_only=True):
    """The build options that a store or a run records, with the types that they have in JSON.

    Each field is the flag of the same name in docs/reference.md. Days, times, time spans and
    paths are text.
    """

    features: Annotated[list[str], Meta(min_length=1, max_length=MAX_FEATURES)]
    derive: list[str] | None = None
    log1p: list[str]
    normalise: list[str] | None = None
    clip: list[str] | None = None
    lookback: Annotated[int, Meta(ge=1, le=MAX_LOOKBACK)]
    window_of: Literal["decisions"] | None = None
    min_lookback: int | None = None
    at: list[str] | None = None
    every: _NumberOrSpan | None = None
    where: str | None = None
    horizon: _NumberOrSpan | Annotated[list[_NumberOrSpan], Meta(min_length=1, max_length=16)]
    label: Annotated[str, Meta(pattern=rf"^({'|'.join(LABEL_KINDS)})\Z")] = "close"
    same_day: bool | None = None
    labels: str | None = None
    missing: Literal["ffill", "drop", "mean", "error"]
    max_gap: str | None = None

    start: str | None = None
    end: str | None = None
    instruments: list[str] | None = None
    duplicates: str = "error"

    time_column: str | None = None
    instrument_column: str | None = None
    instrument_pattern: str | None = None
    columns: list[str] | None = None
    rename: list[str] | None = None
    time_format: str | None = None
    int96: str | None = None
    encoding: str | None = None
    separator: str | None = None
    decimal: str | None = None
    na_values: list[str] | None = None
    table: str | None = None
    sql: str | None = None

    tz: str | None = None
    day_start: str | None = None
    night_dates: str | None = None
    calendar: str | None = None
    stamp: str | None = None
    bar_length: str | None = None
    resample: str | None = None
    sessions: list[str] | None = None
    adjust: str | None = None
    universe: str | None = None
    join: list[_JoinSchema] | None = None
    join_age: int | None = None

    valid_from: str | None = None
    test_from: str | None = None
    embargo: int
    stats_from: str | None = None

    @classmethod
    def from_json(cls, settings: Mapping[str, Any]) -> Self:
        """Return a manifest's `settings` with types. Raise ValueError if one is invalid."""
        return convert(settings, cls, "settings")

    @property
    def layout(self) -> IndexLayout:
        """The optional columns that these settings give the index."""
        return IndexLayout.for_windows(self.lookback, self.min_lookback, self.horizon)

    def format_version(self, *, has_tail: bool) -> int:
        """Return the oldest format version that can hold a store with these settings."""
        has_span = any(isinstance(value, str) for value in (self.every, *self.layout.horizons))
        if self.has_feature_rows or has_span or self.same_day or self.label == "next-bar":
            return 4
        return 3 if has_tail else self.layout.version_without_tail

    @property
    def merges_days(self) -> bool:
        """Whether the store was built with `--resample 1d`."""
        return self.resample == "86400s"

    @property
    def has_feature_rows(self) -> bool:
        """Whether the tail holds features beside the bars, and the store has features.npz."""
        return bool(self.derive or self.where or self.join or self.window_of or self.merges_days)

    @property
    def formulas(self) -> dict[str, str]:
        """The expression of each derived name."""
        parts = (item.partition("=") for item in self.derive or ())
        return {name.strip(): text.strip() for name, _, text in parts}

    @property
    def is_daily(self) -> bool:
        """Whether an instrument has at most one decision per trading day."""
        return not self.every and len(self.at or ()) < 2

    @property
    def label_kind(self) -> LabelKind:
        """The kind that `--label` chose. It is `close` when `--labels` supplies the labels."""
        return LABEL_KINDS[self.label]

    @property
    def horizon_in_bars(self) -> bool:
        """Whether horizons that are numbers count bars. Otherwise they count trading days."""
        return self.label_kind.in_bars(self.every) and not self.labels

    def describe_label(self, horizon: Horizon) -> str:
        """Return a phrase for the label at this horizon, such as "the return over 5 bars"."""
        unit = "bar" if self.horizon_in_bars else "trading day"
        span = counted(horizon, unit) if isinstance(horizon, int) else f"{horizon} of trading time"
        if self.labels:
            return f"a label of your own, with an exit after {span}"
        within = ", within one day" if self.same_day else ""
        return f"the return over {span}{self.label_kind.entry_text}{within}"


class FileEntry(Struct):
    """A file's size, and the checksum of each of its blocks."""

    bytes: Annotated[int, Meta(ge=0)]
    block_bytes: _Positive
    xxh3_64: list[str]


class _StatsSchema(Struct):
    mean: list[Annotated[float, Meta(ge=-_LARGEST, le=_LARGEST)]]
    std: list[Annotated[float, Meta(gt=0, le=_LARGEST)]]


class _QualitySchema(Struct):
    count: int
    example: str | None = None


class MarketTimeSchema(Struct):
    """The `market_time` of a store's report, which a run records too."""

    bar_length: Annotated[int, Meta(ge=0, le=2**53)]
    closed: bool
    inferred: list[Literal["stamp", "sessions"]]
    inferred_until: dt.datetime | None


class _UsualDaySchema(Struct):
    bars: int
    fewest_bars: int
    last_bar: Annotated[str, Meta(pattern=r"^[0-9]{2}:[0-9]{2}\Z")]
    instruments: int


class BarRecord(Struct):
    """The keys of a store's report that a run keeps, to compare later bars with them."""

    first_day: dt.date | None = None
    last_day: dt.date | None = None
    usual_day: _UsualDaySchema | None = None
    first_bars: dict[str, Annotated[int, Meta(ge=-(2**62), le=2**62)]] | None = None


class _ReachSchema(Struct):
    reach: str
    warm_up_days: int


class _ReportSchema(Struct):
    files: int
    time_column: str
    instrument_column: str
    instruments: int
    days: int
    first_day: str
    last_day: str
    source_rows: _Counts
    decisions: int
    left_out: _Counts
    labelled: int
    splits: _Counts
    missing_cells: _Counts
    clipped_cells: int
    notes: list[str]
    warnings: list[str]
    bar_seconds: float | None = None
    market_time: MarketTimeSchema | None = None
    usual_day: _UsualDaySchema | None = None
    calendar_version: str | None = None
    partial_last_day: str | None = None
    first_bars: _Counts | None = None
    padded: int | None = None
    derived: dict[str, _ReachSchema] | None = None
    quality: dict[str, _QualitySchema] | None = None
    inputs: list[str] | None = None
    fitted_until: str | None = None
    appended_to: list[str] | None = None


class _SourceSchema(Struct):
    path: str
    bytes: int | None = None
    modified_ns: int | None = None


class ManifestSchema(Struct):
    """The keys of a store's manifest. `check_file_entries` checks the values of `files`."""

    barstore_version: str
    fingerprint: str
    windows: Annotated[int, Meta(ge=1)]
    rows: int
    settings: StoredSettings
    stats: _StatsSchema
    report: _ReportSchema
    files: dict[str, Any]
    sources: list[_SourceSchema]


def check_file_entries(files: Mapping[str, Any]) -> list[FileEntry]:
    """Return the entries of a manifest's `files`. Raise ValueError if one is invalid."""
    entries = [convert(entry, FileEntry, f"files.{name}") for name, entry in files.items()]
    for name, entry in zip(files, entries, strict=True):
        if len(entry.xxh3_64) != -(-entry.bytes // entry.block_bytes):
            raise ValueError(f"does not have one checksum for each block of {name}")
    return entries


def convert(raw: Any, schema: type[_T], name: str = "") -> _T:
    """Return parsed JSON as a `schema`. `name` is the key that holds `raw` in the manifest.

    Raise ValueError if it does not fit. The message names the first wrong key and its value, and
    completes a sentence that starts with the name of the file.
    """
    try:
        return msgspec.convert(raw, schema)
    except msgspec.ValidationError as error:
        reason, _, path = str(error).partition(" - at `$")
    path = path.rstrip("`").partition("[...]")[0]  # msgspec does not name the keys of a dict
    if reason.startswith("Object missing"):
        key = f"{name}{path}.{reason.split('`')[1]}"
        raise ValueError(f"lacks the key `{key.lstrip('.')}`")
    for step in re.findall(r"\w+", path):
        raw = raw[int(step) if step.isdigit() else step]
    key = f"{name}{path}".lstrip(".")
    raise ValueError(f"has an invalid `{key}`: {reprlib.repr(raw)} ({reason})")
