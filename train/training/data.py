"""Fit the targets, build the loaders, and compute validation metrics."""

from functools import cached_property, reduce
from typing import cast

import numpy as np
import torch

from barstore.errors import InputError, SettingsError
from barstore.store.base.units import Floats, Ints
from barstore.train.dataset.selection import cross_sections, in_parts
from barstore.train.dataset.targets import Target, require_cross_section
from barstore.train.dataset.window_dataset import WindowDataset
from barstore.train.loading.augment import Augment
from barstore.train.loading.loader import Loader, loader
from barstore.train.metrics import date_slices, finite_or_none, validation_figures
from barstore.train.runtime.distributed import Ranks
from barstore.train.sampling import samplers
from barstore.train.sampling.block_sampler import BlockSampler
from barstore.train.sampling.samplers import OrderedSampler, Sampler, ShuffledSampler, SizedSampler
from barstore.train.sampling.sharding import BatchesInTurn, SlicedBatches
from barstore.train.sampling.weights import balanced_weights, recency_weights
from barstore.train.scoring.batch_scorer import (
    BatchScorer,
    Scores,
    score_on_all_ranks,
    scoring_loader,
)
from barstore.train.settings.training_options import AugmentSpec, TrainSettings
from barstore.train.training.splits import Splits
from barstore.train.training.step import loss_function


class TrainingData:
    """The training and validation windows of a run, ready for the training loop.

    `train` holds targets in place of labels.
    """

    def __init__(
        self, splits: Splits, settings: TrainSettings, device: torch.device, ranks: Ranks
    ) -> None:
        self.store, self.valid, self.digest = splits.train.store, splits.valid, splits.digest
        self._settings, self._device, self._ranks = settings, device, ranks
        if settings.loop.patience and self.valid is None:
            raise SettingsError(
                f"--patience needs labelled validation windows, and {self.store.path} has none; "
                "build it with --valid-from"
            )
        self.train = train = splits.train.copy()
        train.as_dict = False
        if settings.step.loss == "ic":
            require_cross_section(self.store, train.selection, "--loss ic")
        train.fit_targets(settings.data.target, train, settings.data.clip_labels)
        for horizon, column in zip(train.horizons, train.label_columns, strict=True):
            if all(np.isnan(column[part]).all() for part in in_parts(self.store, train.selection)):
                raise InputError(
                    f"no training window of {self.store.path} has a label at horizon {horizon}; "
                    "leave it out of --horizon, or train on more days"
                )
        self._sampler = _make_sampler(train, settings, settings.data.batch_size * ranks.size)

    @cached_property
    def loader(self) -> Loader:
        """This rank's training batches: a slice of each batch, or complete dates in turn."""
        settings, sampler, ranks, augment = self._settings, self._sampler, self._ranks, None
        if ranks.size > 1 and isinstance(sampler, SizedSampler):
            sampler = SlicedBatches(sampler, ranks)
        elif ranks.size > 1:
            sampler = BatchesInTurn(sampler, ranks)
        if settings.augment != AugmentSpec(ramp=settings.augment.ramp):
            augment = Augment(**settings.augment.to_json(), seed=settings.data.seed)
        cache = settings.loop.cache
        return loader(
            self.train, sampler=sampler, augment=augment, device=self._device, cache=cache
        )

    @property
    def largest_batch(self) -> int:
        """The largest number of windows that a rank gets in one training batch."""
        if isinstance(self._sampler, SizedSampler):
            return min(self._settings.data.batch_size, len(self.train))
        return max(map(len, self._sampler.batches(0, 0)))

    @cached_property
    def _valid_loader(self) -> Loader:
        size, cache = self._settings.data.batch_size, self._settings.loop.cache
        valid = cast(WindowDataset, self.valid)
        return scoring_loader(valid, size, self._ranks, self._device, cache)

    def validate(self, *scorers: BatchScorer) -> dict[str, float | None]:
        """Return the loss, IC and rank IC of the scorers' mean score on the validation windows.

        Each is None if it is undefined. The AUC is added for --target sign. Of several horizons,
        the figures are the first one's, and each adds its `rank_ic_N`. The loss is that of all.
        """
        horizons = self.train.horizons
        names = ["valid_loss", "ic", "rank_ic"] + ["auc"] * (self._settings.data.target == "sign")
        names += [f"rank_ic_{each}" for each in horizons] * (len(horizons) > 1)
        if self.valid is None:
            return dict.fromkeys(names)
        numbers = self.valid.selection.numbers()
        scores = reduce(np.add, map(self._score, scorers)).reshape(len(numbers), -1) / len(scorers)
        dates = cross_sections(self.store, numbers)
        instruments = self.store.entries.instrument[numbers]
        each_figures, losses = [], []
        for horizon, target, column in zip(horizons, self.train.targets, scores.T, strict=True):
            labels = self.store.labels(horizon)[numbers]
            each_figures.append(validation_figures(dates, instruments, column, labels))
            is_ic = self._settings.step.loss == "ic"
            loss = -each_figures[-1]["ic"] if is_ic else self._loss(target, dates, column, labels)
            losses.append(loss)
        figures = each_figures[0] | {"valid_loss": sum(losses) / len(losses)}
        for horizon, each in zip(horizons, each_figures, strict=True):
            figures[f"rank_ic_{horizon}"] = each["rank_ic"]
        return {name: finite_or_none(figures[name]) for name in names}

    def _loss(self, target: Target, dates: Ints, scores: Scores, labels: Floats) -> float:
        """Return one horizon's mean loss. As in training, a missing label adds nothing."""
        loss, mean = self._settings.step.loss, 0.0
        for part in date_slices(dates):
            outputs = (scores[part].astype(np.float64) - target.mean) / target.std
            targets = target.transform(labels[part], dates[part]).astype(np.float64)
            known = ~np.isnan(targets)
            pair = (torch.from_numpy(values[known]) for values in (outputs, targets))
            if callable(loss):  # it gets what it gets in training
                pair = (values.to(self._device, torch.float32) for values in pair)
            if count := int(known.sum()):
                with torch.no_grad():
                    mean += loss_function(loss)(*pair).item() * (count / len(labels))
        return mean

    def _score(self, scorer: BatchScorer) -> Scores:
        batches = self._valid_loader.named_batches()
        return np.concatenate([*score_on_all_ranks(scorer, batches, self._ranks)])


def _make_sampler(dataset: WindowDataset, settings: TrainSettings, size: int) -> Sampler:
    """Return the sampler that --sampler names. `size` is the batch size, summed over the ranks."""
    name, seed = settings.sampler, settings.data.seed
    if name == "days":
        return samplers.DaySampler(dataset, by_time=not dataset.store.daily, seed=seed)
    if name == "recency":
        weights = recency_weights(dataset, settings.data.half_life)
    elif name == "balanced":
        weights = balanced_weights(dataset)
    else:
        classes = {"shuffled": ShuffledSampler, "ordered": OrderedSampler, "blocks": BlockSampler}
        return classes[name](dataset, size, seed=seed)
    return samplers.WeightedSampler(dataset, size, weights=weights, seed=seed)
