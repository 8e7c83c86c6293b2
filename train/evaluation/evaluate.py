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
from barstore.options import StrPath, day, merge_options, parsed, path
from barstore.store.format.index import SPLITS
from barstore.store.reader import Store, as_store
from barstore.store.stats.refit_stats import fitted_until
from barstore.store.time.clock import day_number
from barstore.store.value_table import ValueTable, moment_text
from barstore.train.artifacts.saved_run import SavedRun
from barstore.train.artifacts.score_file import RECORD_KEY, read_provenance
from barstore.train.dataset.selection import Indices, cross_sections, last_day_used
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
    dates, instruments = cross_sections(store, numbers), store.entries.instrument[numbers]
    decile_means, portfolio = long_short(dates, instruments, values, labels[numbers])
    by_date = correlations(dates, values, labels[numbers]).join(portfolio)
    dates_per_day = len(by_date) / len(np.unique(store.entries.date[numbers]))
    overlap = _label_overlap(store, horizon, dates_per_day)
    by_date["curve"] = by_date["long_short"].fillna(0).cumsum() / overlap
    firsts = numbers[dates.searchsorted(by_date.index)]  # one window of each date
    date_texts = [moment_text(time) for time in store.score_dates(firsts).view(np.int64)]
    notes = [*table.notes, *_notes(table, by_date, overlap)]
    last_days = _last_days(store, training)
    _check_seen_days(store, firsts, last_days, notes, cautions)
    if unmatched:
        cautions.append(f"{counted(unmatched, 'score')} matched no window of the store")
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
        **last_days,
        "windows": windows,
        "coverage": int(np.count_nonzero(is_scored)) / windows,
        "judged": len(numbers),
        "unmatched": unmatched,
        **compute_figures(by_date, decile_means, spec.days_per_year * dates_per_day / overlap),
        "by_date": {"date": date_texts, **series},
        "report": spec.report and str(spec.report.absolute()),
        "notes": notes,
        "warnings": cautions,
    }
    if spec.report:
        from barstore.train.evaluation.html_report import write_report

        write_report(spec.report, result, training.get("history") or [])
    for message in result["warnings"]:
        warnings.warn(message, BarstoreWarning, stacklevel=2)
    return result


def _read_scores(scores: StrPath | pd.DataFrame, store: Store) -> tuple[ValueTable, dict[str, Any]]:
    """Return the scores, and the provenance that `predict` saved with them, if any."""
    from barstore.pipeline.sources.side_tables.values import clock_of, read_value_table

    file = None if isinstance(scores, pd.DataFrame) else parsed("the scores", scores, path)
    clock = None if store.daily else clock_of(store)
    table = read_value_table(file or scores, _SCORE_COLUMN_NAMES, by_day=store.daily, clock=clock)
    record = read_provenance(file) if file else getattr(scores, "attrs", {}).get(RECORD_KEY)
    return table, record if isinstance(record, dict) else {}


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
    rows = table.match(store.score_dates(numbers).view(np.int64), ids)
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


def _notes(table: ValueTable, by_date: pd.DataFrame, overlap: float) -> Iterator[str]:
    if pairs := int(np.count_nonzero(table.keys[1:] == table.keys[:-1])):
        yield (
            f"{2 * pairs:,} scores are in the hour that repeats when summer time ends; of two rows "
            "with the same time and instrument, the first was taken as the earlier"
        )
    if overlap > 1:
        yield (
            f"each label overlaps {overlap - 1:.3g} later ones, so the t-statistics are too large "
            f"by a factor of up to {math.sqrt(overlap):.1f}"
        )
    if count := int(by_date["ic"].isna().sum()):
        yield f"{counted(count, 'date')} had no IC, because all scores or all labels were equal"


def _last_days(store: Store, training: dict[str, Any]) -> dict[str, str | None]:
    """Return the last days that the model saw without and with validation, or None if unknown.

    Older runs and scores may record none. The store then tells, if the model was trained on it, or
    scored it and so shares its statistics.
    """
    trained = seen = None
    if training.get("trained_on") == store.fingerprint:
        trained = seen = store.manifest.report["last_day"]
    elif training.get("input") == {"kind": "store", "checksum": store.fingerprint}:
        is_fitted = store.stats.mean.any() and fitted_until(store)
        trained = last_day_used(store, np.arange(0)) if is_fitted else None
    known = {"last_train_day": trained, "last_seen_day": seen}
    return {key: training.get(key) or default for key, default in known.items()}


def _check_seen_days(
    store: Store,
    firsts: Indices,
    last_days: dict[str, str | None],
    notes: list[str],
    cautions: list[str],
) -> None:
    """Add a message if the model saw any of the dates. `firsts` has one window of each date."""
    trained, seen = last_days.values()
    # The label of a decision at the close begins after its day, so the model may know that day.
    days = store.entries.date[firsts] + (store.daily and not store.settings.at)

    def dates_until(last_day: str | None) -> str:
        last = parsed("the last day that the scores record", last_day or "0001-01-01", day)
        count = np.count_nonzero(days <= day_number(last))
        return f"{count:,} of the {counted(len(days), 'date')} judged" if count else ""

    if share := dates_until(trained):
        cautions.append(
            f"the model's train split, labels and statistics reach to {trained}, which covers "
            f"{share}, so it looks better here than it will on new bars; judge it on days after "
            f"{seen or trained}"
        )
    elif share := dates_until(seen):
        notes.append(
            f"the model's epoch was chosen on validation days up to {seen}, which covers {share}, "
            "so these figures are a little optimistic; later days give a fair test"
        )
    elif not trained and (store.entries.split[firsts] == SPLITS.index("train")).any():
        notes.append(
            "these dates include the store's train split, and nothing records which days the "
            "model saw; the figures are fair only if each score's model saw no later bars"
        )
