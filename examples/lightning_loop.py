"""Train under Lightning, and save the weights as a run that barstore can score and export.

python lightning_loop.py STORE RUN
barstore predict RUN bars/ --out scores.parquet --model lightning_loop.py:Forecaster
"""

import sys

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader

import barstore


class Forecaster(lightning.LightningModule):
    """A small network over all bars. `predict` passes `lookback` and `features` to it."""

    def __init__(self, lookback: int, features: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(lookback * features, 32), nn.GELU(), nn.Linear(32, 1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Map windows of shape (batch, lookback, features) to scores of shape (batch,)."""
        return self.layers(x.flatten(1))[:, 0]

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        """Return the loss of one batch of windows and targets."""
        return nn.functional.mse_loss(self(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """Return the optimiser."""
        return torch.optim.AdamW(self.parameters(), lr=0.003)


if __name__ == "__main__":
    store, out = barstore.open(sys.argv[1]), sys.argv[2]
    train = barstore.WindowDataset(store, "train", target="rank")
    lightning.seed_everything(0)
    model = Forecaster(store.lookback, len(store.features))
    trainer = lightning.Trainer(max_epochs=3, logger=False, enable_checkpointing=False)
    trainer.fit(model, DataLoader(train, batch_size=256, shuffle=True))
    if trainer.is_global_zero:
        run = barstore.save_run(model, train, out)
        scores = barstore.predict(run, store, model=model)
        print("validation rank IC", barstore.evaluate(scores, store)["rank_ic"])
