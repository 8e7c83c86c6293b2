"""Read and write a run: a folder, or its export as one JSON file. docs/format.md lists the keys."""

import base64
import datetime as dt
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import xxhash

from barstore.atomic_write import MANIFEST, Artifact, staged_file
from barstore.errors import InputError, OutputError
from barstore.options import StrPath, day, one_of, parsed, path
from barstore.store.format.schema import StoredSettings

CHECKPOINT = "checkpoint.safetensors"
METRICS = "metrics.jsonl"
TENSORBOARD = "tensorboard"
PENDING = "pending"
"""The subfolder in which a new run trains until it replaces the old one."""

_WEIGHT_FILES = {"best": "weights.safetensors", "last": "last.safetensors"}
_CHECKSUM_KEYS = {"best": "weights_xxh3_128", "last": "last_xxh3_128"}
_EXPORT_KEY = "weights_base64"

RUN = Artifact(
    noun="run",
    version=2,
    files=(*_WEIGHT_FILES.values(), CHECKPOINT),
    extras=(METRICS, TENSORBOARD, PENDING),
    command="train",
)


@dataclass(frozen=True, eq=False)
class SavedRun:
    """A run's manifest and one set of its weights, both verified against their checksums."""

    manifest: dict[str, Any]
    weights: bytes
    """The contents of a safetensors file."""

    @classmethod
    def read(cls, run: StrPath, which: str = "best") -> Self:
        """Read a run's folder or its export, with the weights of the "best" or "last" epoch.

        A run of format 1 has only one set of weights, which serves as both.
        """
        source: Path = parsed("a run", run, path)
        if source.is_file():
            manifest = RUN.read_manifest(source, source)
            if _EXPORT_KEY not in manifest:
                raise InputError(f"{source} holds no weights; give the run's folder, or its export")
            if which != "best":
                raise InputError(f"{source} holds only one set of weights; leave out --weights")
            name, weights = _EXPORT_KEY, base64.b64decode(manifest.pop(_EXPORT_KEY))
        else:
            if (source / CHECKPOINT).exists() and not (source / MANIFEST).exists():
                raise InputError(
                    f"{source} has not finished training; wait, or continue with `barstore train "
                    f"STORE --out {source} --resume`"
                )
            manifest = RUN.read_manifest(source)
            which = which if _CHECKSUM_KEYS[which] in manifest else "best"
            name = _WEIGHT_FILES[which]
            manifest |= {"weights": which} if which != "best" else {}  # kept in an export
            try:
                weights = (source / name).read_bytes()
            except OSError as error:
                raise RUN.damaged(source, f"{name} is unreadable ({error.strerror})") from None
        checksum = xxhash.xxh3_128_hexdigest(weights)
        if checksum != manifest[_CHECKSUM_KEYS[which]]:
            raise RUN.damaged(source, f"{name} does not match its checksum")
        manifest.pop(_CHECKSUM_KEYS["last"], None)
        return cls(manifest | {_CHECKSUM_KEYS["best"]: checksum}, weights)

    @property
    def store_settings(self) -> StoredSettings:
        """The settings of the store that the model was trained on."""
        return StoredSettings.from_json(self.manifest["store"]["settings"])

    @property
    def training_summary(self) -> dict[str, Any]:
        """What an evaluation needs to know about the training. Scores record it.

        docs/format.md describes the keys. An older run has no last days, so they are taken from
        its store's boundaries and --end, and are None if those do not limit them.
        """
        training, store = self.manifest["training"], self.store_settings
        trained = training.get("last_train_day") or _last_day(store, store.valid_from)
        validated = training.get("last_valid_day") or _last_day(store, None)
        is_best = "best_epoch" in training and "weights" not in self.manifest
        was_chosen = is_best and training["valid_windows"] and len(training["history"]) > 1
        was_stopped = training.get("stopped_by") == "patience"
        return {
            "horizon": training["settings"].get("horizon") or store.layout.horizons[0],
            "history": training["history"],
            "trained_on": self.manifest["store"]["fingerprint"],
            "last_train_day": trained,
            "last_seen_day": validated if was_chosen or was_stopped else trained,
        }

    @property
    def checksum(self) -> str:
        """A checksum of everything that decides a score. A run and its export have the same one."""
        parts = [self.manifest[key] for key in ("model", "target", "store", _CHECKSUM_KEYS["best"])]
        return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True).encode())


def _last_day(store: StoredSettings, boundary: str | None) -> str | None:
    """Return the last day that is before `boundary` and the test split, and not after --end."""
    days = [str(day(first) - dt.timedelta(1)) for first in (boundary, store.test_from) if first]
    return min(filter(None, [*days, store.end]), default=None)


def write_run(folder: Path, manifest: dict[str, Any], weights: dict[str, bytes]) -> None:
    """Write the "best" and "last" `weights`, and then the manifest with their checksums.

    If the process is killed before the manifest is written, --resume finishes the run from its
    checkpoint.
    """
    for which, data in weights.items():
        with staged_file(folder / _WEIGHT_FILES[which]) as staged:
            staged.write_bytes(data)
        manifest = manifest | {_CHECKSUM_KEYS[which]: xxhash.xxh3_128_hexdigest(data)}
    with staged_file(folder / MANIFEST) as staged:
        RUN.write_manifest(staged, manifest)


def export(run: StrPath, out: StrPath, *, weights: str = "best") -> dict[str, Any]:
    """Write a run as one JSON file, which `predict` accepts in place of the run's folder.

    `weights` chooses the "best" or the "last" epoch. Return the file's path (`out`), its size
    (`bytes`) and the run's `checksum`. An existing file is replaced only if it is an export.
    """
    saved = SavedRun.read(run, parsed("--weights", weights, one_of(*_WEIGHT_FILES)))
    file: Path = parsed("--out", out, path)
    with staged_file(file) as staged:
        if file.exists() and not _is_export(file):
            raise OutputError(f"{file} exists and is not an exported run; choose another --out")
        encoded = base64.b64encode(saved.weights).decode()
        RUN.write_manifest(staged, saved.manifest | {_EXPORT_KEY: encoded})
    return {"out": str(file.absolute()), "bytes": file.stat().st_size, "checksum": saved.checksum}


def _is_export(file: Path) -> bool:
    try:
        return _EXPORT_KEY in json.loads(file.read_bytes())
    except (OSError, ValueError, TypeError):
        return False
