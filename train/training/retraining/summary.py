"""Sum up a finished walk-forward: what each period's models saw, and how well they scored."""

import datetime as dt
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from barstore.options import day
from barstore.store.reader import Store
from barstore.train.artifacts.saved_run import read_run
from barstore.train.dataset.selection import Indices, cross_sections
from barstore.train.metrics import correlations, date_slices


def summarise(run: Path, scores: Path, store: Store, horizon: int | None) -> dict[str, Any]:
    """Return the table of periods, with the rank IC of the scores that have a label by now."""
    periods = read_run(run).periods
    starts = [day(period.first_day) for period in periods]
    ends = [*(start - dt.timedelta(1) for start in starts[1:]), None]
    rows, all_ics = list[dict[str, Any]](), list[float]()
    for period, start, end in zip(periods, starts, ends, strict=True):
        span, count, rank_ics = store.between(start, end), 0, list[float]()
        for part in date_slices(store.entries.date[span.start : span.stop]):
            numbers = span.start + np.arange(part.start, part.stop)
            found, in_file = _scores_of(numbers, scores, store)
            labels = store.labels(horizon)[numbers]
            by_date = correlations(cross_sections(store, numbers), found, labels)
            count, rank_ics = count + in_file, [*rank_ics, *by_date["rank_ic"].dropna()]
        training = period.models[0].manifest["training"]
        windows = {key: training[key] for key in ("train_windows", "valid_windows")}
        seen = {"first_day": period.first_day, **period.last_days, **windows}
        rows.append(seen | {"scores": count, "rank_ic": _mean(rank_ics)})
        all_ics += rank_ics
    total = sum(row["scores"] for row in rows)
    return {"out": str(scores), "scores": total, "rank_ic": _mean(all_ics), "periods": rows}


def _mean(values: list[float]) -> float | None:
    return float(np.mean(values)) if values else None


def _scores_of(numbers: Indices, file: Path, store: Store) -> tuple[NDArray[Any], int]:
    """Return each window's score in `file` or NaN, and the number of scores on their dates."""
    dates = store.score_dates(numbers)
    within = [("date", ">=", dates.min().item()), ("date", "<=", dates.max().item())]
    scores = pd.read_parquet(file, filters=within, read_dictionary=["instrument"])
    scores["instrument"] = scores["instrument"].cat.set_categories(store.instruments).cat.codes
    windows = pd.DataFrame({"date": dates, "instrument": store.entries.instrument[numbers]})
    matched = windows.merge(scores.drop_duplicates(["date", "instrument"]), "left")
    return matched["score"].to_numpy(), len(scores)
