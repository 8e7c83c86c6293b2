"""An evaluation in words, for the terminal and the page alike."""

from collections.abc import Iterator, Mapping
from typing import Any

from barstore.formatting import counted


def findings(facts: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    def shown(key: str, style: str) -> str:
        return "n/a" if facts[key] is None else format(facts[key], style)

    span = f"{counted(facts['dates'], 'date')} from {facts['first_date']} to {facts['last_date']}"
    yield "split", f"{facts['split']}: {span}"
    yield "label", facts["label"]
    yield (
        "coverage",
        f"{facts['coverage']:.1%} of its {counted(facts['windows'], 'window')} have a score, "
        f"{facts['judged']:,} of them with a label",
    )
    for key, name in (("ic", "IC"), ("rank_ic", "rank IC")):
        yield (
            name,
            f"{shown(key, '.4f')}; IR {shown(f'{key}_ir', '.2f')}, t {shown(f'{key}_t', '.2f')}, "
            f"above 0 on {shown(f'{key}_hit_rate', '.0%')} of dates",
        )
    deciles = ["n/a" if own is None else f"{own:.2%}" for own in facts["deciles"]]
    yield "deciles", f"{' '.join(deciles)}, from the lowest scores up"
    yield (
        "long-short",
        f"{shown('long_short', '.3%')} a label, Sharpe {shown('sharpe', '.2f')}, deepest drawdown "
        f"{shown('max_drawdown', '.1%')}, turnover {shown('turnover', '.0%')}; before costs",
    )
    yield from (("note", note) for note in facts["notes"])
