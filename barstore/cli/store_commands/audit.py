from collections.abc import Iterator
from typing import Annotated, Any

import typer

import barstore
from barstore.cli.options import AsJson, StorePath, with_settings
from barstore.cli.summary import Facts, Line, show_check
from barstore.pipeline.settings.build_options import AUDIT_GROUPS


@with_settings(*AUDIT_GROUPS)
def audit(
    store: StorePath,
    sources: Annotated[
        list[str] | None,
        typer.Argument(metavar="[SOURCE]...", help="The bars, if they have moved."),
    ] = None,
    *,
    as_json: AsJson = False,
    **settings: Any,
) -> None:
    """Test a store for look-ahead, by building parts of it from cut-off bars. A leak exits with 1.

    \b
    Example:
      barstore audit store
    """
    show_check(lambda: barstore.audit(store, sources or None, **settings), _lines, as_json=as_json)


def _lines(facts: Facts) -> Iterator[Line]:
    for name, check in facts["checks"].items():
        yield name, f"{check['result']}: {check['summary']}"
        yield from ((" ", own["problem"]) for own in facts["findings"] if own["check"] == name)
