"""`barstore.evaluate`: match scores from any source to a store's labels, and compare them."""

import math
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from os import PathLike
from typing import Any, Unpack

import numpy as np
from numpy.typing import NDArray

from barstore.errors import BarstoreWarning, InputError, SettingsError
from barstore.formatting import counted
from barstore.options import StrPath, merge_options
from barstore.store.base.sorted_arrays import group_starts
from barstore.store.format.label_kinds import Horizon
from barstore.store.reader import Store, as_store
from barstore.store.value_table import unmatched_names
from barstore.train.evaluation.by_date import Columns, DateFigures, measure_dates
from barstore.train.evaluation.figures import LabelSpan, compare_tables, compute_figures
from barstore.train.evaluation.match_windows import WindowMatcher, first_split
from barstore.train.evaluation.neutralise import Neutraliser
from barstore.train.evaluation.score_table import ScoreSource, ScoreTable
from barstore.train.evaluation.seen_days import check_seen_days, last_days_seen
from barstore.train.evaluation.summary import verdict
from barstore.train.evaluation.time_series import time_series_figures
from barstore.train.metrics import FEWEST_IN_CROSS_SECTION
from barstore.train.settings.evaluation_options import EvaluateOptions, EvaluateSpec

_MOST_TABLES = 16
_BYTES_PER_DATE, _BYTES_PER_LISTED_DATE = 200, 300
_IN_BOTH_VIEWS = ("ic", "rank_ic", "deciles")


def evaluate(
    scores: ScoreSource | Sequence[ScoreSource] | Mapping[str, ScoreSource],
    store: Store | StrPath,
    **settings: Unpack[EvaluateOptions],
) -> dict[str, Any]:
    """Compare scores with a store's labels, and return the figures in docs/evaluating.md.

    `scores` is a file, a folder or a frame with the columns date, instrument and score, or the
    folder of a walk-forward. A list of those, or a dict that names them, is compared side by side.
    The keywords are the flags of `barstore evaluate`, and the result is what it prints with --json.
    """
    return evaluate_scores(scores, store, settings, by_date=True)


def evaluate_scores(
    scores: Any, store: Store | StrPath, settings: EvaluateOptions, *, by_date: bool
) -> dict[str, Any]:
    """Do the work of `evaluate`. The lists by date are made only for `by_date` or a report."""
    from barstore.pipeline.sources.side_tables.values import clock_of

    spec = EvaluateSpec.pick(merge_options([EvaluateSpec], settings, None))
    if spec.report:
        from barstore.html_page import check_report_path

        check_report_path(spec.report)
    store = as_store(store)
    store.check_entries()
    clock = clock_of(store) if spec.neutralise is not None or not store.daily else None
    tables = _read_tables(scores, store, spec)
    notes, cautions = [note for table in tables for note in table.notes], list[str]()
    horizon = _choose_horizon(spec, tables[0].provenance, store, cautions)
    neutraliser = None if spec.neutralise is None else Neutraliser(spec, store, clock)
    if neutraliser:
        notes += neutraliser.notes
        cautions += neutraliser.warnings
    matcher = WindowMatcher(store, tables, spec, horizon, clock, neutraliser)
    split, dates = _measure(matcher, spec, horizon)
    if left_out := matcher.counts["not in the side table"]:
        notes.append(f"{counted(left_out, 'score')} had no value in --neutralise, and are left out")
    by_date = by_date or bool(spec.report)
    result = _result(matcher, spec, split, horizon, dates, notes, cautions, by_date=by_date)
    if neutraliser:
        result["neutralised"] = {"on": neutraliser.columns, "left_out": left_out}
    if spec.report:
        from barstore.train.evaluation.html_report import write_report

        write_report(spec.report, result, tables[0].provenance.get("history") or [])
    for message in cautions:
        warnings.warn(message, BarstoreWarning, stacklevel=3)
    return result


