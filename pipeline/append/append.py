"""barstore.append: new bars onto the end of a store."""

import warnings
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from barstore.errors import BarstoreWarning
from barstore.formatting import duration, listed
from barstore.options import StrPath, gather
from barstore.pipeline.append.drift import drift_warnings
from barstore.pipeline.append.join_tail import Joiner
from barstore.pipeline.append.new_bars import fresh_bars, scan_like, unchanged_since
from barstore.pipeline.append.update_index import Reindexer
from barstore.pipeline.bars.market_data import DROP_REASONS, MarketData
from barstore.pipeline.builder import checks
from barstore.pipeline.builder.plan import BuildPlan, prepared
from barstore.pipeline.builder.resume import attempt_at
from barstore.pipeline.builder.stored_settings import needed_by, replay_store
from barstore.pipeline.execution.workspace import Workspace
from barstore.pipeline.output.bar_hashes import StoredInstruments, record
from barstore.pipeline.output.extend_files import grown, roll_back
from barstore.pipeline.output.new_manifest import manifest_of
from barstore.pipeline.output.write_store import reserve_rows, write_rows
from barstore.pipeline.output.write_tail import keep_tail
from barstore.pipeline.settings.build_options import APPEND_GROUPS
from barstore.pipeline.sources.change_check import check_unchanged
from barstore.pipeline.sources.open_sources import Source
from barstore.staging import StagingFolder, check_free_space, staging_folder
from barstore.store.base.flat_files import checksums
from barstore.store.base.units import SECOND
from barstore.store.format.manifest import DATA, GROWING, HASHES, INDEX, ROW_TYPE, TAIL, Manifest
from barstore.store.reader import Store, path_of
from barstore.store.tail import BarInterval, Tail, local_days

Facts = dict[str, Any]


def append(
    store: Store | StrPath, source: Source, *, config: StrPath | None = None, **settings: Any
) -> Store:
    """Add the bars of `source` that `store` does not have yet, and open it again.

    They are read with the store's own settings and statistics. The keywords are the flags of
    `barstore append`, which say only how the files are read, and with how much memory.
    """
    return append_bars(store, source, gather(APPEND_GROUPS, settings, config))[0]


def append_bars(
    store: Store | StrPath, source: Source, given: Mapping[str, Any]
) -> tuple[Store, Facts]:
    """Also returns what was added."""
    with staging_folder(path := path_of(store)) as staging:
        roll_back(staging)
        old = Store(path)
        tail, unchanged = Tail.read(old), unchanged_since(old)
        settings, replayed = replay_store(old, given, end=None)
        with (
            needed_by("store", settings),
            prepared(
                source, settings, staging.folder, replayed=replayed, unchanged=unchanged
            ) as job,
        ):
            added: Facts = {"bars": 0, "windows": 0, "instruments": [], "labels": 0}
            if settings.form.sql or not all(unchanged(own) for own in job.tables if own.rows):
                with attempt_at(job, staging) as space:
                    added |= _Append(job, space, old, tail).run(staging)
        new = Store(path)
    for warning in job.warnings:
        warnings.warn(warning, BarstoreWarning, stacklevel=3)
    return new, added | {"notes": job.notes, "warnings": job.warnings}


