"""Load any run as a scorer of batches: its window scaling, its seeds and its periods."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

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
        is_shared = isinstance(model, nn.Module) and sum(len(p.models) for p in run.periods) > 1

        def load(saved: SavedRun) -> TrainedModel:
            own = copy.deepcopy(model) if is_shared else model
            return TrainedModel.load(saved, own, device, padded)

        self._models = [[*map(load, period.models)] for period in run.periods]
        self._rescalers = [_rescalers(period.models[0], device) for period in run.periods]
        self.needs_days = run.first_day is not None
        firsts = (period.first_day for period in run.periods)
        self._firsts = np.array([day_number(day(first)) if first else EARLIEST for first in firsts])

    def score(self, batches: Iterable[Batch]) -> Scores:
        """Return one score per window of `batches`: the mean over its period's seeds."""
        if self.needs_days:
            return np.concatenate([self._score_by_period(batch) for batch in batches])
        if len(self._models[0]) > 1:
            return np.concatenate([self._score(0, batch) for batch in batches])
        return self._models[0][0].score(self._rescaled(0, batch) for batch in batches)

    def _score_by_period(self, batch: Batch) -> Scores:
        days = (batch.extras or {})["day"].cpu().numpy()
        periods = self._firsts.searchsorted(days, "right") - 1
        scores = np.full(len(days), np.nan, np.float32)
        for period in np.unique(periods[periods >= 0]):
            chosen = periods == period
            part = batch if chosen.all() else batch.map(lambda values: values[chosen])  # noqa: B023
            scores[chosen] = self._score(period, part)
        return scores

    def _score(self, period: int, batch: Batch) -> Scores:
        batch, (*others, last) = self._rescaled(period, batch), self._models[period]
        copies = (model.score([batch.map(torch.clone)]) for model in others)  # one may write to it
        return np.asarray(np.mean([*copies, last.score([batch])], 0, np.float64), np.float32)

    def _rescaled(self, period: int, batch: Batch) -> Batch:
        for name, (x, mask) in batch.inputs().items():
            rescale(x, mask, self._rescalers[period][name])
        return batch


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
