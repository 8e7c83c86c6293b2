"""Augmenting whole batches on their device, weakly at first."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from barstore.errors import SettingsError
from barstore.options import Keywords, option, parsed
from barstore.train.dataset.collate import Batch, Fields
from barstore.train.settings.run_options import SEED
from barstore.train.settings.training_options import AugmentSpec

Custom = Callable[[Batch, float, torch.Generator], Batch]

_STREAM = 1 << 31  # keeps these numbers apart from a sampler's of the same seed and epoch


def _function(value: Any) -> Any:
    if not callable(value):
        raise ValueError("a function of (batch, strength, generator)")
    return value


@dataclass(frozen=True, kw_only=True)
class Augment(AugmentSpec, Keywords):
    """Each amount is reached at full strength, and 0 leaves that change out."""

    custom: Custom | None = option(None, _function, "", "Applied last.")
    seed: int = option(0, SEED, "N", "Seed of the changes.")

    def strength(self, epoch: int) -> float:
        return min((epoch + 1) / self.ramp, 1.0)

    def __call__(self, batch: Batch, epoch: int, step: int, rank: int = 0) -> Batch:
        """A changed copy of `batch`: a function of it, the seed and these three numbers alone."""
        place = {"epoch": epoch, "step": step, "rank": rank}
        key = [parsed(name, value, SEED) for name, value in place.items()]
        rng, strength = np.random.default_rng([self.seed, _STREAM, *key]), self.strength(epoch)
        fields = _fields(batch)
        generator = torch.Generator(fields["x"].device).manual_seed(int(rng.integers(2**63)))
        if self.mixup:
            fields |= _mixed(fields, self.mixup * strength, rng)
        fields["x"] = self._distorted(fields["x"], strength, generator)
        if "mask" in fields:
            fields["x"].masked_fill_(~fields["mask"][..., None], 0)
        batch = fields if isinstance(batch, Mapping) else tuple(fields.values())
        if self.custom is not None and (batch := self.custom(batch, strength, generator)) is None:
            raise SettingsError("the custom augmentation returned None; return the batch")
        return batch

    def _distorted(
        self, x: torch.Tensor, strength: float, generator: torch.Generator
    ) -> torch.Tensor:
        windows, bars, features = x.shape
        like: dict[str, Any] = {"generator": generator, "device": x.device, "dtype": x.dtype}
        if self.scale:
            x = x * (self.scale * strength * torch.randn(windows, 1, features, **like)).exp()
        else:
            x = x.clone()
        if self.jitter:
            x.add_(torch.randn(x.shape, **like), alpha=self.jitter * strength)
        if self.time_mask:
            length, start = torch.rand(2, windows, 1, 1, **like)
            length = (length * self.time_mask * strength * bars).round()
            start = (start * (bars + 1 - length)).floor()
            bar = torch.arange(bars, device=x.device)[:, None]
            x.masked_fill_((bar >= start) & (bar < start + length), 0)
        if self.feature_mask:
            x.masked_fill_(
                torch.rand(windows, 1, features, **like) < self.feature_mask * strength, 0
            )
        return x


def _fields(batch: Batch) -> Fields:
    fields = {}
    if isinstance(batch, Mapping):
        fields = dict(batch)
    elif isinstance(batch, tuple | list) and len(batch) <= 3:
        fields = dict(zip(("x", "labels", "mask"), batch, strict=False))
    if "labels" not in fields or getattr(fields.get("x"), "ndim", 0) != 3:
        raise SettingsError(
            "Augment takes a whole batch of a WindowDataset: (x, y), (x, y, mask) or its dict, "
            "with x of (windows, lookback, features)"
        )
    return fields


def _mixed(fields: Fields, alpha: float, rng: np.random.Generator) -> Fields:
    """Each window keeps the larger share, so that its index, day and instrument still name it."""
    x, labels = fields["x"], fields["labels"]
    shares = rng.beta(alpha, alpha, len(x))
    other = torch.from_numpy(rng.permutation(len(x))).to(x.device, non_blocking=True)
    other = other.where(~labels[other].isnan(), torch.arange(len(x), device=x.device))
    weight = torch.from_numpy(np.minimum(shares, 1 - shares)).to(x, non_blocking=True)
    mixed = {
        "x": x.lerp(x[other], weight[:, None, None]),
        "labels": labels.lerp(labels[other], weight.to(labels.dtype)),
    }
    if "mask" in fields:
        mixed["mask"] = fields["mask"] & fields["mask"][other]
    return mixed
