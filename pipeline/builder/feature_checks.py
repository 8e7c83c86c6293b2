"""Notice features that cannot teach a model, and derived features that lack bars."""

import datetime as dt
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from barstore.formatting import counted, listed
from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.bars.sorted_bars import SortedBars
from barstore.pipeline.builder.plan import BuildPlan
from barstore.pipeline.windows.window_set import WindowSet
from barstore.store.base.sorted_arrays import offsets_of, search
from barstore.store.base.units import Ints
from barstore.store.format.feature_kinds import is_price
from barstore.store.format.index import Entries, map_index
from barstore.store.format.manifest import DATA, INDEX, ROW_TYPE, Stats
from barstore.store.time.clock import LATEST, day_number, day_text

if TYPE_CHECKING:  # a plain build starts sooner without these modules
    from barstore.pipeline.features.expressions.graph import FeatureReach

_SAMPLED_WINDOWS, _SAMPLED_BARS = 128, 256  # to measure how much prices vary within a window
_FLAT_SHARE = 0.02  # of a price's standard deviation; one-minute bars of stocks give about 0.001
_ENOUGH_INSTRUMENTS = 0.8  # of the usual number; some are suspended or delisted


def note_flat_prices(
    plan: BuildPlan, folder: Path, market: MarketData, windows: WindowSet, stats: Stats
) -> None:
    """Add a note if price features hardly vary within the windows of the store in `folder`."""
    features, lookback = market.window.features or (), market.window.lookback
    derived = plan.feature_plan.definitions if plan.feature_plan else ()
    prices = [n for n, name in enumerate(features) if is_price(name) and name not in derived]
    entries = Entries.of(map_index(folder / INDEX, market.window.layout)[0])
    sample = np.linspace(0, len(windows) - 1, min(len(windows), _SAMPLED_WINDOWS)).astype(np.int64)
    sample = sample if entries.bars is None else sample[entries.bars[sample] == lookback]
    if not prices or lookback < 2 or not len(sample):
        return
    rows = np.memmap(folder / DATA, ROW_TYPE, "r", shape=(windows.rows, len(features)))
    chosen = entries.start[sample, None] + np.arange(0, lookback, lookback // _SAMPLED_BARS + 1)
    within = [np.sort(rows[chosen, n].std(axis=1, dtype=float))[len(sample) // 2] for n in prices]
    shares = np.array(within) * (stats.std / stats.moments[1])[prices]
    if len(flat := np.flatnonzero(shares < _FLAT_SHARE)):
        names = listed((features[prices[n]] for n in flat), 5)
        plan.diagnostics.notes.append(
            f"prices hardly vary within a window ({names}: about {shares[flat].max():.2%} of their "
            "standard deviation across the store), so a model will learn little from them; train "
            "with --window-norm zscore, or build with returns, as in "
            "--derive 'step = close / lag(close, 1) - 1'"
        )


def lacking_history(
    plan: BuildPlan, market: MarketData, windows: WindowSet, store_began: dt.date | None
) -> str | None:
    """Say so if the bars hold less than the reach of a run's features before a wanted window.

    That is any window that was made, or any from --start on, or else the last one. Bars that go
    back to the day on which the run's store began have all the history that the store had.
    """
    program, bars, window = (
        plan.feature_plan and plan.feature_plan.program,
        market.bars,
        market.window,
    )
    if not program or (store_began and bars.calendar[0] <= day_number(store_began)):
        return None
    firsts = {r: _first_with_reach(bars, r) for r in dict.fromkeys(program.reach.values())}
    reach, ready = max(firsts, key=lambda r: firsts[r].sum()), np.max([*firsts.values()], axis=0)
    day_ends, source = bars.days.deadlines()[:, 0], market.window_bars if window.window_of else bars
    ready_times = np.where(
        ready < bars.stops, bars.times(np.minimum(ready, bars.stops - 1)), LATEST
    )
    ends = source.first_from(ready_times) + window.lookback - 1
    complete_from = np.full(len(ends), LATEST)  # the time of the first window with all its history
    complete_from[ends < source.stops] = source.times(ends[ends < source.stops])
    is_cut = bars.times(bars.first) <= day_ends[0]  # any other instrument may be newly listed
    offsets = offsets_of(windows.counts)
    early = search(windows.times_at, offsets[:-1], offsets[1:], complete_from) - offsets[:-1]
    usual = np.sort(complete_from[is_cut])[(is_cut.sum() - 1) // 2] if is_cut.any() else 0
    start = market.settings.read.start
    wanted = bars.calendar.searchsorted(day_number(start)) if start else len(day_ends) - 1
    if not (count := int(early[is_cut].sum())) and day_ends.searchsorted(usual) <= wanted:
        return None
    result = f"the scores of {counted(count, 'window')} may differ from the store's"
    later = bars.calendar[day_ends.searchsorted(usual) + 1 :]
    noun = "decision bar" if window.window_of else "bar"
    return (
        f"the run's features have a reach of {reach} before the {counted(window.lookback, noun)} "
        f"of a window, and these bars begin too late, on {day_text(bars.calendar[0])}, so "
        f"{result if count else 'windows are left out'}; give earlier bars"
        + (f", or score from --start {day_text(later[0])}" if len(later) else "")
    )


def _first_with_reach(bars: SortedBars, reach: "FeatureReach") -> Ints:
    """Return the number of each instrument's first bar that has this reach before it."""
    from barstore.pipeline.bars.query_history import first_with_history
    from barstore.pipeline.sources.sql.reach import Step

    day_ends = bars.days.deadlines()[:, 0]
    ready = first_with_history(bars, bars.first, Step(same_day=True)) if reach.today else bars.first
    for _ in range(min(reach.days, len(day_ends))):
        day = day_ends.searchsorted(bars.times(np.minimum(ready, bars.stops - 1)))
        ready = search(bars.times, ready, bars.stops, day_ends[day] + 1)
    return ready + reach.bars + max(reach.days - len(day_ends), 0)


def lacking_instruments(plan: BuildPlan, market: MarketData, usual: int) -> list[str]:
    """Return a warning if a run's cross-sections lack many of its store's `usual` instruments."""
    program, bars = plan.feature_plan and plan.feature_plan.program, market.bars
    if universe := plan.universe:  # only its members are needed
        ids = universe.ids(list(universe.instrument_ids))
        usual = min(usual, int(universe.holds(ids, bars.calendar[-1:]).sum()))
    found = len(bars.instruments)
    if not program or not program.has_cross_sections or found >= _ENOUGH_INSTRUMENTS * usual:
        return []
    return [
        f"the run's features compare instruments, and these bars have only {found:,} of the usual "
        f"{usual:,}, so the scores may be wrong; give the bars of all of them, and choose what is "
        "scored with --instruments"
    ]
