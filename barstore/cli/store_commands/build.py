"""The `build` command."""

import time
from collections.abc import Iterator
from typing import Annotated, Unpack

from typer import Argument, Option

import barstore
from barstore.cli.flags import AsJson, Config, NewStore, Overwrite, with_settings
from barstore.cli.summary import (
    Facts,
    Line,
    input_lines,
    kernel_facts,
    show,
    store_facts,
    store_lines,
)
from barstore.formatting import counted, size
from barstore.pipeline.settings.build_options import GROUPS
from barstore.pipeline.settings.keywords import BuildOptions

_SOURCES_HELP = "Files, folders, globs or s3:// URLs of bars: Parquet, CSV, Feather, TDX or DuckDB."
_LIKE_HELP = """Take all settings of this store, except those that are given here. Its statistics
are taken too, unless you change the features, the windows, the market's time or the splits.
Default: none."""
_DRY_RUN_HELP = "Build nothing. Print what a build would make, and the disk and memory it needs."


@with_settings(*GROUPS)
def build(
    sources: Annotated[list[str], Argument(metavar="SOURCE", help=_SOURCES_HELP)],
    out: NewStore,
    *,
    config: Config = None,
    like: Annotated[str | None, Option(metavar="STORE", help=_LIKE_HELP)] = None,
    overwrite: Overwrite = False,
    dry_run: Annotated[bool, Option("--dry-run", help=_DRY_RUN_HELP)] = False,
    as_json: AsJson = False,
    **settings: Unpack[BuildOptions],
) -> None:
    """Build a store of normalised training windows from bars.

    A bar is one instrument's prices and volumes for one interval. A window is the --lookback bars
    of one instrument that end at a decision bar, the last bar that a prediction may see. Its label
    is the return that follows.

    \b
    Example:
      barstore build bars/ --out store --lookback 240 --valid-from 2025-07-01
    """
    started = time.perf_counter()
    if dry_run:
        needs = barstore.build(
            sources, out, config=config, like=like, overwrite=overwrite, dry_run=True, **settings
        )
        show(needs, _dry_run_lines(needs), as_json=as_json)
        return
    store = barstore.build(sources, out, config=config, like=like, overwrite=overwrite, **settings)
    seconds = round(time.perf_counter() - started, 3)
    facts = store_facts(store) | kernel_facts() | {"seconds": seconds}
    show(facts, [*store_lines(facts), ("time", f"{facts['seconds']:.1f} s")], as_json=as_json)


def _dry_run_lines(needs: Facts) -> Iterator[Line]:
    yield from input_lines(needs)
    scratch = f"up to {size(needs['scratch_bytes'])} more while building"
    free = f"{size(needs['free_bytes'])} free"
    yield "disk", f"{size(needs['store_bytes'])} for the store, and {scratch}; {free}"
    threads = counted(needs["threads"], "thread")
    yield "memory", f"up to {size(needs['memory_bytes'])} with {threads}"
    yield "dry run", "nothing was built; a build may give fewer windows if it finds missing values"
