"""barstore.evaluate: anyone's scores against a store's labels."""

import math
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from barstore.errors import BarstoreWarning, InputError
from barstore.formatting import counted, listed
from barstore.options import StrPath, gather, parsed, path
from barstore.store.format.index import SPLITS
from barstore.store.format.index_layout import counts_bars, label_text
from barstore.store.reader import Store, as_store
from barstore.store.value_table import ValueTable, moment_text
from barstore.train.artifacts.saved_run import SavedRun
from barstore.train.artifacts.score_file import read_provenance
from barstore.train.dataset.selection import Numbers
from barstore.train.metrics import correlations, finite, long_short, summarise
from barstore.train.settings.run_options import EvaluateSpec

_NAMES = ("score", "prediction", "pred", "signal")


def evaluate(
    scores: StrPath | pd.DataFrame, store: Store | StrPath, **settings: Any
) -> dict[str, Any]:
    """Judge a file or a DataFrame of date, instrument, score. The keywords are the flags."""
    spec = EvaluateSpec.pick(gather([EvaluateSpec], settings, None))
    store = as_store(store)
    store.check_entries()
    keyed, made_by = _read(scores, store)
    if spec.run:
        made_by = SavedRun.read(spec.run).record
    doubts: list[str] = []
    horizon = spec.horizon or made_by.get("horizon") or store.horizons[0]
    if not spec.horizon and horizon not in store.horizons:
        doubts.append(f"the run learned --horizon {horizon}, which the store has no labels for")
        horizon = store.horizons[0]
    labels = store.labels(horizon)

    numbers, values = _matched(keyed, store, doubts)
    unmatched, scored = len(keyed.values) - len(numbers), ~np.isnan(values)
    split = spec.split or _default_split(store, numbers[scored & ~np.isnan(labels[numbers])])
    in_split = _in_split(store, split)
    scored &= in_split[numbers]
    judged = scored & ~np.isnan(labels[numbers])
    if not judged.any():
        raise InputError(_why_nothing(keyed, store, split, numbers, scored))

    numbers, values = numbers[judged], values[judged]
    dates = store.score_dates(numbers)
    means, by_date = long_short(dates, store.entries.instrument[numbers], values, labels[numbers])
    by_date = correlations(dates, values, labels[numbers]).join(by_date)
    a_day = len(by_date) / len(np.unique(store.entries.date[numbers]))
    every = store.manifest.settings["every"]
    overlap = max(horizon / every if counts_bars(store.manifest.settings) else horizon * a_day, 1)
    by_date["curve"] = by_date["long_short"].fillna(0).cumsum() / overlap
    texts = [moment_text(own) for own in by_date.index.to_numpy("M8[us]").view(np.int64)]
    windows = int(np.count_nonzero(in_split))
    facts: dict[str, Any] = {
        "scores": keyed.source,
        "store": str(store.path),
        "split": split,
        "horizon": horizon,
        "label": label_text(store.manifest.settings, horizon),
        "dates": len(by_date),
        "first_date": texts[0],
        "last_date": texts[-1],
        "windows": windows,
        "coverage": int(np.count_nonzero(scored)) / windows,
        "judged": len(numbers),
        "unmatched": unmatched,
        **_figures(by_date, spec.days_per_year * a_day / overlap),
        "deciles": [finite(own) for own in means.mean()],
        "by_date": {"date": texts, **{name: list(map(finite, by_date[name])) for name in by_date}},
        "report": spec.report and str(spec.report.absolute()),
    }
    notes, warned = _remarks(facts, store, numbers, overlap)
    facts |= {"notes": notes, "warnings": doubts + warned}
    if spec.report:
        from barstore.train.evaluation.html_report import write_report

        write_report(spec.report, facts, made_by.get("history") or [])
    for warning in facts["warnings"]:
        warnings.warn(warning, BarstoreWarning, stacklevel=2)
    return facts


def _read(scores: StrPath | pd.DataFrame, store: Store) -> tuple[ValueTable, dict[str, Any]]:
    if not isinstance(scores, pd.DataFrame):
        file: Path = parsed("the scores", scores, path)
        return ValueTable.read(file, _NAMES, by_day=store.daily), read_provenance(file)
    try:
        table = pa.Table.from_pandas(scores)
    except (pa.ArrowException, ValueError) as error:
        raise InputError(
            f"cannot read the DataFrame ({error}); give each column one type"
        ) from None
    return ValueTable.of(table, "the DataFrame", _NAMES, by_day=store.daily), {}


