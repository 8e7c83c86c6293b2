"""Compare each day's scores with the returns that followed, for the report of a backtest."""

from collections import deque

import numpy as np

from barstore.store.base.units import Floats
from barstore.train.metrics import DECILES, decile_means, mean_of_known, rank_ics

HORIZONS = (1, 2, 5, 10, 20)


class ForecastQuality:
    """Rank ICs and decile means of the returns from the open at which scores trade to later opens.

    Its arrays have an entry for each of `days` days, which is NaN until the return is known.
    """

    def __init__(self, days: int) -> None:
        self.rank_ics = {horizon: np.full(days, np.nan) for horizon in HORIZONS}
        self.deciles = np.full((days, DECILES), np.nan)
        self._recent: deque[tuple[Floats | None, Floats]] = deque(maxlen=max(HORIZONS))

    def add(self, number: int, scores: Floats | None, opens: Floats) -> None:
        """Take the opens of day `number`, and the scores that trade at them."""
        one_date = np.zeros(len(opens), np.int64)
        for horizon in (horizon for horizon in HORIZONS if horizon <= len(self._recent)):
            earlier, entries = self._recent[-horizon]
            if earlier is not None:
                pairs = one_date, earlier, opens / entries - 1
                self.rank_ics[horizon][number - horizon] = rank_ics(*pairs)[0]
                if horizon == 1:
                    self.deciles[number - 1] = decile_means(*pairs)[0]
        self._recent.append((scores, opens))

    @property
    def decay(self) -> dict[int, float]:
        """The mean rank IC by horizon, in trading days."""
        return {horizon: mean_of_known(values) for horizon, values in self.rank_ics.items()}
