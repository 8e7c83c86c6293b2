"""Draw a small ragged market: its hours and days first, and then its bars."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

MINUTE, DAY = np.timedelta64(1, "m"), np.timedelta64(1, "D")
PRICES = ["open", "high", "low", "close"]
VALUES = [*PRICES, "volume", "amount", "signal", "factor"]


def pick(rng, *choices):
    """Return one of the choices, with its own type."""
    return choices[rng.integers(len(choices))]


def some(rng, items, fewest=1):
    """Return some of the items, in random order."""
    return [items[n] for n in rng.permutation(len(items))[: rng.integers(fewest, len(items) + 1)]]


@dataclass(frozen=True)
class Market:
    """What a user knows about a market before reading its bars."""

    kind: str
    zone: str
    calendar: str
    sessions: tuple[tuple[int, int], ...]  # minutes from midnight; a night begins below 0
    step: int  # the bar length in minutes
    stamp: str
    days: np.ndarray  # the trading days
    instruments: tuple[str, ...]  # the first trades on every day

    def __str__(self):
        return (
            f"{self.kind} in {self.zone}, {self.days[0]} to {self.days[-1]}, sessions "
            f"{self.sessions}, bars of {self.step}m stamped with their {self.stamp}"
        )

    def local(self, instants):
        """Return the times on the market's clock of these instants in UTC."""
        zoned = pd.DatetimeIndex(instants, tz="UTC").tz_convert(self.zone)
        return zoned.tz_localize(None).to_numpy("M8[us]")

    def instants(self, local):
        """Return the instants in UTC of these times on the market's clock."""
        zoned = pd.DatetimeIndex(local.astype("M8[us]")).tz_localize(self.zone)
        return zoned.tz_convert(None).to_numpy("M8[us]")


def draw_market(rng):
    """Return a market of about three weeks. Most contain a holiday or a change of the clocks."""
    kind = pick(rng, "ashares", "us", "futures", "crypto")
    zone, calendar, step = "Asia/Shanghai", "XSHG", pick(rng, 15, 30, 30)
    first, holidays = "2024-03-20", ["2024-04-04", "2024-04-05"]
    if kind == "ashares":
        sessions, names = [(570, 690), (780, 900)], ["000001", "600519", "000002", "300750"]
    elif kind == "us":
        zone, calendar, names = "America/New_York", "XNYS", ["AAPL", "BRK.B", "A", "Äb"]
        first, holidays = pick(rng, "2024-02-26", "2024-10-22", "2024-11-14"), ["2024-11-28"]
        sessions = [pick(rng, (570, 960), (570, 960), (510, 1020))]
    elif kind == "futures":
        sessions = [(-180, pick(rng, -60, 60)), (540, 690), (810, 900)]
        names = ["rb2410", "AP410", "au2412", "IF2406"]
    else:
        zone, first = pick(rng, ("America/New_York", "2024-10-25"), ("Europe/London", "2024-10-18"))
        calendar, step, holidays = "24/7", pick(rng, 30, 60, 60), []
        sessions, names = [(0, 1440)], ["BTCUSDT", "ETHUSDT", "SOL"]
    week = "1111111" if kind == "crypto" else "1111100"
    start = np.datetime64(first) + rng.integers(4)
    days = np.busday_offset(start, np.arange(rng.integers(13, 17)), "forward", week, holidays)
    if rng.random() < 0.2:  # a day that the vendor lacks
        days = np.delete(days, rng.integers(3, len(days) - 1))
    instruments = tuple(names[: rng.integers(3, len(names) + 1)])
    stamp = pick(rng, "start", "end")
    return Market(kind, zone, calendar, tuple(sessions), step, stamp, days, instruments)


def draw_bars(rng, market, *, missing, conflicts):
    """Return the market's bars in order of time.

    Beside the values, they have `instant` (the timestamp, in UTC), `day` (the trading day) and
    `rank` (a random number by which files may be shuffled). Values are only ever `missing`, and
    duplicates only have `conflicts`, if that is allowed.
    """
    instants, days = _timestamps(rng, market)
    parts = []
    for number, name in enumerate(market.instruments):
        traded = _traded(rng, market, instants, days, steady=number == 0)
        times, dates = instants[traded], days[traded]
        if len(times) and rng.random() < 0.2:  # stray bars, off the grid or after the close
            day_ends = np.flatnonzero(np.append(dates[1:] != dates[:-1], True))
            beside = [rng.choice(day_ends), rng.integers(len(times))][: rng.integers(1, 3)]
            times = np.append(times, times[beside] + pick(rng, 1, 5, 7) * MINUTE)
            times, firsts = np.unique(times, return_index=True)
            dates = np.append(dates, dates[beside])[firsts]
        keys = {"instant": times, "day": dates, "instrument": np.full(len(times), name)}
        parts.append(keys | draw_values(rng, dates))
    bars = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    count = len(bars["day"])
    if missing and rng.random() < 0.6:
        for name in some(rng, VALUES[:-1]):
            gaps = rng.random(count) < 0.01
            bars[name][gaps] = rng.choice([np.nan, np.nan, np.inf], gaps.sum())
    placeholders = rng.random(count) < pick(rng, 0, 0.02)
    for name in (*PRICES, "volume", "amount"):
        bars[name][placeholders] = 0
    repeated = np.flatnonzero(rng.random(count) < pick(rng, 0, 0.03))
    bars = {name: np.append(column, column[repeated]) for name, column in bars.items()}
    if conflicts:
        bars["signal"][count:] += 1
    return pd.DataFrame(bars).sort_values("instant", kind="stable", ignore_index=True)


