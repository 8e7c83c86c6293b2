"""Read a run: a folder, or its export as one JSON file. docs/format.md lists the keys.

A run holds one model, or has members: ordinary runs in subfolders, one for each seed and, in a
walk-forward, each period.
"""

import base64
import datetime as dt
import json
import re
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, Self

import xxhash
from msgspec import structs

from barstore.atomic_write import MANIFEST, Artifact
from barstore.errors import InputError, SettingsError
from barstore.options import StrPath, day, items, parsed, path
from barstore.store.format.label_kinds import Horizon
from barstore.store.format.schema import StoredSettings

CHECKPOINT = "checkpoint.safetensors"
METRICS = "metrics.jsonl"
TENSORBOARD = "tensorboard"
TEXT_MODEL = "model.txt"
"""A copy of the trees that LightGBM itself can open."""
PENDING = "pending"
"""The subfolder in which a new run trains until it replaces the old one."""
WALK_SETTINGS = "walk-forward.json"
"""The file in which a walk-forward records its settings before it trains."""
WALK_SCORES = "scores.parquet"
PERIOD_FOLDER = re.compile(r"\d{4}-\d\d-\d\d")
"""The folder of a walk-forward's period, which is named for its first day."""

WEIGHT_FILES = {"best": "weights.safetensors", "last": "last.safetensors"}
CHECKSUM_KEYS = {"best": "weights_xxh3_128", "last": "last_xxh3_128"}
EXPORT_KEY = "weights_base64"
EXPORTED_MEMBERS = "exported_members"
_MEMBER_FOLDER = re.compile(r"(?:(\d{4}-\d\d-\d\d)/)?seed-\d+")
"""A member's folder. In a walk-forward, its parent is named for its period's first day."""


class _RunArtifact(Artifact):
    def check_destination(self, out: Path, *, overwrite: bool) -> None:
        """Count the folders of seeds as part of a run."""
        files = (*self.files, *(folder.name for folder in member_folders(out)))
        Artifact.check_destination(replace(self, files=files), out, overwrite=overwrite)


RUN = _RunArtifact(
    noun="run",
    version=3,
    files=(*WEIGHT_FILES.values(), CHECKPOINT),
    extras=(METRICS, TENSORBOARD, PENDING, TEXT_MODEL),
    command="train",
)


