"""Models map windows (batch, lookback, features) to scores (batch,)."""

from dataclasses import dataclass

import torch
from torch import nn


@dataclass(frozen=True, kw_only=True)
class TransformerSpec:
    width: int = 64
    layers: int = 2
    heads: int = 4
    feed_forward: int = 128
    dropout: float = 0.0


class Transformer(nn.Module):
    """An encoder over the bars, read out at the decision bar."""

    def __init__(self, spec: TransformerSpec, *, lookback: int, features: int) -> None:
        super().__init__()
        self.embed = nn.Linear(features, spec.width)
        self.position = nn.Parameter(0.02 * torch.randn(lookback, spec.width))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                spec.width,
                spec.heads,
                spec.feed_forward,
                spec.dropout,
                batch_first=True,
                norm_first=True,
            )
            for _ in range(spec.layers)
        )
        self.norm = nn.LayerNorm(spec.width)
        self.head = nn.Linear(spec.width, 1)

    def forward(self, windows: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        """`mask` is (batch, lookback), and false on padding."""
        bars = self.embed(windows) + self.position
        for layer in self.layers:
            bars = layer(bars, src_key_padding_mask=None if mask is None else ~mask)
        scores: torch.Tensor = self.head(self.norm(bars[:, -1]))
        return scores.squeeze(-1)
