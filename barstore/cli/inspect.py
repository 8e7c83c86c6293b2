from collections.abc import Iterator

import barstore
from barstore.cli.options import AsJson, StorePath
from barstore.cli.summary import Facts, Line, show, store_facts, store_lines


def inspect(store: StorePath, *, as_json: AsJson = False) -> None:
    """Say what a store holds and how it was made.

    \b
    Example:
      barstore inspect store
    """
    facts = store_facts(barstore.open(store))
    show(facts, _lines(facts), as_json=as_json)


def _lines(facts: Facts) -> Iterator[Line]:
    yield from store_lines(facts)
    yield from (("warning", warning) for warning in facts["warnings"])
    names = [
        f"log1p({name})" if name in facts["settings"]["log1p"] else name
        for name in facts["features"]
    ]
    width = max(12, *map(len, names))
    yield "", f"\n{'feature':<{width}} {'mean':>14} {'std':>14}"
    for name, mean, std in zip(names, facts["stats"]["mean"], facts["stats"]["std"], strict=True):
        yield "", f"{name:<{width}} {mean:>14.7g} {std:>14.7g}"
