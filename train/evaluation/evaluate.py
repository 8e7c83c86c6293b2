"""`barstore.evaluate`: match scores from any source to a store's labels, and compare them."""

import math
import warnings
from collections.abc import Iterator
from typing import Any, Unpack

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from barstore.errors import BarstoreWarning, InputError
from barstore.formatting import counted, listed
from barstore.options import StrPath, merge_options, parsed, path
from barstore.store.format.index import SPLITS
from barstore.store.reader import Store, as_store
from barstore.store.value_table import ValueTable, moment_text
from barstore.train.artifacts.saved_run import SavedRun
from barstore.train.artifacts.score_file import read_provenance
from barstore.train.dataset.selection import Indices
from barstore.train.evaluation.figures import compute_figures
from barstore.train.metrics import correlations, finite_or_none, long_short
from barstore.train.settings.keywords import EvaluateOptions
from barstore.train.settings.run_options import EvaluateSpec

_SCORE_COLUMN_NAMES = ("score", "prediction", "pred", "signal")


def evaluate(
    scores: StrPath | pd.DataFrame, store: Store | StrPath, **settings: Unpack[EvaluateOptions]
) -> dict[str, Any]:
    """Compare scores with a store's labels, and return the figures in docs/evaluating.md.

    `scores` is a file or a DataFrame with the columns date, instrument and score. The keywords are
    the flags of `barstore evaluate`, and the result is what it prints with --json.
    """
    spec = EvaluateSpec.pick(merge_options([EvaluateSpec], settings, None))
    store = as_store(store)
    store.check_entries()
    table, training = _read_scores(scores, store)
    if spec.run:
        training = SavedRun.read(spec.run).training_summary
    cautions: list[str] = []
    horizon = spec.horizon or training.get("horizon") or store.horizons[0]
    if not spec.horizon and horizon not in store.horizons:
        cautions.append(
            f"the run was trained on --horizon {horizon}, but the store has no such labels, so "
            f"horizon {store.horizons[0]} is used"
        )
        horizon = store.horizons[0]
    labels = store.labels(horizon)

    numbers, values = _match_windows(table, store, cautions)
    unmatched, is_scored = len(table.values) - len(numbers), ~np.isnan(values)
    is_labelled = ~np.isnan(labels[numbers])
    split = spec.split or _default_split(store, numbers[is_scored & is_labelled])
    in_split = np.ones(len(store), np.bool_)
    if split != "all":
        in_split = store.entries.split == SPLITS.index(split)
    is_scored &= in_split[numbers]
    if not (is_usable := is_scored & is_labelled).any():
        raise InputError(_why_no_usable_score(table, store, split, numbers, is_scored))

    numbers, values = numbers[is_usable], values[is_usable]
    dates, instruments = store.score_dates(numbers), store.entries.instrument[numbers]
    decile_means, portfolio = long_short(dates, instruments, values, labels[numbers])
    by_date = correlations(dates, values, labels[numbers]).join(portfolio)
    dates_per_day = len(by_date) / len(np.unique(store.entries.date[numbers]))
    overlap = _label_overlap(store, horizon, dates_per_day)
    by_date["curve"] = by_date["long_short"].fillna(0).cumsum() / overlap
    date_texts = [moment_text(time) for time in by_date.index.to_numpy("M8[us]").view(np.int64)]
    series = {name: list(map(finite_or_none, by_date[name])) for name in by_date}
    windows = int(np.count_nonzero(in_split))
    result: dict[str, Any] = {
        "scores": table.source,
        "store": str(store.path),
        "split": split,
        "horizon": horizon,
        "label": store.settings.describe_label(horizon),
        "dates": len(by_date),
        "first_date": date_texts[0],
        "last_date": date_texts[-1],
        "windows": windows,
        "coverage": int(np.count_nonzero(is_scored)) / windows,
        "judged": len(numbers),
        "unmatched": unmatched,
        **compute_figures(by_date, decile_means, spec.days_per_year * dates_per_day / overlap),
        "by_date": {"date": date_texts, **series},
        "report": spec.report and str(spec.report.absolute()),
        "notes": [*table.notes, *_notes(by_date, overlap)],
        "warnings": [*cautions, *_warnings(store, numbers, unmatched)],
    }
    if spec.report:
        from barstore.train.evaluation.html_report import write_report

        write_report(spec.report, result, training.get("history") or [])
    for message in result["warnings"]:
        warnings.warn(message, BarstoreWarning, stacklevel=2)
    return result


