"""Find impossible values in scanned bars, and make prices of 0 or less missing.

Each bar is judged by its own values alone. So the result does not depend on later bars, on the
order of the rows or on how they are divided among files and appends.
"""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from barstore.pipeline.sources.scan.batches import BarBatch
from barstore.pipeline.sources.scan.column_map import Columns
from barstore.store.base.arrow_numpy import from_numpy, to_numpy
from barstore.store.base.units import DAY, Floats, Ints
from barstore.store.time.clock import AS_WRITTEN

FAR_FACTOR = 2
"""How far amount / volume may lie from a bar's prices. Rounding to lots explains less."""
_PRICES = ("open", "high", "low", "vwap")
_WIDE_RANGE = 1.25  # of a bar's highest price to its lowest positive one; usual only near 0
_SIMILAR_SIZE = 10  # a real negative price is within this factor of its bar's close


@dataclass
class BadValues:
    """What a scan has found. The quality checks count the bars only if a flag is set here."""

    high_below_low: bool = False
    negative_volume: bool = False
    far_amounts: set[str | None] = field(default_factory=set)
    """The instruments with an amount / volume that is far from its close. None stands for all."""
    zero_prices: Counter[int] = field(default_factory=Counter)
    """The number of prices that were made missing, by calendar day."""
    first_zero_prices: dict[int, tuple[str, int, str]] = field(default_factory=dict)
    """The instrument, time and column of each day's first such price."""

    def update(self, other: "BadValues") -> None:
        """Add what another scan task has found."""
        self.high_below_low |= other.high_below_low
        self.negative_volume |= other.negative_volume
        self.far_amounts |= other.far_amounts
        for day, example in other.first_zero_prices.items():
            self._add_zero_prices(day, other.zero_prices[day], example)

    def clean(self, batch: BarBatch, columns: Columns) -> list[Floats]:
        """Record the bad values of a batch, and return its values with NaN for false prices."""
        values = dict(zip(columns.values, batch.values, strict=True))
        if "volume" in values and not self.negative_volume:
            self.negative_volume = bool(np.fmin.reduce(values["volume"]) < 0)
        if {"amount", "volume", "close"} <= values.keys() and None not in self.far_amounts:
            factor = None if columns.factor is None else batch.values[columns.factor]
            ratios = amount_ratios(values["amount"], values["volume"], values["close"], factor)
            if len(far := far_rows(ratios)) > len(batch) // 2:  # naming them all would be slow
                self.far_amounts.add(None)
            elif len(far):
                names = batch.instruments.take(from_numpy(far, pa.int64())).unique()
                self.far_amounts.update(names.to_pylist())
        written = values.keys() - columns.computed
        prices = {name: values[name] for name in _PRICES if name in written}
        if "close" in written and any(np.fmin.reduce(p) <= 0 for p in prices.values()):
            is_suspect = (values["close"] > 0) & ~_trades_near_zero(values["close"], prices)
            for name, price in prices.items():
                if (is_false := is_suspect & (price <= 0)).any():
                    values[name] = np.where(is_false, np.nan, price)
                    self._count(batch.where(is_false), name, columns)
        if "high" in values and "low" in values and not self.high_below_low:
            self.high_below_low = bool((values["high"] < values["low"]).any())
        return list(values.values())

    def _count(self, bars: BarBatch, column: str, columns: Columns) -> None:
        encoded, clock = bars.instruments.dictionary_encode(), columns.clock
        names, codes = encoded.dictionary.to_pylist(), to_numpy(encoded.indices, np.int32)
        days = (bars.times if clock.zone == AS_WRITTEN else clock.local(bars.times)) // DAY
        order = np.lexsort((bars.times, np.argsort(np.argsort(names))[codes], days))
        found = np.unique(days[order], return_index=True, return_counts=True)
        for day, first, count in zip(*(part.tolist() for part in found), strict=True):
            row = order[first]
            self._add_zero_prices(day, count, (names[codes[row]], int(bars.times[row]), column))

    def _add_zero_prices(self, day: int, count: int, example: tuple[str, int, str]) -> None:
        self.zero_prices[day] += count
        self.first_zero_prices[day] = min(self.first_zero_prices.get(day, example), example)


def amount_ratios(amount: Floats, volume: Floats, close: Floats, factor: Floats | None) -> Floats:
    """Return each bar's amount / volume as a multiple of its close, which `factor` has adjusted."""
    with np.errstate(all="ignore"):
        ratios = np.multiply(volume, close, dtype=np.float64)
        np.divide(amount, ratios, out=ratios)
        return ratios if factor is None else ratios * factor


def far_rows(ratios: Floats) -> Ints:
    """Return the positions of the `amount_ratios` that are far from 1, in bars with trades."""
    rows = np.flatnonzero((ratios > FAR_FACTOR) | (ratios < 1 / FAR_FACTOR))
    return rows[(ratios[rows] > 0) & (ratios[rows] < np.inf)]


def _trades_near_zero(close: Floats, prices: dict[str, Floats]) -> NDArray[np.bool_]:
    """Return which bars with a positive close can really have traded at 0 or less, as spreads do.

    Such a bar's low and high enclose its other prices. It also shows that its prices are near 0:
    by a wide range, by a negative open as well as a negative low, or by a negative price that is
    above -1 or of about the size of its close.
    """
    low, high, first = (prices.get(name, np.float64("nan")) for name in ("low", "high", "open"))
    stacked = np.array([close, *prices.values()])
    lowest, highest = np.fmin.reduce(stacked), np.fmax.reduce(stacked)
    is_wide = highest / _WIDE_RANGE >= np.fmin.reduce(np.where(stacked > 0, stacked, np.nan))
    is_similar = (-lowest >= close / _SIMILAR_SIZE) & (-lowest / _SIMILAR_SIZE <= close)
    is_near = is_wide | is_similar | ((first < 0) & (low < 0)) | ((lowest < 0) & (lowest > -1))
    return np.asarray(is_near & ~(low > lowest) & ~(high < highest))
