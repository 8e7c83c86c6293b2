"""Load any run as a scorer of batches: its window scaling, its seeds and its periods."""

from collections.abc import Iterable, Mapping
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray

from barstore.options import day
from barstore.store.format.manifest import Stats
from barstore.store.time.clock import EARLIEST, day_number
from barstore.train.artifacts.saved_run import RunModels, SavedRun
from barstore.train.dataset.batch import MAIN, Batch
from barstore.train.dataset.rescalers import (
    Rescaler,
    on_device,
    rescale,
    rescalers_of,
    window_methods,
)
from barstore.train.models.adapter import Model
from barstore.train.scoring.batch_scorer import Scores
from barstore.train.scoring.trained_model import TrainedModel


class RunScorer:
    """A `BatchScorer` for windows as the training stores hold them. It changes them in place.

    For a walk-forward, each batch needs its windows' trading days in `extras["day"]`, and a window
    before the first period gets NaN. `RunModels.latest()` needs no days.
    """

    def __init__(
        self, run: RunModels, model: Model | None, device: torch.device, padded: bool
    ) -> None:
        """`model` is the user's own, if the run has one. `padded` describes the main input."""
        every = [saved for period in run.periods for saved in period.models]
        loaded = iter(TrainedModel.load_all(every, model, device, padded))
        self._models = [[next(loaded) for _ in period.models] for period in run.periods]
        stored, taken = run.newest.store_settings, run.newest.model_settings
        self._columns = [*map(stored.features.index, taken.features)]
        self._lookback, self._is_cut = taken.lookback, taken != stored
        self._rescalers = [_rescalers(period.models[0], device) for period in run.periods]
        self.needs_days = run.first_day is not None
        firsts = (period.first_day for period in run.periods)
        self._firsts = np.array([day_number(day(first)) if first else EARLIEST for first in firsts])

    def score(self, batches: Iterable[Batch]) -> Scores:
        """Return the scores of the windows of `batches`: the mean over their period's seeds."""
        if self.needs_days:
            return np.concatenate([self._score_by_period(batch) for batch in batches])
        inputs = (self.model_input(0, batch) for batch in batches)
        if len(self._models[0]) > 1:
            return np.concatenate([self.mean_score(0, batch) for batch in inputs])
        return self._models[0][0].score(inputs)

    def periods_of(self, days: NDArray[np.integer]) -> NDArray[np.intp]:
        """Return the number of each trading day's period, or -1 for a day before the first."""
        return self._firsts.searchsorted(days, "right") - 1

    def _score_by_period(self, batch: Batch) -> Scores:
        periods = self.periods_of((batch.extras or {})["day"].cpu().numpy())
        outputs = len(self._models[0][0].targets)
        scores = np.full((len(periods), *[outputs] * (outputs > 1)), np.nan, np.float32)
        for period in np.unique(periods[periods >= 0]):
            chosen = periods == period
            part = batch if chosen.all() else batch.map(lambda values: values[chosen])  # noqa: B023
            scores[chosen] = self.mean_score(period, self.model_input(period, part))
        return scores

    def model_input(self, period: int, batch: Batch) -> Batch:
        """Turn stored windows into the samples that a period's models were trained on."""
        if self._is_cut:
            x, mask = (
                None if each is None else each[:, -self._lookback :].contiguous()
                for each in (batch.x, batch.mask)
            )
            batch = batch._replace(x=cast(torch.Tensor, x), mask=mask)
        for name, (x, mask) in batch.inputs().items():
            rescale(x, mask, self._rescalers[period][name])
        return batch._replace(x=batch.x[..., self._columns].contiguous()) if self._is_cut else batch

    def mean_score(self, period: int, batch: Batch) -> Scores:
        """Return the mean score of a period's seeds, for a batch from `model_input`."""
        *others, last = self._models[period]
        copies = (model.score([batch.map(torch.clone)]) for model in others)  # one may write to it
        return np.asarray(np.mean([*copies, last.score([batch])], 0, np.float64), np.float32)


def _rescalers(saved: SavedRun, device: torch.device) -> dict[str, list[Rescaler]]:
    """Return what turns each input's stored windows into those that the model was trained on."""
    settings = {MAIN: saved.store_settings, **saved.context_settings}
    features = {name: each.features for name, each in settings.items()}
    methods = window_methods(saved.inputs.get("window_norm"), features)

    def of(name: str, record: Mapping[str, Any]) -> list[Rescaler]:
        refitted = record.get("refitted_stats")
        stats = Stats.of(record["stats"]), Stats.of(refitted) if refitted else None
        return on_device(rescalers_of(methods[name], settings[name], *stats), device)

    records = {MAIN: saved.manifest["store"] | saved.inputs, **saved.contexts}
    return {name: of(name, record) for name, record in records.items()}
