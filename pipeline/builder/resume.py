"""Open the workspace of a command, resuming from an earlier attempt's checkpoints if they apply."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

from barstore.errors import BarstoreError
from barstore.pipeline.builder.plan import BuildPlan, side_files_of
from barstore.pipeline.execution.checkpoints import Checkpoints, checkpoints_are_intact
from barstore.pipeline.execution.diagnostics import Diagnostics
from barstore.pipeline.execution.memory_budget import Budget
from barstore.pipeline.execution.resume_key import resume_key
from barstore.pipeline.execution.workspace import Workspace, open_workspace
from barstore.pipeline.sources.find_files import local_file
from barstore.pipeline.sources.formats.parquet import ParquetTable
from barstore.pipeline.sources.table import Table
from barstore.staging import StagingFolder
from barstore.store.base.flat_files import digest
from barstore.store.format.manifest import STORE, Manifest


def check_destination(staging: StagingFolder, out: Path, *, overwrite: bool) -> None:
    """Raise if `out` may not be written. A store that a killed attempt just published may be."""
    with suppress(BarstoreError):
        overwrite = overwrite or staging.just_published(Manifest.read(out).fingerprint)
    STORE.check_destination(out, overwrite=overwrite)


@contextmanager
def keyed_workspace(
    staging: StagingFolder,
    budget: Budget,
    diagnostics: Diagnostics,
    key: str | None,
    shared: Sequence[object] = (),
) -> Iterator[Workspace]:
    """Give a workspace that resumes work with the same `key`. Without a key it saves nothing."""
    if not checkpoints_are_intact(staging.work):
        staging.clear()
    staging.start(key)
    with open_workspace(staging.work, budget, diagnostics) as workspace:
        if key is not None:
            workspace.checkpoints = Checkpoints(workspace.use_named_scratch(shared))
        yield workspace


@contextmanager
def resumable_workspace(plan: BuildPlan, staging: StagingFolder) -> Iterator[Workspace]:
    """Give a workspace that resumes earlier work on the same sources with the same settings."""
    tables = [mapped.table for mapped in plan.columns.tables]
    if plan.feature_plan:
        tables += [part.table for side in plan.feature_plan.tables for part in side.files]
    sources = [(table.name, _identity(table)) for table in tables]
    key, shared = None, _shared_objects(plan)
    if all(identity for _, identity in sources):
        side_files = list(map(local_file, side_files_of(plan.settings)))
        stats = plan.stats_source and plan.stats_source.fingerprint
        settings = plan.settings.to_json(), plan.default_features, plan.budget
        key = resume_key(sources, side_files, stats, *settings)
    with (
        keyed_workspace(staging, plan.budget, plan.diagnostics, key, shared) as workspace,
        plan.cluster.serving(workspace, shared) if plan.cluster else nullcontext(),
    ):
        yield workspace


@contextmanager
def temporary_workspace(plan: BuildPlan, scratch: Path) -> Iterator[Workspace]:
    """Give a workspace for work that is neither resumed nor kept."""
    with ExitStack() as stack:
        if plan.cluster:  # its workers need a folder of named files
            folder = tempfile.TemporaryDirectory(".partial", ".scratch.", scratch, True)
            scratch = Path(stack.enter_context(folder)).absolute()
        workspace = stack.enter_context(open_workspace(scratch, plan.budget, plan.diagnostics))
        if plan.cluster:
            stack.enter_context(plan.cluster.serving(workspace, _shared_objects(plan)))
        yield workspace


def _identity(table: Table) -> object:
    """Return what tells this table from another, or None for a frame or a stream."""
    return table.file or (digest(table.source.path) if isinstance(table, ParquetTable) else None)


def _shared_objects(plan: BuildPlan) -> list[object]:
    """Return the objects that every attempt and every worker has its own copy of."""
    return [*(mapped.table for mapped in plan.columns.tables), *plan.columns.tables]
