"""The `BatchScorer` protocol, and running a scorer over many batches on one or more ranks."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from barstore.train.dataset.batch import Batch
from barstore.train.dataset.window_dataset import WindowDataset
from barstore.train.loading.loader import Loader, loader
from barstore.train.runtime.distributed import Ranks
from barstore.train.sampling.samplers import OrderedSampler
from barstore.train.sampling.sharding import BatchesInTurn

Scores = NDArray[np.float32]
"""Of shape (windows,), or (windows, horizons) if the model has several."""

BATCHES_PER_GROUP = 16
"""Batches are scored in groups, because copying scores to the CPU waits for the GPU to be idle."""


class BatchScorer(Protocol):
    """Anything that turns windows into scores. Prediction and validation need nothing else."""

    def score(self, batches: Iterable[Batch]) -> Scores:
        """Return one score per window of one or more `batches`, in order. Ignore the targets."""


def score_in_groups(scorer: BatchScorer, batches: Iterable[Batch]) -> Iterator[Scores]:
    """Yield one array of scores for each group of batches. Batches are read only when needed."""
    remaining = iter(batches)
    for first in remaining:
        yield scorer.score(chain([first], islice(remaining, BATCHES_PER_GROUP - 1)))


def scoring_loader(
    dataset: WindowDataset, batch_size: int, ranks: Ranks, device: torch.device, cache: str
) -> Loader:
    """Return a loader of this rank's batches, for `score_on_all_ranks`.

    The ranks take groups of batches in turn. Each batch holds the same windows as it would with
    one rank, so even the rounding of the scores is the same.
    """
    sampler = BatchesInTurn(OrderedSampler(dataset, batch_size), ranks, BATCHES_PER_GROUP)
    return loader(dataset, sampler=sampler, device=device, cache=cache)


def score_on_all_ranks(
    scorer: BatchScorer, batches: Iterable[Batch], ranks: Ranks
) -> Iterator[Scores]:
    """Score this rank's `batches`, and yield the scores of all ranks in the dataset's order."""
    local = score_in_groups(scorer, batches)
    while groups := [group for group in ranks.gather(next(local, None)) if group is not None]:
        yield from groups