class _Append:
    def __init__(self, job: BuildPlan, space: Workspace, old: Store, tail: Tail) -> None:
        self._job, self._space, self._old, self._tail = job, space, old, tail
        self._parts, memory = space.folder, tail.memory
        job.interval = BarInterval(memory.step, memory.closed) if memory.step else None

    def run(self, staging: StagingFolder) -> Facts:
        job, space, old = self._job, self._space, self._old
        market, stored_instruments, interval = job.step(space, self._read)
        if market is None or not market.drop_counts["added"]:
            return {}
        first_row, window = old.manifest.rows, job.settings.window
        window_set = space.step(
            lambda: job.window_set(space, market, labels=True, fit=False, first_row=first_row)
        )

        def all_but_rows() -> Facts:
            job.warnings += drift_warnings(space, market, window, window_set, old.stats)
            quality = checks.check_quality(job, space, market, local_days(old).calendar[-1] + 1)
            rows, width = window_set.rows - first_row, len(old.features)
            needed = 2 * rows * width * ROW_TYPE.itemsize + old.manifest.files[INDEX]["bytes"]
            check_free_space(self._parts, needed, "the append")
            reserve_rows(self._parts / DATA, rows, width)
            reindexer = Reindexer(old, self._tail.memory, job.settings, market, window_set)
            counts = reindexer.write(space, self._parts / INDEX)
            path = self._parts / TAIL
            keep_tail(
                space,
                path,
                market,
                window,
                window_set,
                stored_instruments,
                interval,
                counts["windows"],
            )
            space.require(*(self._parts / name for name in old.manifest.files))
            found = {"quality": quality, "missing_cells": window_set.missing_cells}
            return checks.report(job, market, window_set) | found | counts

        report = job.step(space, all_but_rows)
        space.require(*(self._parts / name for name in old.manifest.files))
        report["clipped_cells"] = write_rows(
            space, self._parts / DATA, market, window, window_set, old.stats, first_row
        )
        checks.note_clipped(job, report["clipped_cells"])
        check_unchanged(job.tables)
        old.check_not_replaced(or_appended=True)
        with grown(staging, old.manifest, self._parts):
            manifest = self._manifest(staging.result, market, report, window_set.rows)
            manifest.write(staging.result)
            staging.publish(manifest.fingerprint, manifest.files)
        return {
            "bars": market.drop_counts["added"],
            "windows": manifest.windows - len(old),
            "instruments": sorted(stored_instruments.last.keys() - self._tail.memory.instruments),
            "labels": report["labelled"] - old.manifest.report["labelled"],
            "quality": report["quality"],
        }

    def _read(self) -> tuple[MarketData | None, StoredInstruments, BarInterval]:
        job, space, old, memory = self._job, self._space, self._old, self._tail.memory
        scanned, stored_instruments = (
            scan_like(job, space, old, memory),
            StoredInstruments.of(memory),
        )
        fresh = fresh_bars(job, space, old, self._tail, scanned)
        step = round((scanned.bars.bar_seconds() or 0) * SECOND)
        if not fresh.counts.any():
            return None, stored_instruments, BarInterval(step, False)
        # New checksums are about to be taken of these, and would hide any damage.
        old.check_whole(INDEX)
        old.check_entries()
        for name in GROWING:
            old.check_whole(name, -1)
        self._note_strangeness(scanned, step)
        scanned.drop_counts["already_stored"] = int((scanned.bars.counts - fresh.counts).sum())
        before = old.manifest.files[HASHES]["bytes"]
        stored_instruments = record(
            space, self._parts, stored_instruments, fresh, fresh.counts, before
        )
        joiner = Joiner(job, old, self._tail, scanned)
        interval = joiner.plan.interval if joiner.plan else job.interval or BarInterval(step, False)
        return joiner.join(space, fresh), stored_instruments, interval

    def _note_strangeness(self, scanned: MarketData, step: int) -> None:
        memory, names, said = self._tail.memory, scanned.bars.instruments, self._job.warnings
        if memory.step and step != memory.step and scanned.bars.counts.max() > 16:
            said.append(
                f"the store has bars of {duration(memory.step / SECOND)}, and these are mostly "
                f"{duration(step / SECOND)} apart; check the source"
            )
        if set(names).isdisjoint(memory.instruments):
            said.append(
                f"none of the new bars' instruments ({listed(names, 3)}) is among the store's "
                f"({listed(memory.instruments, 3)}); check that they are spelled alike"
            )

    def _manifest(self, folder: Path, market: MarketData, new: Facts, rows: int) -> Manifest:
        job, old = self._job, self._old.manifest
        now = job.settings.to_json()
        changed = {name: now[name] for name in ("end", "universe", "labels", "night_dates")}
        sources = checks.sources(job, market)
        again = {own["path"] for own in sources if own["bytes"] is not None}
        sources = [*(own for own in old.sources if own["path"] not in again), *sources]
        files = {
            name: checksums(folder / name, entry if name in GROWING else None)
            for name, entry in old.files.items()
        }
        report = _summed(old.report, new | {"source_rows": _row_counts(market)})
        report |= {
            "files": len(sources),
            "appended_to": [*old.report.get("appended_to", ()), old.fingerprint],
        }
        return manifest_of(
            old.settings | changed,
            self._old.stats,
            files,
            windows=new["windows"],
            rows=rows,
            report=report,
            sources=sources,
        )


def _row_counts(market: MarketData) -> Counter[str]:
    counts = Counter({fate: market.drop_counts[fate] for fate in (*DROP_REASONS, "already_stored")})
    counts.update(bars=market.drop_counts["added"] - market.drop_counts["completed"])
    counts.update(merged=market.drop_counts["completed"])
    total = market.row_counts()["total"]
    counts.update(not_selected=total - counts.total(), total=total)
    return counts


def _summed(old: Facts, new: Facts) -> Facts:
    """The report of the whole store. What was assumed and warned of stays the build's."""
    whole = ("instruments", "days", "first_day", "last_day", "labelled", "padded", "splits", "zone")
    report = old | {key: new[key] for key in whole}
    for key in ("source_rows", "left_out", "missing_cells"):
        report[key] = {
            own: old[key].get(own, 0) + new[key].get(own, 0) for own in {**old[key], **new[key]}
        }
    return report | {
        "decisions": new["windows"] + sum(report["left_out"].values()),
        "clipped_cells": old["clipped_cells"] + new["clipped_cells"],
        "inputs": list(dict.fromkeys([*old["inputs"], *new["inputs"]])),
        "quality": {
            kind: {
                "count": own["count"] + new["quality"][kind]["count"],
                "example": own["example"] or new["quality"][kind]["example"],
            }
            for kind, own in old["quality"].items()
        },
    }
