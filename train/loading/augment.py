"""Randomly change whole batches on their device, with a strength that grows over the epochs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from barstore.errors import SettingsError
from barstore.options import KeywordSettings, option, parsed
from barstore.train.dataset.batch import MAIN, Batch, UserBatch, Windows
from barstore.train.settings.run_options import SEED
from barstore.train.settings.training_options import AugmentSpec

_SEED_SALT = 1 << 31  # makes the random numbers differ from a sampler's of the same seed and epoch


def _parse_function(value: Any) -> Any:
    if not callable(value):
        raise ValueError("a function of (batch, strength, generator)")
    return value


@dataclass(frozen=True, kw_only=True)
class Augment(AugmentSpec, KeywordSettings):
    """Random changes to training batches: mixup, scale, jitter, time_mask and feature_mask.

    Each amount applies at full strength, which is reached after `ramp` epochs. An amount of 0
    turns that change off.
    """

    custom: Callable[[Any, float, torch.Generator], Any] | None = option(None, _parse_function)
    """A function of (batch, strength, generator) that returns the batch. It is applied last."""
    seed: int = option(0, SEED)
    """Seed of the random changes."""

    def strength(self, epoch: int) -> float:
        """Return the factor, at most 1, by which every amount is multiplied in `epoch`."""
        return min((epoch + 1) / self.ramp, 1.0)

    def __call__(self, batch: UserBatch, epoch: int, step: int, rank: int = 0) -> Any:
        """Return a changed copy of `batch`: a dict for a dict, and otherwise a tuple.

        The result depends only on the batch, the seed, `epoch`, `step` and `rank`.
        """
        counters = {"epoch": epoch, "step": step, "rank": rank}
        key = [parsed(name, value, SEED) for name, value in counters.items()]
        rng, strength = np.random.default_rng([self.seed, _SEED_SALT, *key]), self.strength(epoch)
        named = _checked_batch(batch)
        generator = torch.Generator(named.x.device).manual_seed(int(rng.integers(2**63)))
        if self.mixup:
            named = _mixup(named, self.mixup * strength, rng)
        inputs = {
            name: Windows(self._distort(x, strength, generator), mask)
            for name, (x, mask) in named.inputs().items()
        }
        for x, mask in inputs.values():
            if mask is not None:
                x.masked_fill_(~mask[..., None], 0)
        named = Batch.of(inputs, named.target, named.extras)
        batch = {**batch, **named.fields()} if isinstance(batch, Mapping) else named.for_user()
        if self.custom is not None and (batch := self.custom(batch, strength, generator)) is None:
            raise SettingsError("the custom augmentation returned None; return the batch")
        return batch

    def _distort(
        self, x: torch.Tensor, strength: float, generator: torch.Generator
    ) -> torch.Tensor:
        """Return a copy of `x` after scale, jitter, time_mask and feature_mask, in that order."""
        windows, bars, features = x.shape
        like_x: dict[str, Any] = {"generator": generator, "device": x.device, "dtype": x.dtype}
        if self.scale:
            x = x * (self.scale * strength * torch.randn(windows, 1, features, **like_x)).exp()
        else:
            x = x.clone()
        if self.jitter:
            x.add_(torch.randn(x.shape, **like_x), alpha=self.jitter * strength)
        if self.time_mask:
            length, start = torch.rand(2, windows, 1, 1, **like_x)
            length = (length * self.time_mask * strength * bars).round()
            start = (start * (bars + 1 - length)).floor()
            bar = torch.arange(bars, device=x.device)[:, None]
            x.masked_fill_((bar >= start) & (bar < start + length), 0)
        if self.feature_mask:
            hidden = torch.rand(windows, 1, features, **like_x) < self.feature_mask * strength
            x.masked_fill_(hidden, 0)
        return x


def _checked_batch(batch: UserBatch) -> Batch:
    x: Any = None
    if isinstance(batch, Mapping) and {"x", "labels"} <= batch.keys():
        x = batch["x"]
    elif isinstance(batch, tuple | list) and len(batch) in (2, 3):
        x = batch[0]
    inputs = x.values() if isinstance(x, Mapping) and MAIN in x else [x]
    if any(getattr(windows, "ndim", 0) != 3 for windows in inputs):
        raise SettingsError(
            "Augment takes a whole batch of a WindowDataset: (x, y), (x, y, mask) or its dict, "
            "where x has the shape (windows, lookback, features)"
        )
    return Batch.from_user(batch)


def _mixup(batch: Batch, alpha: float, rng: np.random.Generator) -> Batch:
    """Blend each window and its target with another of the batch that has a target.

    The window itself keeps the larger weight, so its index, day and instrument still describe it.
    """
    x, target = batch.x, batch.target
    fractions = rng.beta(alpha, alpha, len(x))
    partner = torch.from_numpy(rng.permutation(len(x))).to(x.device, non_blocking=True)
    columns = target.reshape(len(x), -1)
    partner = partner.where(~columns[partner].isnan().all(1), torch.arange(len(x), device=x.device))
    weight = torch.from_numpy(np.minimum(fractions, 1 - fractions)).to(x, non_blocking=True)
    inputs = {
        name: Windows(
            x.lerp(x[partner], weight[:, None, None]),
            None if mask is None else mask & mask[partner],
        )
        for name, (x, mask) in batch.inputs().items()
    }
    blended = columns.lerp(columns[partner], weight[:, None].to(target.dtype))
    return Batch.of(inputs, blended.view_as(target), batch.extras)
