"""Keep a long-only book of the best-scored instruments, one trading day at a time.

Instruments are numbered in the order of their names, which therefore breaks ties between scores.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from barstore.store.base.units import Floats, Ints

_SPARE = 16  # ranked beyond twice the book's size, so that all rarely need to be
_ROUNDING = 1e-12  # 9 / 10 - 1 is a little above -0.1, and is still a fall of 10%


class Trades(NamedTuple):
    """One day's trades, the sales first. Amounts are in units of the starting cash."""

    ids: Ints
    prices: Floats
    shares: Floats  # negative for a sale
    costs: Floats


class Book:
    """Cash and shares, which start as 1 in cash. `cost` is for buying and selling, as fractions.

    `cash` and `shares` have two rows: after costs, and for the same trades without costs.
    """

    def __init__(self, count: int, top: int, drop: int | None, cost: tuple[float, float]) -> None:
        self._top, self._drop = top, drop
        self._buy_cost, self._sell_cost = (np.array([[each], [0]]) for each in cost)
        self.cash, self.shares = np.ones(2), np.zeros((2, count))
        self._held, self.holdings = np.zeros(count, np.bool_), np.empty(0, np.int64)
        self.income = np.zeros(count)  # the cash that each instrument's trades brought, after costs
        self.blocked_buys = self.blocked_sells = 0

    def trade(self, scores: Floats, opens: Floats, closes: Floats, limits: Floats) -> Trades:
        """Trade at `opens`. `closes` are the last before them; `limits` are fractions or NaN."""

        def can_trade(ids: Ints, side: int) -> NDArray[np.bool_]:
            moves = side * (opens[ids] / closes[ids] - 1)
            return ~(np.isnan(opens[ids]) | (moves >= limits[ids] - _ROUNDING))

        best = _leaders(scores, 2 * self._top + _SPARE)
        worst = self._worst_first(scores, best[: self._top])
        sold, blocked = _first_possible(worst, can_trade(worst, -1), self._drop)
        self.blocked_sells += blocked
        sold_shares = self.shares[:, sold]
        proceeds = sold_shares * opens[sold] * (1 - self._sell_cost)
        self.cash += proceeds.sum(1)
        self.shares[:, sold], self._held[sold] = 0, False
        self.income[sold] += proceeds[0]

        vacancies = self._top - len(self.holdings) + len(sold)
        wanted = best[~self._held[best]]
        if np.count_nonzero(possible := can_trade(wanted, 1)) < vacancies:
            best = _leaders(scores, len(scores))
            possible = can_trade(wanted := best[~self._held[best]], 1)
        bought, blocked = _first_possible(wanted, possible, vacancies)
        self.blocked_buys += blocked
        each = self.cash / max(vacancies, 1)
        self.shares[:, bought] = each[:, None] / (1 + self._buy_cost) / opens[bought]
        self.cash = each * (vacancies - len(bought)) if vacancies else self.cash
        self._held[bought] = True
        self.holdings = np.flatnonzero(self._held)
        self.income[bought] -= each[0]

        ids, shares = np.append(sold, bought), np.append(-sold_shares[0], self.shares[0, bought])
        rates = np.where(shares < 0, -self._sell_cost[0], self._buy_cost[0])
        return Trades(ids, opens[ids], shares, shares * opens[ids] * rates)

    def value(self, prices: Floats, otherwise: Floats) -> Floats:
        """Return the book's value after costs and without them. `otherwise` fills in NaN prices."""
        held = self.holdings
        prices = np.where(np.isnan(prices[held]), otherwise[held], prices[held])
        values: Floats = self.cash + (self.shares[:, held] * prices).sum(1)
        return values

    def _worst_first(self, scores: Floats, best: Ints) -> Ints:
        """Return the holdings that are not among the `best`: the unscored, and then the worst."""
        outside = self._held.copy()
        outside[best] = False
        ids = np.flatnonzero(outside)
        unscored = np.isnan(scores[ids])
        return np.append(ids[unscored], _ranked(scores, ids[~unscored])[::-1])


def _first_possible(ids: Ints, possible: NDArray[np.bool_], count: int | None) -> tuple[Ints, int]:
    """Return the first `count` possible ids, and how many others were passed over for them."""
    taken = np.flatnonzero(possible)[:count]
    tried = int(taken.max(initial=-1)) + 1 if len(taken) == count else len(ids)
    return ids[taken], tried - len(taken)


def _leaders(scores: Floats, count: int) -> Ints:
    """Return at least the `count` best scored ids, or all, in order. The others are not sorted."""
    cut = -np.partition(-scores, count - 1)[count - 1] if count <= len(scores) else np.nan
    return _ranked(scores, np.flatnonzero(scores >= (-np.inf if np.isnan(cut) else cut)))


def _ranked(scores: Floats, ids: Ints) -> Ints:
    return ids[np.argsort(-scores[ids], kind="stable")]
