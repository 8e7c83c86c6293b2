"""Building a store's windows and statistics again, from bars that are cut off."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from barstore.errors import InputError, NoWindowError
from barstore.pipeline.builder import checks
from barstore.pipeline.builder.build import write_store
from barstore.pipeline.builder.plan import BuildPlan, prepared
from barstore.pipeline.builder.stored_settings import needed_by, replay_store
from barstore.pipeline.execution.workspace import Workspace, workspace
from barstore.pipeline.sources.open_sources import Source
from barstore.pipeline.windows.fit_stats import fit
from barstore.store.format.manifest import TAIL, Stats
from barstore.store.reader import Store
from barstore.store.tail import BarInterval, Tail

_NO_SPLITS = {"valid_from": None, "test_from": None, "embargo": 0, "labels": None}


class Rebuilder:
    def __init__(
        self, store: Store, source: Source, given: Mapping[str, Any], scratch: Path | None
    ) -> None:
        self.store, self._scratch = store, scratch
        self._given = {name: own for name, own in given.items() if name != "labels"}
        self._source = _sources_of(store) if source is None else source
        memory = Tail.read(store).memory if TAIL in store.manifest.files else None
        self._interval = BarInterval(memory.step, memory.closed) if memory and memory.step else None
        refitted = "refitted_from" in store.manifest.report
        self.tolerance = 2e-4 if refitted else 1e-6
        """In deviations. A refit rounds its values a second time."""

    @contextmanager
    def rebuilt(self, until: int | None, **changes: Any) -> Iterator[Store | None]:
        """With the store's statistics. None if the bars up to that local time make no window."""
        with tempfile.TemporaryDirectory(".partial", ".audit.", self._scratch) as folder:
            try:
                with self._job(until, changes) as (job, space):
                    write_store(job, space, Path(folder))
            except NoWindowError:
                yield None
            else:
                yield Store(folder)

    def stats(self, until: int) -> Stats:
        with self._job(until, {"stats_from": None}) as (job, space):
            market = job.read(space)
            window_set = job.window_set(space, market, labels=False, fit=True)
            checks.check_windows(job, market, window_set, needs_fit=False)
            return fit(space, market, job.settings.window, window_set, [])

    @contextmanager
    def _job(
        self, until: int | None, changes: dict[str, Any]
    ) -> Iterator[tuple[BuildPlan, Workspace]]:
        settings, replayed = replay_store(self.store, self._given, **_NO_SPLITS | changes)
        scratch = self._scratch or Path(tempfile.gettempdir())
        with (
            needed_by("store", settings),
            prepared(self._source, settings, scratch, replayed=replayed, until=until) as job,
            workspace(scratch, job.budget) as space,
        ):
            job.interval = self._interval
            yield job, space


def _sources_of(store: Store) -> list[str]:
    files = [own["path"] for own in store.manifest.sources if own.get("bytes") is not None]
    if len(files) < len(store.manifest.sources):
        raise InputError(
            f"{store.path} was built from bars in memory; give them to the audit as its source"
        )
    return list(store.manifest.report.get("inputs") or files)