@dataclass(frozen=True, eq=False)
class SavedRun:
    """The manifest of one model and one set of its weights, verified against their checksums."""

    manifest: dict[str, Any]
    weights: bytes
    """The contents of a safetensors file."""

    @classmethod
    def read(cls, run: StrPath, which: str = "best") -> Self:
        """Read a run's folder or its export, with the weights of the "best" or "last" epoch.

        A run that has only one set of weights, such as one of format 1, gives it for both.
        """
        source, manifest = _read_manifest(run)
        if "members" in manifest or EXPORTED_MEMBERS in manifest:
            raise InputError(f"{source} holds several models; give one of its seed-N folders")
        return cls.of(manifest, source, which)

    @classmethod
    def of(cls, manifest: dict[str, Any], source: Path, which: str) -> Self:
        """Return the model that a `manifest` in the folder or the export `source` describes."""
        if source.is_file():
            if EXPORT_KEY not in manifest:
                raise InputError(f"{source} holds no weights; give the run's folder, or its export")
            if which != "best":
                raise InputError(f"{source} holds only one set of weights; leave out --weights")
            name, weights = EXPORT_KEY, base64.b64decode(manifest.pop(EXPORT_KEY))
        else:
            which = which if CHECKSUM_KEYS[which] in manifest else "best"
            name = WEIGHT_FILES[which]
            manifest |= {"weights": which} if which != "best" else {}  # kept in an export
            try:
                weights = (source / name).read_bytes()
            except OSError as error:
                raise RUN.damaged(source, f"{name} is unreadable ({error.strerror})") from None
        checksum = xxhash.xxh3_128_hexdigest(weights)
        if checksum != manifest[CHECKSUM_KEYS[which]]:
            raise RUN.damaged(source, f"{name} does not match its checksum")
        manifest.pop(CHECKSUM_KEYS["last"], None)
        return cls(manifest | {CHECKSUM_KEYS["best"]: checksum}, weights)

    @property
    def store_settings(self) -> StoredSettings:
        """The settings of the store that the model was trained on."""
        return StoredSettings.from_json(self.manifest["store"]["settings"])

    @property
    def model_settings(self) -> StoredSettings:
        """The store's settings, but with the features and the lookback that the model takes."""
        return structs.replace(self.store_settings, **self.inputs.get("chosen", {}))

    @property
    def horizons(self) -> list[Horizon]:
        """The horizon of each of the model's outputs."""
        given = self.manifest["training"]["settings"].get("horizon")
        return items(given or self.store_settings.layout.horizons[0])

    @property
    def inputs(self) -> dict[str, Any]:
        """How the store's windows became the model's input. It is empty if they were unchanged."""
        return dict(self.manifest.get("inputs", {}))

    @property
    def contexts(self) -> dict[str, dict[str, Any]]:
        """The records of the other stores in a sample, by name."""
        return dict(self.inputs.get("contexts", {}))

    @property
    def context_settings(self) -> dict[str, StoredSettings]:
        """The settings of the other stores in a sample, by name."""
        records = self.contexts.items()
        return {name: StoredSettings.from_json(record["settings"]) for name, record in records}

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
        was_stopped = (
            training.get("stopped_by") in ("patience", "own loop") and training["valid_windows"]
        )
        return {
            "horizon": self.horizons[0],
            "history": training["history"],
            "trained_on": self.manifest["store"]["fingerprint"],
            "last_train_day": trained,
            "last_seen_day": validated if was_chosen or was_stopped else trained,
        }

    @property
    def checksum(self) -> str:
        """A checksum of everything that decides a score. A run and its export have the same one."""
        parts = [self.manifest[key] for key in ("model", "target", "store", CHECKSUM_KEYS["best"])]
        return _digest([*parts, self.inputs] if self.inputs else parts)


class Period(NamedTuple):
    """The models that score the same days. A score is the mean of theirs."""

    first_day: str | None
    """The first day of a walk-forward's period. None if the models may score any day."""
    models: list[SavedRun]

    @property
    def last_days(self) -> dict[str, str | None]:
        """The last days that any of the models saw, without and with validation."""
        summaries = [model.training_summary for model in self.models]
        keys = ("last_train_day", "last_seen_day")
        return {key: max(filter(None, (s[key] for s in summaries)), default=None) for key in keys}


@dataclass(frozen=True, eq=False)
class RunModels:
    """All models of a run, by period. A run that is not a walk-forward has one period."""

    periods: list[Period]

    @property
    def newest(self) -> SavedRun:
        """A model of the last period. The other models take the same stores as input."""
        return self.periods[-1].models[0]

    @property
    def first_day(self) -> str | None:
        """The first day that a walk-forward may score. None for any other run."""
        return self.periods[0].first_day

    def first_day_within(self, start: dt.date | None, end: dt.date | None) -> dt.date | None:
        """Return the first day to score: `start`, but none before a walk-forward's first period."""
        if not self.first_day:
            return start
        if end and end < day(self.first_day):
            raise SettingsError(
                f"the last day, {end}, is before {self.first_day}, and the walk-forward's models "
                "saw those days; give later bars, or a later --end"
            )
        return max(start or dt.date.min, day(self.first_day))

    def latest(self) -> "RunModels":
        """Return only the last period's models, as a run that may score any day."""
        return RunModels([Period(None, self.periods[-1].models)])

    @property
    def checksum(self) -> str:
        """A checksum of everything that decides a score."""
        parts = [[first, saved.checksum] for first, models in self.periods for saved in models]
        return str(parts[0][1]) if len(parts) == 1 and not parts[0][0] else _digest(parts)

    @property
    def training_summary(self) -> dict[str, Any]:
        """The summary of the first period's first model. A walk-forward adds its `periods`."""
        first = self.periods[0]
        summary = first.models[0].training_summary | first.last_days
        if not first.first_day:
            return summary
        periods = [{"first_day": period.first_day, **period.last_days} for period in self.periods]
        return summary | {"history": [], "periods": periods}


