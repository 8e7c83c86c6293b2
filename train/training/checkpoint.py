"""checkpoint.safetensors: all that training needs to go on, in one file that is replaced whole."""

import json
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
    epoch: int = 0  # those that are finished
    position: int = 0  # batches of the next one
    step: int = 0
    loss_sum: float = 0.0  # over its windows so far
    windows: int = 0
    history: list[dict[str, Any]] = field(default_factory=list)
    best_epoch: int = 0  # counted from 1, as in the history
    metrics_bytes: int = 0
    ranks: int = 1  # that the position was reached with


@dataclass(frozen=True, kw_only=True, eq=False)
class Checkpoint:
    fingerprint: str  # the store's
    settings: dict[str, Any]
    progress: Progress
    tensors: dict[str, Tensors]  # the learner's state, and the best weights

    def write(self, folder: Path) -> None:
        flat = {f"{part}/{k}": v for part, own in self.tensors.items() for k, v in own.items()}
        record = {"format_version": RUN.version, "fingerprint": self.fingerprint}
        text = json.dumps(record | {"settings": self.settings, "progress": asdict(self.progress)})
        metadata = {"barstore": text, "checksum": _checksum(text, flat)}
        with staged_file(folder / CHECKPOINT) as draft:
            draft.write_bytes(safetensors.torch.save(flat, metadata))

    @classmethod
    def read(cls, folder: Path) -> Self:
        file = folder / CHECKPOINT
        try:
            with safetensors.safe_open(file, "pt") as opened:
                metadata = opened.metadata() or {}
            flat = safetensors.torch.load(file.read_bytes())
            whole = metadata.get("checksum") == _checksum(metadata.get("barstore", ""), flat)
        except (OSError, safetensors.SafetensorError):
            whole = False
        if not whole:
            raise DamageError(f"{file} is damaged; restore a copy, or start again with --overwrite")
        record = json.loads(metadata["barstore"])
        if record["format_version"] > RUN.version:
            raise InputError(
                f"{file} has format version {record['format_version']}; upgrade barstore"
            )
        tensors: dict[str, Tensors] = defaultdict(dict)
        for key, value in flat.items():
            part, _, name = key.partition("/")
            tensors[part][name] = value
        return cls(
            fingerprint=record["fingerprint"],
            settings=record["settings"],
            progress=Progress(**record["progress"]),
            tensors=tensors,
        )


def _checksum(text: str, tensors: Tensors) -> str:
    digest = xxhash.xxh3_128(text.encode())
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(tensors[name].reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
