"""Labels that are measured between prices of later days: `--label next-open` and `--label vwap`."""

from abc import abstractmethod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from barstore.pipeline.windows.chunks import LoadedChunk
from barstore.pipeline.windows.labels.labeller import Decisions, Labeller, Labels, returns_between
from barstore.store.base.sorted_arrays import group_starts, offsets_of, ranges, search
from barstore.store.base.units import Floats, Ints
from barstore.store.time.clock import day_text

_MAX_OFFSET = 0.05  # of a day's VWAP from its closes; adjusting for dividends moves them this far
_MAX_SHIFT = 0.01  # of that offset from entry to exit, which would be a false return
_MAX_FIRST_MOVE = 0.12  # from a day's VWAP to its close, if the day has only one bar


class DayPrices(NamedTuple):
    """One price for each of some days, and how far it lies from the closes of that day."""

    price: Floats
    time: Ints  # when the price became known
    offset: Floats  # the logarithm of its ratio to the closes, or NaN if unknown
    noise: Floats  # the offset that moves within the bars can explain


class NextDayLabeller(Labeller):
    """The return from a price on the next trading day to that price one horizon later."""

    @abstractmethod
    def price(self, first: Ints, counts: Ints) -> DayPrices:
        """Return the price of each day, which is given as a range of bars."""

    def entries(self, decisions: Decisions) -> tuple[Floats, Ints]:
        """Return the next trading day's price, and when it became known."""
        days = self._deadlines[:, -1].searchsorted(decisions.chunk.times[decisions.rows])
        return self._day_prices(decisions.chunk, decisions.instruments, days + 1)[:2]

    def compute(self, decisions: Decisions) -> Labels:
        """Yield the returns. Decisions of one instrument and day share theirs."""
        chunk = decisions.chunk
        days = self._deadlines[:, -1].searchsorted(chunk.times[decisions.rows])
        unique = group_starts(decisions.instruments * len(self._deadlines) + days)
        repeats = np.diff(unique, append=len(days))
        days, instruments = days[unique], decisions.instruments[unique]
        entry = self._day_prices(chunk, instruments, days + 1)
        for horizon in self._horizons:
            exit = self._day_prices(chunk, instruments, days + 1 + horizon)
            labels = returns_between(entry.price, exit.price)
            wrong = _disagree(entry, exit) & ~np.isnan(labels)
            labels[wrong] = np.nan
            if len(new := np.flatnonzero(wrong & (exit.time >= decisions.new_from[instruments]))):
                at, name = new[0], self._bars.instruments[instruments[new[0]]]
                ratios = " and ".join(
                    f"{np.exp(prices.offset[at]):.4g} times the close on {day_text(day)}"
                    for prices, day in zip(
                        (entry, exit), self._bars.calendar[days[at] + 1 :: horizon], strict=False
                    )
                )
                decisions.withheld.add(int(repeats[new].sum()), f"for {name} it is {ratios}")
            yield np.repeat(labels, repeats), np.repeat(exit.time, repeats)

    def _day_prices(self, chunk: LoadedChunk, instruments: Ints, days: Ints) -> DayPrices:
        day_ends, (prices, offsets, noise) = self._deadlines[:, -1], np.full((3, len(days)), np.nan)
        result = DayPrices(prices, day_ends.take(days, mode="clip"), offsets, noise)
        known = np.flatnonzero(days < len(day_ends))
        first, stop = self._bars.first[instruments[known]], self._bars.stops[instruments[known]]
        first = search(chunk.times_at, first, stop, day_ends[days[known] - 1] + 1)
        counts = search(chunk.times_at, first, stop, day_ends[days[known]] + 1) - first
        if (traded := counts > 0).any():
            for whole, part in zip(result, self.price(first[traded], counts[traded]), strict=True):
                whole[known[traded]] = part
        return result


class NextOpenLabeller(NextDayLabeller):
    """--label next-open."""

    def price(self, first: Ints, counts: Ints) -> DayPrices:
        """Return the open and the time of each day's first bar."""
        rows, zeros = self._bars.take(first), np.zeros(len(first))
        return DayPrices(rows.column(*self.required_columns), rows.times(), zeros, zeros)


class VwapLabeller(NextDayLabeller):
    """--label vwap."""

    reads_whole_days = True

    def price(self, first: Ints, counts: Ints) -> DayPrices:
        """Return each day's amount divided by its volume, and the time of its last bar.

        The offset compares it with the closes, weighted by volume. A bar trades at about the prices
        between the previous close and its own, which gives the noise. The day's first bar has no
        previous close, so its noise follows from its share of the volume.
        """
        rows, starts = self._bars.take(ranges(first, counts)), offsets_of(counts)[:-1]
        amounts, volumes = map(rows.column, self.required_columns)
        close = self._columns.close
        closes = np.full(len(amounts), np.nan) if close is None else rows.column(close)

        def total(values: Floats) -> Floats:
            return np.add.reduceat(np.where(closes > 0, values, 0), starts)

        with np.errstate(all="ignore"):
            if self._columns.factor is not None:
                amounts *= rows.column(self._columns.factor)
            amount, volume = np.add.reduceat(amounts, starts), np.add.reduceat(volumes, starts)
            prices = np.where(volume > 0, amount / volume, np.nan)
            moves = np.nan_to_num(abs(np.diff(closes, prepend=0)))
            moves[starts] = _MAX_FIRST_MOVE * closes[starts] * volumes[starts] / volume
            at_closes = total(closes * volumes)
            offsets, noise = np.log(total(amounts) / at_closes), total(moves * volumes) / at_closes
        return DayPrices(prices, self._bars.times(first + counts - 1), offsets, abs(noise))


def _disagree(entry: DayPrices, exit: DayPrices) -> NDArray[np.bool_]:
    """Return where a price is far from its day's closes, or the two are on different scales."""
    with np.errstate(invalid="ignore"):
        far = np.fmax(abs(entry.offset) - entry.noise, abs(exit.offset) - exit.noise) > _MAX_OFFSET
        shift = abs(exit.offset - entry.offset)
        return far | (shift > _MAX_SHIFT + np.hypot(entry.noise, exit.noise))