def draw_values(rng, days):
    """Return the values of one instrument's bars on these days. It may have a stock split."""
    count = len(days)
    factor = np.full(count, pick(rng, 1.0, 1.25))
    if count and rng.random() < 0.3:
        factor[days > rng.choice(days)] *= 2
    path = rng.uniform(10, 90) * np.exp(np.cumsum(rng.normal(0, 0.003, count + 1)))
    first, last = (path[:-1] / factor).round(2), (path[1:] / factor).round(2)
    high = (np.maximum(first, last) + rng.uniform(0, 0.05, count)).round(2)
    low = (np.minimum(first, last) - rng.uniform(0, 0.05, count)).round(2)
    volume = rng.lognormal(6, 1, count).round() * (rng.random(count) > 0.02)
    amount = (volume * rng.uniform(low, high)).round(2)
    columns = (first, high, low, last, volume, amount, rng.normal(size=count).round(4), factor)
    return dict(zip(VALUES, columns, strict=True)) | {"rank": rng.random(count)}


def _timestamps(rng, market):
    """Return the timestamps of an instrument that never misses a bar, and their trading days."""
    days, step = market.days, market.step * MINUTE
    is_end = market.stamp == "end"
    has_auction = is_end and market.kind == "ashares" and rng.random() < 0.4
    nights_before_holidays = rng.random() < 0.3
    evenings = np.append(np.busday_offset(days[0], -1, "forward"), days[:-1])
    spans = []
    for day, evening in zip(days, evenings, strict=True):
        for first, last in market.sessions:
            if first < 0 and np.busday_count(evening, day) > 1 and not nights_before_holidays:
                continue
            midnight = evening + DAY if first < 0 else day
            last = 780 if day == np.datetime64("2024-11-29") else last  # a half day in New York
            spans.append((day, midnight + first * MINUTE, midnight + last * MINUTE, first))
    dates, opens, closes, minutes = map(np.array, zip(*spans, strict=True))
    opens = market.instants(opens) - step * (has_auction & (minutes == 570))
    starts = [np.arange(*span, step) for span in zip(opens, market.instants(closes), strict=True)]
    instants = np.concatenate(starts) + step * is_end
    dates = np.repeat(dates, list(map(len, starts)))
    if rng.random() < 0.2:  # the whole market stops early on one day
        at = rng.integers(len(dates) // 4, len(dates))
        kept = (dates != dates[at]) | (instants <= instants[at])
        instants, dates = instants[kept], dates[kept]
    return instants, dates


def _traded(rng, market, instants, days, *, steady):
    """Return a mask of the timestamps at which one instrument has a bar."""
    count, number = len(days), market.days.searchsorted(days)
    traded = rng.random(count) < (pick(rng, 1, 1, 0.95) if steady else pick(rng, 1, 1, 0.8, 0.25))
    if steady:
        return traded
    if rng.random() < 0.3:  # listed late
        traded &= np.arange(count) >= rng.integers(count * 3 // 4)
    if rng.random() < 0.2:  # delisted
        traded &= np.arange(count) <= rng.integers(count // 2, count)
    if rng.random() < 0.4:  # suspended
        first = rng.integers(1, len(market.days))
        traded &= (number < first) | (number > first + rng.integers(5))
    for at in rng.integers(count, size=rng.integers(3)):  # days that end early or begin late
        traded &= (days != days[at]) | ((instants <= instants[at]) == (rng.random() < 0.7))
    if market.kind == "futures" and rng.random() < 0.3:  # no night session
        traded &= market.local(instants) - days > 8 * 60 * MINUTE
    return traded


def with_another_future(rng, market, bars, later):
    """Return the bars with those in the mask `later` changed, thinned and added to."""
    future = bars[later].drop_duplicates(["instant", "instrument"])
    new = future.drop_duplicates("instant").assign(instrument=pick(rng, "0NEW", "zNEW"))
    strays = future.sample(min(len(future), pick(rng, 0, 1, 3)), random_state=rng)
    strays = strays.assign(instant=strays["instant"] + pick(rng, 2, 3) * MINUTE)
    if rng.random() < 0.1:  # the vendor changes to shorter bars
        delays = np.arange(1, 3) * market.step // 3 * MINUTE
        strays = pd.concat([future.assign(instant=future["instant"] + delay) for delay in delays])
    kept = future[rng.random(len(future)) < pick(rng, 1, 0.7, 0.1)]
    if rng.random() < 0.3:
        kept = kept[kept["instrument"] != rng.choice(market.instruments)]
    future = pd.concat([kept, strays, new[: pick(rng, 0, len(new))]])
    future = future.drop_duplicates(["instant", "instrument"]).sort_values("instant")
    future = future.assign(**draw_values(rng, future["day"].to_numpy()))
    return pd.concat([bars[~later], future], ignore_index=True)
