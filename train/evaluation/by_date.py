"""Compare the scores of each date with its labels, and collect the figures of all dates."""

from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from barstore.store.base.sorted_arrays import group_order, ranges
from barstore.store.base.units import Floats
from barstore.store.format.label_kinds import Horizon
from barstore.store.reader import Store
from barstore.train.evaluation.match_windows import ScoredWindows, WindowMatcher
from barstore.train.metrics import DECILES, Sections, outer_deciles, rank_ics, ratio

Columns = dict[Any, NDArray[Any]]
"""Arrays by name, with one entry for each date."""


class _Leg(NamedTuple):
    """The windows of each date's highest or lowest decile."""

    dates: Sections
    instruments: NDArray[np.int32]
    labels: Floats


class _Holdings:
    """Follows one leg of the long-short portfolio from date to date."""

    def __init__(self, instruments: int) -> None:
        self.returns = np.zeros(instruments)  # what each instrument added to the leg's returns
        self._last_held, self._dates = np.full(instruments, -2), 0

    def add(self, leg: _Leg) -> Floats:
        """Take the next dates, and return the fraction of each that is newly held."""
        counts = leg.dates.counts
        if not counts.any():
            return np.full(len(counts), np.nan)
        np.add.at(self.returns, leg.instruments, leg.labels / leg.dates.spread(counts))
        numbers = self._dates + np.cumsum(counts > 0) - 1  # a date without a portfolio is skipped
        order = group_order(leg.instruments)
        names, held = leg.instruments[order], leg.dates.spread(numbers)[order]
        before, bounds = np.roll(held, 1), Sections.of(names).bounds
        before[bounds[:-1]] = self._last_held[names[bounds[:-1]]]
        self._last_held[names[bounds[:-1]]] = held[bounds[1:] - 1]
        self._dates = numbers[-1] + 1
        is_new = np.empty(len(order))
        is_new[order] = before != held - 1
        return np.where(numbers > 0, leg.dates.mean(is_new), np.nan)


class DateFigures(NamedTuple):
    """The figures of each date that has a window with a score and a label."""

    shared: Columns  # `time`, `day`, `split`, `windows`, `market`, and for each pair of tables
    tables: list[Columns]  # `ic`, `rank_ic`, `long`, `short`, `turnover`, `explained`
    decay: list[Columns]  # for each table and horizon, the rank IC of the dates that have one
    by_instrument: list[Floats]  # for each table, the parts of the sum of long-short returns
    deciles: list[Floats]  # for each table, each decile's mean label (in a block, by date)


def measure_dates(matcher: WindowMatcher, split: str, horizon: Horizon) -> DateFigures | None:
    """Return the figures of each date, or None if no window has a score and a label."""
    count = len(matcher.store.instruments)
    holdings = [(_Holdings(count), _Holdings(count)) for _ in matcher.tables]
    blocks, sums, known = [], *np.zeros((2, len(matcher.tables), DECILES))
    for block, legs in matcher.map(partial(_measure, matcher.store, horizon), split):
        for columns, sides, followed in zip(block.tables, legs, holdings, strict=True):
            columns["turnover"] = np.mean([*map(_Holdings.add, followed, sides)], axis=0)
        for n, means in enumerate(block.deciles):
            # `cumsum` adds date by date, so the rounding does not depend on the blocks.
            sums[n] = np.vstack([sums[n], np.nan_to_num(means)]).cumsum(0)[-1]
            known[n] += (~np.isnan(means)).sum(0)
        blocks.append(block._replace(deciles=[]))
    if not any(len(block.shared["day"]) for block in blocks):
        return None
    return DateFigures(
        _joined(block.shared for block in blocks),
        [*map(_joined, zip(*(block.tables for block in blocks), strict=True))],
        [*map(_joined, zip(*(block.decay for block in blocks), strict=True))],
        [long.returns - short.returns for long, short in holdings],
        list(ratio(sums, known)),
    )


def _joined(blocks: Iterable[Columns]) -> Columns:
    parts = defaultdict(list)
    for block in blocks:
        while block:
            name, values = block.popitem()
            parts[name].append(values)
    return {name: np.concatenate(parts.pop(name)) for name in list(parts)}


def _measure(
    store: Store, horizon: Horizon, windows: ScoredWindows
) -> tuple[DateFigures, list[list[_Leg]]]:
    """Return the figures of one block, and the long and the short leg of each table."""
    numbers, dates, scores = windows.numbers, windows.dates, windows.scores
    labels = store.labels(horizon).take(numbers)
    if not (kept := np.isfinite(labels)).all():
        numbers, labels, dates = numbers[kept], labels[kept], dates.where(kept)
        scores = [x[kept] for x in scores]
    is_judged, dates = dates.counts > 0, Sections(np.unique(dates.bounds))
    firsts, instruments = numbers[dates.bounds[:-1]], store.entries.instrument.take(numbers)
    shared: Columns = {
        "time": store.score_dates(firsts),
        "day": store.entries.date[firsts],
        "split": store.entries.split[firsts],
        "windows": dates.counts,
        "market": dates.mean(labels),
    }
    ranks = [dates.ranks(x) for x in scores] if len(scores) > 1 else []
    for a, b in combinations(range(len(ranks)), 2):
        shared[a, b] = dates.correlation(ranks[a], ranks[b])
    label_ranks, deviations = dates.ranks(labels), dates.deviations(labels)
    result, legs = DateFigures(shared, [], [], [], []), list[list[_Leg]]()
    for x, all_scores, explained in zip(scores, windows.scores, windows.explained, strict=True):
        order, ordered = dates.sort(x)
        positions = dates.positions(ordered)
        columns: Columns = {
            "ic": dates.correlation(dates.deviations(x), deviations),
            "rank_ic": dates.correlation(dates.centred(positions), label_ranks.take(order)),
            "explained": explained[is_judged],
        }
        for name in ("ic", "rank_ic"):
            columns[name][columns["explained"]] = 0
        deciles, varies, in_order = dates.deciles(positions), dates.varies(ordered), labels[order]
        result.deciles.append(means := deciles.mean(in_order).reshape(-1, DECILES))
        means[~varies] = np.nan
        legs.append([])
        for name, ends in zip(("long", "short"), outer_deciles(deciles.counts > 0), strict=True):
            counts = deciles.counts[ends] * varies
            rows = ranges(deciles.bounds[ends], counts)
            leg_dates = Sections(np.append(0, counts.cumsum()))
            legs[-1].append(_Leg(leg_dates, instruments[order[rows]], in_order[rows]))
            columns[name] = means.ravel()[ends]
        result.tables.append(columns)
        result.decay.append({horizon: columns["rank_ic"]})
        for other in set(store.horizons) - {horizon}:
            keys = windows.dates.spread(np.arange(len(explained)))
            found = rank_ics(keys, all_scores, store.labels(other).take(windows.numbers))
            result.decay[-1][other] = np.where(explained[windows.dates.counts > 0], 0, found)
    return result, legs
