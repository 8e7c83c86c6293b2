"""The built-in models.

Each maps windows of shape (batch, lookback, features) to outputs of shape (batch,), or with several
`outputs`, (batch, outputs). A `mask` has shape (batch, lookback), and is false on padding. With
several stores in a sample, a `Flat` model reads them as one row of numbers, and any other is part
of a `Joined` model.

To add a model, write its class here and list it in `MODELS`. Then list the options that its
constructor takes in `BUILT_IN`, in train/settings/model_options.py. Saved runs hold the names
of a model's parameters, so do not rename the attributes of an existing model.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from barstore.train.models.flat import LightGBM, Linear, Ridge


class Transformer(nn.Module):
    """A pre-norm transformer encoder with learned positions, read at the decision bar."""

    shortcut = True
    """Compute only the decision bar in the last layer. This is faster; only rounding differs."""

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
        outputs: int = 1,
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
        self.head = nn.Linear(width, outputs)

    def forward(self, windows: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        """Return one output per window. Attention ignores the padding."""
        bars = self.embed(windows) + self.position
        padding = None if mask is None else ~mask
        for layer in self.layers:
            if layer is self.layers[-1] and self.shortcut:
                bars = _encode_last_bar(layer, bars, padding)
            else:
                bars = layer(bars, src_key_padding_mask=padding)
        return torch.squeeze(self.head(self.norm(bars[:, -1])), -1)


def _encode_last_bar(layer: Any, bars: torch.Tensor, padding: torch.Tensor | None) -> torch.Tensor:
    """Return `layer(bars)[:, -1:]` without computing the layer's output for the other bars."""
    normed = layer.norm1(bars)
    attended, _ = layer.self_attn(normed[:, -1:], normed, normed, padding, need_weights=False)
    last = bars[:, -1:] + layer.dropout1(attended)
    hidden = layer.dropout(layer.activation(layer.linear1(layer.norm2(last))))
    return torch.add(last, layer.dropout2(layer.linear2(hidden)))


class GRU(nn.Module):
    """A gated recurrent network, read at the decision bar."""

    def __init__(
        self, *, features: int, width: int, layers: int, dropout: float, outputs: int = 1
    ) -> None:
        super().__init__()
        between_layers = dropout if layers > 1 else 0.0
        self.gru = nn.GRU(features, width, layers, batch_first=True, dropout=between_layers)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(width, outputs)

    def forward(self, windows: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        """Return one output per window.

        Padding is moved to the end of the window, after the state that is read, so it has no
        effect.
        """
        if mask is None:
            last = self.gru(windows)[0][:, -1]
        else:
            lookback, real_bars = mask.shape[1], mask.sum(1)[:, None, None]
            order = (torch.arange(lookback, device=mask.device)[:, None] - real_bars) % lookback
            states = self.gru(windows.take_along_dim(order, 1))[0]
            last = states.take_along_dim(real_bars - 1, 1)[:, 0]
        return torch.squeeze(self.head(self.dropout(last)), -1)


class MLP(nn.Module):
    """A multilayer perceptron over all features of all bars."""

    def __init__(
        self,
        *,
        lookback: int,
        features: int,
        width: int,
        layers: int,
        dropout: float,
        outputs: int = 1,
    ) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for size in [lookback * features] + [width] * (layers - 1):
            self.layers.extend([nn.Linear(size, width), nn.GELU(), nn.Dropout(dropout)])
        self.head = nn.Linear(width, outputs)

    def forward(self, windows: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        """Return one output per window. The mask is not needed, because padding is zeros."""
        return torch.squeeze(self.head(self.layers(windows.flatten(1))), -1)


class Joined(nn.Module):
    """Encodes each input with a model of its own, and joins the results in one hidden layer.

    The models lose their `head`, so that each returns `width` numbers for a window.
    """

    def __init__(self, models: Mapping[str, nn.Module], width: int, outputs: int) -> None:
        super().__init__()
        self.names, self.encoders = list(models), nn.ModuleList(models.values())
        for encoder in self.encoders:
            encoder.head = nn.Identity()
        self.head = nn.Sequential(
            nn.Linear(len(models) * width, width), nn.GELU(), nn.Linear(width, outputs)
        )

    def forward(
        self, windows: Mapping[str, torch.Tensor], mask: Mapping[str, torch.Tensor] | None = None
    ) -> torch.Tensor:
        """Return one output per sample. `mask` has an entry for each padded input."""
        encoded = [
            encoder(windows[name], (mask or {}).get(name))
            for name, encoder in zip(self.names, self.encoders, strict=True)
        ]
        return torch.squeeze(self.head(torch.column_stack(encoded)), -1)


MODELS: dict[str, type[nn.Module]] = {
    "transformer": Transformer,
    "gru": GRU,
    "mlp": MLP,
    "linear": Linear,
    "ridge": Ridge,
    "lightgbm": LightGBM,
}
"""The built-in models, by their name in --model."""
