"""The user's own labels, from `--labels`."""

import numpy as np
from numpy.typing import NDArray

from barstore.pipeline.windows.labels.labeller import Decisions, Labeller, Labels
from barstore.store.base.units import DAY, Ints
from barstore.store.time.trading_days import TradingDays


class TableLabeller(Labeller):
    """--labels: the user's own values, which are taken to end one horizon after the decision."""

    def compute(self, decisions: Decisions) -> Labels:
        """Look up the labels."""
        table = self._table
        assert table is not None
        local = self._columns.clock.local(decisions.chunk.times[decisions.rows])
        dates = self._bars.days.of_local(local)
        ids = self._table_ids[decisions.instruments]
        labels = table.values_at(dates * DAY if table.daily else local, ids)
        exits, beyond = table_exits(self._bars.days, local, dates, self._horizons[0])
        labels[beyond & self._has_end] = np.nan  # it would reveal what happened after --end
        yield labels, exits


def table_exits(
    days: TradingDays, local: Ints, dates: Ints, horizon: int
) -> tuple[Ints, NDArray[np.bool_]]:
    """Return the exits of the user's own labels, and which of them are after the last bar.

    Beyond the last bar, weekdays stand in for the trading days.
    """
    positions = days.calendar.searchsorted(dates) + horizon
    beyond = np.maximum(positions + 1 - len(days.calendar), 0)
    exit_days = days.calendar[positions - beyond]
    if beyond.any():
        later = np.busday_offset(exit_days.astype("M8[D]"), beyond.clip(max=10_000), "backward")
        exit_days = np.where(beyond > 0, later.astype(np.int64), exit_days)
    return days.moved(local, exit_days), beyond > 0
