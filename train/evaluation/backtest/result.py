"""The result of a backtest, its figures, and its summary in words."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from barstore.formatting import counted
from barstore.store.base.units import Floats, Ints
from barstore.store.time.clock import day_text
from barstore.train.evaluation.figures import mean_with_error
from barstore.train.evaluation.summary import text
from barstore.train.metrics import finite_or_none, period_returns

_FEWEST_FOR_VERDICT = 20  # days; the interval of fewer is far too narrow


@dataclass(frozen=True, kw_only=True, eq=False)
class Backtest:
    """A book's history. Values begin at 1 before the first day, and arrays have one entry a day."""

    title: str  # the name of the scores
    settings: str  # the rules of the book, in words
    days_per_year: float
    days: Ints  # counted from 1970
    value: Floats  # at each close
    gross: Floats  # of the same trades without costs
    benchmark: Floats
    benchmark_name: str
    turnover: Floats  # half of the value traded, over the book's value at the open
    held: Ints
    costs: float  # all that was paid, in units of the starting cash
    blocked_buys: int
    blocked_sells: int
    names: list[str]
    profit: Floats  # for each of the names, after costs; the sum is the total return
    rank_ic: Floats  # this and the next two are computed only for a report
    deciles: Floats  # (days, 10)
    decay: dict[int, float]
    retrained: Ints  # the days on which a walk-forward's periods begin
    notes: list[str]
    warnings: list[str]

    @cached_property
    def figures(self) -> dict[str, Any]:
        """The figures that docs/backtesting.md defines. An undefined one is None."""
        returns, benchmark = period_returns(self.value), period_returns(self.benchmark)
        with np.errstate(over="ignore"):
            annual = self.value[-1] ** (self.days_per_year / len(self.days)) - 1
        figures = {
            "total_return": self.value[-1] - 1,
            "annual_return": annual,
            "gross_return": self.gross[-1] - 1,
            "sharpe": self._annual_ratio(returns),
            "max_drawdown": (1 - self.value / np.maximum.accumulate(self.value).clip(1)).max(),
            "turnover": self.turnover.mean(),
            "costs": self.costs,
            "benchmark_return": self.benchmark[-1] - 1,
            "excess_return": self.value[-1] - self.benchmark[-1],
            "information_ratio": self._annual_ratio(returns - benchmark),
        }
        counts = {"blocked_buys": self.blocked_buys, "blocked_sells": self.blocked_sells}
        excess = mean_with_error("daily_excess", returns - benchmark, 1)
        return {key: finite_or_none(figure) for key, figure in figures.items()} | counts | excess

    def _annual_ratio(self, returns: Floats) -> float:
        if len(returns) < 2 or (deviation := returns.std(ddof=1)) < 1e-14:  # only rounding
            return math.nan
        return float(returns.mean() / deviation * math.sqrt(self.days_per_year))

    def to_json(self) -> dict[str, Any]:
        """Return what `barstore backtest --json` prints, but for the paths of its files."""
        dates = list(map(day_text, self.days))
        series = ("value", "gross", "benchmark", "turnover", "held")
        return {
            "scores": self.title,
            "rules": self.settings,
            "benchmark": self.benchmark_name,
            "days": len(dates),
            "first_date": dates[0],
            "last_date": dates[-1],
            **self.figures,
            "by_date": {"date": dates} | {name: getattr(self, name).tolist() for name in series},
            "notes": self.notes,
            "warnings": self.warnings,
        }


def summary_rows(result: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield a heading and a line of text for each figure in the result of `backtest`."""

    def shown(key: str, form: str = "+.2%") -> str:
        return text(result[key], form)

    span = f"from {result['first_date']} to {result['last_date']}"
    gross = f"; {shown('gross_return')} before costs" if result["costs"] else ""
    paid = f"; costs came to {shown('costs', '.2%')} of the starting cash" if gross else ""
    buys, sales = counted(result["blocked_buys"], "buy"), counted(result["blocked_sells"], "sale")
    excess = f"excess return {shown('excess_return')}"
    if (interval := result["daily_excess_interval"]) and result["days"] >= _FEWEST_FOR_VERDICT:
        low, high = interval
        chance = f"is {'above' if low > 0 else 'below'} zero by more than chance explains"
        chance = "cannot be told from zero" if low <= 0 <= high else chance
        yield (
            "verdict",
            f"excess return over the benchmark {shown('daily_excess', '+.3%')} a day (95% interval "
            f"{low:+.3%} to {high:+.3%}): it {chance}",
        )
    yield from {
        "book": result["rules"],
        "days": f"{counted(result['days'], 'trading day')} {span}",
        "return": f"{shown('total_return')} in all, {shown('annual_return')} a year{gross}",
        "risk": f"Sharpe ratio {shown('sharpe', '.2f')}, "
        f"maximum drawdown {shown('max_drawdown', '.1%')}",
        "benchmark": f"{shown('benchmark_return')} for {result['benchmark']}; {excess}, "
        f"information ratio {shown('information_ratio', '.2f')}",
        "trading": f"turnover {shown('turnover', '.1%')} of the book a day{paid}",
        "blocked": f"{buys} and {sales}, for lack of a bar or at the price limit",
    }.items()
    yield from (("note", note) for note in result["notes"])
