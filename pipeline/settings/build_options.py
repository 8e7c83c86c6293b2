"""The settings of a build."""

import datetime as dt
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from barstore.errors import SettingsError
from barstore.options import (
    Role,
    Settings,
    StrPath,
    byte_count,
    check_days,
    day,
    gather,
    integer,
    names,
    number,
    one_of,
    option,
    path,
    text,
    time_span,
)
from barstore.pipeline.settings import parsers
from barstore.pipeline.settings.format_options import FormatSpec
from barstore.store.format.index_layout import MAX_FEATURES, MAX_LOOKBACK, IndexLayout, by_feature

_LABEL_COLUMNS = {"close": (), "next-open": ("open",), "vwap": ("amount", "volume")}
_duplicates = one_of("error", "first", "last")


@dataclass(frozen=True, kw_only=True)
class WindowSpec(Settings):
    features: tuple[str, ...] | None = option(
        None,
        names,
        "A,B",
        "Columns in a window, in order. Default: every numeric column.",
        role="feature",
    )
    log1p: tuple[str, ...] | None = option(
        None,
        parsers.names_or_none,
        "A,B|none",
        "Features to compress with a signed log1p. Default: volumes, amounts and counts.",
        role="feature",
    )
    normalise: tuple[str, ...] | None = option(
        None,
        parsers.by_feature(parsers.normaliser),
        "METHOD,A=METHOD",
        "zscore, robust, minmax or none; for all features, or for those named. Default: zscore.",
        role="feature",
    )
    clip: tuple[str, ...] | None = option(
        None,
        parsers.by_feature(number(1e-6, 1e38)),
        "LIMIT,A=LIMIT",
        "Keep normalised values within plus and minus this; for all features, or those named.",
        role="feature",
    )
    lookback: int = option(
        64,
        integer(1, MAX_LOOKBACK),
        "BARS",
        "Bars in a window, the decision bar included.",
        role="window",
    )
    min_lookback: int | None = option(
        None,
        integer(1, MAX_LOOKBACK),
        "BARS",
        "Keep an instrument's first windows from this many bars on, padded with zeros on the left.",
        role="window",
    )
    at: tuple[dt.time, ...] | None = option(
        None,
        parsers.times_of_day,
        "TIMES",
        "Decide at the last bar at or before these times, such as 10:30,14:50. "
        "Default: each day's last bar.",
        role="window",
    )
    every: int | None = option(
        None, integer(1), "N", "Decide at every Nth bar instead.", role="window"
    )
    horizon: int | tuple[int, ...] = option(
        1,
        parsers.horizons,
        "N,M",
        "Trading days from a label's entry to its exit; bars for the close label with --every.",
        role="label",
    )
    label: str = option(
        "close",
        one_of(*_LABEL_COLUMNS),
        "PRICE",
        "The return between closes; or from the next day on, between opens (next-open) or "
        "volume-weighted prices (vwap).",
        role="label",
    )
    labels: Path | None = option(
        None,
        parsers.file,
        "FILE",
        "Your own labels instead: Parquet or CSV of date, instrument, value.",
        role="label",
    )
    missing: str = option(
        "ffill",
        one_of("ffill", "drop", "mean", "error"),
        "POLICY",
        "For a null, NaN or infinite cell: ffill (previous value), drop (its windows), "
        "mean or error.",
        role="window",
    )
    max_gap: dt.timedelta | None = option(
        None,
        time_span,
        "SPAN",
        "Leave out windows with a longer pause between bars, such as 5d.",
        role="window",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.features or ()) > MAX_FEATURES:
            raise SettingsError(
                f"{len(self.features or ()):,} features are more than the limit of "
                f"{MAX_FEATURES:,}; choose fewer with --features"
            )
        if self.at and self.every:
            raise SettingsError("--at and --every both choose the decision bars; give only one")
        if self.fewest_bars > self.lookback:
            raise SettingsError(
                f"--min-lookback {self.min_lookback} is above --lookback {self.lookback}; lower it"
            )
        if self.labels and (self.label != "close" or len(self.horizons) > 1):
            raise SettingsError(
                "--labels gives one label a window; drop --label, and give one --horizon"
            )

    @property
    def normalisers(self) -> dict[str, str]:
        return by_feature(self.features or (), self.normalise, "zscore")

    @property
    def limits(self) -> list[float]:
        return [float(own) for own in by_feature(self.features or (), self.clip, "inf").values()]

    @property
    def horizons(self) -> tuple[int, ...]:
        return self.layout.horizons

    @property
    def label_columns(self) -> tuple[str, ...]:
        """Those that the label cannot do without."""
        return _LABEL_COLUMNS[self.label]

    @cached_property
    def layout(self) -> IndexLayout:
        return IndexLayout.of(self.to_json())

    @property
    def skips_missing(self) -> bool:
        """Whether --resample makes a bar of the cells that there are."""
        return self.missing in ("ffill", "mean")

    @property
    def fewest_bars(self) -> int:
        return self.min_lookback or self.lookback

    @property
    def padded(self) -> bool:
        return self.layout.padded


