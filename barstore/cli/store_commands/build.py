import time
from collections.abc import Iterator
from typing import Annotated, Any

import typer

import barstore
from barstore.cli.options import AsJson, Config, Overwrite, with_settings
from barstore.cli.summary import Facts, Line, found_lines, show, store_facts, store_lines
from barstore.formatting import counted, size
from barstore.pipeline.settings.build_options import GROUPS


@with_settings(*GROUPS)
def build(
    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="SOURCE...",
            help="Files, folders or globs: Parquet, CSV, Feather, TDX or DuckDB.",
        ),
    ],
    out: Annotated[str, typer.Option(metavar="STORE", help="The folder to make.")],
    *,
    config: Config = None,
    overwrite: Overwrite = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Say what the build would make and need.")
    ] = False,
    as_json: AsJson = False,
    **settings: Any,
) -> None:
    """Turn bars into a store of normalised windows.

    \b
    Example:
      barstore build bars/ --out store --lookback 240 --valid-from 2025-07-01
    """
    started = time.perf_counter()
    settings |= {"config": config, "overwrite": overwrite}
    if dry_run:
        needs = barstore.build(sources, out, dry_run=True, **settings)
        show(needs, _dry_run_lines(needs), as_json=as_json)
        return
    facts = store_facts(barstore.build(sources, out, **settings))
    facts["seconds"] = round(time.perf_counter() - started, 3)
    lines = [*store_lines(facts), ("time", f"{facts['seconds']:.1f} s")]
    show(facts, lines, as_json=as_json)


def _dry_run_lines(needs: Facts) -> Iterator[Line]:
    yield from found_lines(needs)
    scratch = f"up to {size(needs['scratch_bytes'])} more while building"
    free = f"{size(needs['free_bytes'])} free"
    yield "disk", f"{size(needs['store_bytes'])} for the store, and {scratch}; {free}"
    yield (
        "memory",
        f"up to {size(needs['memory_bytes'])} with {counted(needs['threads'], 'thread')}",
    )
    yield "dry run", "nothing was built; missing cells, if any, may cost some of these windows"