def _read_scores(scores: StrPath | pd.DataFrame, store: Store) -> tuple[ValueTable, dict[str, Any]]:
    """Return the scores, and the provenance that `predict` saved with them, if any."""
    from barstore.pipeline.sources.side_tables.values import read_value_table

    file = None if isinstance(scores, pd.DataFrame) else parsed("the scores", scores, path)
    table = read_value_table(file or scores, _SCORE_COLUMN_NAMES, by_day=store.daily)
    return table, read_provenance(file) if file else {}


def _match_windows(
    table: ValueTable, store: Store, cautions: list[str]
) -> tuple[Indices, NDArray[np.float64]]:
    """Return the numbers of the windows that have a row in `table`, and their scores.

    Add a message to `cautions` if a score is stamped later than its decision.
    """
    days = table.times[[0, -1]].astype("M8[us]").astype("M8[D]")
    span = store.between(*days + np.array([-1, 31]))  # a night session belongs to a later day
    numbers = np.arange(span.start, span.stop)
    ids = table.ids(store.instruments)[store.entries.instrument[numbers]]
    rows = table.find(store.score_dates(numbers).view(np.int64), ids)
    if (rows < 0).all():
        first, last = map(moment_text, store.score_dates(np.array([0, -1])).view(np.int64))
        raise InputError(
            f"no score in {table.source} matches a window of {store.path}: the scores run from "
            f"{table.describe()}, and the windows from {first} to {last}, with "
            f"{listed(map(repr, store.instruments), 3)}; give a store built from the scored bars"
        )
    numbers, rows = numbers[rows >= 0], rows[rows >= 0]
    decision_times = store.entries.time[numbers].view(np.int64)
    if late := int(np.count_nonzero(table.stamps[rows] > decision_times)):
        cautions.append(
            f"{counted(late, 'score')} had a time after their window's decision, so the model may "
            "have seen part of the label; build the store with --at set to the time of the scores"
        )
    return numbers, table.values[rows]


def _default_split(store: Store, numbers: Indices) -> str:
    """Return the first of valid, test and train that holds any of these windows, or "all"."""
    counts = np.bincount(store.entries.split[numbers], minlength=len(SPLITS))
    return next((name for name in ("valid", "test", "train") if counts[SPLITS.index(name)]), "all")


def _why_no_usable_score(
    table: ValueTable, store: Store, split: str, numbers: Indices, is_scored: NDArray[np.bool_]
) -> str:
    """Explain why no window of `split` has both a score and a label."""
    if np.isnan(table.values).all():
        return f"every score in {table.source} is blank or not finite; check what wrote it"
    if is_scored.any():
        return (
            f"none of the scored windows of {store.path} has a label yet; build it with bars that "
            "extend at least one horizon past the scores"
        )
    splits = [SPLITS[code] for code in np.unique(store.entries.split[numbers])]
    return (
        f"no score in {table.source} is for the {split} split of {store.path}, only for "
        f"{listed(splits)}; choose one with --split"
    )


def _label_overlap(store: Store, horizon: int, dates_per_day: float) -> float:
    """Return how many score dates fall within one label's holding period. It is at least 1."""
    if store.settings.horizon_in_bars and store.settings.every:
        return max(horizon / store.settings.every, 1)
    return max(horizon * dates_per_day, 1)


def _notes(by_date: pd.DataFrame, overlap: float) -> Iterator[str]:
    if overlap > 1:
        yield (
            f"each label overlaps {overlap - 1:.3g} later ones, so the t-statistics are too large "
            f"by a factor of up to {math.sqrt(overlap):.1f}"
        )
    if count := int(by_date["ic"].isna().sum()):
        yield f"{counted(count, 'date')} had no IC, because all scores or all labels were equal"


def _warnings(store: Store, numbers: Indices, unmatched: int) -> Iterator[str]:
    if unmatched:
        yield f"{counted(unmatched, 'score')} matched no window of the store"
    if (store.entries.split[numbers] == SPLITS.index("train")).any():
        yield (
            "this evaluation includes the train split; a model that was trained on it looks better "
            "here than it will on new bars"
        )
