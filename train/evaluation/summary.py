"""Describe the result of an evaluation in words, for the terminal and the HTML report."""

from collections.abc import Iterator, Mapping
from typing import Any

from barstore.formatting import counted


def summary_rows(result: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield a heading and a line of text for each figure in the result of `evaluate`."""
    span = f"from {result['first_date']} to {result['last_date']}"
    yield "split", f"{result['split']}: {counted(result['dates'], 'date')} {span}"
    yield "label", result["label"]
    scored = f"{result['coverage']:.1%} of the split's {counted(result['windows'], 'window')}"
    yield "coverage", f"{scored} have a score; {result['judged']:,} have a score and a label"
    for key, heading in (("ic", "IC"), ("rank_ic", "rank IC")):
        ir, t = _text(result[f"{key}_ir"], ".2f"), _text(result[f"{key}_t"], ".2f")
        hits = f"positive on {_text(result[f'{key}_hit_rate'], '.0%')} of dates"
        yield heading, f"mean {_text(result[key], '.4f')}, IR {ir}, t-statistic {t}, {hits}"
    deciles = " ".join(_text(mean, ".2%") for mean in result["deciles"])
    yield "deciles", f"{deciles} (mean label, from the lowest scores to the highest)"
    yield (
        "long-short",
        f"mean return {_text(result['long_short'], '.3%')} per horizon, "
        f"Sharpe ratio {_text(result['sharpe'], '.2f')}, "
        f"maximum drawdown {_text(result['max_drawdown'], '.1%')}, "
        f"turnover {_text(result['turnover'], '.0%')}; before costs",
    )
    yield from (("note", note) for note in result["notes"])


def _text(figure: float | None, format_spec: str) -> str:
    return "n/a" if figure is None else format(figure, format_spec)
