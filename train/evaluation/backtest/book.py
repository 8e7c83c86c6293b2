"""Keep a long-only book of the best-scored instruments, one trading day at a time.

Instruments are numbered in the order of their names, which therefore breaks ties between scores.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from barstore.store.base.units import Floats, Ints

Mask = NDArray[np.bool_]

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
        self.held = np.zeros(count, np.bool_)
        self.income = np.zeros(count)  # the cash that each instrument's trades brought, after costs
        self.blocked_buys = self.blocked_sells = 0

    def trade(self, scores: Floats, opens: Floats, closes: Floats, limit: Floats | float) -> Trades:
        """Trade at `opens`. `closes` are the last before them, and `limit` is a fraction or NaN."""
        moves, has_bar = opens / closes - 1, ~np.isnan(opens)
        sold = self._to_sell(scores, has_bar & ~(moves <= _ROUNDING - limit))
        sold_shares = self.shares[:, sold]
        proceeds = sold_shares * opens[sold] * (1 - self._sell_cost)
        self.cash += proceeds.sum(1)
        self.shares[:, sold], self.held[sold] = 0, False
        self.income[sold] += proceeds[0]

        vacancies = self._top - int(np.count_nonzero(self.held))
        bought = self._to_buy(scores, has_bar & ~(moves >= limit - _ROUNDING), vacancies)
        each = self.cash / max(vacancies, 1)
        self.shares[:, bought] = each[:, None] / (1 + self._buy_cost) / opens[bought]
        self.cash = each * (vacancies - len(bought)) if vacancies else self.cash
        self.held[bought] = True
        self.income[bought] -= each[0]

        ids, shares = np.append(sold, bought), np.append(-sold_shares[0], self.shares[0, bought])
        rates = np.where(shares < 0, -self._sell_cost[0], self._buy_cost[0])
        return Trades(ids, opens[ids], shares, shares * opens[ids] * rates)

    def value(self, prices: Floats) -> Floats:
        """Return the book's value after costs and without them."""
        held = np.flatnonzero(self.held)
        return self.cash + (self.shares[:, held] * prices[held]).sum(1)  # type: ignore[no-any-return]

    def _to_sell(self, scores: Floats, can_sell: Mask) -> Ints:
        """Return the holdings outside the best that are sold, the worst first."""
        outside = self.held.copy()
        outside[_best(scores, ~np.isnan(scores), self._top)] = False
        ids = np.flatnonzero(outside)
        unscored = np.isnan(scores[ids])
        ids = np.append(ids[unscored], _ranked(scores, ids[~unscored])[::-1])
        sold = np.flatnonzero(can_sell[ids])[: self._drop]
        tried = len(ids) if len(sold) != self._drop else sold.max(initial=-1) + 1
        self.blocked_sells += int(tried) - len(sold)
        return ids[sold]

    def _to_buy(self, scores: Floats, can_buy: Mask, vacancies: int) -> Ints:
        """Return the best instruments that can be bought and are not held, the best first."""
        if not vacancies:
            return np.empty(0, np.int64)
        candidates = ~np.isnan(scores) & ~self.held
        bought, blocked = _best(scores, candidates & can_buy, vacancies), candidates & ~can_buy
        if len(bought) == vacancies:  # then only those that rank above the last one were wanted
            last = bought[-1]
            blocked[:last] &= scores[:last] >= scores[last]
            blocked[last:] &= scores[last:] > scores[last]
        self.blocked_buys += int(np.count_nonzero(blocked))
        return bought


def _best(scores: Floats, among: Mask, count: int) -> Ints:
    """Return up to `count` ids with the highest scores, in order, without sorting the others."""
    if len(values := scores[among]) > count:
        among = among & (scores >= np.partition(values, -count)[-count])
    return _ranked(scores, np.flatnonzero(among))[:count]


def _ranked(scores: Floats, ids: Ints) -> Ints:
    return ids[np.argsort(-scores[ids], kind="stable")]
