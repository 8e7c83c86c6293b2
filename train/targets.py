"""What the model is taught in place of the raw label."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray


@dataclass(frozen=True, kw_only=True)
class Target:
    """The label clipped and scaled. Raw returns are too small to learn, and too wild."""

    low: float
    high: float
    mean: float
    std: float

    @classmethod
    def fit(cls, labels: NDArray[np.float64]) -> Self:
        low, high = np.percentile(labels, [1, 99]).tolist()
        clipped = labels.clip(low, high)
        std = float(clipped.std()) if low < high else 1.0
        return cls(low=low, high=high, mean=float(clipped.mean()), std=std)

    def of(self, labels: torch.Tensor) -> torch.Tensor:
        return (labels.clamp(self.low, self.high) - self.mean) / self.std

    def as_return(self, outputs: torch.Tensor) -> torch.Tensor:
        return outputs * self.std + self.mean
