"""Advance the book and its benchmark through the trading days, and record what happens."""

from collections.abc import Iterator

import numpy as np

from barstore.formatting import counted, listed
from barstore.store.base.units import Floats, Ints
from barstore.store.time.clock import day_text
from barstore.train.evaluation.backtest.book import Book, Trades
from barstore.train.settings.backtest_options import BacktestSpec

_STALE_DAYS = 20
_JUMP_DOWN, _JUMP_UP = 0.7, 1.8  # an open over the last close that suggests a split


class Simulation:
    """The book of `spec` over the trading days `days`. Arrays of instruments follow `names`."""

    def __init__(self, spec: BacktestSpec, names: list[str], days: Ints) -> None:
        buy, sell = spec.cost or (0, 0)
        self.book = Book(len(names), spec.top, spec.drop, (buy / 1e4, sell / 1e4))
        self._top, self._names, self._days = spec.top, names, days
        self.closes = np.full(len(names), np.nan)  # each instrument's last
        self.values, self.costs = np.empty((len(days), 2)), 0.0
        self.benchmark_returns, self.turnover = np.zeros((2, len(days)))
        self.held, self.scored = np.zeros((2, len(days)), np.int64)
        self._fixed_benchmark = spec.benchmark is not None
        self._in_benchmark = np.array([name == spec.benchmark for name in names])
        self._marks = np.zeros(len(names))  # of a holding: its last close, or else the price paid
        self._last_bar = np.zeros(len(names), np.int64)
        self._stale, self._jumps = dict[int, int](), dict[int, int]()  # from id to the first day

    def remember(self, closes: Floats) -> None:
        """Take the closes of a day."""
        np.copyto(self.closes, closes, where=~np.isnan(closes))

    def step(
        self, number: int, scores: Floats | None, opens: Floats, closes: Floats, limits: Floats
    ) -> Trades | None:
        """Trade at the open of day `number` if there are scores, and value the book."""
        book, trades, day = self.book, None, int(self._days[number])
        gaps = opens[book.holdings] / self.closes[book.holdings]
        for jumped in book.holdings[(gaps <= _JUMP_DOWN) | (gaps >= _JUMP_UP)].tolist():
            self._jumps.setdefault(jumped, day)
        if scores is not None and (is_scored := ~np.isnan(scores)).any():
            self.scored[number] = np.count_nonzero(is_scored)
            self._in_benchmark = self._in_benchmark if self._fixed_benchmark else is_scored
            before = book.value(opens, self._marks)[0]
            trades = book.trade(scores, opens, self.closes, limits)
            self._marks[trades.ids] = trades.prices
            self.turnover[number] = abs(trades.shares * trades.prices).sum() / before / 2
            self.costs += float(trades.costs.sum())
        # Like the book, the benchmark begins at the first open.
        starts = self.closes.copy() if number else opens
        self.remember(closes)
        returns = (self.closes / starts)[self._in_benchmark]
        if len(returns := returns[~np.isnan(returns)]):
            self.benchmark_returns[number] = returns.mean() - 1
        held = book.holdings
        self.values[number], self.held[number] = book.value(self.closes, self._marks), len(held)
        marks = self.closes[held]
        self._marks[held] = np.where(np.isnan(marks), self._marks[held], marks)
        self._last_bar[held[~(np.isnan(opens[held]) & np.isnan(closes[held]))]] = number
        for stale in held[number - self._last_bar[held] >= _STALE_DAYS].tolist():
            self._stale.setdefault(stale, day)
        return trades

    @property
    def profit(self) -> Floats:
        """What each instrument has earned after costs, in units of the starting cash."""
        profit: Floats = self.book.income + self.book.shares[0] * self._marks
        return profit

    def warnings(self) -> Iterator[str]:
        """Yield what may make the result misleading."""
        if self._stale:
            yield (
                f"holdings had no bar for {_STALE_DAYS} trading days, and kept their last close: "
                f"{self._examples(self._stale)}; if they were delisted, the book is worth less"
            )
        if self._jumps:
            yield (
                f"prices of holdings jump overnight as in a split: {self._examples(self._jumps)}; "
                "give --adjust a column of factors, or use adjusted prices"
            )
        usual = int(np.median(self.scored[self.scored > 0]))
        is_thin = 2 * self.scored < usual
        if 2 * np.count_nonzero(self.scored) <= len(self.scored):  # such as weekly scores
            is_thin &= self.scored > 0
        if len(thin := np.flatnonzero(is_thin)):
            yield (
                f"{counted(len(thin), 'day')} had far fewer scores than the usual {usual:,}, such "
                f"as {self.scored[thin[0]]:,} for the open of {day_text(self._days[thin[0]])}; a "
                "holding without a score is sold, unless nothing has one"
            )
        if usual < self._top:
            yield (
                f"--top {self._top:,} is more than the {counted(usual, 'score')} of a usual day, "
                "so a part of the book stays in cash; lower it"
            )

    def _examples(self, found: dict[int, int]) -> str:
        return listed((f"{self._names[n]} on {day_text(day)}" for n, day in found.items()), 3)
