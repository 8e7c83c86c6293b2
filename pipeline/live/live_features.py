"""Compute the normalised rows of arriving bars, with side tables that may be replaced."""

from collections.abc import Sequence
from copy import copy
from typing import Self

import numpy as np

from barstore.kernels import kernels
from barstore.pipeline.bars.rewrite import BarBlock
from barstore.pipeline.features.feature_maker import FeatureMaker
from barstore.pipeline.features.log1p import signed_log1p
from barstore.pipeline.live.recent_windows import LiveRows
from barstore.pipeline.settings.build_options import WindowSpec
from barstore.pipeline.sources.side_tables.joined import JoinLookup
from barstore.store.format.manifest import ROW_TYPE, Stats
from barstore.store.time.trading_days import TradingDays


class LiveFeatures(FeatureMaker):
    """A `FeatureMaker` whose trading days grow, and that can evaluate provisional bars."""

    def on_days(self, days: TradingDays, lookup: JoinLookup | None) -> Self:
        """Return a maker that shares this one's state, and uses these days and side tables."""
        other = copy(self)
        other._days, other._lookup, other.coverage = days, lookup, None
        return other

    def preview(self) -> Self:
        """Return a maker that computes the next block alone, and leaves this one unchanged."""
        other = copy(self)
        other._last, other.engine = self._last.copy(), self.engine and self.engine.preview()
        return other

    def rows(
        self, bars: BarBlock, columns: Sequence[str], window: WindowSpec, stats: Stats
    ) -> LiveRows:
        """Advance past the bars, and return their rows, marked as final and new."""
        owner, count = bars.owner, len(bars.owner)
        features = self.advance(owner, bars.times, dict(zip(columns, bars.values, strict=True)))
        lasts, lacking = np.flatnonzero(np.diff(owner, append=-1)), np.zeros(count, np.int64)
        normalised = np.empty((len(stats.mean), count), ROW_TYPE)
        for n, name in enumerate(window.features or ()):
            values = features[n].copy()
            gaps = np.flatnonzero(np.isnan(values))
            if window.missing == "ffill":
                self.fill_forward(n, values, gaps, owner, lasts)
            if name in (window.log1p or ()):
                signed_log1p(values)
            if window.missing == "mean":
                values[gaps] = (stats.mean if stats.fill is None else stats.fill)[n]
            else:
                lacking[gaps[np.isnan(values[gaps])]] = n + 1
            limit = np.inf if stats.clip is None else stats.clip[n]
            if not kernels.normalise(values, stats.mean[n], stats.std[n], limit, normalised[n]):
                np.nan_to_num(normalised[n], copy=False)
        flags = np.ones(count, np.bool_)
        is_wanted = flags if self.chosen is None else self.chosen
        return LiveRows(owner, bars.times, normalised.T.copy(), lacking, is_wanted, flags, flags)
