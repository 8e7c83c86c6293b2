"""The options of `build`, `append`, `refit` and `audit`, in groups.

The docstring of each option is its `--help` text. A new build option needs a `role`, a keyword
in `keywords.py`, a field in `StoredSettings` if the store records it, and a row in
`docs/reference.md`. This module does not import numpy, so that `--help` starts quickly.
"""

import datetime as dt
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

from barstore.errors import SettingsError
from barstore.options import (
    Role,
    Settings,
    StrPath,
    byte_count,
    day,
    integer,
    merge_options,
    one_of,
    option,
    path,
    text,
    time_span,
)
from barstore.pipeline.settings import parsers
from barstore.pipeline.settings.format_options import FormatSpec
from barstore.pipeline.settings.join_options import JoinSpec, side_tables
from barstore.pipeline.settings.window_options import WindowSpec as WindowSpec
from barstore.store.format.index_layout import (
    VERSION_4_OPTIONS,
)

_duplicate_policy = one_of("error", "first", "last")


@dataclass(frozen=True, kw_only=True)
class ReadSpec(Settings):
    """Which rows of the sources are used."""

    start: dt.date | None = option(None, day, "DAY", role="range")
    """First trading day on which windows end, such as 2024-03-01. Earlier bars are still read to
    fill those windows. Default: the first day of the data."""
    end: dt.date | None = option(None, day, "DAY", role="range")
    """Last trading day to use, inclusive. Later bars are ignored. Default: the last day of the
    data."""
    instruments: tuple[str, ...] | None = option(
        None, parsers.instruments, "A,B|@FILE", role="window"
    )
    """Use only these instruments. @FILE reads the names from a file, one per line. Default: all
    instruments."""
    duplicates: str = option("error", _duplicate_policy, "POLICY", role="window")
    """What to do when rows have the same instrument and time but different values: error (stop),
    first or last (keep that row, in the order of file path and then row number)."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.start and self.end and self.start > self.end:
            raise SettingsError(f"--start {self.start} is after --end {self.end}; swap them")


@dataclass(frozen=True, kw_only=True)
class MarketSpec(Settings):
    """The market's clock, trading hours, price adjustment and members."""

    tz: str | None = option(None, text, "ZONE", role="window")
    """Time zone of the exchange, such as Asia/Shanghai. Epoch numbers and timestamps with a zone
    are converted to it; timestamps without a zone are already local. Default: the zone of
    --calendar, or else that of the timestamps (UTC for epoch numbers)."""
    day_start: dt.time | None = option(None, parsers.time_of_day, "TIME", role="window")
    """Local time at which a trading day begins. With a time after noon, such as 21:00, the bars
    from then on belong to the next trading day. Default: midnight, or the evening open of
    --calendar if it has one."""
    night_dates: str | None = option(
        None, one_of("clock", "trading"), "clock|trading", role="window"
    )
    """Which date the sources give to bars of an evening or night session. A bar of Friday 21:00 is
    dated Friday with clock, and Monday with trading (which needs --day-start). Default:
    detected."""
    calendar: str | None = option(None, text, "NAME", role="window")
    """Name of a calendar from the exchange_calendars package, such as XSHG or XNYS. Bars outside
    its trading hours are left out, and missing trading days are reported. Default: no calendar."""
    stamp: str | None = option(None, one_of("start", "end"), "start|end", role="window")
    """Whether a bar's timestamp is the start or the end of its interval. Start times are converted
    to end times. Default: detected if --calendar or --resample is given; otherwise the times are
    used as they are."""
    bar_length: dt.timedelta | None = option(None, time_span, "SPAN", role="window")
    """Length of the bars in the sources, such as 1m. --stamp start adds it to each time. If the
    lengths differ, give the longest. Default: detected from the first trading days."""
    resample: dt.timedelta | None = option(None, parsers.bar_length, "SPAN", role="window")
    """Merge the bars into longer bars of this length, such as 5m or 1h. A merged bar never crosses
    a break between trading sessions. 1d makes one bar of each trading day, at the time of the day's
    last bar of any instrument. Default: no merging."""
    sessions: tuple[str, ...] | None = option(None, parsers.sessions, "HOURS", role="window")
    """Trading sessions, such as 09:30-11:30,13:00-15:00. --resample merges bars within them, and a
    span in --every or --horizon is counted in them. Default: those of --calendar, or else detected
    from the bars."""
    adjust: str | None = option(None, text, "COLUMN", role="window")
    """Multiply the price columns (such as open, high, low, close and vwap, but not volume) by the
    cumulative adjustment factor in this column, so that stock splits do not look like returns.
    Default: no adjustment."""
    universe: Path | None = option(None, parsers.absolute_path, "FILE", role="window")
    """Make windows only for the instruments that this table lists as members on that day. Its
    columns are date and instrument, or instrument, start and end (both inclusive). Default: all
    instruments on all days."""
    join: tuple[JoinSpec, ...] | None = option(
        None, side_tables, "[NAME=]FILE[@TIME]", role="window", repeated=True
    )
    """Give each bar the latest known values of this table, as features, for --derive, or as groups
    if they are text. May be repeated. A row with a bare date is known from the next trading day, or
    with FILE@15:00 from that time of its date. NAME= puts NAME_ before the table's column names.
    Default: none."""
    join_age: int | None = option(None, integer(0), "DAYS", role="window")
    """Treat a value of --join, or of another instrument in --derive, as missing once it is more
    than this many trading days old. Default: no limit."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.night_dates == "trading" and not (self.day_start and self.day_start > dt.time(12)):
            raise SettingsError(
                "--night-dates trading needs the time at which the night begins; add --day-start"
            )
        if self.sessions and self.merges_days:
            raise SettingsError("--resample 1d merges all sessions of a day; drop --sessions")

    @property
    def merges_days(self) -> bool:
        """Whether `--resample` makes one bar of each trading day."""
        return self.resample == dt.timedelta(days=1)

    @property
    def may_change_day(self) -> bool:
        """Whether a bar's trading day may differ from the date of its timestamp."""
        return bool(self.day_start or self.calendar or self.stamp or self.resample)

    @property
    def session_times(self) -> list[tuple[dt.time, dt.time]]:
        """The opening and the closing time of each of the `--sessions`."""
        parse = parsers.time_of_day
        return [(parse(session[:5]), parse(session[6:])) for session in self.sessions or ()]


