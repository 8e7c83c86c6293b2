"""The slow, obvious value of each operator, one bar at a time. It shares no code with barstore."""

import ast
from collections.abc import Callable

import numpy as np
import pandas as pd


def varies(v: np.ndarray) -> bool:
    return len(v) > 1 and v.min() < v.max()


def spread(v: np.ndarray) -> float:
    return v.std(ddof=1) if varies(v) else 0.0 if len(v) > 1 else np.nan


def rank(value: float, among: np.ndarray) -> float:
    found = ((among < value).sum() + ((among == value).sum() + 1) / 2) / len(among)
    return np.nan if np.isnan(value) else min(found, 1)


def line(v: np.ndarray, at: np.ndarray) -> np.ndarray:
    return np.polyfit(at, v, 1) if len(v) > 1 else np.array([np.nan, np.nan])


# Each takes a span's values that are not missing, their positions from 1, and the span's length.
OVER_SPAN: dict[str, Callable] = {
    "first": lambda v, at, n: v[0],
    "count": lambda v, at, n: len(v),
    "sum": lambda v, at, n: v.sum(),
    "mean": lambda v, at, n: v.mean(),
    "min": lambda v, at, n: v.min(),
    "max": lambda v, at, n: v.max(),
    "median": lambda v, at, n: np.median(v),
    "quantile": lambda v, at, n, q: np.quantile(v, q),
    "std": lambda v, at, n: spread(v),
    "var": lambda v, at, n: spread(v) ** 2,
    "skew": lambda v, at, n: pd.Series((v - v.mean()) / v.std()).skew() if varies(v) else np.nan,
    "kurt": lambda v, at, n: pd.Series((v - v.mean()) / v.std()).kurt() if varies(v) else np.nan,
    "rank": lambda v, at, n: rank(v[-1], v) if at[-1] == n else np.nan,
    "argmin": lambda v, at, n: at[v.argmin()],
    "argmax": lambda v, at, n: at[v.argmax()],
    "slope": lambda v, at, n: line(v, at)[0],
    "rsquare": lambda v, at, n: np.corrcoef(v, at)[0, 1] ** 2 if varies(v) else np.nan,
    "resid": lambda v, at, n: v[-1] - np.polyval(line(v, at), n) if at[-1] == n else np.nan,
    "wma": lambda v, at, n: np.average(v, weights=at),
}
OVER_PAIRS: dict[str, Callable] = {
    "corr": lambda a, b: np.corrcoef(a, b)[0, 1] if varies(a) and varies(b) else np.nan,
    "cov": lambda a, b: np.cov(a, b)[0, 1] if len(a) > 1 else np.nan,
}
ACROSS: dict[str, Callable] = {
    "cs_rank": rank,
    "cs_mean": lambda value, among: among.mean(),
    "cs_median": lambda value, among: np.median(among),
    "cs_demean": lambda value, among: value - among.mean(),
    "cs_zscore": lambda value, among: (value - among.mean()) / spread(among),
}
PER_BAR: dict[str, Callable] = {
    "abs": np.abs, "sign": np.sign, "sqrt": np.sqrt, "exp": np.exp,
    "log": np.log, "log1p": np.log1p, "minimum": np.minimum, "maximum": np.maximum,
    "clip": np.clip, "Add": np.add, "Sub": np.subtract, "Mult": np.multiply, "Div": np.divide,
    "Pow": np.power, "USub": np.negative, "Lt": np.less, "LtE": np.less_equal,
    "Gt": np.greater, "GtE": np.greater_equal, "Eq": np.equal, "NotEq": np.not_equal,
    "BitAnd": np.logical_and, "BitOr": np.logical_or, "Invert": np.logical_not,
}  # fmt: skip


