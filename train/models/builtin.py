"""The built-in models. Each maps windows (batch, lookback, features) to scores (batch,).

A `mask` is (batch, lookback), and false on padding.
"""

from typing import Any

import torch
from torch import nn


class Transformer(nn.Module):
    """An encoder over the bars, read out at the decision bar."""

    shortcut = True
    """Compute only that bar in the last layer: the same scores but for rounding, and quicker."""

    def __init__(
        self,
        *,
        lookback: int,
        features: int,
        width: int,
        layers: int,
        heads: int,
        feed_forward: int,
        dropout: float,
    ) -> None:
        super().__init__()
        self.embed = nn.Linear(features, width)
        self.position = nn.Parameter(0.02 * torch.randn(lookback, width))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, heads, feed_forward, dropout, batch_first=True, norm_first=True
            )
            for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, 1)

    def forward(self, windows: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        bars = self.embed(windows) + self.position
        padding = None if mask is None else ~mask
        for layer in self.layers:
            if layer is self.layers[-1] and self.shortcut:
                bars = _at_last_bar(layer, bars, padding)
            else:
                bars = layer(bars, src_key_padding_mask=padding)
        scores: torch.Tensor = self.head(self.norm(bars[:, -1]))
        return scores.squeeze(-1)


def _at_last_bar(layer: Any, bars: torch.Tensor, padding: torch.Tensor | None) -> torch.Tensor:
    normed = layer.norm1(bars)
    attended, _ = layer.self_attn(normed[:, -1:], normed, normed, padding, need_weights=False)
    last = bars[:, -1:] + layer.dropout1(attended)
    hidden = layer.dropout(layer.activation(layer.linear1(layer.norm2(last))))
    encoded: torch.Tensor = last + layer.dropout2(layer.linear2(hidden))
    return encoded


class GRU(nn.Module):
    def __init__(self, *, features: int, width: int, layers: int, dropout: float) -> None:
        super().__init__()
        between = dropout if layers > 1 else 0.0
        self.gru = nn.GRU(features, width, layers, batch_first=True, dropout=between)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(width, 1)

    def forward(self, windows: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        if mask is None:
            last = self.gru(windows)[0][:, -1]
        else:  # padding is rolled to the end, where it comes after the state that is read
            lookback, bars = mask.shape[1], mask.sum(1)[:, None, None]
            rolled = (torch.arange(lookback, device=mask.device)[:, None] - bars) % lookback
            states = self.gru(windows.take_along_dim(rolled, 1))[0]
            last = states.take_along_dim(bars - 1, 1)[:, 0]
        scores: torch.Tensor = self.head(self.dropout(last))
        return scores.squeeze(-1)


class Linear(nn.Module):
    """A weight for each cell. Padding is zeros, and adds nothing."""

    def __init__(self, *, lookback: int, features: int) -> None:
        super().__init__()
        self.head = nn.Linear(lookback * features, 1)
        nn.init.zeros_(self.head.bias)
        nn.init.normal_(self.head.weight, std=0.01 / (lookback * features) ** 0.5)

    def forward(self, windows: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        scores: torch.Tensor = self.head(windows.flatten(1))
        return scores.squeeze(-1)


MODELS: dict[str, type[nn.Module]] = {"transformer": Transformer, "gru": GRU, "linear": Linear}