@dataclass(frozen=True, kw_only=True)
class ReadSpec(Settings):
    start: dt.date | None = option(
        None, day, "DAY", "First day with decisions. Windows look back before it.", role="range"
    )
    end: dt.date | None = option(None, day, "DAY", "Last day that is read.", role="range")
    instruments: tuple[str, ...] | None = option(
        None, parsers.instruments, "A,B|@FILE", "Read only these instruments.", role="window"
    )
    duplicates: str = option(
        "error",
        _duplicates,
        "POLICY",
        "For different rows of one instrument and time: error, first or last "
        "(by file name, then row).",
        role="window",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_days(self.start, self.end)


@dataclass(frozen=True, kw_only=True)
class MarketSpec(Settings):
    tz: str | None = option(
        None,
        text,
        "ZONE",
        "The exchange's time zone, for timestamps that have one. Default: their own.",
        role="window",
    )
    day_start: dt.time | None = option(
        None,
        parsers.time_of_day,
        "TIME",
        "When a trading day begins; with 21:00, on the evening before.",
        role="window",
    )
    night_dates: str | None = option(
        None,
        one_of("clock", "trading"),
        "clock|trading",
        "Whether night bars carry their own date or their trading day's. Default: detected.",
        role="window",
    )
    calendar: str | None = option(
        None,
        text,
        "NAME",
        "Keep to this exchange's hours, and notice missing days: XSHG, XNYS.",
        role="window",
    )
    stamp: str | None = option(
        None,
        one_of("start", "end"),
        "start|end",
        "What a bar's time is. Starts become ends.",
        role="window",
    )
    resample: dt.timedelta | None = option(
        None,
        parsers.bar_span,
        "SPAN",
        "Merge bars into longer ones, such as 5m, never across a break.",
        role="window",
    )
    sessions: tuple[str, ...] | None = option(
        None,
        parsers.sessions,
        "HOURS",
        "For --resample, such as 09:30-11:30,13:00-15:00. Default: the calendar's, or as seen.",
        role="window",
    )
    adjust: str | None = option(
        None,
        text,
        "COLUMN",
        "Multiply prices, and so labels, by this cumulative factor.",
        role="window",
    )
    universe: Path | None = option(
        None,
        parsers.file,
        "FILE",
        "Decide only for members: a table of date and instrument, or instrument, start and end.",
        role="window",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.night_dates == "trading" and not (self.day_start and self.day_start > dt.time(12)):
            raise SettingsError("--night-dates trading needs the night's start; add --day-start")
        if self.sessions and not self.resample:
            raise SettingsError("--sessions only says where --resample cuts; add that, or drop it")

    @property
    def retimes(self) -> bool:
        """Whether a bar's day may be another than the date of its timestamp."""
        return bool(self.day_start or self.calendar or self.stamp or self.resample)

    @property
    def session_times(self) -> list[tuple[dt.time, dt.time]]:
        return [
            (parsers.time_of_day(own[:5]), parsers.time_of_day(own[6:]))
            for own in self.sessions or ()
        ]


@dataclass(frozen=True, kw_only=True)
class SplitSpec(Settings):
    valid_from: dt.date | None = option(
        None, day, "DAY", "First day of the valid split.", role="split"
    )
    test_from: dt.date | None = option(
        None, day, "DAY", "First day of the test split.", role="split"
    )
    embargo: int = option(
        0, integer(0), "DAYS", "More trading days to purge before each boundary.", role="split"
    )
    stats_from: Path | None = option(
        None,
        path,
        "STORE",
        "Take features and statistics from this store instead of fitting.",
        role="split",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.valid_from and self.test_from and self.valid_from >= self.test_from:
            raise SettingsError(
                f"--valid-from {self.valid_from} must be before --test-from {self.test_from}"
            )
        if self.embargo and not self.boundaries:
            raise SettingsError("--embargo needs a boundary; add --valid-from or --test-from")

    @property
    def boundaries(self) -> dict[str, dt.date]:
        """The first day of each split after train, in order."""
        days = {"valid": self.valid_from, "test": self.test_from}
        return {split: first for split, first in days.items() if first}


@dataclass(frozen=True, kw_only=True)
class Resources(Settings):
    """These change how a store is computed, never what it holds."""

    memory: int = option(
        "1GB", byte_count, "SIZE", "Peak memory; torch and a model come on top.", role="resource"
    )
    chunk_size: int | None = option(
        None,
        integer(1),
        "N",
        "Most instruments in a chunk. Default: sized from --memory.",
        role="resource",
    )
    threads: int | None = option(
        None,
        integer(1),
        "N",
        "Most threads. Default: all cores, as far as --memory allows.",
        role="resource",
    )


@dataclass(frozen=True, kw_only=True)
class UpdateSpec(Settings):
    """What may differ from a store's own settings, beside those of its files' format."""

    duplicates: str | None = option(
        None, _duplicates, "POLICY", "Among the bars given: error, first or last."
    )
    universe: Path | None = option(
        None, parsers.file, "FILE", "The members, if their file has moved."
    )
    labels: Path | None = option(
        None, parsers.file, "FILE", "Your own labels, if their file has moved."
    )


@dataclass(frozen=True, kw_only=True)
class RefitSpec(Settings):
    valid_from: dt.date | str | None = option(
        None, parsers.day_or_none, "DAY|none", "First day of the valid split. Default: the store's."
    )
    test_from: dt.date | str | None = option(
        None, parsers.day_or_none, "DAY|none", "First day of the test split. Default: the store's."
    )
    embargo: int | None = option(
        None, integer(0), "DAYS", "More days to purge before each boundary. Default: the store's."
    )


@dataclass(frozen=True, kw_only=True)
class AuditSpec(Settings):
    cuts: int = option(4, integer(1, 10_000), "N", "Times at which the bars are cut off.")
    seed: int = option(0, integer(0), "N", "Chooses the times and the instruments.")


@dataclass(frozen=True, kw_only=True)
class ClusterSpec(Settings):
    scheduler: Any = option(
        None,
        parsers.scheduler,
        "ADDRESS|local:N",
        "Work on a Dask cluster, or on N new processes. --memory then holds for each worker.",
        role="resource",
    )


APPEND_GROUPS = (FormatSpec, UpdateSpec, Resources)
REFIT_GROUPS = (RefitSpec, Resources)
AUDIT_GROUPS = (AuditSpec, *APPEND_GROUPS)
GROUPS = (WindowSpec, ReadSpec, FormatSpec, MarketSpec, SplitSpec, Resources, ClusterSpec)


def options_with_role(*roles: Role) -> tuple[str, ...]:
    """Return the names of the build options that have one of `roles`, in declaration order."""
    entries = [entry for group in GROUPS for entry in fields(group)]
    if missing := [entry.name for entry in entries if entry.metadata["role"] is None]:
        raise TypeError(f"the build option {missing[0]} has no role; add role= to its option()")
    return tuple(entry.name for entry in entries if entry.metadata["role"] in roles)


@dataclass(frozen=True)
class BuildSettings:
    window: WindowSpec
    read: ReadSpec
    form: FormatSpec
    market: MarketSpec
    split: SplitSpec
    resources: Resources
    cluster: ClusterSpec

    def __post_init__(self) -> None:
        start = self.read.start
        for split, first in self.split.boundaries.items():
            if start and first <= start and not self.split.stats_from:
                raise SettingsError(
                    f"--{split}-from {first} is not after --start {start}, which leaves nothing "
                    "to fit statistics on; move it later, or give --stats-from"
                )

    @classmethod
    def of(cls, given: Mapping[str, Any], config: StrPath | None) -> Self:
        values = gather(GROUPS, given, config)
        return cls(
            WindowSpec.pick(values),
            ReadSpec.pick(values),
            FormatSpec.pick(values),
            MarketSpec.pick(values),
            SplitSpec.pick(values),
            Resources.pick(values),
            ClusterSpec.pick(values),
        )

    def to_json(self) -> dict[str, Any]:
        groups = (self.window, self.read, self.form, self.market, self.split)
        return {name: value for own in groups for name, value in own.to_json().items()}
