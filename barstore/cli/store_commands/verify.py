from collections.abc import Iterator

import barstore
from barstore.cli.options import AsJson, StorePath
from barstore.cli.summary import Facts, Line, show_check
from barstore.formatting import counted, size


def verify(store: StorePath, *, as_json: AsJson = False) -> None:
    """Check every byte of a store against its checksums. Damage exits with 1.

    \b
    Example:
      barstore verify store
    """
    show_check(lambda: barstore.verify(store), _lines, as_json=as_json)


def _lines(facts: Facts) -> Iterator[Line]:
    if facts["ok"]:
        blocks = f"{counted(facts['blocks'], 'block')} of {counted(facts['files'], 'file')}"
        yield "whole", f"{size(facts['bytes'])} in {blocks} match their checksums"
        yield "fingerprint", facts["fingerprint"]
    elif len(facts["damage"]) > 1:  # the error names a single one
        yield from (("damaged", own["problem"]) for own in facts["damage"])
