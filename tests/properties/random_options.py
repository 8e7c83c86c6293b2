"""Draw a mix of all build options that a user could sensibly give for a market.

`DRAWS` has one entry for each option. A test fails until a newly declared option is added there.
"""

import numpy as np
import pandas as pd

from barstore.store.format.label_kinds import LABEL_KINDS
from properties.random_market import VALUES, pick, some

FIRST_SEED_WITH_DASK = 100  # a cluster takes seconds to start, so the default seeds have none

PER_ROW_QUERIES = (
    "SELECT *, (high - low) / nullif(close, 0) AS extra FROM bars",
    "SELECT *, hour(time) + signal AS extra FROM bars WHERE volume <> 0",
)
_BY_INSTRUMENT = "OVER (PARTITION BY instrument ORDER BY time"
LOOKING_BACK_QUERIES = tuple(
    f"SELECT *, {extra} AS extra FROM (SELECT DISTINCT * FROM bars WHERE close <> 0)"
    for extra in (
        f"close - lag(close, 1, close) {_BY_INSTRUMENT})",
        f"lag(signal, 3, 0) {_BY_INSTRUMENT})",
        f"max(signal) {_BY_INSTRUMENT} ROWS 5 PRECEDING)",
    )
)

EXPRESSIONS = (
    "close / lag(close, 1) - 1",
    "std(close, 3) + ema(signal, 2)",
    'sum(volume, "today") + bar_of_day',
    "mean(signal, days=2) - lag(close, days=1)",
    "corr(close, volume, 4)",
    "fill(rank(high, 3), 0) + minute_of_day",
)
CROSS_SECTIONS = ("cs_rank(delta(close, 1))", "mean(cs_demean(signal), 3)")


class Mix:
    """The options of one case, and the choices about its files that no option states.

    Each option is an attribute once it is drawn, so a draw can depend on those above it.
    """

    def __init__(self, seed, rng, market, folder):
        self.seed, self.rng, self.market, self.folder = seed, rng, market, folder
        self.container = self.pick("parquet", "parquet", "csv", "arrow", "frame")
        self.container = self.maybe(0.02, "duckdb") or self.container
        self.is_text = self.container == "csv"
        self.times = self.pick("zoned", "zoned", "epoch")
        if market.kind != "crypto":  # local times cannot tell the repeated hour apart
            self.times = self.maybe(0.3 if market.kind == "us" else 0.7, "local") or self.times
        self.has_nights = market.kind == "futures"
        self.trading_dates = self.has_nights and self.times == "local" and rng.random() < 0.5
        self.row_order = self.pick("time", "instrument", "random")
        self.file_for_each = self.maybe(0.15, "instrument", "week")
        for name, draw in DRAWS.items():
            setattr(self, name, draw(self))

    def __str__(self):
        dates = ", trading dates" if self.trading_dates else ""
        return (
            f"{self.container} with {self.times} times{dates}, in {self.row_order} order, a file "
            f"for each {self.file_for_each or 'delivery'}\noptions: {self.options}"
        )

    @property
    def options(self):
        """The keywords for `barstore.build`."""
        return {name: value for name in DRAWS if (value := getattr(self, name)) is not None}

    @property
    def looks_back(self):
        return self.sql in LOOKING_BACK_QUERIES

    @property
    def strays_may_collide(self):
        """Whether a stray bar just before the close ends at the close, as the last bar does."""
        return self.calendar and self.market.stamp == "start" and self.resample in (None, "1d")

    @property
    def available(self):
        """The columns that can be features."""
        others = [*(["extra"] if self.sql else []), *(["worth"] if self.join else [])]
        return [*VALUES[: -1 if self.adjust else None], *others, *(self.derive or ())]

    @property
    def mixes_instruments(self):
        """Whether one instrument's windows depend on which others there are."""
        texts = [*(self.derive or {}).values(), self.where or ""]
        return self.resample == "1d" or any("cs_" in text for text in texts)

    def pick(self, *choices):
        return pick(self.rng, *choices)

    def maybe(self, probability, *choices):
        """Return one of the choices with this probability, and otherwise None."""
        return self.pick(*choices) if self.rng.random() < probability else None

    def day(self, first, last):
        """Return a date from one trading day to another. It may be a holiday."""
        days = self.market.days
        return str(self.rng.choice(np.arange(days[first], days[last] + 1)))

    def feature(self):
        return self.pick(*(self.features or self.derive or self.available))