def _result(
    matcher: WindowMatcher,
    spec: EvaluateSpec,
    split: str,
    horizon: Horizon,
    dates: DateFigures,
    notes: list[str],
    cautions: list[str],
    *,
    by_date: bool,
) -> dict[str, Any]:
    """Return the result of `evaluate` for the measured `dates`, and add to its messages."""
    store, tables, shared = matcher.store, matcher.tables, dates.shared
    counts, has_cross_section = matcher.counts.copy(), shared["windows"].max() > 1
    span, count = LabelSpan(store, spec.days_per_year), len(shared["day"])
    per_day = count / len(group_starts(shared["day"]))
    overlap, view = span.store.overlap(horizon, per_day), _choose_view(spec, shared)
    series: Sequence[Any] = [None] * len(tables)
    if view == "time-series":
        cost = spec.cost or 0
        series, pairs = time_series_figures(matcher, split, span, horizon, shared["day"], cost)
    else:
        pairs = compare_tables(dates, overlap)
        notes += _overlap_note(overlap)
    texts = _date_texts(shared["time"]) if by_date and has_cross_section else []
    if len(tables) * (count * _BYTES_PER_DATE + len(texts) * _BYTES_PER_LISTED_DATE) > spec.memory:
        notes.append(
            f"the figures of {count:,} dates may have taken more than --memory; for less, judge "
            "fewer days at once with --start and --end"
        )
    each = []
    for n, table in enumerate(tables):
        own_notes = [*_table_notes(table, n, counts, dates, view)]
        own_cautions = [*_table_warnings(table, n, counts, store)]
        last_days = last_days_seen(store, table.provenance)
        check_seen_days(store, shared, last_days, own_notes, own_cautions)
        prefix = f"{table.name}: " * (len(tables) > 1)
        notes += [prefix + text for text in own_notes]
        if duplicates := counts["duplicate", n]:
            notes.append(table.duplicates_text(duplicates))
        cautions += [prefix + text for text in own_cautions]
        figures = compute_figures(dates, n, span, horizon, per_day, texts)
        if not has_cross_section:  # the figures over time take the place of those by date
            figures |= {key: series[n][key] for key in series[n] if key.startswith(_IN_BOTH_VIEWS)}
        figures["time_series"] = series[n]
        facts = {**last_days, "retrained": table.retrained, "unmatched": counts["unmatched", n]}
        each.append({"scores": table.name, **verdict(figures, count / overlap), **facts, **figures})
    names = combinations((table.name for table in tables), 2)
    return {
        "scores": tables[0].name,
        "store": str(store.path),
        "split": split,
        "horizon": horizon,
        "label": store.settings.describe_label(horizon),
        "view": view,
        "overlap": overlap,
        "dates": count,
        "first_date": _date_texts(shared["time"][:1])[0],
        "last_date": _date_texts(shared["time"][-1:])[0],
        "windows": counts["windows"],
        "coverage": counts["scored"] / counts["windows"],
        "judged": int(shared["windows"].sum()),
        "neutralised": None,
        **each[0],
        "compared": each if len(tables) > 1 else [],
        "pairs": [{"scores": [*two], **pair} for two, pair in zip(names, pairs, strict=True)],
        "report": spec.report and str(spec.report.absolute()),
        "notes": notes,
        "warnings": cautions,
    }


def _read_tables(scores: Any, store: Store, spec: EvaluateSpec) -> list[ScoreTable]:
    """Read each source of scores, and give each a name of its own."""
    if isinstance(scores, PathLike):  # the result of a walk-forward is also a dict
        scores = [scores]
    named = scores if isinstance(scores, Mapping) else {}
    is_several = isinstance(scores, Mapping | list | tuple)
    sources = list(named.values() or scores) if is_several else [scores]
    if not 1 <= len(sources) <= _MOST_TABLES:
        raise SettingsError(f"give from 1 to {_MOST_TABLES} tables of scores, not {len(sources)}")
    reading = spec.memory // len(sources), None, store.manifest.report.get("zone"), spec.horizon
    tables = [ScoreTable.read(source, *reading) for source in sources]
    names = [str(name) for name in named] or [table.name for table in tables]
    for n, (table, name) in enumerate(zip(tables, names, strict=True), 1):
        table.name = f"{name} {n}" if names.count(name) > 1 else name
    if spec.run:
        from barstore.train.artifacts.saved_run import read_run

        tables[0].provenance = read_run(spec.run).training_summary
    return tables