def _matched(
    keyed: ValueTable, store: Store, doubts: list[str]
) -> tuple[Numbers, NDArray[np.float64]]:
    """The windows that have a row among the scores, and its value."""
    days = keyed.times[[0, -1]].astype("M8[us]").astype("M8[D]")
    span = store.between(*days + np.array([-1, 31]))  # a night's trading day is not its date
    numbers = np.arange(span.start, span.stop)
    ids = keyed.ids(store.instruments)[store.entries.instrument[numbers]]
    places = keyed.find(store.score_dates(numbers).view(np.int64), ids)
    if (places < 0).all():
        first, last = map(moment_text, store.score_dates(np.array([0, -1])).view(np.int64))
        raise InputError(
            f"no score in {keyed.source} matches a window of {store.path}: the scores run from "
            f"{keyed.describe()}, and the windows from {first} to {last}, with "
            f"{listed(map(repr, store.instruments), 3)}; give a store of the scored bars"
        )
    numbers, places = numbers[places >= 0], places[places >= 0]
    decided = store.entries.time[numbers].view(np.int64)
    if late := int(np.count_nonzero(keyed.stamps[places] > decided)):
        doubts.append(
            f"{counted(late, 'score')} had a time after their window's decision, and may know "
            "part of the label; build the store with --at that time"
        )
    return numbers, keyed.values[places]


def _in_split(store: Store, split: str) -> NDArray[np.bool_]:
    if split == "all":
        return np.ones(len(store), np.bool_)
    found: NDArray[np.bool_] = store.entries.split == SPLITS.index(split)
    return found


def _default_split(store: Store, numbers: Numbers) -> str:
    present = np.bincount(store.entries.split[numbers], minlength=len(SPLITS))
    return next((own for own in ("valid", "test", "train") if present[SPLITS.index(own)]), "all")


def _why_nothing(
    keyed: ValueTable, store: Store, split: str, numbers: Numbers, scored: NDArray[np.bool_]
) -> str:
    if np.isnan(keyed.values).all():
        return f"every score in {keyed.source} is blank or not finite; check what wrote it"
    if scored.any():
        return (
            f"none of the scored windows of {store.path} has a label yet; build it with bars that "
            "run on to their exits"
        )
    present = [SPLITS[own] for own in np.unique(store.entries.split[numbers])]
    return (
        f"no score in {keyed.source} is for the {split} split of {store.path}, only for "
        f"{listed(present)}; choose one with --split"
    )


def _figures(by_date: pd.DataFrame, periods_per_year: float) -> dict[str, float | None]:
    figures = {
        name if key == "mean" else f"{name}_{key}": value
        for name in ("ic", "rank_ic")
        for key, value in summarise(by_date[name]).items()
    }
    spread, curve = summarise(by_date["long_short"]), by_date["curve"]
    drawdown = (curve.cummax().clip(lower=0) - curve).max()
    return figures | {
        "long_short": spread["mean"],
        "sharpe": spread["ir"] and spread["ir"] * math.sqrt(periods_per_year),
        "max_drawdown": None if spread["mean"] is None else finite(drawdown),
        "turnover": finite(by_date["turnover"].mean()),
    }


def _remarks(
    facts: dict[str, Any], store: Store, numbers: Numbers, overlap: float
) -> tuple[list[str], list[str]]:
    notes, warned = [], []
    if overlap > 1:
        notes.append(
            f"each label overlaps {overlap - 1:.3g} later ones, so t is too large by up to a "
            f"factor of {math.sqrt(overlap):.1f}"
        )
    if blank := facts["by_date"]["ic"].count(None):
        notes.append(f"{counted(blank, 'date')} had no two different scores and labels, so no IC")
    if facts["unmatched"]:
        warned.append(f"{counted(facts['unmatched'], 'score')} matched no window of the store")
    if (store.entries.split[numbers] == SPLITS.index("train")).any():
        warned.append(
            "this judges the train split; a model that was trained on it looks better here than "
            "it will be on new bars"
        )
    return notes, warned
