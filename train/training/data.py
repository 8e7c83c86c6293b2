"""Fit the targets, build the loaders, and compute validation metrics."""

from functools import cached_property, reduce
from typing import cast

import numpy as np
import torch

from barstore.errors import SettingsError
from barstore.train.dataset.selection import cross_sections
from barstore.train.dataset.window_dataset import WindowDataset
from barstore.train.loading.augment import Augment
from barstore.train.loading.loader import Loader, loader
from barstore.train.metrics import date_slices, finite_or_none, validation_figures
from barstore.train.models.targets import Target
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
from barstore.train.training.splits import Splits, in_parts
from barstore.train.training.step import loss_function


class TrainingData:
    """The training and validation windows of a run, ready for the training loop.

    `train` holds targets in place of labels, and `target` is the transformation that made them.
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
        # The sampler is made first, because "balanced" reads the labels.
        self._sampler = _make_sampler(train, settings, settings.data.batch_size * ranks.size)
        self.target = self._replace_labels()

    def _replace_labels(self) -> Target:
        """Fit the target on the training labels alone, and put the targets in their place."""
        spec, train = self._settings.data, self.train
        labels = np.concatenate([*train.values_in_parts(train.label_column)])
        target = Target.fit(labels, spec.target, spec.clip_labels)
        del labels
        targets, has_cross_section = np.zeros(len(self.store), np.float32), False
        for numbers in in_parts(train):
            dates = cross_sections(self.store, numbers)
            has_cross_section |= bool((dates[1:] == dates[:-1]).any())
            targets[numbers] = target.transform(train.label_column[numbers], dates)
        for flag, value in (("--loss", self._settings.step.loss), ("--target", spec.target)):
            if value in ("ic", "zscore", "rank") and not has_cross_section:
                raise SettingsError(
                    f"{flag} {value} needs at least two instruments per date, but "
                    f"{self.store.path} has only one; leave out {flag}"
                )
        train.label_column = targets
        return target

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

        Each is None if it is undefined. The AUC is added for --target sign.
        """
        names = ["valid_loss", "ic", "rank_ic"] + ["auc"] * (self.target.method == "sign")
        if self.valid is None:
            return dict.fromkeys(names)
        scores = reduce(np.add, map(self._score, scorers)) / len(scorers)
        numbers = self.valid.selection.numbers()
        labels, instruments = (
            self.valid.label_column[numbers],
            self.store.entries.instrument[numbers],
        )
        dates = cross_sections(self.store, numbers)
        del numbers
        figures = validation_figures(dates, instruments, scores, labels)
        figures["valid_loss"] = -figures["ic"]
        if (loss := self._settings.step.loss) != "ic":
            figures["valid_loss"] = 0.0
            for part in date_slices(dates):
                outputs = (scores[part].astype(np.float64) - self.target.mean) / self.target.std
                targets = self.target.transform(labels[part], dates[part]).astype(np.float64)
                pair = (torch.from_numpy(values) for values in (outputs, targets))
                if callable(loss):  # it gets what it gets in training
                    pair = (values.to(self._device, torch.float32) for values in pair)
                with torch.no_grad():
                    mean_loss = loss_function(loss)(*pair).item()
                figures["valid_loss"] += mean_loss * (len(targets) / len(labels))
        return {name: finite_or_none(figures[name]) for name in names}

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