def read_run(run: StrPath, which: str = "best") -> RunModels:
    """Read all models of a run or an export, with the weights of the "best" or "last" epoch."""
    source, manifest = _read_manifest(run)
    if "members" not in manifest or source.is_file():
        members = manifest.get(EXPORTED_MEMBERS, [manifest])
        return RunModels([Period(None, [SavedRun.of(each, source, which) for each in members])])
    found = []
    for name, checksum in manifest["members"].items():
        if not (match := _MEMBER_FOLDER.fullmatch(name)) or not (source / name / MANIFEST).exists():
            raise RUN.damaged(source, f"its member {name} is missing")
        saved = SavedRun.read(source / name)
        if saved.checksum != checksum:
            raise RUN.damaged(source, f"{name} holds another model than it was made with")
        found.append((match[1], saved if which == "best" else SavedRun.read(source / name, which)))
    by_period = groupby(found, lambda pair: pair[0])
    return RunModels([Period(first, [saved for _, saved in pairs]) for first, pairs in by_period])


def _read_manifest(run: StrPath) -> tuple[Path, dict[str, Any]]:
    """Return the path of a run's folder or export, and its manifest."""
    source: Path = parsed("a run", run, path)
    if source.is_file():
        return source, RUN.read_manifest(source, source)
    if not (source / MANIFEST).exists():
        if (source / CHECKPOINT).exists() or member_folders(source):
            raise InputError(
                f"{source} has not finished training; wait, or continue with `barstore train "
                f"STORE --out {source} --resume`"
            )
        if (source / WALK_SETTINGS).exists():
            raise InputError(
                f"{source} has not finished training; wait, or run the same `barstore "
                "walk-forward` command again"
            )
    return source, RUN.read_manifest(source)


def _digest(parts: list[Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True).encode())


def _last_day(store: StoredSettings, boundary: str | None) -> str | None:
    """Return the last day that is before `boundary` and the test split, and not after --end."""
    days = [str(day(first) - dt.timedelta(1)) for first in (boundary, store.test_from) if first]
    return min(filter(None, [*days, store.end]), default=None)


def seed_folder(seed: int) -> str:
    """Return the name of the subfolder that holds one seed's run."""
    return f"seed-{seed}"


def member_folders(folder: Path) -> list[Path]:
    """Return the folders of seeds in `folder`, finished or not."""
    return sorted(found for found in folder.glob("seed-*") if _MEMBER_FOLDER.fullmatch(found.name))


def is_run_file(name: str) -> bool:
    """Return whether a relative path names a file of a run, other than its own manifest."""
    folder, _, file = name.rpartition("/")
    if not folder:
        return (
            file in (*RUN.files, METRICS, TEXT_MODEL, WALK_SETTINGS, WALK_SCORES) and name == file
        )
    is_member = _MEMBER_FOLDER.fullmatch(folder) or PERIOD_FOLDER.fullmatch(folder)
    return bool(is_member) and (file == MANIFEST or is_run_file(file))


def run_files(folder: Path) -> list[str]:
    """Check a finished run, and return the relative paths of its files, but for its manifest."""
    for which in WEIGHT_FILES:
        read_run(folder, which)
    members = [Path(name) for name in RUN.read_manifest(folder).get("members", ())]
    folders = {Path(), *members, *(member.parent for member in members)}
    names = (
        (each / file.name).as_posix() for each in folders for file in (folder / each).iterdir()
    )
    return sorted(filter(is_run_file, names))
