"""Rebuild only a store's last days, and copy the earlier windows into the places of a fresh build.

A window of plain features depends on its own bars, and its label on the next few days. So the
windows up to a few days before the first change are final. The later ones are found from only those
files that hold their bars.
"""

import datetime as dt
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from barstore import __version__
from barstore.pipeline.append.drift import check_new_days, drift_warnings
from barstore.pipeline.append.match_stored import stored_records
from barstore.pipeline.append.new_bars import reads_alike, unchanged_since
from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.bars.rewrite import rewrite_bars
from barstore.pipeline.builder import checks, stages
from barstore.pipeline.builder.plan import BuildPlan
from barstore.pipeline.builder.report import describe_build, describe_sources
from barstore.pipeline.execution.diagnostics import Diagnostics
from barstore.pipeline.execution.workspace import Workspace, open_workspace
from barstore.pipeline.output.copy_rows import splice_hashes
from barstore.pipeline.output.side_digests import SideRows
from barstore.pipeline.output.write_hashes import day_keys, instrument_ids, write_hashes
from barstore.pipeline.output.write_rows import data_checksums
from barstore.pipeline.output.write_spliced import SplicedWriter
from barstore.pipeline.output.write_store import small_files, write_manifest
from barstore.pipeline.sources.parsing.utc_offsets import UtcOffsets
from barstore.pipeline.sources.scan.batches import BarBatch
from barstore.pipeline.windows.window_set import StoredHistory, WindowSet
from barstore.store.base.arrow_numpy import from_numpy, from_texts
from barstore.store.base.sorted_arrays import offsets_of, ranges
from barstore.store.base.units import DAY, Ints
from barstore.store.format.manifest import DATA, HASHES, INDEX, Manifest
from barstore.store.reader import Store
from barstore.store.tail import BarInterval, Tail, local_days
from barstore.store.time.clock import EARLIEST, day_text

_BYTES_PER_WINDOW = 200  # of memory, while the rows are put in order
_FILL_BARS = 256  # how far back a value for --missing ffill is looked for
_DESCRIBED = "files", "inputs", "instruments", "days", "last_day", "partial_last_day"


class _Recent(NamedTuple):
    """The bars that the windows from one trading day on are made of."""

    market: MarketData
    day: int
    since: int  # the time at which that day begins
    changed: int  # a later time, before which the bars are those that the store has read
    whole_from: Ints  # for each stored instrument, the time from which none of its bars is absent


def _from_time(market: MarketData, time: int) -> MarketData:
    first = (bars := market.bars).first_from(time)
    return replace(market, bars=replace(bars, first=first, counts=bars.stops - first))


