"""One try at writing a store: it takes up an earlier one's work, and ends in publication."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from barstore.errors import BarstoreError
from barstore.pipeline.builder.plan import BuildPlan
from barstore.pipeline.execution.checkpoints import Checkpoints, checkpoints_are_intact
from barstore.pipeline.execution.memory_budget import Budget
from barstore.pipeline.execution.resume_key import resume_key
from barstore.pipeline.execution.workspace import Workspace, workspace
from barstore.pipeline.sources.find_files import described
from barstore.pipeline.sources.formats.parquet import ParquetTable
from barstore.staging import StagingFolder
from barstore.store.base.flat_files import digest
from barstore.store.format.manifest import STORE, Manifest


def check_destination(staging: StagingFolder, out: Path, *, overwrite: bool) -> None:
    """The store that an attempt published just before it was killed is no obstacle to the next."""
    with suppress(BarstoreError):
        overwrite = overwrite or staging.just_published(Manifest.read(out).fingerprint)
    STORE.check_destination(out, overwrite=overwrite)


@contextmanager
def attempt(
    staging: StagingFolder, budget: Budget, key: str | None, shared: Sequence[object] = ()
) -> Iterator[Workspace]:
    """Without a `key`, nothing is kept for a later attempt."""
    if not checkpoints_are_intact(staging.work):
        staging.clear()
    staging.start(key)
    with workspace(staging.work, budget) as space:
        if key is not None:
            space.checkpoints = Checkpoints(space.use_named_scratch(shared))
        yield space


@contextmanager
def attempt_at(job: BuildPlan, staging: StagingFolder) -> Iterator[Workspace]:
    """Frames and streams cannot be told from others, so work on them is never taken up."""
    tables = [own.table for own in job.columns.tables]
    sources = [
        (
            table.name,
            table.file or (digest(table.source.path) if isinstance(table, ParquetTable) else None),
        )
        for table in tables
    ]
    beside = [own for own in (job.settings.window.labels, job.settings.market.universe) if own]
    facts = (
        job.settings.to_json(),
        job.default_features,
        job.budget,
        job.stats_source and job.stats_source.fingerprint,
    )
    key = resume_key(sources, list(map(described, beside)), *facts)
    resumable = all(own for _, own in sources)
    with (
        attempt(staging, job.budget, key if resumable else None, job.shared) as space,
        job.on_cluster(space),
    ):
        yield space
