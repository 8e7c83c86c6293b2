"""Print a command's result, either as JSON or as a summary for people.

Each command produces one dict of facts, which `--json` prints as it is. The `..._lines` functions
turn such a dict into the lines of the summary.
"""

import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from barstore.formatting import counted, duration, listed, size
from barstore.store.format.schema import StoredSettings

if TYPE_CHECKING:
    from barstore.store.reader import Store

Facts = Mapping[str, Any]
"""A command's result, with the JSON keys that docs/reference.md lists."""
Line = tuple[str, str]
"""One line of a summary: a row label, which may be empty, and the text."""
BLANK: Line = ("", "")

_MAX_FORMULAS = 30  # in the summary of a build; `inspect` and --dry-run show all
_ROW_DROP_REASONS = {
    "placeholders": "placeholders with a close of 0",
    "equal_duplicates": "equal duplicates",
    "overruled_duplicates": "conflicting duplicates dropped by --duplicates",
    "outside_hours": "outside the hours of --calendar",
    "merged": "merged by --resample",
    "already_stored": "already in the store",
    "not_selected": "outside the chosen dates and instruments",
}
_WINDOW_DROP_REASONS = {
    "not_in_universe": "outside --universe",
    "short_history": "with too little history",
    "long_gap": "with a gap longer than --max-gap",
    "missing_cell": "with a missing value",
    "where": "at which --where is not true",
}
_QUALITY_FINDINGS = {  # the noun to count, and the words that follow it
    "missing_days": ("missing day", "without any bar"),
    "absent_days": ("missing day", "of a single instrument"),
    "short_days": ("short day", ""),
    "partial_days": ("incomplete day", ""),
    "high_below_low": ("bar", "with the high below the low"),
    "frozen_days": ("day", "on which the close never changes"),
    "mixed_bar_lengths": ("day", "with a different bar length"),
    "price_jumps": ("overnight jump", "as large as a stock split"),
    "zero_prices": ("price", "of 0 or less, read as missing"),
    "negative_volumes": ("bar", "with a negative volume"),
    "amount_out_of_range": ("day", "on which amount / volume is far from the prices"),
}
_MISSING_POLICIES = {
    "ffill": "filled with the previous value where there is one",
    "drop": "the windows that contain them were left out",
    "mean": "filled with the feature's mean",
}


def print_lines(lines: Iterable[Line]) -> None:
    """Print the lines of a summary, with their row labels in a column."""
    for label, text in lines:
        print(f"{label:<12} {text}" if label else text, flush=True)


def show(facts: Facts, lines: Iterable[Line], *, as_json: bool) -> None:
    """Print `facts` as JSON if `as_json` is set, or else the summary `lines`."""
    if as_json:
        json.dump(facts, sys.stdout, indent=1)  # piece by piece, as it may list many dates
    print_lines([BLANK] if as_json else lines)


def store_facts(store: "Store") -> dict[str, Any]:
    """Return the facts that `inspect --json` prints about a store."""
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


def store_lines(facts: Facts, max_formulas: int | None = _MAX_FORMULAS) -> Iterator[Line]:
    """Yield the full summary of a store, from its `store_facts`."""
    yield from input_lines(facts, max_formulas)
    if counts := [
        f"{count:,} in {name}" for name, count in facts["missing_cells"].items() if count
    ]:
        policy = StoredSettings.from_json(facts["settings"]).missing
        yield "missing", f"missing values: {listed(counts)}; {_MISSING_POLICIES[policy]}"
    yield from result_lines(facts)