class SlowMarket:
    """Evaluates expressions over clean bars, a bar at a time."""

    def __init__(self, bars: pd.DataFrame):
        self.bars = bars
        self.members = bars["member"].to_numpy() if "member" in bars else np.ones(len(bars), bool)
        day, rows = bars["date"].dt.normalize(), pd.Series(np.arange(len(bars)))
        self.first_bar = rows.groupby(bars["instrument"]).transform("min").to_numpy()
        self.first_of_day = rows.groupby([bars["instrument"], day]).transform("min").to_numpy()
        self.day_ends = np.unique(rows.groupby([bars["instrument"], day]).max())
        self.names = {name: bars[name].to_numpy() for name in bars} | {
            "minute_of_day": (bars["date"].dt.hour * 60 + bars["date"].dt.minute).to_numpy(),
            "bar_of_day": rows.to_numpy() - self.first_of_day,
            "weekday": day.dt.day_of_week.to_numpy(),
        }

    def history(
        self, row: int, span: int | str | None, days: int | None, most: int | None = None
    ) -> np.ndarray:
        """The rows of a span, oldest first; none while it is incomplete."""
        if span == "today":
            return np.arange(self.first_of_day[row], row + 1)
        if days is None:
            rows = np.arange(self.first_bar[row], row + 1)
        else:
            ends = self.day_ends[
                (self.day_ends >= self.first_bar[row]) & (self.day_ends < self.first_of_day[row])
            ]
            rows = np.append(ends, row)
        size = days or span
        return rows[-(most or size) :] if len(rows) >= size else rows[:0]

    def over_span(self, name: str, x: np.ndarray, row: int, span=None, *more, days=None) -> float:
        if name in ("lag", "delta"):
            rows = self.history(row, None if days else span + 1, days and days + 1)
            return np.nan if not len(rows) else x[rows[0]] if name == "lag" else x[row] - x[rows[0]]
        rows = self.history(row, span, days, 4 * (days or span) if name == "ema" else None)
        at = np.flatnonzero(~np.isnan(x[rows])) + 1
        if not len(at):
            return 0 if name == "count" and len(rows) else np.nan
        v = x[rows][at - 1]
        if name == "ema":
            weights = (1 - 2 / ((days or span) + 1)) ** (len(rows) - at)
            return (v * weights).sum() / weights.sum()
        return OVER_SPAN[name](v, at, len(rows), *([span] if days and span else more))

    def over_pairs(
        self, name: str, x: np.ndarray, y: np.ndarray, row: int, span=None, days=None
    ) -> float:
        rows = self.history(row, span, days)
        rows = rows[~np.isnan(x[rows] + y[rows])]
        return OVER_PAIRS[name](x[rows], y[rows])

    def across(self, name: str, x: np.ndarray, group: np.ndarray | None = None) -> np.ndarray:
        result = np.full(len(x), np.nan)
        keys = [self.bars["date"]] if group is None else [self.bars["date"], pd.Series(group)]
        for rows in self.bars.groupby(keys).indices.values():
            among = x[rows][self.members[rows] & ~np.isnan(x[rows])]
            if len(among):
                result[rows] = [ACROSS[name](x[row], among) for row in rows]
        return result

    def of(self, instrument: str, x: np.ndarray) -> np.ndarray:
        rows = np.flatnonzero(self.bars["instrument"] == instrument)
        latest = np.searchsorted(self.names["date"][rows], self.names["date"], side="right") - 1
        return np.where(latest >= 0, x[rows[latest]], np.nan)

    def call(self, name: str, args: list, keywords: dict) -> np.ndarray:
        each = range(len(self.bars))
        column = lambda value: np.broadcast_to(np.asarray(value, float), len(self.bars))  # noqa: E731
        if name in PER_BAR:
            args = [column(arg) for arg in args]
            return np.where(np.isnan(args).any(0), np.nan, PER_BAR[name](*args))
        if name == "where":
            return np.where(
                np.isnan(column(args[0])), np.nan, np.where(column(args[0]) != 0, args[1], args[2])
            )
        if name == "fill":
            return np.where(np.isnan(column(args[0])), args[1], args[0])
        if name == "is_missing":
            return np.isnan(column(args[0]))
        if name == "of":
            return self.of(args[0], column(args[1]))
        if name in ACROSS:
            return self.across(name, column(args[0]), *args[1:])
        if name in OVER_PAIRS:
            x, y = column(args[0]), column(args[1])
            return np.array(
                [self.over_pairs(name, x, y, row, *args[2:], **keywords) for row in each]
            )
        x = column(args[0])
        return np.array([self.over_span(name, x, row, *args[1:], **keywords) for row in each])

    def value(self, node: ast.expr):
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self.names[name]
            case ast.UnaryOp(op, operand):
                name, args, keywords = type(op).__name__, [operand], []
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                name, args, keywords = type(op).__name__, [left, right], []
            case ast.Call(ast.Name(name), args, keywords):
                pass
        with np.errstate(all="ignore"):
            result = self.call(
                name,
                [self.value(arg) for arg in args],
                {k.arg: self.value(k.value) for k in keywords},
            )
        return np.where(np.isfinite(result), result, np.nan).astype(float)


def slow_values(bars: pd.DataFrame, expressions: list[str]) -> np.ndarray:
    """Return (expressions, bars) for clean bars that are ordered by instrument and time."""
    market = SlowMarket(bars)
    return np.array([market.value(ast.parse(text, mode="eval").body) for text in expressions])
