"""`barstore.explain`: measure the rank IC that a run loses when part of its input is shuffled."""

import math
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple, Unpack

import numpy as np
import torch
from tqdm import tqdm

from barstore.errors import BarstoreWarning, InputError, SettingsError
from barstore.formatting import listed
from barstore.options import StrPath, merge_options
from barstore.store.base.units import Floats
from barstore.store.format.index import SPLITS
from barstore.store.format.label_kinds import Horizon
from barstore.store.reader import Store, as_store
from barstore.store.time.clock import day_text
from barstore.train.artifacts.saved_run import RunModels, SavedRun, read_run
from barstore.train.dataset.batch import MAIN, Batch, Windows
from barstore.train.dataset.selection import Indices, cross_sections
from barstore.train.dataset.window_dataset import WindowDataset
from barstore.train.metrics import (
    FEWEST_IN_CROSS_SECTION,
    Sections,
    finite_or_none,
    mean_of_known,
    newey_west_error,
    rank_ics,
)
from barstore.train.models.adapter import Model
from barstore.train.runtime.devices import choose_device, explain_out_of_memory, within_cpu_quota
from barstore.train.scoring.batch_scorer import Scores
from barstore.train.scoring.run_scorer import RunScorer
from barstore.train.scoring.store_input import store_windows
from barstore.train.settings.explain_options import ExplainOptions, ExplainSpec


class _Cells(NamedTuple):
    """Some cells of the windows of one input: a feature, or a part of the lookback."""

    input: str
    bars: slice
    features: slice
    description: dict[str, Any]

    def taken_from(self, other: Batch, batch: Batch) -> Batch:
        """Return a copy of `batch` that has these cells of `other`. Padding stays as it is."""
        inputs, cells = batch.map(torch.clone).inputs(), (slice(None), self.bars, self.features)
        x, mask = inputs[self.input]
        x[cells] = other.inputs()[self.input].x[cells]
        inputs[self.input] = Windows(x if mask is None else x * mask[..., None], mask)
        return Batch.of(inputs, batch.target)


def explain(
    run: StrPath,
    store: Store | StrPath,
    *,
    model: Model | None = None,
    **settings: Unpack[ExplainOptions],
) -> dict[str, Any]:
    """Rank a run's features, and parts of its lookback, by the rank IC lost when each is shuffled.

    A window takes the shuffled cells from another of its date, or where there is no cross-section,
    from another of its instrument. `model` is as in `predict`. The other keywords are the flags of
    `barstore explain`, and the result is what it prints with --json.
    """
    spec = ExplainSpec.pick(merge_options([ExplainSpec], settings, None))
    models, store, device = read_run(run), as_store(store), choose_device(spec.device)
    horizons = models.newest.horizons
    horizon = spec.horizon or horizons[0]
    if len(horizons) > 1 and horizon not in horizons:
        raise SettingsError(
            f"the run has no output for --horizon {horizon}; use {listed(horizons)}"
        )
    start = models.first_day_within(spec.start, spec.end)
    dataset = store_windows(store, spec.context or {}, models, start, spec.end, None)
    split, numbers = _labelled_windows(dataset, models, spec, horizon)
    numbers, groups, by_date = _sample(store, numbers, spec.windows)
    days = store.entries.date[numbers]
    trained = models.training_summary["last_train_day"]
    if not models.first_day and trained and day_text(days.min()) < trained:
        message = (
            f"the model was trained on days up to {trained}, so what it memorised counts here "
            "too; measure on later days"
        )
        warnings.warn(message, BarstoreWarning, stacklevel=2)
    all_cells = [*_all_cells(models.newest, spec.parts)]
    with within_cpu_quota(), explain_out_of_memory("lower --batch-size"):
        scorer = RunScorer(models, model, device, store.settings.layout.padded)
        periods = scorer.periods_of(days)
        partners = np.lexsort([np.random.default_rng(spec.seed).random(len(days)), groups, periods])
        own = np.lexsort([groups, periods])
        items = dataset.indices.searchsorted(numbers)
        scores = np.empty((1 + len(all_cells), len(numbers)), np.float32)
        for part in _batches(periods[own], spec.batch_size):
            period = int(periods[own[part.start]])
            pair = (dataset.gather(items[order[part]]).to(device) for order in (own, partners))
            batch, other = (scorer.model_input(period, each) for each in pair)
            for row, cells in enumerate([*all_cells, None]):
                found = scorer.mean_score(
                    period, cells.taken_from(other, batch) if cells else batch
                )
                scores[row, own[part]] = _column(found, horizons, horizon)
    labels = store.labels(horizon)[numbers]
    *shuffled, unchanged = (rank_ics(groups, each, labels) for each in scores)
    if np.isnan(unchanged).all():
        raise InputError("there is no rank IC to lose, because the scores or labels do not vary")
    lags = math.ceil(store.overlap(horizon, len(unchanged) / len(np.unique(days)))) - 1
    rows = [
        {"input": cells.input, **cells.description} | _loss(unchanged, each, lags, by_date=by_date)
        for cells, each in zip(all_cells, shuffled, strict=True)
    ]
    rows.sort(key=lambda row: -row["rank_ic_lost"])
    return {
        "split": split,
        "first_day": day_text(days.min()),
        "last_day": day_text(days.max()),
        "horizon": horizon,
        "windows": len(numbers),
        "shuffled_within": "date" if by_date else "instrument",
        "rank_ic": mean_of_known(unchanged),
        "features": [row for row in rows if "feature" in row],
        "lookback": [row for row in rows if "feature" not in row],
    }