def _choose_horizon(
    spec: EvaluateSpec, training: Mapping[str, Any], store: Store, cautions: list[str]
) -> Horizon:
    horizon: Horizon = spec.horizon or training.get("horizon") or store.horizons[0]
    if spec.horizon or horizon in store.horizons:
        return horizon
    cautions.append(
        f"the run was trained on --horizon {horizon}, but the store has no such labels, so "
        f"horizon {store.horizons[0]} is used"
    )
    return store.horizons[0]


def _measure(
    matcher: WindowMatcher, spec: EvaluateSpec, horizon: Horizon
) -> tuple[str, DateFigures]:
    """Choose the split, and measure its dates.

    Which splits have scores is known only after a pass, so a wrong guess takes a second one.
    """
    limited = bool(spec.start or spec.end)
    walks = any(table.retrained for table in matcher.tables)
    chosen = spec.split or ("all" if limited or walks else None)
    dates = measure_dates(matcher, split := chosen or matcher.likely_split(), horizon)
    if not chosen and split != (split := first_split(lambda name: matcher.counts["usable", name])):
        dates = measure_dates(matcher, split, horizon)
    if not dates:
        raise InputError(matcher.why_nothing_is_judged(split, limited))
    return split, dates


def _choose_view(spec: EvaluateSpec, dates: Columns) -> str:
    if dates["windows"].max() == 1 and (
        spec.view == "cross-section" or spec.neutralise is not None
    ):
        flag = "--view cross-section" if spec.neutralise is None else "--neutralise"
        raise SettingsError(
            f"{flag} compares instruments, but no date has two with a score and a label; drop it"
        )
    view = spec.view
    if view == "auto":
        is_thin = np.median(dates["windows"]) < FEWEST_IN_CROSS_SECTION
        view = "time-series" if is_thin else "cross-section"
    if spec.cost is not None and view != "time-series":
        raise SettingsError(
            "--cost applies to --view time-series; for the costs of holding the best of many "
            "instruments, use barstore backtest"
        )
    return view


def _date_texts(times: NDArray[np.datetime64]) -> list[str]:
    return [str(time).removesuffix(" 00:00:00") for time in times.astype("M8[s]").tolist()]


def _overlap_note(overlap: float) -> Iterator[str]:
    if overlap > 1:
        yield (
            f"each label overlaps {overlap - 1:.3g} later ones, so the plain t-statistics are too "
            f"large by a factor of up to {math.sqrt(overlap):.1f}; use the Newey-West ones"
        )


def _table_notes(
    table: ScoreTable, n: int, counts: Counter[Any], dates: DateFigures, view: str
) -> Iterator[str]:
    if pairs := counts["repeated", n]:
        yield (
            f"{2 * pairs:,} scores are in the hour that repeats when summer time ends; of two rows "
            "with the same time and instrument, the first was taken as the earlier"
        )
    if count := int(dates.tables[n]["explained"].sum()):
        yield f"on {counted(count, 'date')}, --neutralise explains the scores fully, so the IC is 0"
    count = int(np.isnan(dates.tables[n]["ic"]).sum())
    if count and view == "cross-section" and not table.all_equal:
        yield f"{counted(count, 'date')} had no IC, because all scores or all labels were equal"


def _table_warnings(table: ScoreTable, n: int, counts: Counter[Any], store: Store) -> Iterator[str]:
    if table.all_equal:
        yield "all the scores are equal, so they rank nothing; check the model that wrote them"
    if late := counts["late", n]:
        yield (
            f"{counted(late, 'score')} had a time after their window's decision, so the model may "
            "have seen part of the label; build the store with --at set to the time of the scores"
        )
    if unmatched := counts["unmatched", n]:
        spelling = unmatched_names("the table", table.instruments, store.instruments, "the store")
        problem = f"{counted(unmatched, 'score')} matched no window of the store"
        yield f"{problem}; {spelling}" if spelling else problem
