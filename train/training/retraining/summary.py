"""Sum up a finished walk-forward: what each period's models saw, and how well they scored."""

import datetime as dt
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from barstore.options import day
from barstore.store.format.label_kinds import Horizon
from barstore.store.reader import Store
from barstore.train.artifacts.saved_run import read_run
from barstore.train.dataset.selection import Indices, cross_sections
from barstore.train.metrics import (
    FEWEST_IN_CROSS_SECTION,
    date_slices,
    finite_or_none,
    mean_of_known,
    rank_ics,
    validation_figures,
)


def summarise(run: Path, scores: Path, store: Store, horizon: Horizon) -> dict[str, Any]:
    """Return the table of periods, with the rank IC of the scores that have a label by now."""
    periods = read_run(run).periods
    starts = [day(period.first_day) for period in periods]
    ends = [*(start - dt.timedelta(1) for start in starts[1:]), None]
    spans = [store.between(start, end) for start, end in zip(starts, ends, strict=True)]
    first = spans[0].start
    found, rows = np.empty(len(store) - first, np.float32), list[dict[str, Any]]()

    def rank_ic(span: range) -> float | None:
        return _rank_ic(store, span, found[span.start - first : span.stop - first], horizon)

    for period, span in zip(periods, spans, strict=True):
        count = 0
        for numbers in _parts(store, span):
            found[numbers - first], in_file = _scores_of(numbers, scores, store)
            count += in_file
        training = period.models[0].manifest["training"]
        windows = {key: training[key] for key in ("train_windows", "valid_windows")}
        seen = {"first_day": period.first_day, **period.last_days, **windows}
        rows.append(seen | {"scores": count, "rank_ic": rank_ic(span)})
    total, overall = sum(row["scores"] for row in rows), rank_ic(range(first, len(store)))
    return {"out": str(scores), "scores": total, "rank_ic": overall, "periods": rows}


def _parts(store: Store, span: range) -> Iterator[Indices]:
    """Yield the window numbers of `span`, some complete days at a time."""
    for part in date_slices(store.entries.date[span.start : span.stop]) if span else ():
        yield span.start + np.arange(part.start, part.stop)


def _rank_ic(store: Store, span: range, scores: NDArray[Any], horizon: Horizon) -> float | None:
    """Return the mean rank IC by date, or by instrument if the store has too few for that."""
    labels = store.labels(horizon)
    if len(store.instruments) < FEWEST_IN_CROSS_SECTION:
        numbers = np.arange(span.start, span.stop)
        keys = cross_sections(store, numbers), store.entries.instrument[numbers]
        return finite_or_none(validation_figures(*keys, scores, labels[numbers])["rank_ic"])
    by_date = [
        rank_ics(cross_sections(store, numbers), scores[numbers - span.start], labels[numbers])
        for numbers in _parts(store, span)
    ]
    return finite_or_none(mean_of_known(np.concatenate([[], *by_date])))


def _scores_of(numbers: Indices, file: Path, store: Store) -> tuple[NDArray[Any], int]:
    """Return each window's score in `file` or NaN, and the number of scores on their dates."""
    dates = store.score_dates(numbers)
    within = [("date", ">=", dates.min().item()), ("date", "<=", dates.max().item())]
    scores = pd.read_parquet(file, filters=within, read_dictionary=["instrument"])
    scores["instrument"] = scores["instrument"].cat.set_categories(store.instruments).cat.codes
    windows = pd.DataFrame({"date": dates, "instrument": store.entries.instrument[numbers]})
    matched = windows.merge(scores.drop_duplicates(["date", "instrument"]), "left")
    return matched["score"].to_numpy(), len(scores)
