"""The `verify` and `audit` commands, which check a store for damage and for look-ahead."""

from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Unpack

from typer import Argument

import barstore
from barstore.cli.flags import AsJson, StorePath, with_settings
from barstore.cli.summary import Facts, Line, show
from barstore.errors import CheckError
from barstore.formatting import counted, size
from barstore.pipeline.settings.build_options import AUDIT_GROUPS
from barstore.pipeline.settings.keywords import AuditOptions

_SOURCES_HELP = "The bars that the store was built from. Default: the paths that it recorded."


def verify(store: StorePath, *, as_json: AsJson = False) -> None:
    """Check every byte of a store against its checksums.

    The exit code is 1 if the store is damaged.

    \b
    Example:
      barstore verify store
    """
    _show_check(lambda: barstore.verify(store), _verify_lines, as_json)


@with_settings(*AUDIT_GROUPS, stored_in="store")
def audit(
    store: StorePath,
    sources: Annotated[list[str] | None, Argument(metavar="SOURCE", help=_SOURCES_HELP)] = None,
    *,
    as_json: AsJson = False,
    **settings: Unpack[AuditOptions],
) -> None:
    """Test a store for look-ahead (use of data from the future).

    The audit builds some windows again without the bars that follow them, and compares them with
    the stored ones. It also checks the statistics, labels and features. The exit code is 1 if it
    finds look-ahead.

    \b
    Example:
      barstore audit store
    """
    _show_check(lambda: barstore.audit(store, sources or None, **settings), _audit_lines, as_json)


def _show_check(
    check: Callable[[], Facts], lines: Callable[[Facts], Iterable[Line]], as_json: bool
) -> None:
    """Run `check` and print its facts, also when it fails with a CheckError."""
    try:
        facts = check()
    except CheckError as error:
        show(error.facts, lines(error.facts), as_json=as_json)
        raise
    show(facts, lines(facts), as_json=as_json)


def _verify_lines(facts: Facts) -> Iterator[Line]:
    if facts["ok"]:
        blocks = f"{counted(facts['blocks'], 'block')} of {counted(facts['files'], 'file')}"
        yield "whole", f"no damage: {size(facts['bytes'])} in {blocks} match their checksums"
        yield "fingerprint", facts["fingerprint"]
    elif len(facts["damage"]) > 1:  # the error message already describes a single problem
        yield from (("damaged", damage["problem"]) for damage in facts["damage"])


def _audit_lines(facts: Facts) -> Iterator[Line]:
    for name, check in facts["checks"].items():
        yield name, f"{check['result']}: {check['summary']}"
        yield from ((" ", leak["problem"]) for leak in facts["findings"] if leak["check"] == name)