class Splice:
    """Rebuilds the store `old` from a plan of all its sources, if only recent days changed."""

    def __init__(
        self, plan: BuildPlan, workspace: Workspace, old: Store, tail: Tail, side_rows: SideRows
    ) -> None:
        self._plan, self._workspace, self._old, self._tail = plan, workspace, old, tail
        self._side_rows, unchanged = side_rows, unchanged_since(old)
        self._calendar, report = local_days(old).calendar, old.manifest.report
        names = {table.name for table in plan.sources.tables if unchanged(table)}
        sources = old.manifest.sources
        self._same = {s["path"]: s for s in sources if s["path"] in names and not s.get("again")}
        self._gone = [s for s in sources if self._same.get(s["path"]) is not s]
        self._is_in_order = report.get("appended_to", [])[-1:] in ([], [report.get("rebuilt_from")])
        self._is_comparable = (
            old.manifest.barstore_version == __version__
            and reads_alike(old, plan.settings)
            and not (old.settings.sql or "refitted_from" in report)
            and side_rows.tables.keys() == tail.side_digests.keys()
            and len(side_rows.tables) == bool(plan.universe) + len(old.settings.join or ())
        )
        self.first_day: str | None = None
        """The first day that `write` computed again."""

    def is_up_to_date(self) -> bool:
        """Return whether the store is a fresh build of these very files."""
        same_files = not self._gone and len(self._same) == len(self._plan.sources.tables)
        return same_files and self._is_comparable and self._is_in_order

    def write(
        self, folder: Path, revised_days: set[int], on_scan: Callable[[MarketData], None]
    ) -> Manifest | None:
        """Write the new store into `folder`. Return None if it takes a full build instead."""
        with ExitStack() as stack:
            if not self._applies() or not (recent := self._read(revised_days, stack)):
                return None
            on_scan(_from_time(recent.market, recent.changed))
            return self._write(folder, recent)

    def _write(self, folder: Path, recent: _Recent) -> Manifest | None:
        old, workspace, state = self._old, self._workspace, self._tail.state
        last_days = _from_time(recent.market, recent.since // DAY * DAY)
        hashed = write_hashes(workspace, workspace.folder, last_days, last_days.bars.counts)
        market = self._with_stopped_instruments(recent)
        if not self._can_fill(market, recent) or not self._is_intact():
            return None
        names = market.bars.instruments
        ids = instrument_ids(names, state.instruments), instrument_ids(names, hashed.last_read)
        kept = (records := stored_records(old))[records["day"] < recent.since // DAY]
        totals = splice_hashes(folder, old.path, kept, workspace.folder, ids)
        windows = stages.find_windows(self._plan, workspace, market)
        last_read = np.array([*state.last_read, EARLIEST])[instrument_ids(state.instruments, names)]
        windows.history = StoredHistory(0, last_read + 1, totals - market.bars.counts)
        shared = None if self._is_in_order else records
        writer = SplicedWriter(workspace, old, state.instruments, shared, recent.day)
        report = self._check(market, windows)
        report |= writer.write(folder, market, windows, self._side_rows.digests(market))
        self.first_day = day_text(recent.day)
        return self._write_manifest(folder, market, report, int(totals.sum()))

    def _applies(self) -> bool:
        """Return whether the stored bars are those of the sources, and labels reach only days."""
        old, settings, state = self._old, self._plan.settings, self._tail.state
        read, window, columns = settings.read, settings.window, self._plan.columns
        return (
            self._is_comparable
            and old.manifest.format_version == 3  # so no derived features, and labels by the day
            and not (settings.market.may_change_day or window.every)
            and not (read.start or read.instruments or state.offsets)
            and (self._is_in_order or not (window.at or state.zone))  # see `SplicedWriter`
            and (columns.clock.zone, {*columns.values}) == (state.zone, {*state.values})
            and all(s.get("span") or not (s["rows"] or "again" in s) for s in old.manifest.sources)
            and bool(self._same)
            and len(old) * _BYTES_PER_WINDOW < settings.resources.memory
        )

    def _read(self, revised_days: set[int], stack: ExitStack) -> _Recent | None:
        """Scan the new and changed files, and the others that the windows they reach need."""
        plan, clock = self._plan, self._plan.columns.clock
        changed = min([int(self._calendar[-1]), *revised_days])
        spans = [source["span"] for source in self._gone if source.get("span")]
        label_days = max(map(int, plan.settings.window.horizons)) + 2
        while True:
            changed = min([changed, *(int(clock.local(np.array(s))[0] // DAY) for s in spans)])
            at = int(self._calendar.searchsorted(changed)) - label_days
            if at <= 0:
                return None
            since = clock.midnight(day := int(self._calendar[at]))
            needed, whole_from = self._history(since)

            def is_needed(name: str, needed: Ints = needed) -> bool:
                if name not in self._same:
                    return True
                first, last = (time // DAY for time in self._same[name]["span"] or (0, -1))
                return bool(((needed >= first) & (needed <= last)).any())

            tables = [mapped for mapped in plan.columns.tables if is_needed(mapped.table.name)]
            if len(tables) in (0, len(plan.columns.tables)):
                return None
            some = replace(
                plan, columns=replace(plan.columns, tables=tables), diagnostics=Diagnostics()
            )
            opening = open_workspace(self._workspace.folder, plan.budget, plan.diagnostics)
            self._workspace = stack.enter_context(opening)  # each can run a stage only once
            market = stages.scan_bars(some, self._workspace, UtcOffsets(), hashed=True)
            scanned = market.scan_counts.spans
            spans = [span for table, span in scanned.items() if table.name not in self._same]
            if all(first >= clock.midnight(changed) for first, _ in spans):
                recent = _Recent(market, day, since, clock.midnight(changed), whole_from)
                return recent if market.bars.instruments else None
            market.release_before(None)

    def _history(self, since: int) -> tuple[Ints, Ints]:
        """Return the calendar days to read, and from when that gives each instrument's every bar.

        An instrument needs a lookback of bars before `since`, and one more day to fill gaps from.
        If it has stopped by then, the tail has those bars.
        """
        records, state = stored_records(self._old), self._tail.state
        goes_on = np.array(state.last_read) >= since
        earlier = records[(records["day"] < since // DAY) & goes_on[records["instrument"]]]
        earlier = earlier[np.argsort(day_keys(earlier["instrument"], earlier["day"]))]
        owner, total = earlier["instrument"], np.cumsum(earlier["count"])
        bars_after = total[owner.searchsorted(owner, "right") - 1] - total
        is_needed = bars_after - np.roll(earlier["count"], -1) < self._old.lookback
        whole_from = np.full(len(goes_on), EARLIEST)
        np.maximum.at(
            whole_from, owner[~is_needed], (earlier["day"][~is_needed] + 1) * np.int64(DAY)
        )
        later = records["day"][records["day"] >= since // DAY]
        return np.union1d(earlier["day"][is_needed], later), whole_from

    def _with_stopped_instruments(self, recent: _Recent) -> MarketData:
        """Add the tail's bars of the instruments that had stopped, and the store's earlier days."""
        market, state = recent.market, self._tail.state
        stopped, columns = np.array(state.last_read) < recent.since, market.columns

        def batches() -> Iterator[BarBatch]:
            names = from_texts(state.instruments)
            for rows in self._tail.rows():
                instruments = names.take(from_numpy(rows.instrument, pa.int64()))
                values = [rows.values[state.values.index(name)] for name in columns.values]
                yield BarBatch(rows.time, instruments, values).where(stopped[rows.instrument])

        if stopped.any():
            rule, earlier = state.rule(), filter(len, batches())
            market = rewrite_bars(self._workspace, market, lambda b: (b, {}), rule, earlier=earlier)
        bars = market.bars
        codes = bars.day_codes | {code for code in state.day_marks if code // 2 < recent.day}
        start = dt.date.fromisoformat(day_text(recent.day))
        return replace(
            market,
            bars=replace(
                bars, day_codes=codes, days=state.rule().trading_days(codes, columns.clock)
            ),
            settings=replace(market.settings, read=replace(market.settings.read, start=start)),
            interval=BarInterval(state.step, state.closed),
            last_read=dict(zip(bars.instruments, bars.times(bars.stops - 1).tolist(), strict=True)),
        )

    def _can_fill(self, market: MarketData, recent: _Recent) -> bool:
        """Return whether --missing ffill needs no value from before the bars that were read."""
        bars = market.bars
        if market.window.missing != "ffill" or not market.missing.any():
            return True
        ids = instrument_ids(self._tail.state.instruments, bars.instruments)
        whole_from = np.append(recent.whole_from, EARLIEST)[ids]
        stops = (bars.first_from(recent.since) - market.window.lookback + 1)[whole_from > EARLIEST]
        first = np.maximum(bars.first_from(whole_from)[whole_from > EARLIEST], stops - _FILL_BARS)
        rows, starts = bars.take(ranges(first, stops - first)), offsets_of(stops - first)[:-1]
        columns = map(market.columns.values.index, market.window.features or ())
        return not len(first) or all(
            np.logical_or.reduceat(~np.isnan(rows.column(n)), starts).all() for n in columns
        )

    def _is_intact(self) -> bool:
        """Return whether the files to copy match their checksums, as new ones would hide damage."""
        old = self._old
        blocks = [
            (name, [number])
            for name in (DATA, HASHES, INDEX)
            for number in range(len(old.manifest.files[name]["xxh3_64"]))
        ]
        found = self._workspace.run("verify", lambda b: old.bad_blocks(*b), blocks, lambda _: 1)
        return not any(list(found))

    def _check(self, market: MarketData, windows: WindowSet) -> dict[str, Any]:
        """Give an append's warnings about the new days."""
        plan, old, workspace = self._plan, self._old, self._workspace
        calendar = market.bars.calendar
        if len(new_days := calendar[calendar > self._calendar[-1]]):
            plan.diagnostics.warnings += drift_warnings(workspace, market, windows, old.stats)
            checks.check_quality(workspace, market, int(new_days[0]))
            checks.warn_of_days_without_members(plan, new_days)
            check_new_days(plan, old, market, windows)
        described = describe_build(plan, market, windows)
        return {key: described[key] for key in _DESCRIBED}

    def _write_manifest(
        self, folder: Path, market: MarketData, new: dict[str, Any], bars: int
    ) -> Manifest:
        """Write the manifest. What only a scan of all sources can count stays as it was."""
        plan, old = self._plan, self._old.manifest
        sources = [self._same.get(each["path"], each) for each in describe_sources(plan, market)]
        rows = old.report["source_rows"] | {"already_stored": 0, "not_selected": 0, "bars": bars}
        rows["total"] = sum(source["rows"] for source in sources)
        repeated = rows["equal_duplicates"] + rows["overruled_duplicates"]
        rows["placeholders"] = max(rows["total"] - bars - repeated, 0)
        windows = new.pop("windows")
        decisions = windows + sum(old.report["left_out"].values())
        report = old.report | new | {"source_rows": rows, "decisions": decisions}
        names = DATA, *small_files(market)
        files = {name: data_checksums(self._workspace, folder / name) for name in names}
        settings = plan.settings.to_json()
        return write_manifest(folder, settings, self._old.stats, files, windows, report, sources)
