"""A run on disk: a folder, or its export as one text file. docs/format.md has the keys."""

import base64
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import xxhash

from barstore.atomic_write import MANIFEST, Artifact, staged_file
from barstore.errors import InputError, OutputError
from barstore.options import StrPath, one_of, parsed, path
from barstore.store.format.index_layout import IndexLayout

WEIGHTS = {"best": "weights.safetensors", "last": "last.safetensors"}
DIGESTS = {"best": "weights_xxh3_128", "last": "last_xxh3_128"}
CHECKPOINT = "checkpoint.safetensors"
METRICS = "metrics.jsonl"
TENSORBOARD = "tensorboard"
PENDING = "pending"
RUN = Artifact(
    noun="run",
    version=2,
    files=(*WEIGHTS.values(), CHECKPOINT),
    extras=(METRICS, TENSORBOARD, PENDING),
    command="train",
)
_EXPORTED = "weights_base64"


@dataclass(frozen=True, eq=False)
class SavedRun:
    body: dict[str, Any]
    weights: bytes  # as safetensors, and checked

    @classmethod
    def read(cls, run: StrPath, which: str = "best") -> Self:
        source: Path = parsed("a run", run, path)
        if source.is_file():
            body = RUN.read_manifest(source, source)
            if _EXPORTED not in body:
                raise InputError(f"{source} holds no weights; give the run's folder, or its export")
            if which != "best":
                raise InputError(f"{source} holds one set of weights; drop --weights")
            name, weights = "its weights", base64.b64decode(body.pop(_EXPORTED))
        else:
            if (source / CHECKPOINT).exists() and not (source / MANIFEST).exists():
                raise InputError(
                    f"{source} has not finished training; wait, or go on with `barstore train "
                    f"STORE --out {source} --resume`"
                )
            body = RUN.read_manifest(source)
            which = which if DIGESTS[which] in body else "best"  # format 1 kept only the last
            name = WEIGHTS[which]
            try:
                weights = (source / name).read_bytes()
            except OSError as error:
                raise RUN.damaged(source, f"{name} is unreadable ({error.strerror})") from None
        digest = xxhash.xxh3_128_hexdigest(weights)
        if digest != body[DIGESTS[which]]:
            raise RUN.damaged(source, f"{name} does not match its checksum")
        body.pop(DIGESTS["last"], None)
        return cls(body | {DIGESTS["best"]: digest}, weights)

    @property
    def record(self) -> dict[str, Any]:
        """What an evaluation wants to know of it."""
        training, store = self.body["training"], IndexLayout.of(self.body["store"]["settings"])
        horizon = training["settings"].get("horizon") or store.horizons[0]
        return {"horizon": horizon, "history": training["history"]}

    @property
    def checksum(self) -> str:
        """Of all that decides a score, so a run and its export have the same."""
        parts = [self.body[key] for key in ("model", "target", "store", DIGESTS["best"])]
        return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True).encode())


def write_run(folder: Path, body: dict[str, Any], weights: dict[str, bytes]) -> None:
    """The manifest goes last. A kill before it leaves the checkpoint, which resuming finishes."""
    for which, data in weights.items():
        with staged_file(folder / WEIGHTS[which]) as draft:
            draft.write_bytes(data)
    digests = {DIGESTS[which]: xxhash.xxh3_128_hexdigest(data) for which, data in weights.items()}
    with staged_file(folder / MANIFEST) as draft:
        RUN.write_manifest(draft, body | digests)


def export(run: StrPath, out: StrPath, *, weights: str = "best") -> dict[str, Any]:
    """Write a run as one JSON file, which `predict` takes in its place."""
    saved = SavedRun.read(run, parsed("--weights", weights, one_of(*WEIGHTS)))
    target: Path = parsed("--out", out, path)
    with staged_file(target) as draft:
        if target.exists() and not _is_export(target):
            raise OutputError(f"{target} exists and is not an exported run; choose another --out")
        RUN.write_manifest(
            draft, saved.body | {_EXPORTED: base64.b64encode(saved.weights).decode()}
        )
    return {
        "out": str(target.absolute()),
        "bytes": target.stat().st_size,
        "checksum": saved.checksum,
    }


def _is_export(file: Path) -> bool:
    try:
        return _EXPORTED in json.loads(file.read_bytes())
    except (OSError, ValueError, TypeError):
        return False
