"""The stage that computes all features out of core, one range of time after another."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from barstore.errors import InputError, SettingsError
from barstore.formatting import counted, size
from barstore.machine import release_free_memory
from barstore.pipeline.bars.feature_rows import FeatureRowWriter
from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.bars.rewrite import BarBlock
from barstore.pipeline.execution.memory_budget import MB
from barstore.pipeline.execution.workspace import Workspace
from barstore.pipeline.features.feature_maker import FeatureMaker, State
from barstore.pipeline.features.feature_plan import FeaturePlan
from barstore.pipeline.sources.side_tables.joined import JoinLookup
from barstore.pipeline.sources.side_tables.read_joined import SideReading, read_side_tables
from barstore.pipeline.sources.side_tables.universe import Members
from barstore.store.base.sorted_arrays import group_starts, ranges, search, time_slices
from barstore.store.base.units import Floats, Ints
from barstore.store.format.manifest import STORE
from barstore.store.time.clock import EARLIEST, LATEST, day_number

_PROCESS_BYTES = 150 * MB  # the interpreter, its libraries, and what the scan has left behind
_ROW_BYTES = 96  # a bar's number, instrument, times, day and masks
_FEWEST_ROWS = 1 << 12


class EarlierFeatures(NamedTuple):
    """What an append continues from: the store's features at the start of its last day."""

    since: int  # that time
    state_file: Path
    rows: Iterable[BarBlock]  # the features of the tail's bars before it
    first_new_time: Ints  # for each instrument, from when its missing values are not yet counted


