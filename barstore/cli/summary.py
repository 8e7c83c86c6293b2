"""What commands print: one dict of facts, as JSON or as lines for people."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from barstore.errors import CheckError
from barstore.formatting import counted, duration, listed, size
from barstore.store.format.index_layout import IndexLayout, label_text

if TYPE_CHECKING:
    from barstore.store.reader import Store

Facts = Mapping[str, Any]
Line = tuple[str, str]

_ROW_FATES = {
    "placeholders": "placeholders with a close of 0",
    "equal_duplicates": "equal duplicates",
    "overruled_duplicates": "overruled by --duplicates",
    "outside_hours": "outside --calendar",
    "merged": "merged by --resample",
    "already_stored": "given again",
    "not_selected": "outside the dates and instruments",
}
_WINDOW_FATES = {
    "not_in_universe": "outside --universe",
    "short_history": "with too little history",
    "long_gap": "across a gap above --max-gap",
    "missing_cell": "with a missing cell",
}
_QUALITY = {
    "missing_days": ("missing day", "without any bar"),
    "absent_days": ("missing day", "of one instrument"),
    "short_days": ("short day", ""),
    "high_below_low": ("bar", "with the high below the low"),
    "frozen_days": ("day", "with a frozen price"),
    "mixed_bar_lengths": ("day", "of mixed bar lengths"),
    "price_jumps": ("overnight jump", "like a split"),
}
_FILLS = {
    "ffill": "filled with the previous value where there is one",
    "drop": "their windows left out",
    "mean": "filled with the mean",
}


def show(facts: Facts, lines: Iterable[Line], *, as_json: bool) -> None:
    if as_json:
        print(json.dumps(facts, indent=1))
        return
    for label, text in lines:
        print(f"{label:<12} {text}" if label else text, flush=True)


def show_check(
    check: Callable[[], Facts], lines: Callable[[Facts], Iterable[Line]], *, as_json: bool
) -> None:
    """Its facts are shown whether or not it passes."""
    try:
        facts = check()
    except CheckError as error:
        show(error.facts, lines(error.facts), as_json=as_json)
        raise
    show(facts, lines(facts), as_json=as_json)


def store_facts(store: "Store") -> dict[str, Any]:
    manifest = store.manifest
    return {
        "store": str(store.path),
        "fingerprint": store.fingerprint,
        "windows": len(store),
        "rows": manifest.rows,
        "lookback": store.lookback,
        "features": store.features,
        "settings": manifest.settings,
        "stats": manifest.stats,
        **manifest.report,
        "store_bytes": sum(file["bytes"] for file in manifest.files.values()),
    }


def found_lines(facts: Facts) -> Iterator[Line]:
    """What was read, and what became of it. A dry run has these facts too."""
    settings, rows = facts["settings"], facts["source_rows"]
    keys = f"time from {facts['time_column']}, instrument from {facts['instrument_column']}"
    yield "sources", f"{counted(facts['files'], 'file')}; {keys}"
    days = f"{counted(facts['days'], 'day')} ({facts['first_day']} to {facts['last_day']})"
    step = f", bars of {duration(facts['bar_seconds'])}" if facts["bar_seconds"] else ""
    yield "market", f"{counted(facts['instruments'], 'instrument')}, {days}{step}"
    yield "rows", _account(rows["total"], counted(rows["bars"], "bar"), rows, _ROW_FATES)
    yield "features", listed(facts["features"], 40)
    yield "log1p", listed(settings["log1p"], 40)
    if settings.get("normalise") or settings.get("clip"):
        limits = f"; clipped at {listed(settings['clip'], 40)}" if settings["clip"] else ""
        yield "normalise", listed(settings["normalise"] or ["zscore"], 40) + limits
    if every := settings["every"]:
        when = f"every {counted(every, 'bar')}"
    else:
        when = f"at {listed(settings['at'])}" if settings["at"] else "at each day's last bar"
    yield "window", f"{counted(facts['lookback'], 'bar')}, decided {when}"
    windows = counted(facts["windows"], "window")
    yield "decisions", _account(facts["decisions"], windows, facts["left_out"], _WINDOW_FATES)
    if fewest := settings.get("min_lookback"):
        short = f"{counted(facts.get('padded') or 0, 'window')} of {fewest:,} bars or more"
        yield "padded", f"{short}, with zeros on the left"
    horizon, *others = IndexLayout.of(settings).horizons
    without = f"{facts['windows'] - facts['labelled']:,} have no label"
    labels = f"{facts['labelled']:,} windows have {label_text(settings, horizon)}; {without}"
    labels += f"; also at --horizon {listed(others)}" if others else ""
    yield "labels", labels if facts["labelled"] else "none: this store has no labels"
    yield from (("quality", line) for line in quality_lines(facts))
    yield from (("note", note) for note in facts["notes"])


def quality_lines(facts: Facts) -> Iterator[str]:
    findings = facts.get("quality") or {}
    for kind, (noun, rest) in _QUALITY.items():
        if count := findings.get(kind, {}).get("count"):
            line = f"{counted(count, noun)} {rest}".strip()
            line += f"{', such as' if count > 1 else ':'} {findings[kind]['example']}"
            unsure = kind == "missing_days" and not facts["settings"]["calendar"]
            yield line + "; --calendar tells holidays apart" * unsure
    if findings and not any(own["count"] for own in findings.values()):
        yield "nothing odd in the days, the prices or the bar lengths"


def scored_lines(facts: Facts) -> Iterator[Line]:
    """Of raw bars that were scored."""
    yield (
        "decisions",
        _account(
            facts["decisions"], counted(facts["scores"], "window"), facts["left_out"], _WINDOW_FATES
        ),
    )
    yield from (("note", note) for note in facts["notes"])


def store_lines(facts: Facts) -> Iterator[Line]:
    yield from found_lines(facts)
    if cells := [f"{count:,} in {name}" for name, count in facts["missing_cells"].items() if count]:
        yield "missing", f"{listed(cells)}; {_FILLS[facts['settings']['missing']]}"
    yield from result_lines(facts)


def result_lines(facts: Facts) -> Iterator[Line]:
    yield (
        "splits",
        listed(f"{count:,} {split}" for split, count in facts["splits"].items() if count),
    )
    yield "store", f"{facts['store']}, {size(facts['store_bytes'])}"
    yield "fingerprint", facts["fingerprint"]


def copied_lines(facts: Facts, where: str) -> Iterator[Line]:
    blocks = f"{facts['copied_blocks']:,} of {counted(facts['blocks'], 'block')}"
    yield "copied", f"{blocks}, {size(facts['copied_bytes'])} of {size(facts['bytes'])}"
    yield facts["kind"], where


def _account(total: int, kept: str, counts: Facts, fates: Mapping[str, str]) -> str:
    others = [f"{counts[key]:,} {fate}" for key, fate in fates.items() if counts.get(key)]
    return f"{total:,} = {' + '.join([kept, *others])}" if others else f"{kept}; none left out"
