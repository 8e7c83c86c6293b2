"""Sum the hashes of the rows of --universe and --join, so that an append notices a revision."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.settings.build_options import BuildSettings
from barstore.pipeline.sources.side_tables.universe import Universe
from barstore.store.base.flat_files import unnamed_scratch
from barstore.store.base.units import DAY, Ints
from barstore.store.tail import SideDigest, SideDigests
from barstore.store.time.clock import EARLIEST, Clock

if TYPE_CHECKING:  # a plain build starts sooner without these modules
    from barstore.pipeline.features.feature_plan import FeaturePlan
    from barstore.pipeline.sources.side_tables.joined import JoinedTable

_VALUES_AT_ONCE = 1 << 18
_Hashes = NDArray[np.uint64]


class _Rows(NamedTuple):
    instrument: Ints  # an index into the table's names
    known_from: Ints  # the local time from which a bar can use the row
    day: Ints  # the row's date
    hashes: _Hashes  # of its values


class SideRows:
    """The universe and the side tables of a command. `folder` is for scratch files."""

    def __init__(
        self,
        folder: Path,
        settings: BuildSettings,
        clock: Clock,
        universe: Universe | None,
        features: "FeaturePlan | None",
    ) -> None:
        self.tables: dict[str, Universe | JoinedTable] = {"universe": universe} if universe else {}
        if not features:
            return
        from barstore.pipeline.sources.side_tables.read_joined import SideReading, read_side_tables

        with ExitStack() as files:  # the maps outlive their open files
            scratch = partial(unnamed_scratch, folder, open_files=files)
            reading = SideReading(scratch, clock, settings.market.tz, settings.read.duplicates)
            for number, source in enumerate(features.tables):
                if not any(file.table.one_pass for file in source.files):
                    [self.tables[f"join {number}"]] = read_side_tables([source], reading).tables

    def digests(self, market: MarketData, before: SideDigests | None = None) -> SideDigests:
        """Return the digests up to the market's last bar. Rows in `before` count as they were."""
        bars = market.bars
        until = int(bars.days.clock.local(bars.times(bars.stops - 1)).max())
        return self.digests_until(until, bars.calendar, before)

    def digests_until(
        self, until: int, calendar: Ints, before: SideDigests | None = None
    ) -> SideDigests:
        """Return the digests of the rows that are known at the local time `until`."""
        result = {}
        for key, table in self.tables.items():
            known = (before or {}).get(key) or SideDigest(EARLIEST, {}, {})
            if isinstance(table, Universe):
                names, parts = list(table.instrument_ids), _members(table, calendar)
            else:
                names, parts = list(table.instruments or [""]), _joined_rows(table)
            days, by_instrument = dict(known.days), np.zeros(len(names), np.uint64)
            of_names = _text_hashes(names)
            for rows in parts:
                new = (rows.known_from > known.until) & (rows.known_from <= until)
                hashes = _mixed(_mixed(rows.hashes ^ of_names[rows.instrument]) + _bits(rows.day))
                np.add.at(by_instrument, rows.instrument[new], hashes[new])
                dates, which = np.unique(rows.day[new], return_inverse=True)
                np.add.at(by_day := np.zeros(len(dates), np.uint64), which, hashes[new])
                _add(days, map(str, dates.tolist()), by_day)
            _add(instruments := dict(known.instruments), names, by_instrument)
            result[key] = SideDigest(max(until, known.until), days, instruments)
        return result


def _members(universe: Universe, calendar: Ints) -> Iterator[_Rows]:
    everyone = np.arange(len(universe.instrument_ids))
    for days in np.array_split(calendar, len(calendar) * len(everyone) // _VALUES_AT_ONCE + 1):
        ids, days = np.repeat(everyone, len(days)), np.tile(days, len(everyone))
        ids, days = ids[member := universe.holds(ids, days)], days[member]
        yield _Rows(ids, days * DAY, days, np.zeros(len(ids), np.uint64))


def _joined_rows(table: "JoinedTable") -> Iterator[_Rows]:
    """Yield each row with the values that it brings itself, and not those that it carries on."""
    step, of_columns = _VALUES_AT_ONCE // len(table.columns) + 1, _text_hashes(table.columns)
    of_groups = {table.columns.index(name): _text_hashes(x) for name, x in table.groups.items()}
    for first in range(0, len(table.keys), step):
        ids, at = np.divmod(table.keys[first : first + step], len(table.times))
        values = table.rows["value"][first : first + step] + 0.0  # a copy, and without -0
        is_own = (table.rows["since"][first : first + step] == at[:, None]) & ~np.isnan(values)
        bits = values.view(np.uint64).copy()
        for column, hashes in of_groups.items():
            own = is_own[:, column]
            bits[own, column] = hashes[values[own, column].astype(np.int64)]
        local = table.local[at]
        hashes = (_mixed(bits ^ of_columns) * is_own).sum(1, np.uint64) + _bits(local)
        yield _Rows(ids, local + DAY * (table.known == "next day"), local // DAY, hashes)


def _add(sums: dict[str, int], keys: Iterable[str], hashes: _Hashes) -> None:
    for key, value in zip(keys, hashes.tolist(), strict=True):
        if value:
            sums[key] = (sums.get(key, 0) + value) % 2**64


def _text_hashes(texts: Iterable[str]) -> _Hashes:
    hashes = [xxhash.xxh3_64_intdigest(text.encode(errors="replace")) for text in texts]
    return np.array(hashes, np.uint64)


def _bits(numbers: Ints) -> _Hashes:
    return numbers.astype(np.int64).view(np.uint64)


def _mixed(bits: _Hashes) -> _Hashes:
    """Scramble the bits, so that two changes do not cancel in a sum."""
    for _ in range(2):
        bits = (bits ^ (bits >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    return bits ^ (bits >> np.uint64(32))
