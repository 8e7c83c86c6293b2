"""Build a store's windows and statistics again from truncated bars."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from barstore.errors import InputError, NoWindowError
from barstore.pipeline.builder.build import run_build
from barstore.pipeline.builder.checks import check_windows
from barstore.pipeline.builder.plan import BuildPlan, plan_build
from barstore.pipeline.builder.resume import temporary_workspace
from barstore.pipeline.builder.stages import find_windows, read_bars
from barstore.pipeline.builder.stored_settings import (
    features_needed_by,
    replay_store,
    stored_interval,
)
from barstore.pipeline.execution.workspace import Workspace
from barstore.pipeline.settings.keywords import BuildOptions
from barstore.pipeline.sources.open_sources import Source
from barstore.pipeline.windows.fit_stats import fit_stats
from barstore.store.format.manifest import TAIL, Stats
from barstore.store.reader import Store
from barstore.store.tail import Tail, local_days
from barstore.store.time.clock import LATEST

_NO_SPLITS = {"valid_from": None, "test_from": None, "embargo": 0, "labels": None}


class Rebuilder:
    """Runs the build's stages with a store's settings, on its bars up to a given local time.

    What the store inferred from its first days is inferred again if the bars go beyond those days.
    """

    def __init__(
        self, store: Store, source: Source, given: Mapping[str, Any], scratch: Path | None
    ) -> None:
        self.store, self._scratch = store, scratch or Path(tempfile.gettempdir())
        self._given = {name: value for name, value in given.items() if name != "labels"}
        self._source = _sources_of(store) if source is None else source
        has_tail = TAIL in store.manifest.files
        self._interval = stored_interval(Tail.read(store).state) if has_tail else None
        self._inferred, self._inferred_until = _inferred_options(store)
        self.tolerance = 2e-4 if "refitted_from" in store.manifest.report else 1e-6
        """In standard deviations. It is wider after a refit, which rounds values a second time."""

    @contextmanager
    def rebuilt(self, until: int | None, **changes: Unpack[BuildOptions]) -> Iterator[Store | None]:
        """Give a temporary store with the same statistics, or None if the bars make no window."""
        with tempfile.TemporaryDirectory(".partial", ".audit.", self._scratch) as folder:
            try:
                with self.planned(until, dict(changes)) as (plan, workspace):
                    run_build(plan, workspace, Path(folder))
            except NoWindowError:
                yield None
            else:
                yield Store(folder)

    def stats(self, until: int) -> Stats:
        """Fit the statistics again, on the bars up to `until`."""
        with self.planned(until, {"stats_from": None}) as (plan, workspace):
            market = read_bars(plan, workspace)
            windows = find_windows(plan, workspace, market, fit=True)
            check_windows(plan, market, windows, needs_fit=False)
            return fit_stats(workspace, market, windows)

    @contextmanager
    def planned(
        self, until: int | None, changes: dict[str, Any], *, needs_labels: bool = False
    ) -> Iterator[tuple[BuildPlan, Workspace]]:
        """Give the plan for the bars up to `until`, with these changes of the settings."""
        afresh = until is not None and until > self._inferred_until
        forgotten = dict.fromkeys(self._inferred if afresh else ())
        instruments = changes.pop("instruments", None)
        settings, kept = replay_store(self.store, self._given, _NO_SPLITS | forgotten | changes)
        interval = None if afresh else self._interval
        with (
            features_needed_by("store", settings),
            plan_build(self._source, settings, self._scratch, replayed=kept, until=until) as plan,
            temporary_workspace(plan, self._scratch) as workspace,
        ):
            narrowed = plan.only_for(tuple(instruments)) if instruments else plan
            yield replace(narrowed, interval=interval, needs_labels=needs_labels), workspace


def _inferred_options(store: Store) -> tuple[list[str], int]:
    """Return the options that the build inferred, and the last local time that it needed.

    Older stores say only in their notes what they inferred, and are allowed three days for it.
    """
    report = store.manifest.report
    if "market_time" not in report:
        notes = " ".join(note for note in report["notes"] if " taken to be " in note)
        days = local_days(store)
        names = [name for name in ("stamp", "sessions") if f"--{name}" in notes]
        return names, days.begins(int(days.calendar[:3][-1]) + 1)
    if not (record := report["market_time"]) or not record["inferred_until"]:
        return [], LATEST
    return record["inferred"], int(np.datetime64(record["inferred_until"], "us").astype(np.int64))


def _sources_of(store: Store) -> list[str]:
    files = [source["path"] for source in store.manifest.sources if source.get("bytes") is not None]
    if len(files) < len(store.manifest.sources):
        raise InputError(
            f"{store.path} was built from bars in memory; give them to the audit as its source"
        )
    return list(store.manifest.report.get("inputs") or files)