def _clock(minutes):
    return f"{minutes // 60 % 24:02}:{minutes % 60:02}"


def _at(mix):
    sessions = some(mix.rng, mix.market.sessions * 2)[:3]
    minutes = {int(mix.rng.integers(first + 60, last + 1)) // 10 * 10 for first, last in sessions}
    return mix.maybe(0.3 * (mix.resample != "1d"), sorted(set(map(_clock, minutes))))


def _time_format(mix):
    if mix.times == "epoch":
        return mix.maybe(0.5, "s", "ms", "us", "ns")
    if mix.times == "local" and mix.container != "duckdb":
        return mix.maybe(0.25, "%d/%m/%Y %H:%M", "%Y%m%d %H%M%S", "excel")
    return None


def _int96(mix):
    if mix.container != "parquet" or mix.time_format or mix.times == "epoch":
        return None
    return mix.maybe(0.2, "local" if mix.times == "local" else "utc")


def _time_column(mix):
    can_be_two = mix.times == "local" and not (mix.time_format or mix.int96)
    return mix.maybe(0.2, "when", "d,t" if can_be_two else "when")


def _columns(mix):
    if not mix.is_text:
        return None
    instrument = [] if mix.instrument_pattern else [mix.instrument_column or "symbol"]
    values = ["px" if mix.rename and name == "close" else name for name in VALUES]
    return mix.maybe(0.2, [*(mix.time_column or "time").split(","), *instrument, *values])


def _tz(mix):
    in_utc = mix.int96 == "utc" or (mix.times == "zoned" and mix.container == "duckdb")
    zone_is_known = mix.times != "epoch" and not in_utc
    if mix.calendar:
        zone_is_known = mix.calendar != "24/7"
    return mix.maybe(0.3 if zone_is_known else 1, mix.market.zone)


def _day_start(mix):
    if mix.has_nights:
        return mix.pick("21:00", "21:00", "20:00")
    return mix.maybe(0.4, "08:00", "17:00") if mix.market.kind == "crypto" else None


def _night_dates(mix):
    if mix.trading_dates:  # only the order of the rows can show them
        return mix.maybe(1 if mix.row_order == "random" else 0.4, "trading")
    return mix.maybe(0.3 if mix.has_nights else 0.03, "clock")


def _stamp(mix):
    can_be_guessed = mix.market.step < 30 or (mix.calendar and mix.market.kind == "ashares")
    is_needed = (mix.calendar or mix.resample) and not can_be_guessed
    return mix.maybe(1 if is_needed else 0.4, mix.market.stamp)


def _resample(mix):
    # Such mixes are often refused without it: see `strays_may_collide`.
    probability = 0.7 if mix.calendar and mix.market.stamp == "start" else 0.3
    return mix.maybe(probability, "1d", *(f"{n * mix.market.step}m" for n in (1, 2, 2, 3, 4)))


def _sessions(mix):
    hours = [f"{_clock(first)}-{_clock(last)}" for first, last in mix.market.sessions]
    return mix.maybe(0.3, hours) if mix.resample not in (None, "1d") else None


def _derive(mix):
    texts = [*EXPRESSIONS, *CROSS_SECTIONS]
    texts += ["worth * close", "cs_zscore(signal, sector)"] * 2 if mix.join else []
    if not mix.instruments or mix.market.instruments[0] in mix.instruments:
        texts.append(f'close / of("{mix.market.instruments[0]}", close)')
    return mix.maybe(0.4, {f"d{n}": text for n, text in enumerate(some(mix.rng, texts)[:3])})


def _missing(mix):
    strict = [] if mix.derive or mix.join else ["error"]  # their first values are missing
    return mix.maybe(0.6, "ffill", "drop", "drop", "mean", "mean", *strict)


def _lookback(mix):
    if mix.resample == "1d" or mix.window_of == "decisions":
        return mix.pick(1, 2, 3)
    return mix.pick(1, 2, 3, 5, 8, *([] if mix.resample else [13, 21]))


def _span(mix, bars):
    """Return the span of so many of the store's bars, or None if they are daily."""
    if mix.resample == "1d":
        return None
    return f"{bars * (int(mix.resample[:-1]) if mix.resample else mix.market.step)}m"


def _every(mix):
    if mix.at or mix.window_of:
        return None
    return mix.maybe(0.5, 1, 1, 2, 3, 7, *(_span(mix, bars) for bars in (1, 2, 3)))


def _same_day(mix):
    counts_bars = mix.label == "next-bar" or (mix.every and mix.label in (None, "close"))
    is_intraday = "m" in str(mix.horizon) or counts_bars
    return (
        mix.maybe(0.4, True) if is_intraday and not (mix.labels or mix.resample == "1d") else None
    )


def _where(mix):
    texts = ["signal > -1", "(mean(volume, 3) > 300) | (bar_of_day < 2)", "cs_rank(signal) > 0.4"]
    return mix.maybe(0.25, *texts, *(f"fill({name}, 1) > 0" for name in mix.derive or ()))


def _horizon(mix):
    if mix.label in (None, "close", "next-bar") and not mix.labels and mix.maybe(0.3, True):
        spans = [_span(mix, bars) for bars in (1, 3, 20)]
        if all(spans):
            return mix.pick(*spans, spans[:2], spans[::-2])
    several = [] if mix.labels else [[1, 3], [2, 1]]
    return mix.maybe(0.6, 1, 2, 3, 5 if mix.every else 2, *several)


def _duplicates(mix):
    if mix.looks_back:  # such a query cannot put duplicates that differ in order
        return mix.maybe(0.3, "error")
    return mix.maybe(0.3, "error", "first", "last")


def _instruments(mix):
    steady, *others = mix.market.instruments
    return mix.maybe(0.15, [*some(mix.rng, others), *(mix.maybe(0.8, [steady]) or [])])


DRAWS = {
    # How the files are written. `vendor_files` follows these.
    "time_format": _time_format,
    "int96": _int96,
    "time_column": _time_column,
    "instrument_pattern": lambda mix: (
        None if mix.container in ("frame", "duckdb") else mix.maybe(0.05, r"of_(.+)_part")
    ),
    "instrument_column": lambda mix: None if mix.instrument_pattern else mix.maybe(0.15, "who"),
    "rename": lambda mix: mix.maybe(0.15, "px=close"),
    "columns": _columns,
    "encoding": lambda mix: mix.maybe(0.3 * mix.is_text, "cp1252", "utf-16", "gb18030"),
    "separator": lambda mix: mix.maybe(0.4 * mix.is_text, ";", "tab", "|"),
    "decimal": lambda mix: mix.maybe(0.4 * mix.is_text, "comma" if mix.separator else "point"),
    "na_values": lambda mix: mix.maybe(0.15, "-999", "void" if mix.is_text else "-999"),
    "table": lambda mix: "minutes" if mix.container == "duckdb" else None,
    "sql": lambda mix: mix.maybe(0.25, *PER_ROW_QUERIES, *LOOKING_BACK_QUERIES),
    # Market time.
    "calendar": lambda mix: mix.maybe(0.3, mix.market.calendar),
    "tz": _tz,
    "day_start": _day_start,
    "night_dates": _night_dates,
    "resample": _resample,
    "sessions": _sessions,
    "stamp": _stamp,
    "bar_length": lambda mix: mix.maybe(0.2, f"{mix.market.step}m"),
    "adjust": lambda mix: mix.maybe(0.35, "factor"),
    "universe": lambda mix: mix.maybe(0.25, mix.folder / "members.csv"),
    # Which rows are read.
    "start": lambda mix: mix.maybe(0.25, mix.day(1, 4)),
    "end": lambda mix: mix.maybe(0.2, mix.day(-4, -1)),
    "instruments": _instruments,
    "duplicates": _duplicates,
    # Features, windows and labels.
    "join": lambda mix: mix.maybe(0.25, *(f"{mix.folder}/side.csv{at}" for at in ("", "@11:00"))),
    "derive": _derive,
    "join_age": lambda mix: mix.maybe(0.3, 1, 3) if mix.join else None,
    "window_of": lambda mix: mix.maybe(0.25, "bars", "decisions", "decisions", "decisions"),
    "features": lambda mix: mix.maybe(0.6, some(mix.rng, mix.available)),
    "log1p": lambda mix: mix.maybe(0.3, "none", mix.feature()),
    "normalise": lambda mix: mix.maybe(
        0.3, "zscore", "robust", "minmax", "none", f"robust,{mix.feature()}=minmax"
    ),
    "clip": lambda mix: mix.maybe(0.2, 2, f"3,{mix.feature()}=1"),
    "lookback": _lookback,
    "min_lookback": lambda mix: mix.maybe(0.3, int(mix.rng.integers(1, mix.lookback + 1))),
    "at": _at,
    "every": _every,
    "where": _where,
    "labels": lambda mix: mix.maybe(0.2, mix.folder / "labels.csv", mix.folder / "labels.parquet"),
    "label": lambda mix: None if mix.labels else mix.maybe(0.6, *LABEL_KINDS),
    "horizon": _horizon,
    "same_day": _same_day,
    "missing": _missing,
    "max_gap": lambda mix: mix.maybe(0.2, "20h" if mix.lookback < 4 else "1d", "2d", "4d"),
    # Splits and statistics.
    "valid_from": lambda mix: mix.maybe(0.6, mix.day(8, 9)),
    "test_from": lambda mix: mix.maybe(0.3, mix.day(10, -1)),
    "embargo": lambda mix: mix.maybe(0.4, 0, 1, 2) if mix.valid_from or mix.test_from else None,
    "stats_from": lambda mix: mix.maybe(0.08, mix.folder / "earlier"),
    # Resources.
    "memory": lambda mix: mix.maybe(0.3, "500MB", "4GB"),
    "chunk_size": lambda mix: mix.maybe(0.3, 1, 2),
    "threads": lambda mix: mix.maybe(0.9, 1, 1, 1, 1, 3),
    "scheduler": lambda mix: mix.maybe(0.003 * (mix.seed >= FIRST_SEED_WITH_DASK), "local:1"),
}


def draw_labels(rng, market, bars):
    """Return a table for --labels, by day or by time, with each row's trading day in `day`."""
    if rng.random() < 0.7:
        table = bars[["day", "instrument"]].assign(date=bars["day"])
    else:
        table = bars[["day", "instrument"]].assign(date=market.local(bars["instant"]))
        table["date"] += pd.Timedelta(minutes=market.step * (market.stamp == "start"))
    table = table.drop_duplicates(["date", "instrument"])
    table = table.assign(value=rng.normal(0, 0.02, len(table)).round(5))
    return table[rng.random(len(table)) < 0.9]


def draw_joined(rng, market):
    """Return a table for --join, with a number and a group for most instruments and dates."""
    dates = np.arange(market.days[0] - 3, market.days[-1] + 1)
    keys = [(date, name) for date in dates for name in market.instruments]
    table = pd.DataFrame(keys, columns=["date", "instrument"])
    worth, sector = rng.normal(size=len(keys)).round(3), rng.choice(["x", "x", "y"], len(keys))
    return table.assign(worth=worth, sector=sector)[rng.random(len(keys)) < 0.7]


def draw_universe(rng, market):
    """Return a table for --universe, with a row for each member on each date, or with periods."""
    steady, *others = market.instruments
    dates = np.arange(market.days[0] - 1, market.days[-1] + 5)
    periods = [(steady, dates[0], dates[-1])]
    for name in (*others, *others):
        periods.append((name, *np.sort(rng.choice(dates, 2))))
    if rng.random() < 0.5:
        return pd.DataFrame(periods, columns=["instrument", "start", "end"])
    rows = [(day, name, day) for name, a, b in periods for day in np.arange(a, b + 1)]
    return pd.DataFrame(rows, columns=["date", "instrument", "day"])
