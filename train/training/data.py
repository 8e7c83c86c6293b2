"""A store as training sees it: batches with their targets, and a validation."""

from typing import Any

import numpy as np
import torch

from barstore.errors import SettingsError
from barstore.store.reader import Store
from barstore.train.dataset.selection import Filter
from barstore.train.dataset.window_dataset import WindowDataset
from barstore.train.loading.augment import Augment
from barstore.train.loading.loader import loader
from barstore.train.metrics import correlations, finite
from barstore.train.models.targets import Target
from barstore.train.runtime.distributed import Ranks
from barstore.train.sampling.block_sampler import BlockSampler
from barstore.train.sampling.samplers import (
    DaySampler,
    OrderedSampler,
    Sampler,
    ShuffledSampler,
    SizedSampler,
    WeightedSampler,
)
from barstore.train.sampling.sharding import Slices, Turns
from barstore.train.sampling.weights import balanced_weights, recency_weights
from barstore.train.scoring.trained_model import TrainedModel, scoring_loader
from barstore.train.settings.training_options import AugmentSpec, TrainSettings
from barstore.train.training.step import LOSSES


class TrainingData:
    def __init__(
        self, store: Store, recipe: TrainSettings, device: torch.device, ranks: Ranks
    ) -> None:
        self._ranks = ranks
        data, self._loss = recipe.data, recipe.step.loss
        self.store, train = store, WindowDataset(store, "train", horizon=data.horizon)
        sampler, numbers = _share(train, recipe, ranks), train.selection.numbers()
        labels, dates = train.label_column[numbers], store.score_dates(numbers)
        by_day = {
            "--loss ic": self._loss == "ic",
            f"--target {data.target}": data.target in ("zscore", "rank"),
        }
        for name, is_used in by_day.items():
            if is_used and (dates[1:] != dates[:-1]).all():
                raise SettingsError(
                    f"{name} compares instruments, and {store.path} has one a date; drop it"
                )
        self.target = Target.fit(labels, data.target, data.clip_labels)
        train.label_column = np.zeros(numbers[-1] + 1, np.float32)
        train.label_column[numbers] = self.target.of(labels, dates)
        augment = None
        if recipe.augment != AugmentSpec(ramp=recipe.augment.ramp):
            augment = Augment(**recipe.augment.to_json(), seed=data.seed)
        feed: dict[str, Any] = {"device": device, "cache": recipe.loop.cache}
        self.batches = loader(train, sampler=sampler, augment=augment, **feed)
        self.train_windows = len(train)
        self.valid_windows = len(
            Filter(split="valid", labelled=True, horizon=data.horizon).select(store)
        )
        if self.valid_windows:
            valid = WindowDataset(store, "valid", horizon=data.horizon)
            self._valid = scoring_loader(valid, data.batch_size, ranks, **feed)
        elif recipe.loop.patience:
            raise SettingsError(
                f"--patience needs labelled validation windows, and {store.path} has none; "
                "build it with --valid-from"
            )

    def validate(self, run: TrainedModel) -> dict[str, float | None]:
        if not self.valid_windows:
            return dict.fromkeys(("valid_loss", "ic", "rank_ic"))
        numbers = self._valid.dataset.indices
        scores = np.concatenate([*run.all_scores(self._valid, self._ranks)])
        labels, dates = self._valid.dataset.label_column[numbers], self.store.score_dates(numbers)
        quality = correlations(dates, scores, labels).mean()
        loss = -quality["ic"]
        if self._loss != "ic":
            outputs = (torch.from_numpy(scores).double() - run.target.mean) / run.target.std
            targets = torch.from_numpy(run.target.of(labels, dates)).double()
            loss = LOSSES[self._loss](outputs, targets).item()
        return {
            "valid_loss": finite(loss),
            "ic": finite(quality["ic"]),
            "rank_ic": finite(quality["rank_ic"]),
        }


def _share(dataset: WindowDataset, recipe: TrainSettings, ranks: Ranks) -> Sampler:
    whole = _sampler(dataset, recipe, recipe.data.batch_size * ranks.size)
    if ranks.size == 1:
        return whole
    return Slices(whole, ranks) if isinstance(whole, SizedSampler) else Turns(whole, ranks)


def _sampler(dataset: WindowDataset, recipe: TrainSettings, batch_size: int) -> Sampler:
    data, name = recipe.data, recipe.sampler
    if name == "days":
        return DaySampler(dataset, by_time=not dataset.store.daily, seed=data.seed)
    if name in ("recency", "balanced"):
        weights = (
            recency_weights(dataset, data.half_life)
            if name == "recency"
            else balanced_weights(dataset)
        )
        return WeightedSampler(dataset, batch_size, weights=weights, seed=data.seed)
    kind = {"shuffled": ShuffledSampler, "ordered": OrderedSampler, "blocks": BlockSampler}[name]
    return kind(dataset, batch_size, seed=data.seed)