@dataclass(frozen=True, kw_only=True)
class SplitSpec(Settings):
    """The dates that divide the windows into splits, and the source of the statistics."""

    valid_from: dt.date | None = option(None, day, "DAY", role="split")
    """First day of the valid (validation) split. Earlier windows are the train split, and only
    they are used to fit the normalisation statistics. Default: no valid split."""
    test_from: dt.date | None = option(None, day, "DAY", role="split")
    """First day of the test split. Default: no test split."""
    embargo: int = option(0, integer(0), "DAYS", role="split")
    """A window whose label ends in a later split is always purged (used in no split). Also purge
    those whose label ends within the last DAYS trading days before the next split."""
    stats_from: Path | None = option(None, path, "STORE", role="split")
    """Use this store's list of features, its log1p and clip settings, and its normalisation
    statistics, so that a model trained on it can score the new store. Default: fit the statistics
    on the train split."""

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
        """The first day of each split after train, by the split's name and in order of time."""
        days = {"valid": self.valid_from, "test": self.test_from}
        return {split: first for split, first in days.items() if first}


@dataclass(frozen=True, kw_only=True)
class Resources(Settings):
    """Limits on memory and threads. They change how a store is computed, never what it holds."""

    memory: int = option("1GB", byte_count, "SIZE", role="resource")
    """Limit on peak memory while data is processed, such as 512MB or 2GiB. It does not include
    torch or a model."""
    chunk_size: int | None = option(None, integer(1), "N", role="resource")
    """Maximum number of instruments that are processed together. It never changes the result.
    Default: as many as fit in --memory."""
    threads: int | None = option(None, integer(1), "N", role="resource")
    """Maximum number of threads. Fewer are used if --memory is too small for them. Default: one
    per core."""


@dataclass(frozen=True, kw_only=True)
class ClusterSpec(Settings):
    """Where the tasks run, if not in this process."""

    scheduler: Any = option(None, parsers.scheduler, "ADDRESS|local:N", role="resource")
    """Process the bars on the Dask cluster at this address, such as tcp://host:8786, or with
    local:N on N new local processes. --memory then applies to each worker. Default: use only this
    process."""


@dataclass(frozen=True, kw_only=True)
class UpdateSpec(Settings):
    """The stored options, other than `FormatSpec`, that `append` and `audit` may override."""

    duplicates: str | None = option(None, _duplicate_policy, "POLICY")
    """What to do when rows of the sources have the same instrument and time but different values:
    error (stop), first or last (keep that row). Default: the store's setting."""
    bar_length: dt.timedelta | None = option(None, time_span, "SPAN")
    """Length of these bars, such as 5m, if it differs from that of the store's bars. Default: the
    store's setting."""
    universe: Path | None = option(None, parsers.absolute_path, "FILE")
    """New path of the --universe file that the store was built with, if it has moved. Default:
    the path that the store recorded."""
    labels: Path | None = option(None, parsers.absolute_path, "FILE")
    """New path of the --labels file that the store was built with, if it has moved. Default: the
    path that the store recorded."""
    join: tuple[JoinSpec, ...] | None = option(None, side_tables, "FILE", repeated=True)
    """A newer or moved copy of a --join table of the store, with its earlier rows too. It replaces
    the table that has its columns. May be repeated. Default: the paths that the store recorded."""