def derive_rows(
    workspace: Workspace,
    market: MarketData,
    plan: FeaturePlan,
    members: Members,
    keep: NDArray[np.bool_],
    earlier: EarlierFeatures | None = None,
    state_file: Path | None = None,
) -> MarketData:
    """Return the market with the features of the bars that `keep` selects by their number.

    The state at the start of the last day is saved to `state_file`. An append computes that day
    again from there, because more of its bars may arrive.
    """
    bars, features, log = market.bars, market.window.features or (), workspace.diagnostics
    program, lookup = plan.program, _lookup(workspace, market, plan)
    if program and not earlier:
        remarks = plan.intraday_program() if market.bars_per_day > 1 else program
        log.notes += remarks.notes
        log.warnings += remarks.warnings
    release_free_memory()
    with _saved_state(earlier.state_file) if earlier else nullcontext() as state:
        maker = FeatureMaker(
            features,
            bars.instruments,
            bars.days,
            program=program if features or market.window.where else None,  # a dry run has none
            lookup=lookup,
            members=members,
            max_age=market.settings.market.join_age,
            state=state,
            threads=workspace.budget.threads,
        )
    stage = _Stage(market, maker, FeatureRowWriter(workspace, bars, features), keep, earlier)
    for block in earlier.rows if earlier else ():
        stage.restore(block)
    max_rows, last_day = _block_rows(workspace, market, plan, maker), market.last_day_begins
    for since, until in ((earlier.since if earlier else EARLIEST, last_day), (last_day, LATEST)):
        if state_file and until == LATEST:
            np.savez(state_file, allow_pickle=False, **maker.state())
            workspace.require(state_file)
        first = bars.first_from(since)
        counts = bars.first_from(until) - first
        cuts = [start for start, _ in time_slices(bars.times, first, counts, max_rows)[1:]]
        spans = list(pairwise([since, *cuts, until]))
        mean_rows = partial(lambda rows, _: rows, int(counts.sum()) // len(spans))
        for read in workspace.run("derive", stage.read, spans, mean_rows, local=True):
            stage.compute(*read)
    if lookup and maker.coverage:
        log.notes += lookup.describe(maker.coverage)
    missing = Counter(dict(zip(features, stage.missing.tolist(), strict=True)))
    return replace(market, rows=stage.writer.finish(), missing_features=missing)


@dataclass(eq=False)
class _Stage:
    """Computes the features of each block, applies --missing, and writes the rows to keep."""

    market: MarketData
    maker: FeatureMaker
    writer: FeatureRowWriter
    keep: NDArray[np.bool_]
    earlier: EarlierFeatures | None

    def __post_init__(self) -> None:
        self.missing = np.zeros(len(self.market.window.features or ()), np.int64)

    def restore(self, block: BarBlock) -> None:
        """Write the rows of bars whose features a store has kept."""
        bars, owner = self.market.bars, block.owner
        numbers = search(bars.times, bars.first[owner], bars.stops[owner], block.times)
        block = block.where(kept := self.keep[numbers])
        self.writer.add(block.owner, block.times, numbers[kept], lambda n: (block.values[n], True))

    def read(self, span: tuple[int, int]) -> tuple[Ints, Ints, Ints, Floats]:
        """Return the numbers, instruments, times and columns of the bars of a range of time."""
        bars, columns = self.market.bars, range(len(self.market.columns.values))
        first = bars.first_from(span[0])
        counts = search(bars.times, first, bars.stops, span[1]) - first
        rows, owner = bars.take(numbers := ranges(first, counts)), np.arange(len(counts))
        return numbers, np.repeat(owner, counts), rows.times(), rows.columns(columns)

    def compute(self, numbers: Ints, owner: Ints, times: Ints, read: Floats) -> None:
        """Compute and write the rows of the bars that follow the last ones in time."""
        if not len(numbers):
            return
        lasts = np.append(group_starts(owner)[1:], len(owner)) - 1
        policy = self.market.window.missing
        columns = dict(zip(self.market.columns.values, read, strict=True))
        features = self.maker.advance(owner, times, columns)
        is_new = times >= self.earlier.first_new_time[owner] if self.earlier else None
        keep = self.keep[numbers]
        kept = slice(None) if keep.all() else np.flatnonzero(keep)
        if policy == "error":
            self._check_complete(features, numbers, times, keep)

        def finished(feature: int) -> tuple[Floats, bool]:
            gaps = np.flatnonzero(np.isnan(values := features[feature]))
            self.missing[feature] += len(gaps) if is_new is None else is_new[gaps].sum()
            if policy == "ffill":
                self.maker.fill_forward(feature, values, gaps, owner, lasts)
            return values[kept], len(gaps) > 0

        rejected = False if self.maker.chosen is None else ~self.maker.chosen[kept]
        self.writer.add(owner[kept], times[kept], numbers[kept], finished, rejected)

    def _check_complete(
        self, features: list[Floats], numbers: Ints, times: Ints, keep: NDArray[np.bool_]
    ) -> None:
        """Raise for a missing value, unless its bar only serves as history before --start."""
        market, start = self.market, self.market.settings.read.start
        matters = times >= (market.bars.days.begins(day_number(start)) if start else EARLIEST)
        matters |= keep & (not market.window.every_bars and not market.window.window_of)
        for name, values in zip(market.window.features or (), features, strict=True):
            if (missing := np.isnan(values) & matters).any():
                instrument, time = market.describe_bar(numbers[missing.argmax()])
                raise InputError(
                    f"{instrument} has no {name} at {time}, and --missing is error; correct that "
                    "bar, or use --missing ffill, drop or mean. If the feature is still warming "
                    "up there, give a later --start"
                )


@contextmanager
def _saved_state(path: Path) -> Iterator[State]:
    """Open a store's state, and report one that does not suit its features as damage."""
    try:
        with np.load(path, allow_pickle=False) as state:
            yield state
    except (BadZipFile, EOFError, LookupError, TypeError, ValueError) as error:
        raise STORE.damaged(path.parent, f"{path.name} is unreadable ({error})") from None


def _lookup(workspace: Workspace, market: MarketData, plan: FeaturePlan) -> JoinLookup | None:
    """Read the side tables, and match them with the instruments."""
    if not plan.tables:
        return None
    bars, spec, duplicates = market.bars, market.settings.market, market.settings.read.duplicates
    reading = SideReading(workspace.scratch, market.columns.clock, spec.tz, duplicates)
    joined = read_side_tables(plan.tables, reading)
    lookup = joined.lookup(
        bars.instruments,
        bars.calendar,
        spec.join_age,
        strict=not plan.is_replayed,
        rule=bars.days.rule,
    )
    workspace.diagnostics.notes += joined.notes
    workspace.diagnostics.warnings += [*joined.warnings, *lookup.warnings]
    return lookup


def _block_rows(
    workspace: Workspace, market: MarketData, plan: FeaturePlan, maker: FeatureMaker
) -> int:
    """Return how many bars a block may hold, or raise if --memory is too small for the state."""
    instruments, memory = len(market.bars.instruments), market.settings.resources.memory
    read_ahead = workspace.threads.depth * (len(market.columns.values) + 3)
    columns = read_ahead + 2 * len(plan.joined_columns) + workspace.budget.threads
    for_filling = 8 * instruments * len(market.window.features or ())

    def needed(rows: int) -> int:
        own = _PROCESS_BYTES + for_filling + rows * (_ROW_BYTES + 8 * columns)
        return own + (maker.engine.memory_bytes(rows, market.bars_per_day) if maker.engine else 0)

    rows, fewest = workspace.budget.run_rows, max(_FEWEST_ROWS, instruments)
    while rows > fewest and needed(rows) > memory:
        rows = rows * 3 // 4
    if maker.engine and needed(rows) > memory:
        raise SettingsError(
            f"--memory {size(memory)} is too small for the history that --derive keeps of "
            f"{counted(instruments, 'instrument')}; give at least "
            f"--memory {math.ceil(needed(fewest) / MB)}MB, or use shorter spans"
        )
    return rows
