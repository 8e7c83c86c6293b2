"""The `append` and `refit` commands, which update a store without building it again."""

from collections.abc import Iterator
from typing import Annotated, Unpack

from typer import Argument

import barstore
from barstore.cli import summary
from barstore.cli.flags import AsJson, Config, NewStore, Overwrite, StorePath, with_settings
from barstore.formatting import counted, listed
from barstore.options import flag, merge_options
from barstore.pipeline.settings.build_options import APPEND_GROUPS, REFIT_GROUPS
from barstore.pipeline.settings.keywords import AppendOptions, RefitOptions

_SOURCES_HELP = (
    "Files, folders or globs with new bars. Bars that the store has already are skipped."
)


@with_settings(*APPEND_GROUPS, stored_in="store")
def append(
    store: StorePath,
    sources: Annotated[list[str], Argument(metavar="SOURCE", help=_SOURCES_HELP)],
    *,
    config: Config = None,
    as_json: AsJson = False,
    **settings: Unpack[AppendOptions],
) -> None:
    """Add new bars to a store, using its settings and statistics.

    --on-change says what becomes of bars that the vendor has corrected. The other flags are only
    needed if the new files are written differently from the old ones.

    \b
    Examples:
      barstore append store bars/2025-07-01.parquet
      barstore append store bars/ --on-change rebuild
    """
    from barstore.pipeline.append.append import append_bars

    updated, added = append_bars(store, sources, merge_options(APPEND_GROUPS, settings, config))
    facts = summary.store_facts(updated) | {"added": added} | summary.kernel_facts()
    summary.show(facts, _append_lines(facts, updated), as_json=as_json)


def _append_lines(facts: summary.Facts, store: "barstore.Store") -> Iterator[summary.Line]:
    if since := (added := facts["added"]).get("rebuilt_since"):
        yield from (("changed", change["text"]) for change in added["changes"])
        counts = (f"{added[f'{noun}s']:+,} {noun}s" for noun in ("bar", "window", "label"))
        yield "rebuilt", f"the windows from {since} to {facts['last_day']}: {listed(counts)}"
    elif added["bars"]:
        counts = (counted(added[f"{noun}s"], noun) for noun in ("bar", "window", "label"))
        yield "added", f"{listed(counts)}; the last day is {facts['last_day']}"
    elif added["labels"] > 0:
        yield "added", f"{counted(added['labels'], 'label')}, and no bar"
    elif added["notes"] or added["warnings"]:
        yield "added", "no bar"
    else:
        yield "added", "nothing: the store has all of these bars"
    if added["instruments"]:
        yield "new", listed(added["instruments"], 8)
    if added["ignored"]:
        yield "ignored", counted(added["ignored"], "changed or late bar")
    if quality := added.get("quality"):
        yield from summary.quality_lines(quality, store.settings)
    yield from summary.note_lines(added)
    yield from summary.result_lines(facts)


@with_settings(*REFIT_GROUPS)
def refit(
    store: StorePath,
    out: NewStore,
    *,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
    **settings: Unpack[RefitOptions],
) -> None:
    """Copy a store with new split dates, and fit its statistics again.

    The source files are not needed. With --overwrite, --out may be the store itself.

    \b
    Example:
      barstore refit store --out store-2026 --valid-from 2026-01-01
    """
    refitted = barstore.refit(store, out, overwrite=overwrite, **settings)
    chosen = {
        key: getattr(refitted.settings, key) for key in ("valid_from", "test_from", "embargo")
    }
    boundaries = listed(f"{flag(name)} {value}" for name, value in chosen.items() if value)
    facts = summary.store_facts(refitted)
    summary.show(facts, [("boundaries", boundaries), *summary.result_lines(facts)], as_json=as_json)
