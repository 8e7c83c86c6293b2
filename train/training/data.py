"""Build the training and validation loaders, and compute validation metrics."""

import numpy as np
import torch

from barstore.errors import SettingsError
from barstore.store.reader import Store
from barstore.train.dataset.selection import WindowFilter, cross_sections, last_day_used
from barstore.train.dataset.window_dataset import WindowDataset
from barstore.train.loading.augment import Augment
from barstore.train.loading.loader import loader
from barstore.train.metrics import correlations, finite_or_none
from barstore.train.models.targets import Target
from barstore.train.runtime.distributed import Ranks
from barstore.train.sampling import samplers
from barstore.train.sampling.block_sampler import BlockSampler
from barstore.train.sampling.samplers import OrderedSampler, Sampler, ShuffledSampler, SizedSampler
from barstore.train.sampling.sharding import BatchesInTurn, SlicedBatches
from barstore.train.sampling.weights import balanced_weights, recency_weights
from barstore.train.scoring.batch_scorer import BatchScorer, score_on_all_ranks, scoring_loader
from barstore.train.settings.training_options import AugmentSpec, TrainSettings
from barstore.train.training.step import LOSSES


class TrainingData:
    """The train and valid splits of a store, ready for the training loop.

    `loader` yields this rank's training batches, which hold targets in place of labels. `target`
    is the transformation that made them. `last_days` says how far each split reaches in time.
    """

    def __init__(
        self, store: Store, settings: TrainSettings, device: torch.device, ranks: Ranks
    ) -> None:
        self.store, self._ranks, self._loss = store, ranks, settings.step.loss
        spec, cache = settings.data, settings.loop.cache
        train = WindowDataset(store, "train", horizon=spec.horizon)
        sampler, numbers = _sampler_for_rank(train, settings, ranks), train.selection.numbers()
        labels, dates = train.label_column[numbers], cross_sections(store, numbers)
        for flag, value in (("--loss", self._loss), ("--target", spec.target)):
            if value in ("ic", "zscore", "rank") and (dates[1:] != dates[:-1]).all():
                raise SettingsError(
                    f"{flag} {value} needs at least two instruments per date, but {store.path} "
                    f"has only one; leave out {flag}"
                )
        self.target = Target.fit(labels, spec.target, spec.clip_labels)
        train.label_column = np.zeros(numbers[-1] + 1, np.float32)
        train.label_column[numbers] = self.target.transform(labels, dates)
        augment = None
        if settings.augment != AugmentSpec(ramp=settings.augment.ramp):
            augment = Augment(**settings.augment.to_json(), seed=spec.seed)
        self.loader = loader(train, sampler=sampler, augment=augment, device=device, cache=cache)
        valid_filter = WindowFilter(split="valid", labelled=True, horizon=spec.horizon)
        valid_numbers = valid_filter.select(store).numbers()
        self.train_windows, self.valid_windows = len(train), len(valid_numbers)
        self.last_days = {
            "last_train_day": last_day_used(store, numbers),
            "last_valid_day": last_day_used(store, valid_numbers) if self.valid_windows else None,
        }
        if self.valid_windows:
            valid = WindowDataset(store, "valid", horizon=spec.horizon)
            self._valid_loader = scoring_loader(valid, spec.batch_size, ranks, device, cache)
        elif settings.loop.patience:
            raise SettingsError(
                f"--patience needs labelled validation windows, and {store.path} has none; "
                "build it with --valid-from"
            )

    def validate(self, scorer: BatchScorer) -> dict[str, float | None]:
        """Return the loss, IC and rank IC on the valid split. Each is None if it is undefined."""
        if not self.valid_windows:
            return dict.fromkeys(("valid_loss", "ic", "rank_ic"))
        dataset, batches = self._valid_loader.dataset, self._valid_loader.named_batches()
        scores = np.concatenate([*score_on_all_ranks(scorer, batches, self._ranks)])
        labels = dataset.label_column[dataset.indices]
        dates = cross_sections(self.store, dataset.indices)
        mean_ics = correlations(dates, scores, labels).mean()
        loss = -mean_ics["ic"]
        if self._loss != "ic":
            outputs = (torch.from_numpy(scores).double() - self.target.mean) / self.target.std
            targets = torch.from_numpy(self.target.transform(labels, dates)).double()
            loss = LOSSES[self._loss](outputs, targets).item()
        metrics = {"valid_loss": loss, "ic": mean_ics["ic"], "rank_ic": mean_ics["rank_ic"]}
        return {name: finite_or_none(value) for name, value in metrics.items()}


def _sampler_for_rank(dataset: WindowDataset, settings: TrainSettings, ranks: Ranks) -> Sampler:
    """Return this rank's part of the sampler: a slice of each batch, or complete dates in turn."""
    sampler = _make_sampler(dataset, settings, settings.data.batch_size * ranks.size)
    if ranks.size == 1:
        return sampler
    return (
        SlicedBatches(sampler, ranks)
        if isinstance(sampler, SizedSampler)
        else BatchesInTurn(sampler, ranks)
    )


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
