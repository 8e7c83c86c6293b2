"""Fitting the normalisers on a survey's training windows."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from barstore.errors import SettingsError
from barstore.formatting import listed
from barstore.options import flag
from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.execution.workspace import Workspace
from barstore.pipeline.settings.build_options import WindowSpec
from barstore.pipeline.windows.chunks import LoadedChunk
from barstore.pipeline.windows.find_windows import PlacedChunk, WindowSet
from barstore.store.format.manifest import Stats
from barstore.store.stats import normalisers


def check_features(window: WindowSpec) -> None:
    for option in ("normalise", "clip"):
        named = [own.rpartition("=")[0] for own in getattr(window, option) or ()]
        if unknown := [name for name in named if name and name not in (window.features or ())]:
            raise SettingsError(
                f"{flag(option)} names {listed(unknown)}, but the features are "
                f"{listed(window.features or ())}; choose among those"
            )


def fit(
    space: Workspace,
    market: MarketData,
    window: WindowSpec,
    window_set: WindowSet,
    warnings: list[str],
) -> Stats:
    def each(names: tuple[str, ...], work: normalisers.Work) -> Iterator[Any]:
        narrowed = replace(window, features=names)

        def on_chunk(placed: PlacedChunk) -> Any:
            cover = window_set.cover[placed.first_cover :][: placed.chunk.rows]
            if not len(rows := np.flatnonzero(cover)):
                return {}
            loaded = LoadedChunk(market, narrowed, placed.chunk)
            return work(loaded.values(rows + loaded.own.start), cover[rows].astype(np.float64))

        return space.run("fit", on_chunk, window_set.chunks, lambda own: own.chunk.rows)

    return normalisers.fit(window.normalisers, window.limits, window_set.stats, each, warnings)