def _labelled_windows(
    dataset: WindowDataset, models: RunModels, spec: ExplainSpec, horizon: Horizon
) -> tuple[str, Indices]:
    """Return the split to measure on, and the numbers of its windows that have a label."""
    store = dataset.store
    numbers = dataset.indices[~np.isnan(store.labels(horizon)[dataset.indices])]
    default = ["all"] if models.first_day or spec.start or spec.end else ["valid", "test", "train"]
    for split in [spec.split] if spec.split else default:
        kept = split == "all" or store.entries.split[numbers] == SPLITS.index(split)
        if len(found := numbers if kept is True else numbers[kept]):
            return split, found
    raise InputError(
        f"{store.path} has no labelled window within --split, --start and --end; {store.day_span}"
    )


def _sample(store: Store, numbers: Indices, limit: int) -> tuple[Indices, Any, bool]:
    """Return about `limit` windows in groups, each one's group, and whether the groups are dates.

    Otherwise they are instruments.
    """
    dates = Sections.of(keys := cross_sections(store, numbers))
    count = len(dates.counts)
    chosen = np.linspace(0, count - 1, min(max(limit * count // len(numbers), 2), count)).round()
    kept = dates.spread(np.isin(np.arange(count), chosen))
    if np.median(dates.counts) >= FEWEST_IN_CROSS_SECTION:
        return numbers[kept], keys[kept], True
    numbers = numbers[kept][store.entries.instrument[numbers[kept]].argsort(kind="stable")]
    return numbers, store.entries.instrument[numbers], False


def _all_cells(saved: SavedRun, parts: int) -> Iterator[_Cells]:
    """Yield each feature and each part of the lookback, of each input of the model."""
    for name, settings in {MAIN: saved.model_settings, **saved.context_settings}.items():
        for column, feature in enumerate(settings.features):
            yield _Cells(name, slice(None), slice(column, column + 1), {"feature": feature})
        lookback = settings.lookback
        for ages in np.array_split(range(lookback), min(parts, lookback)):
            newest, oldest = ages[[0, -1]].tolist()
            bars = slice(lookback - 1 - oldest, lookback - newest)
            yield _Cells(name, bars, slice(None), {"bars_back": [newest, oldest]})


def _batches(periods: Indices, size: int) -> Iterator[slice]:
    """Yield slices of at most `size` windows that have one period, and show the progress."""
    bounds = np.union1d(Sections.of(periods).bounds, np.arange(0, len(periods), size)).tolist()
    parts = [*map(slice, bounds[:-1], bounds[1:])]
    yield from tqdm(parts, "explain", leave=False, unit=" batches", disable=None)


def _column(scores: Scores, horizons: list[Horizon], horizon: Horizon) -> Scores:
    return scores if scores.ndim == 1 else scores[:, horizons.index(horizon)]


def _loss(unchanged: Floats, shuffled: Floats, lags: int, *, by_date: bool) -> dict[str, Any]:
    """Return the mean rank IC that was lost, and its standard error over the dates."""
    lost = (unchanged - np.nan_to_num(shuffled))[~np.isnan(unchanged)]
    error = newey_west_error(lost, lags) if by_date and len(lost) > 2 * (lags + 1) else np.nan
    return {"rank_ic_lost": float(lost.mean()), "standard_error": finite_or_none(error)}