def input_lines(facts: Facts, max_formulas: int | None = None) -> Iterator[Line]:
    """Yield the lines on what a build or a dry run read, and which windows that gave."""
    settings, rows = StoredSettings.from_json(facts["settings"]), facts["source_rows"]
    keys = f"time from {facts['time_column']}, instrument from {facts['instrument_column']}"
    yield "sources", f"{counted(facts['files'], 'file')}; {keys}"
    days = f"{counted(facts['days'], 'day')} ({facts['first_day']} to {facts['last_day']})"
    interval = f", bars of {duration(facts['bar_seconds'])}" if facts["bar_seconds"] else ""
    yield "market", f"{counted(facts['instruments'], 'instrument')}, {days}{interval}"
    yield "rows", _as_sum(rows["total"], counted(rows["bars"], "bar"), rows, _ROW_DROP_REASONS)
    yield "features", listed(facts["features"], 40)
    yield from _derived_lines(facts, settings, max_formulas)
    for table in settings.join or ():
        known = f", known at {table.at[:5]} of its date" if table.at else ""
        yield "joined", f"{listed(table.columns)} from {table.path or 'a frame'}{known}"
    yield "log1p", listed(settings.log1p, 40)
    if settings.normalise or settings.clip:
        limits = f"; clipped at {listed(settings.clip, 40)}" if settings.clip else ""
        yield "normalise", listed(settings.normalise or ["zscore"], 40) + limits
    if isinstance(settings.every, str):
        when = f"every {settings.every} of each session"
    elif settings.every:
        when = f"every {counted(settings.every, 'bar')}"
    else:
        when = f"at {listed(settings.at)}" if settings.at else "at each day's last bar"
    noun = "decision bar" if settings.window_of else "bar"
    yield "window", f"{counted(facts['lookback'], noun)}, with a decision {when}"
    if settings.where:
        yield "where", " ".join(settings.where.split())
    yield decisions_line(facts, facts["windows"])
    if settings.min_lookback:
        padded = counted(facts.get("padded") or 0, "window")
        yield (
            "padded",
            f"{padded} of {settings.min_lookback:,} bars or more, with zeros on the left",
        )
    horizon, *others = settings.layout.horizons
    labels = f"{facts['labelled']:,} windows have {settings.describe_label(horizon)}"
    labels += f"; {facts['windows'] - facts['labelled']:,} have no label"
    labels += f"; labels are also stored for --horizon {listed(others)}" if others else ""
    yield "labels", labels if facts["labelled"] else "none: this store has no labels"
    yield from quality_lines(facts.get("quality") or {}, settings)
    yield from note_lines(facts)


def _derived_lines(facts: Facts, settings: StoredSettings, limit: int | None) -> Iterator[Line]:
    """Yield each formula with its reach and its share of missing values, then the warm-up."""
    derived, formulas = facts.get("derived") or {}, list(settings.formulas.items())
    for name, formula in formulas[:limit]:
        about = [f"reach: {derived[name]['reach']}"] if name in derived else []
        if (count := facts.get("missing_cells", {}).get(name)) is not None:
            about.append(f"{count / facts['source_rows']['bars']:.1%} missing")
        details = f"  [{'; '.join(about)}]" if about else ""
        yield "derived", f"{name} = {' '.join(formula.split())}{details}"
    if more := len(formulas) - len(formulas[:limit]):
        yield "derived", f"and {more:,} more, which `barstore inspect` lists"
    slowest = max(derived, key=lambda name: derived[name]["warm_up_days"], default=None)
    if slowest and (days := derived[slowest]["warm_up_days"]):
        lost = f"about the first {days:,} of {counted(facts['days'], 'day')}"
        yield "warm-up", f"{slowest} has no value on {lost}, which only serve as history"


def decisions_line(facts: Facts, windows: int) -> Line:
    """Return the line that divides the decisions into `windows` and those that were left out."""
    kept = counted(windows, "window")
    return "decisions", _as_sum(facts["decisions"], kept, facts["left_out"], _WINDOW_DROP_REASONS)


def quality_lines(findings: Facts, settings: StoredSettings) -> Iterator[Line]:
    """Yield a count and an example for each kind of data-quality problem that was found."""
    for kind, (noun, description) in _QUALITY_FINDINGS.items():
        if count := findings.get(kind, {}).get("count"):
            text = f"{counted(count, noun)} {description}".strip()
            text += f"{', such as' if count > 1 else ':'} {findings[kind]['example']}"
            if kind == "missing_days" and not settings.calendar:
                text += "; add --calendar to exclude holidays"
            yield "quality", text
    if findings and not any(finding["count"] for finding in findings.values()):
        yield "quality", "no problems found in the days, the prices or the bar lengths"


def note_lines(facts: Facts) -> list[Line]:
    """Return a line for each of the notes in `facts`."""
    return [("note", note) for note in facts["notes"]]


def kernel_facts() -> dict[str, bool]:
    """Return the fact that says whether this command had the compiled kernels."""
    from barstore.kernels import IS_COMPILED

    return {"compiled_kernels": IS_COMPILED}


def result_lines(facts: Facts) -> Iterator[Line]:
    """Yield a store's windows per split, its path and size, and its fingerprint."""
    if facts.get("compiled_kernels") is False:
        advice = "install a wheel, or install again with a C compiler"
        yield "note", f"the compiled kernels are not installed, so this took longer; {advice}"
    yield "splits", listed(f"{n:,} {split}" for split, n in facts["splits"].items() if n)
    yield "store", f"{facts['store']}, {size(facts['store_bytes'])}"
    yield "fingerprint", facts["fingerprint"]


def _as_sum(total: int, kept: str, counts: Facts, reasons: Mapping[str, str]) -> str:
    """Return text such as "10 = 8 bars + 2 equal duplicates"."""
    dropped = [f"{counts[key]:,} {reason}" for key, reason in reasons.items() if counts.get(key)]
    return f"{total:,} = {' + '.join([kept, *dropped])}" if dropped else f"{kept}; none left out"
