"""Choose the bars whose features are kept: those that a window can be made of."""

from collections.abc import Collection

import numpy as np

from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.execution.workspace import Workspace
from barstore.pipeline.windows import decisions
from barstore.pipeline.windows.chunks import Chunk, LoadedChunk, cut_chunks
from barstore.pipeline.windows.decision_rule import DecisionRule
from barstore.pipeline.windows.decisions import Mask
from barstore.store.time.clock import EARLIEST, day_number


def choose_rows(
    workspace: Workspace, market: MarketData, instruments: Collection[str] | None
) -> Mask:
    """Return, by bar number, whether a bar of one of these `instruments` can be in a window.

    That includes the bars before the last day that a window after an append may need.
    """
    market, bars, window = market.with_features(()), market.bars, market.window
    rule, start = DecisionRule(market), market.settings.read.start
    first_time = bars.days.begins(day_number(start)) if start else EARLIEST
    wanted = np.isin(bars.instruments, list(instruments or bars.instruments))
    (file := workspace.scratch(np.bool_)).reserve(int(bars.stops.max()))
    chosen = file.mapped(writable=True)

    def choose(chunk: Chunk) -> None:
        loaded = LoadedChunk(market, chunk)
        keep = np.repeat(wanted[loaded.instruments], np.diff(loaded.offsets))
        if not window.every_bars:
            ends, _ = rule.find(loaded)
            lengths = np.ones_like(ends)
            if not window.window_of:
                ends = ends[loaded.times[ends] >= first_time]
                firsts = loaded.offsets[loaded.offsets.searchsorted(ends, "right") - 1]
                lengths = np.minimum(ends + 1 - firsts, window.lookback)
            keep &= decisions.coverage(ends, lengths, len(keep)) > 0
        chosen[loaded.bars[loaded.inner]] = keep[loaded.inner]

    chunks = list(cut_chunks(market, workspace.budget))
    list(workspace.run("choose rows", choose, chunks, lambda chunk: chunk.rows, local=True))
    if not window.window_of:
        stops = bars.first_from(market.last_day_begins)
        counts = np.minimum(stops - bars.first, window.lookback)
        for first, count in zip((stops - counts)[wanted], counts[wanted], strict=True):
            chosen[first : first + count] = True
    return chosen
