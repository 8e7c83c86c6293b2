"""The options that say what a window holds, where it ends, and how it is labelled."""

import datetime as dt
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from barstore.errors import SettingsError
from barstore.options import (
    Settings,
    integer,
    names,
    number,
    one_of,
    option,
    switch,
    time_span,
)
from barstore.pipeline.settings import parsers
from barstore.store.format.index_layout import (
    MAX_FEATURES,
    MAX_LOOKBACK,
    IndexLayout,
    by_feature,
)
from barstore.store.format.label_kinds import LABEL_KINDS, Horizon, horizon_size, horizons

_LABEL_HELP = " ".join(f"{name}: {kind.description}." for name, kind in LABEL_KINDS.items())


@dataclass(frozen=True, kw_only=True)
class WindowSpec(Settings):
    """What a window holds, at which bars windows end, and how they are labelled."""

    features: tuple[str, ...] | None = option(None, names, "A,B", role="feature")
    """Columns to use as features (the model's inputs), in this order. Default: the names of
    --derive that do not start with _, or without it every numeric column."""
    derive: tuple[str, ...] | None = option(
        None, parsers.definitions, "NAME=EXPRESSION", role="feature", repeated=True
    )
    """Compute a feature from each bar and earlier ones, such as 'step = close / lag(close, 1) - 1'.
    May be repeated, and an expression may use earlier names. @FILE reads one per line, and alpha158
    adds qlib's 158 factors. docs/features.md lists the operators. Default: none."""
    log1p: tuple[str, ...] | None = option(None, parsers.names_or_none, "A,B|none", role="feature")
    """Features to transform with sign(x) * log(1 + |x|) before normalising, or none. Default:
    volumes, amounts and counts, found by name."""
    normalise: tuple[str, ...] | None = option(
        None, parsers.per_feature(parsers.normaliser), "METHOD,A=METHOD", role="feature"
    )
    """How to normalise the features: zscore (by mean and standard deviation), robust (by median
    and median absolute deviation), minmax (by minimum and range) or none. Give one method for all
    features, NAME=METHOD for single features, or both, as in robust,volume=minmax. Default:
    zscore."""
    clip: tuple[str, ...] | None = option(
        None, parsers.per_feature(number(1e-6, 1e38)), "LIMIT,A=LIMIT", role="feature"
    )
    """Clip normalised values to the range from -LIMIT to LIMIT; with zscore, 5 means five standard
    deviations. Give one limit for all features, NAME=LIMIT for single features, or both, as in
    5,volume=3. Default: no clipping."""
    lookback: int = option(64, integer(1, MAX_LOOKBACK), "BARS", role="window")
    """Number of bars in a window, including its last bar, the decision bar."""
    window_of: str | None = option(None, parsers.window_of, "bars|decisions", role="window")
    """What a window is made of: the instrument's last --lookback bars, or its last --lookback
    decision bars, which by default is one row per trading day. Default: bars."""
    min_lookback: int | None = option(None, integer(1, MAX_LOOKBACK), "BARS", role="window")
    """Also make windows for an instrument that has fewer than --lookback bars so far, but at least
    this many. After normalising, they are padded with zeros on the left. Default: only full
    windows."""
    at: tuple[dt.time, ...] | None = option(None, parsers.times_of_day, "TIMES", role="window")
    """End a window at the day's last bar at or before each of these local times, such as
    10:30,14:50. If the day has no bar by then, there is no window. Default: at each trading day's
    last bar."""
    every: int | str | None = option(None, parsers.every, "N|SPAN", role="window")
    """With a span such as 30m, end a window at each bar whose time is a multiple of it into the
    session, so that all instruments decide together. With a number, end one at every Nth bar of
    each instrument, counting across days from its first full window. Cannot be combined with --at.
    Default: one window per trading day."""
    where: str | None = option(None, parsers.condition, "EXPRESSION", role="window")
    """Keep only the decisions at which this expression is true, such as 'mean(volume, 20) > 1000'.
    It is written as for --derive, and may use its names. The other bars still fill windows.
    Default: all decisions."""
    horizon: Horizon | tuple[Horizon, ...] = option(1, horizons, "N|SPAN[,...]", role="label")
    """Holding period of the label. A number counts trading days, but bars with --label next-bar,
    and with --every and --label close. A span such as 30m is trading time, which skips breaks and
    nights. A list, such as 1,5, stores one label for each."""
    label: str = option("close", one_of(*LABEL_KINDS), "KIND", _LABEL_HELP, role="label")
    """Which forward return to use as the label: from one price to the same price --horizon later.
    For example, next-open with horizon 1 runs from tomorrow's open to the open after that."""
    same_day: bool = option(False, switch, role="label")
    """Leave out the labels whose exit is on a later trading day than the decision. Their windows
    stay in the store, without a label."""
    labels: Path | None = option(None, parsers.absolute_path, "FILE", role="label")
    """Read your own labels from this Parquet or CSV file, with the columns date, instrument and
    value. A date without a time labels all windows of that day, and --horizon says when the label
    ends. Default: compute the labels from the prices, as --label says."""
    missing: str = option(
        "ffill", one_of("ffill", "drop", "mean", "error"), "POLICY", role="window"
    )
    """What to do with a null, NaN or infinite value: ffill (use the instrument's previous value,
    and leave out the windows if it has none), drop (leave out the windows that contain it), mean
    (use the feature's mean) or error (stop)."""
    max_gap: dt.timedelta | None = option(None, time_span, "SPAN", role="window")
    """Leave out windows in which two consecutive bars are further apart than this, such as 30m, 12h
    or 5d. Nights, weekends and lunch breaks count. Default: no limit."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.features or ()) > MAX_FEATURES:
            raise SettingsError(
                f"{len(self.features or ()):,} features are more than the limit of "
                f"{MAX_FEATURES:,}; choose fewer with --features"
            )
        if self.at and self.every:
            raise SettingsError("--at and --every both choose the decision bars; give only one")
        if self.window_of and self.every:
            raise SettingsError(
                "--window-of decisions needs decisions at times of day, which --every does not "
                "give; use --at, or make longer bars with --resample"
            )
        if self.fewest_bars > self.lookback:
            raise SettingsError(
                f"--min-lookback {self.min_lookback} is above --lookback {self.lookback}; lower it"
            )
        if self.labels and (self.label != "close" or len(self.horizons) > 1):
            raise SettingsError(
                "--labels gives one label per window; drop --label, and give one --horizon"
            )
        self._check_intraday_label()

    def _check_intraday_label(self) -> None:
        is_span = isinstance(self.horizons[0], str)
        needs = f"--horizon {self.horizons[0]}" if is_span else "--same-day" * self.same_day
        if needs and self.labels:
            raise SettingsError(
                f"the labels of --labels end a number of trading days later, so {needs} does not "
                "apply to them; drop it"
            )
        if needs and LABEL_KINDS[self.label].entry_day:
            raise SettingsError(
                f"--label {self.label} enters on the next trading day and is held for whole days, "
                f"so {needs} does not apply to it; use --label next-bar"
            )
        if self.same_day and not is_span and not self.horizon_in_bars:
            raise SettingsError(
                f"--horizon {self.horizons[0]} counts trading days here, so --same-day would leave "
                "no label; give a span such as --horizon 30m, or use --label next-bar"
            )

    @property
    def has_expressions(self) -> bool:
        """Whether `--derive` or `--where` is given."""
        return bool(self.derive or self.where)

    @property
    def every_bars(self) -> int | None:
        """The number of bars between decisions, if `--every` is a number."""
        return self.every if isinstance(self.every, int) else None

    @property
    def every_span(self) -> int | None:
        """The microseconds between decisions, if `--every` is a span."""
        return horizon_size(self.every) * 1_000_000 if isinstance(self.every, str) else None

    @property
    def spans(self) -> dict[str, int]:
        """The seconds of each span in `--every` and `--horizon`, by its flag and value."""
        given = [("every", self.every), *(("horizon", each) for each in self.horizons)]
        return {f"--{name} {x}": horizon_size(x) for name, x in given if isinstance(x, str)}

    @property
    def horizon_in_bars(self) -> bool:
        """Whether horizons that are numbers count bars. Otherwise they count trading days."""
        return LABEL_KINDS[self.label].in_bars(self.every) and not self.labels

    @property
    def normalisers(self) -> dict[str, str]:
        """The normalisation method of each feature, by the feature's name."""
        return by_feature(self.features or (), self.normalise, "zscore")

    @property
    def clip_limits(self) -> list[float]:
        """The `--clip` limit of each feature, in order. It is infinite where there is none."""
        return list(map(float, by_feature(self.features or (), self.clip, "inf").values()))

    @property
    def horizons(self) -> tuple[Horizon, ...]:
        """The horizons as a tuple, even if there is only one."""
        return self.layout.horizons

    @property
    def label_columns(self) -> tuple[str, ...]:
        """The columns that the sources must have for this kind of label."""
        return LABEL_KINDS[self.label].required_columns

    @cached_property
    def layout(self) -> IndexLayout:
        """The optional columns that these options give the store's index."""
        return IndexLayout.for_windows(self.lookback, self.min_lookback, self.horizon)

    @property
    def skips_missing(self) -> bool:
        """Whether `--resample` ignores missing values. Otherwise the merged value is missing."""
        return self.missing in ("ffill", "mean")

    @property
    def fewest_bars(self) -> int:
        """The smallest number of real bars that a window may have."""
        return self.min_lookback or self.lookback

    @property
    def padded(self) -> bool:
        """Whether a window may be shorter than the lookback, and so be padded with zeros."""
        return self.layout.padded
