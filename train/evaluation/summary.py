"""Describe the result of an evaluation in words, for the terminal and the HTML report."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

from barstore.formatting import counted, listed

_Record = Mapping[str, Any]
_FEW_LABELS = 30
"""With fewer labels than this that do not overlap, Newey-West errors are too small."""
_ROWS_SHOWN = 12


def verdict(figures: _Record, separate_labels: float) -> dict[str, Any]:
    """Return the `verdict` on the rank IC in a sentence, and whether it is `significant`."""
    series = figures["time_series"]
    mean, interval = ((series or figures)[key] for key in ("rank_ic", "rank_ic_interval"))
    name = "time-series rank IC" if series else "rank IC"
    significant = bool(interval and interval[0] * interval[1] > 0)
    if mean is None:
        text = f"there is no {name}, because the scores or the labels do not vary"
    elif not interval:
        text = f"{name} {mean:.4f}, with no interval, because it does not vary from date to date"
    else:
        text = f"{name} {mean:.4f} (95% interval {interval[0]:.4f} to {interval[1]:.4f}): "
        if not significant:
            text += "it cannot be told from zero"
        elif mean > 0:
            text += "it is above zero by more than chance explains"
        else:
            text += "it is below zero by more than chance explains, so the scores rank in reverse"
        if significant and separate_labels < _FEW_LABELS:
            text += ", but with so few dates the true interval is wider"
    return {"verdict": text, "significant": significant}


def summary_rows(result: _Record) -> Iterator[tuple[str, str]]:
    """Yield a heading and a line of text for each figure in the result of `evaluate`."""
    for each in result["compared"] or [result]:
        yield "verdict", f"{each['scores']}: " * bool(result["compared"]) + each["verdict"]
    span = f"from {result['first_date']} to {result['last_date']}"
    yield "split", f"{result['split']}: {counted(result['dates'], 'date')} {span}"
    yield "label", result["label"]
    scored = f"{result['coverage']:.1%} of the split's {counted(result['windows'], 'window')}"
    scored += " have a score" + " in every table" * bool(result["compared"])
    yield "coverage", f"{scored}; {result['judged']:,} have a score and a label"
    if series := result["time_series"]:
        count = len(series["by_instrument"]["instrument"])
        of = f"; figures are means over {count:,} instruments" * (count > 1)
        yield "view", f"time-series: each instrument's scores are compared over time{of}"
    if result["neutralised"]:
        yield "neutralised", f"on {listed(result['neutralised']['on'])}"
    rows = defaultdict(list)
    for n, each in enumerate(result["compared"] or [result], 1):
        series, number = each["time_series"], f"{n}: " * bool(result["compared"])
        own = [*(_time_series_rows(series) if series else _cross_section_rows(each))]
        for heading, line in [("scores", each["scores"])] * bool(number) + own:
            rows[heading].append((heading, number + line))
    yield from chain.from_iterable(rows.values())
    for pair in result["pairs"]:
        (first, second), t = pair["scores"], pair["difference_t_nw"]
        yield (
            "difference",
            f"{first} minus {second}: rank IC {text(pair['difference'], '+.4f')}, Newey-West t "
            f"{text(t, '.2f')}; the scores' rank correlation is "
            f"{text(pair['rank_correlation'], 'z.2f')}",
        )
    yield from (("note", note) for note in result["notes"])


def _cross_section_rows(figures: _Record) -> Iterator[tuple[str, str]]:
    def shown(key: str, format_spec: str = ".2f") -> str:
        return text(figures[key], format_spec)

    for key, heading in (("ic", "IC"), ("rank_ic", "rank IC")):
        yield (
            heading,
            f"mean {shown(key, '.4f')}, IR {shown(f'{key}_ir')}, Newey-West t "
            f"{shown(f'{key}_t_nw')} (plain {shown(f'{key}_t')}), positive on "
            f"{shown(f'{key}_hit_rate', '.0%')} of dates",
        )
    decay, months = figures["decay"], figures["by_month"]
    if len(decay["horizon"]) > 1:
        pairs = zip(decay["rank_ic"], decay["horizon"], strict=True)
        yield "decay", "rank IC " + ", ".join(f"{text(x, '.4f')} at horizon {h}" for x, h in pairs)
    known = [
        pair for pair in zip(months["rank_ic"], months["month"], strict=True) if None not in pair
    ]
    if len(known) > 1:
        lowest, month = min(known)
        positive = f"{sum(value > 0 for value, _ in known)} of {len(known)} months"
        yield "months", f"rank IC is positive in {positive}; the lowest is {lowest:.4f}, in {month}"
    yield _deciles_row(figures)
    yield (
        "long-short",
        f"mean return {shown('long_short', '.3%')} per horizon (long leg "
        f"{shown('long_excess', '.3%')}, short leg {shown('short_excess', '.3%')}), Sharpe ratio "
        f"{shown('sharpe')}, maximum drawdown {shown('max_drawdown', '.1%')}, turnover "
        f"{shown('turnover', '.0%')}; before costs",
    )


def _time_series_rows(figures: _Record) -> Iterator[tuple[str, str]]:
    def shown(key: str, format_spec: str = ".2f") -> str:
        return text(figures[key], format_spec)

    each = figures["by_instrument"]
    for key, heading in (("ic", "IC"), ("rank_ic", "rank IC")):
        yield heading, f"{shown(key, '.4f')}, Newey-West t {shown(f'{key}_t_nw')}"
    if 1 < len(each["instrument"]) <= _ROWS_SHOWN:
        pairs = zip(each["instrument"], each["rank_ic"], strict=True)
        yield "instruments", "rank IC " + ", ".join(f"{name} {text(x, '.4f')}" for name, x in pairs)
    yield (
        "direction",
        f"the score's sign is right for {shown('hit_rate', '.1%')} of the labels, AUC "
        f"{shown('auc', '.3f')}; {shown('long_fraction', '.0%')} of the scores are above 0",
    )
    yield _deciles_row(figures)
    costs = f"after costs of {figures['cost']:g} bp" if figures["cost"] else "with no --cost"
    before = f" ({shown('gross_return', '.4%')} before)" * bool(figures["cost"])
    yield (
        "position",
        f"following the score's sign returns {shown('net_return', '.4%')} per horizon {costs}"
        f"{before}, Newey-West t {shown('net_return_t_nw')}, Sharpe ratio {shown('sharpe')}, "
        f"turnover {shown('turnover', '.0%')}",
    )


def _deciles_row(figures: _Record) -> tuple[str, str]:
    largest = max((abs(mean or 0) for mean in figures["deciles"]), default=0)
    means = " ".join(text(mean, "z.4%" if largest < 1e-3 else ".2%") for mean in figures["deciles"])
    return "deciles", f"{means} (mean label, from the lowest scores to the highest)"


def text(figure: float | None, format_spec: str) -> str:
    """Format a figure, or return "n/a" for one that is undefined."""
    return "n/a" if figure is None else format(figure, format_spec)
