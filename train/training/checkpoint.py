"""Read and write checkpoint.safetensors, which holds everything needed to resume training."""

import json
import math
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
import xxhash

from barstore.atomic_write import staged_file
from barstore.errors import DamageError, InputError
from barstore.train.artifacts.saved_run import CHECKPOINT, RUN
from barstore.train.models.adapter import Tensors


@dataclass
class Progress:
    """How far training has come. Checkpoints hold these field names, so do not rename them."""

    epoch: int = 0
    """The number of finished epochs."""
    position: int = 0
    """The number of batches done in the current epoch."""
    step: int = 0
    """The number of optimiser steps done in all epochs."""
    loss_sum: float = 0.0
    """The loss, summed over the `windows` of the current epoch so far."""
    windows: int = 0
    history: list[dict[str, Any]] = field(default_factory=list)
    """The training loss and the validation metrics of each epoch."""
    best_epoch: int = 0
    """The epoch with the best validation, counted from 1."""
    metrics_bytes: int = 0
    """The length of metrics.jsonl at this step."""
    ranks: int = 1
    """The number of ranks. `position` means something else with another number."""

    def add_epoch(self, record: dict[str, Any], *, validated: bool) -> bool:
        """Add an epoch to the history. Return whether it is the best, as it is if not validated."""
        best = self.history[self.best_epoch - 1] if self.history else None
        self.history.append(record)
        if best is None or not validated or _quality(record) > _quality(best):
            self.best_epoch = len(self.history)
        return self.best_epoch == len(self.history)

    def is_out_of_patience(self, patience: int | None) -> bool:
        """Return whether `patience` epochs have finished since the best one."""
        return patience is not None and self.epoch - self.best_epoch >= patience


def _quality(record: dict[str, Any]) -> tuple[float, float]:
    """Return a key that is larger for a better epoch: the rank IC, then minus the validation loss.

    The loss decides where there is no rank IC.
    """
    rank_ic, loss = record["rank_ic"], record["valid_loss"]
    return -math.inf if rank_ic is None else rank_ic, -math.inf if loss is None else -loss


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """The state of training after one step."""

    fingerprint: str
    """The fingerprint of the store."""
    settings: dict[str, Any]
    progress: Progress
    tensors: dict[str, Tensors]
    """The groups of `TrainStep.state`, and the best weights so far under "best"."""
    digest: str | None = None
    """The `Splits.digest` of the data. An older checkpoint has none."""

    def write(self, folder: Path) -> None:
        """Replace the checkpoint in `folder` atomically."""
        flat = {
            f"{group}/{name}": tensor
            for group, tensors in self.tensors.items()
            for name, tensor in tensors.items()
        }
        record: dict[str, Any] = {"format_version": RUN.version, "fingerprint": self.fingerprint}
        record |= {"digest": self.digest, "settings": self.settings}
        text = json.dumps(record | {"progress": asdict(self.progress)})
        metadata = {"barstore": text, "checksum": _checksum(text, flat)}
        with staged_file(folder / CHECKPOINT) as staged:
            staged.write_bytes(safetensors.torch.save(flat, metadata))

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read the checkpoint in `folder`. Raise `DamageError` if it fails its checksum."""
        file = folder / CHECKPOINT
        try:
            with safetensors.safe_open(file, "pt") as opened:
                metadata = opened.metadata() or {}
            flat = safetensors.torch.load(file.read_bytes())
            is_intact = metadata.get("checksum") == _checksum(metadata.get("barstore", ""), flat)
        except (OSError, safetensors.SafetensorError):
            is_intact = False
        if not is_intact:
            raise DamageError(f"{file} is damaged; restore a copy, or start again with --overwrite")
        record = json.loads(metadata["barstore"])
        if (version := record["format_version"]) > RUN.version:
            raise InputError(f"{file} has format version {version}; upgrade barstore")
        tensors: dict[str, Tensors] = defaultdict(dict)
        for key, tensor in flat.items():
            group, _, name = key.partition("/")
            tensors[group][name] = tensor
        progress = Progress(**record["progress"])
        return cls(
            record["fingerprint"], record["settings"], progress, tensors, record.get("digest")
        )


def _checksum(text: str, tensors: Tensors) -> str:
    digest = xxhash.xxh3_128(text.encode())
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(tensors[name].reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