@dataclass(frozen=True, kw_only=True)
class ChangeSpec(Settings):
    """What `append` does if the sources no longer agree with the store."""

    on_change: str = option("refuse", one_of("refuse", "keep", "rebuild"), "refuse|keep|rebuild")
    """What to do with bars that changed, or came late for a day that the store has: refuse (stop),
    keep (add the new bars, and ignore those) or rebuild (make the store of a fresh build, with the
    same statistics; give the bars of all its days)."""


@dataclass(frozen=True, kw_only=True)
class RefitSpec(Settings):
    """The new split dates for `refit`. None keeps the store's value, and "none" removes a split."""

    valid_from: dt.date | str | None = option(None, parsers.day_or_none, "DAY|none")
    """New first day of the valid (validation) split, such as 2026-01-01, or none to remove that
    split. Default: the store's setting."""
    test_from: dt.date | str | None = option(None, parsers.day_or_none, "DAY|none")
    """New first day of the test split, or none to remove that split. Default: the store's
    setting."""
    embargo: int | None = option(None, integer(0), "DAYS")
    """A window whose label ends in a later split is always purged (used in no split). Also purge
    those whose label ends within the last DAYS trading days before the next split. Default: the
    store's setting."""


@dataclass(frozen=True, kw_only=True)
class AuditSpec(Settings):
    """How many samples `audit` tests, and which."""

    cuts: int = option(4, integer(1, 10_000), "N")
    """Number of random times at which to cut off the data. For each, the audit removes all later
    bars and builds the last windows again, which costs one scan of the sources."""
    seed: int = option(0, integer(0), "N")
    """Random seed that chooses the times and the instruments to test."""


APPEND_GROUPS = (ChangeSpec, FormatSpec, UpdateSpec, Resources)
REFIT_GROUPS = (RefitSpec, Resources)
AUDIT_GROUPS = (AuditSpec, FormatSpec, UpdateSpec, Resources)
GROUPS = (WindowSpec, ReadSpec, FormatSpec, MarketSpec, SplitSpec, Resources, ClusterSpec)
"""The groups of `build`, in the order of the fields of `BuildSettings`."""


def options_with_role(*roles: Role) -> tuple[str, ...]:
    """Return the names of the build options that have one of `roles`, in declaration order."""
    declared = {entry.name: entry.metadata["role"] for group in GROUPS for entry in fields(group)}
    if missing := [name for name, role in declared.items() if role is None]:
        raise TypeError(f"the build option {missing[0]} has no role; add role= to its option()")
    return tuple(name for name, role in declared.items() if role in roles)


@dataclass(frozen=True)
class BuildSettings:
    """All options of a build, parsed and checked against each other."""

    window: WindowSpec
    read: ReadSpec
    file_format: FormatSpec
    market: MarketSpec
    split: SplitSpec
    resources: Resources
    cluster: ClusterSpec

    def __post_init__(self) -> None:
        if self.window.at and self.market.merges_days:
            raise SettingsError(
                "--resample 1d leaves no bar within a day for --at to choose; for one row a day "
                "at that time, use --window-of decisions instead of --resample"
            )
        window = self.window
        if self.market.merges_days and (window.spans or window.same_day):
            needs = next(iter(window.spans), "--same-day")
            raise SettingsError(f"--resample 1d leaves no bar within a day for {needs}; drop one")
        if self.market.join_age is not None and not (self.market.join or window.has_expressions):
            raise SettingsError(
                "--join-age limits the age of joined values; add --join, or drop it"
            )
        start = self.read.start
        for split, first in self.split.boundaries.items():
            if start and first <= start and not self.split.stats_from:
                raise SettingsError(
                    f"--{split}-from {first} is not after --start {start}, which leaves nothing "
                    "to fit statistics on; move it later, or give --stats-from"
                )

    @property
    def has_feature_rows(self) -> bool:
        """Whether the features are computed in a stage of their own, before windows are found."""
        window, market = self.window, self.market
        return bool(window.has_expressions or market.join or window.window_of or market.merges_days)

    @property
    def looks_at_first_days(self) -> bool:
        """Whether the stamp or the sessions may be inferred, from the first days of all bars."""
        return self.market.may_change_day or bool(self.window.spans)

    @classmethod
    def of(cls, given: Mapping[str, Any], config: StrPath | None) -> Self:
        """Create the settings from the keywords `given`, which override the TOML file `config`."""
        values = merge_options(GROUPS, given, config)
        groups: list[Any] = [group.pick(values) for group in GROUPS]
        return cls(*groups)

    def to_json(self) -> dict[str, Any]:
        """Return the options that a manifest records: all but the resources and the cluster."""
        groups = (self.window, self.read, self.file_format, self.market, self.split)
        pairs = (pair for group in groups for pair in group.to_json().items())
        return {
            name: value
            for name, value in pairs
            if name not in VERSION_4_OPTIONS or not (value is None or value is False)
        }
