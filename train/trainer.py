"""Training the default model on a store."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from barstore.errors import InputError
from barstore.store.reader import Store
from barstore.train.collate import Batch
from barstore.train.dataset import WindowDataset
from barstore.train.devices import choose_device
from barstore.train.loader import Loader, loader
from barstore.train.metrics import information_coefficients
from barstore.train.models import TransformerSpec
from barstore.train.run import RUN, Run
from barstore.train.selection import Filter
from barstore.train.settings import TrainSpec
from barstore.train.targets import Target

LEARNING_RATE = 1e-3
Epoch = dict[str, Any]


def train_model(
    store: Store,
    out: Path,
    spec: TrainSpec,
    *,
    overwrite: bool = False,
    on_epoch: Callable[[Epoch], None] = lambda epoch: None,
) -> dict[str, Any]:
    """Write a run with the last epoch's weights to `out`, and return its training record."""
    device = choose_device(spec.device)
    dataset, everything = WindowDataset(store, "train"), WindowDataset(store, "all", labelled=False)
    valid = Filter(split="valid", labelled=True).select(store).numbers()
    batches = loader(dataset, spec.batch_size, shuffle=True, seed=spec.seed, device=device)
    trained_on = {key: getattr(store.manifest, key) for key in ("fingerprint", "settings", "stats")}
    with RUN.staged(out, overwrite=overwrite) as draft:
        torch.manual_seed(spec.seed)
        target = Target.fit(store.labels()[dataset.indices])
        run = Run.untrained(TransformerSpec(), target, trained_on)
        optimiser = torch.optim.Adam(run.model.to(device).parameters(), LEARNING_RATE)
        history = []
        for number in range(1, spec.epochs + 1):
            loss = _train_epoch(run, batches, optimiser, f"epoch {number}/{spec.epochs}")
            if not math.isfinite(loss):
                raise InputError(
                    f"the loss is not finite in epoch {number}; look for extreme values in "
                    f"{store.path} with `barstore inspect`, and build it with those in --log1p"
                )
            scores = run.score(everything, valid, spec.batch_size)
            quality = information_coefficients(
                store.score_dates(valid), scores, store.labels()[valid]
            )
            history.append({"epoch": number, "loss": loss, **quality})
            on_epoch(history[-1])
        training = {
            "settings": spec.to_json() | {"device": str(device), "learning_rate": LEARNING_RATE},
            "train_windows": len(dataset),
            "valid_windows": len(valid),
            "history": history,
        }
        run.save(draft, training)
    return training


def _train_epoch(run: Run, batches: Loader, optimiser: torch.optim.Optimizer, title: str) -> float:
    """Returns the mean loss per window."""
    run.model.train()
    total: torch.Tensor | float = 0.0  # summed on the device: reading it would stall each step
    for batch in tqdm(batches, title, unit=" batches", disable=None, leave=False):
        total = total + train_step(run.model, run.target, optimiser, batch) * len(batch[0])
    return float(total) / len(batches.dataset)


def train_step(
    model: torch.nn.Module, target: Target, optimiser: torch.optim.Optimizer, batch: Batch
) -> torch.Tensor:
    """Returns the loss, still on its device."""
    windows, labels, *mask = batch
    loss = torch.nn.functional.mse_loss(model(windows, *mask), target.of(labels))
    optimiser.zero_grad()
    torch.autograd.backward(loss)
    optimiser.step()
    return loss.detach()
