"""The options of `backtest`. The docstring of each option is its `--help` text."""

import datetime as dt
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from barstore import keywords as kw
from barstore.options import Settings, integer, items, number, option, path, text


def _costs(value: Any) -> tuple[float, float]:
    with suppress(ValueError):
        if len(costs := list(map(number(0, 5000), items(value)))) in (1, 2):
            return costs[0], costs[-1]
    raise ValueError("one or two numbers of basis points from 0 to 5000, such as 5,15")


def _limit(value: Any) -> float | str:
    if isinstance(value, str) and (value[:1].isalpha() or value[:1] == "_"):
        return value
    with suppress(ValueError):
        return float(number(0.01, 1000)(value.rstrip("%") if isinstance(value, str) else value))
    raise ValueError("a percentage such as 9.5, or a column of a --join table")


def _time_of_day(value: Any) -> dt.time:
    with suppress(ValueError):
        if ":" in str(value):
            return dt.time.fromisoformat(str(value).zfill(5))
    raise ValueError("a time of day such as 14:50")


@dataclass(frozen=True, kw_only=True)
class BacktestSpec(Settings):
    """The rules of the book, and the files to write."""

    top: int = option(50, integer(1), "N")
    """Number of instruments to hold: those with the highest scores."""
    drop: int | None = option(None, integer(0), "N")
    """Sell at most this many holdings a day, the worst first. Default: all that are outside the
    best --top."""
    cost: tuple[float, float] | None = option(None, _costs, "BUY,SELL")
    """Cost of buying and of selling, in basis points of the value traded, such as 5,15. One number
    applies to both. Default: no costs."""
    limit: float | str | None = option(None, _limit, "PERCENT|COLUMN")
    """Price limit in percent, such as 9.5, or the column of a --join table that holds it. An
    instrument that opens this far above its last close cannot be bought, and one that opens this
    far below cannot be sold. Default: no limit."""
    at: dt.time | None = option(None, _time_of_day, "TIME")
    """Of several scores a day, use each instrument's last one at or before this time, such as
    14:50. It still trades at the next day's open. Default: there must be one score a day."""
    benchmark: str | None = option(None, text, "INSTRUMENT")
    """Compare the book with this instrument of the bars. Default: the scored instruments, equally
    weighted."""
    days_per_year: float = option(252, number(1, 366), "DAYS")
    """Number of trading days in a year, used to annualise returns and ratios."""
    report: Path | None = option(None, path, "FILE.html")
    """Also write an HTML report with charts to this file. Default: no report."""
    trades: Path | None = option(None, path, "FILE")
    """Also write every trade to this .csv or .parquet file. Default: no file."""

    def describe(self) -> str:
        """Return the rules in words."""
        buy, sell = self.cost or (0, 0)
        costs = f"costs of {buy:g} bp to buy and {sell:g} bp to sell" if buy or sell else "no costs"
        limit = f"{self.limit:g}%" if isinstance(self.limit, float) else self.limit
        drop = "" if self.drop is None else f", at most {self.drop:,} sold a day"
        return f"top {self.top:,}{drop}, {costs}, " + (
            f"price limit {limit}" if limit else "no price limit"
        )


class BacktestOptions(kw.ReadOptions, total=False):
    """Keywords of `barstore.backtest`: the flags of `barstore backtest`, with underscores."""

    top: kw.Integer
    drop: kw.Integer
    cost: kw.Numbers
    limit: kw.Number
    join: Any
    join_age: kw.Integer
    at: kw.TimeOfDay
    benchmark: kw.Text
    days_per_year: kw.Number
    report: kw.File
    trades: kw.File
