"""Train and evaluate your own model with barstore's training loop.

    python custom_model.py STORE RUN

The same model also works from the command line:

    barstore train STORE --out RUN --model custom_model.py:Convolution
    barstore predict RUN STORE --out scores.parquet --model custom_model.py:Convolution
"""

import sys

import torch
from torch import nn

import barstore


class Convolution(nn.Module):
    """A convolution over the bars. barstore passes `features`, the number of features."""

    def __init__(self, features: int, width: int = 16) -> None:
        super().__init__()
        self.bars = nn.Sequential(nn.Conv1d(features, width, 3, padding=1), nn.GELU())
        self.head = nn.Linear(width, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Map windows of shape (batch, lookback, features) to scores of shape (batch, 1)."""
        return self.head(self.bars(x.transpose(1, 2)).mean(2))


if __name__ == "__main__":
    store, out = sys.argv[1:]
    run = barstore.train_model(
        store, out, model=Convolution, target="rank", batch_size=128, learning_rate=0.01
    )
    scores = barstore.predict(run, store, model=Convolution)
    print("validation rank IC", barstore.evaluate(scores, store)["rank_ic"])
