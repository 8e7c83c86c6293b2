"""The settings of a build."""

import datetime as dt
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from barstore.errors import SettingsError
from barstore.settings import (
    Settings,
    StrPath,
    byte_count,
    check_days,
    day,
    gather,
    items,
    names,
    one_of,
    option,
    path,
    text,
    time_span,
    whole,
)
from barstore.store.layout import Layout

MAX_LOOKBACK = 1_000_000
_LABEL_COLUMNS = {"close": (), "next-open": ("open",), "vwap": ("amount", "volume")}


def _names_or_none(value: Any) -> tuple[str, ...]:
    return () if items(value) in ([], ["none"]) else names(value)


def _instruments(value: Any) -> tuple[str, ...]:
    if not (isinstance(value, str) and value.startswith("@")):
        return names(value)
    try:
        lines = Path(value[1:]).expanduser().read_text("utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise ValueError(f"names, or @ and a readable UTF-8 file of them ({error})") from None
    return names([name for line in lines for name in items(line) if name])


def _horizons(value: Any) -> int | tuple[int, ...]:
    found = tuple(dict.fromkeys(map(whole(1), items(value) or [None])))
    if len(found) > 16:
        raise ValueError("at most 16 numbers")
    return found if len(found) > 1 else found[0]


def _times(value: Any) -> tuple[dt.time, ...]:
    try:
        # Not every ISO time: "930" would be refused and "1030.5" misread.
        matches = [re.fullmatch(r"(\d\d?):(\d\d)(?::(\d\d))?", str(at)) for at in items(value)]
        times = {dt.time(int(at[1]), int(at[2]), int(at[3] or 0)) for at in matches if at}
    except ValueError:
        times = set()
    if not times or not all(matches):
        raise ValueError("times of day such as 10:30,14:50")
    return tuple(sorted(times))


@dataclass(frozen=True, kw_only=True)
class WindowSpec(Settings):
    features: tuple[str, ...] | None = option(
        None, names, "A,B", "Columns in a window, in order. Default: every numeric column."
    )
    log1p: tuple[str, ...] | None = option(
        None,
        _names_or_none,
        "A,B|none",
        "Features to compress with a signed log1p. Default: volumes, amounts and counts.",
    )
    lookback: int = option(
        64, whole(1, MAX_LOOKBACK), "BARS", "Bars in a window, the decision bar included."
    )
    min_lookback: int | None = option(
        None,
        whole(1, MAX_LOOKBACK),
        "BARS",
        "Keep an instrument's first windows from this many bars on, padded with zeros on the left.",
    )
    at: tuple[dt.time, ...] | None = option(
        None,
        _times,
        "TIMES",
        "Decide at the last bar at or before these times, such as 10:30,14:50. "
        "Default: each day's last bar.",
    )
    every: int | None = option(None, whole(1), "N", "Decide at every Nth bar instead.")
    horizon: int | tuple[int, ...] = option(
        1,
        _horizons,
        "N,M",
        "Trading days from a label's entry to its exit; bars for the close label with --every.",
    )
    label: str = option(
        "close",
        one_of(*_LABEL_COLUMNS),
        "PRICE",
        "The return between closes; or from the next day on, between opens (next-open) or "
        "volume-weighted prices (vwap).",
    )
    labels: Path | None = option(
        None, path, "FILE", "Your own labels instead: Parquet or CSV of date, instrument, value."
    )
    missing: str = option(
        "ffill",
        one_of("ffill", "drop", "mean", "error"),
        "POLICY",
        "For a null, NaN or infinite cell: ffill (previous value), drop (its windows), "
        "mean or error.",
    )
    max_gap: dt.timedelta | None = option(
        None, time_span, "SPAN", "Leave out windows with a longer pause between bars, such as 5d."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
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
    def horizons(self) -> tuple[int, ...]:
        return self.layout.horizons

    @property
    def label_columns(self) -> tuple[str, ...]:
        """Those that the label cannot do without."""
        return _LABEL_COLUMNS[self.label]

    @cached_property
    def layout(self) -> Layout:
        return Layout.of(self.to_json())

    @property
    def fewest_bars(self) -> int:
        return self.min_lookback or self.lookback

    @property
    def padded(self) -> bool:
        return self.layout.padded


@dataclass(frozen=True, kw_only=True)
class ReadSpec(Settings):
    start: dt.date | None = option(
        None, day, "DAY", "First day with decisions. Windows look back before it."
    )
    end: dt.date | None = option(None, day, "DAY", "Last day that is read.")
    instruments: tuple[str, ...] | None = option(
        None, _instruments, "A,B|@FILE", "Read only these instruments."
    )
    time_column: str | None = option(
        None, text, "NAME", "Default: the column named date, datetime, time or timestamp."
    )
    instrument_column: str | None = option(
        None,
        text,
        "NAME",
        "Default: the column or key=value folder named instrument, symbol, code or ticker, "
        "or else the file's name.",
    )
    tz: str | None = option(
        None,
        text,
        "ZONE",
        "The exchange's time zone, for timestamps that have one. Default: their own.",
    )
    duplicates: str = option(
        "error",
        one_of("error", "first", "last"),
        "POLICY",
        "For different rows of one instrument and time: error, first or last "
        "(by file name, then row).",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_days(self.start, self.end)


@dataclass(frozen=True, kw_only=True)
class SplitSpec(Settings):
    valid_from: dt.date | None = option(None, day, "DAY", "First day of the valid split.")
    test_from: dt.date | None = option(None, day, "DAY", "First day of the test split.")
    embargo: int = option(0, whole(0), "DAYS", "More trading days to purge before each boundary.")
    stats_from: Path | None = option(
        None, path, "STORE", "Take features and statistics from this store instead of fitting."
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

    memory: int = option("1GB", byte_count, "SIZE", "Peak memory; torch and a model come on top.")
    chunk_size: int | None = option(
        None, whole(1), "N", "Most instruments in a chunk. Default: sized from --memory."
    )
    threads: int | None = option(
        None, whole(1), "N", "Most threads. Default: all cores, as far as --memory allows."
    )


GROUPS = (WindowSpec, ReadSpec, SplitSpec, Resources)


@dataclass(frozen=True)
class BuildSettings:
    window: WindowSpec
    read: ReadSpec
    split: SplitSpec
    resources: Resources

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
            SplitSpec.pick(values),
            Resources.pick(values),
        )

    def to_json(self) -> dict[str, Any]:
        return self.window.to_json() | self.read.to_json() | self.split.to_json()
