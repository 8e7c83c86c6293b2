"""The writing that build, append and refit share, before and after the rows."""

from pathlib import Path
from typing import Any

from barstore import __version__
from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.execution.workspace import Workspace
from barstore.pipeline.output.write_index import IndexContent, write_index
from barstore.pipeline.output.write_rows import reserve_rows
from barstore.pipeline.output.write_tail import write_tail_file
from barstore.pipeline.windows.window_set import WindowSet
from barstore.store.format import manifest
from barstore.store.format.index import entry_bytes
from barstore.store.format.manifest import DATA, HASH_DAYS, HASHES, INDEX, ROW_TYPE, TAIL
from barstore.store.format.schema import StoredSettings
from barstore.store.tail import SideDigests


def small_files(market: MarketData) -> tuple[str, ...]:
    """Return the names of a store's files other than the data file and the manifest."""
    return INDEX, TAIL, HASHES, HASH_DAYS, *[manifest.FEATURE_STATE] * bool(market.rows)


def data_and_index_bytes(market: MarketData, windows: WindowSet) -> int:
    """Return the size of the data file and the index of a new store."""
    row_bytes = len(market.window.features or ()) * ROW_TYPE.itemsize
    return windows.rows * row_bytes + len(windows) * entry_bytes(market.window.layout)


def write_index_and_tail(
    workspace: Workspace,
    folder: Path,
    market: MarketData,
    windows: WindowSet,
    index: IndexContent,
    digests: SideDigests | None = None,
) -> dict[str, Any]:
    """Reserve the data file, write the index and the tail, and return their part of the report."""
    features = market.window.features or ()
    reserve_rows(folder / DATA, windows.rows - windows.history.rows, len(features))
    counts = write_index(workspace, folder / INDEX, index, market.window)
    write_tail_file(
        folder / TAIL, market, windows, index.total, workspace.budget.chunk_rows, digests or {}
    )
    require_files(workspace, folder, market)
    schemas = {id(mapped.table.schema): mapped.table.schema for mapped in market.columns.tables}
    return counts | {"columns": sorted({name for each in schemas.values() for name in each.names})}


def require_files(workspace: Workspace, folder: Path, market: MarketData) -> None:
    """Make later checkpoints depend on the store's files. Call it after a resumed step too."""
    workspace.require(*(folder / name for name in (DATA, *small_files(market))))


def write_manifest(
    folder: Path,
    settings: dict[str, Any],
    stats: manifest.Stats,
    files: dict[str, dict[str, Any]],
    windows: int,
    report: dict[str, Any],
    sources: list[dict[str, Any]],
) -> manifest.Manifest:
    """Write the manifest of a store whose files are complete, and return it."""
    result = manifest.Manifest(
        format_version=StoredSettings.from_json(settings).format_version(has_tail=TAIL in files),
        barstore_version=__version__,
        fingerprint=manifest.fingerprint(settings, stats.to_json(), files),
        windows=windows,
        rows=files[DATA]["bytes"] // (len(stats.mean) * ROW_TYPE.itemsize),
        settings=settings,
        stats=stats.to_json(),
        report=report,
        files=files,
        sources=sources,
    )
    result.write(folder)
    return result
