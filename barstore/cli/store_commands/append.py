from collections.abc import Iterator
from typing import Annotated, Any

import typer

from barstore.cli.options import AsJson, Config, StorePath, with_settings
from barstore.cli.summary import Facts, Line, quality_lines, result_lines, show, store_facts
from barstore.formatting import counted, listed
from barstore.options import gather
from barstore.pipeline.settings.build_options import APPEND_GROUPS


@with_settings(*APPEND_GROUPS)
def append(
    store: StorePath,
    sources: Annotated[
        list[str], typer.Argument(metavar="SOURCE...", help="New bars; stored ones do no harm.")
    ],
    *,
    config: Config = None,
    as_json: AsJson = False,
    **settings: Any,
) -> None:
    """Add new bars to a store, with its own settings and statistics.

    \b
    Example:
      barstore append store bars/2025-07-01.parquet
    """
    from barstore.pipeline.append.append import append_bars

    opened, added = append_bars(store, sources, gather(APPEND_GROUPS, settings, config))
    facts = store_facts(opened) | {"added": added}
    show(facts, _lines(facts), as_json=as_json)


def _lines(facts: Facts) -> Iterator[Line]:
    if (added := facts["added"])["bars"]:
        counts = (counted(added[f"{own}s"], own) for own in ("bar", "window", "label"))
        yield "added", f"{listed(counts)}; the last day is {facts['last_day']}"
        if added["instruments"]:
            yield "new", listed(added["instruments"], 8)
        yield from (("quality", own) for own in quality_lines({**facts, **added}))
    else:
        yield "added", "nothing: the store has all of these bars"
    yield from (("note", note) for note in added["notes"])
    yield from result_lines(facts)
