"""Write the manifest of a store after an append."""

from collections import Counter
from pathlib import Path

from barstore.pipeline.append.join_tail import JoinedBars
from barstore.pipeline.append.new_bars import reads_alike
from barstore.pipeline.bars.market_data import DROP_REASONS
from barstore.pipeline.builder.plan import BuildPlan
from barstore.pipeline.builder.report import Report, describe_sources
from barstore.pipeline.output.write_store import write_manifest
from barstore.store.base.flat_files import checksums
from barstore.store.base.units import DAY
from barstore.store.format.manifest import GROWING, Manifest
from barstore.store.reader import Store
from barstore.store.time.clock import EARLIEST, LATEST

_LONGEST_BREAK = 15  # in days, from a night session to its trading day
_REPLACED = (
    "instruments",
    "days",
    "first_day",
    "last_day",
    "labelled",
    "padded",
    "splits",
    "zone",
    "partial_last_day",
    "calendar_version",
)


def write_updated_manifest(
    folder: Path,
    plan: BuildPlan,
    store: Store,
    joined: JoinedBars,
    new: Report,
    ignored_days: set[int],
) -> Manifest:
    """Combine the old manifest with the append's report. Notes and warnings stay the build's."""
    old, current = store.manifest, joined.market.settings.to_json()
    changed = {name: current[name] for name in ("end", "universe", "labels", "night_dates")}
    changed |= {"join": current["join"]} if "join" in current else {}
    sources, alike = describe_sources(plan, joined.market), reads_alike(store, plan.settings)
    earlier = {source["path"]: source for source in old.sources if source["bytes"] is not None}
    for source in sources:
        source["whole"] = joined.whole and not _may_hold(source, ignored_days)
        if before := earlier.get(source["path"]):  # bars that it no longer has stay in the store
            times = [*(source.get("span") or ()), *(before.get("span") or ())]
            source["span"] = [min(times), max(times)] if len(times) == 4 else None
        if before or not alike:
            source["again"] = True
    read_again = {source["path"] for source in sources if source["bytes"] is not None}
    sources = [*(source for source in old.sources if source["path"] not in read_again), *sources]
    report = _summed(old.report, new | {"source_rows": _row_counts(joined)})
    report |= {"files": len(sources)}
    return write_next_manifest(folder, store, changed, new["windows"], report, sources)


def _may_hold(source: Report, days: set[int]) -> bool:
    """Return whether a source may have bars of these trading days, which a night may precede."""
    first, last = (time // DAY for time in source.get("span") or (EARLIEST, LATEST))
    return any(first - 1 <= day <= last + _LONGEST_BREAK for day in days)


def write_next_manifest(
    folder: Path,
    store: Store,
    changed_settings: Report,
    windows: int,
    report: Report,
    sources: list[Report],
) -> Manifest:
    """Write the manifest for the files in `folder`, which continue `store`."""
    old = store.manifest
    files = {
        name: checksums(folder / name, entry if name in GROWING else None)
        for name, entry in old.files.items()
    }
    report = report | {"appended_to": [*old.report.get("appended_to", ()), old.fingerprint]}
    report.pop("changes", None)  # those of a rebuild before this append
    settings = old.settings | changed_settings
    return write_manifest(folder, settings, store.stats, files, windows, report, sources)


def _row_counts(joined: JoinedBars) -> Counter[str]:
    dropped, total = joined.market.drop_counts, joined.market.row_counts()["total"]
    counts = Counter({reason: dropped[reason] for reason in (*DROP_REASONS, "already_stored")})
    counts.update(bars=joined.added - joined.completed, merged=joined.completed)
    counts.update(not_selected=total - counts.total(), total=total)
    return counts


def _summed(old: Report, new: Report) -> Report:
    report = old | {key: new[key] for key in _REPLACED}
    for key in ("source_rows", "left_out", "missing_cells"):
        report[key] = old[key] | {name: old[key].get(name, 0) + n for name, n in new[key].items()}
    report["quality"] = {
        kind: {
            "count": finding["count"] + new["quality"][kind]["count"],
            "example": finding["example"] or new["quality"][kind]["example"],
        }
        for kind, finding in old["quality"].items()
    }
    return report | {
        "decisions": new["windows"] + sum(report["left_out"].values()),
        "clipped_cells": old["clipped_cells"] + new["clipped_cells"],
        "columns": sorted({*old.get("columns", ()), *new["columns"]}),
        "inputs": list(dict.fromkeys([*old["inputs"], *new["inputs"]])),
    }
