"""manifest.json: what a store holds and what made it. docs/format.md lists every key."""

import json
import math
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from barstore.atomic_write import MANIFEST, Artifact
from barstore.store.format.index_layout import (
    MAX_FEATURES,
    MAX_LOOKBACK,
    NEWEST_VERSION,
    IndexLayout,
)
from barstore.store.format.schema import SHAPE, StoredSettings, misfit

DATA = "windows.f32"
INDEX = "index.arrow"
TAIL, HASHES, HASH_DAYS = "tail.arrow", "marks.u32", "marks.days"
APPENDING = "appending"
"""While this file is in a store, those that an append extends may be longer than they should."""
GROWING = (DATA, HASHES, HASH_DAYS)
STORE = Artifact(
    noun="store",
    version=NEWEST_VERSION,
    files=(DATA, INDEX),
    command="build",
    extras=(TAIL, HASHES, HASH_DAYS, APPENDING),
)
ROW_TYPE = np.dtype("<f4")

WINDOW_SETTINGS = ("features", "log1p", "lookback")
"""The settings that, with the statistics, give the numbers in a window their meaning."""


@dataclass(frozen=True, eq=False)
class Stats:
    """What each feature was normalised with, after log1p: the centre and the scale."""

    mean: NDArray[np.float64]
    std: NDArray[np.float64]
    fill: NDArray[np.float64] | None = None  # the means, where the centres are something else
    spread: NDArray[np.float64] | None = None  # and the deviations
    clip: NDArray[np.float64] | None = None  # infinite for a feature without a limit

    @classmethod
    def of(cls, saved: dict[str, list[float]]) -> Self:
        fill, spread, clip = (
            np.array(saved[key], float) if key in saved else None
            for key in ("fill", "spread", "clip")
        )
        clip = clip if clip is None else np.where(np.isnan(clip), np.inf, clip)
        return cls(
            np.array(saved["mean"], float), np.array(saved["std"], float), fill, spread, clip
        )

    @property
    def moments(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The training cells' mean and deviation, whatever they were normalised with."""
        return (
            (self.mean, self.std)
            if self.fill is None or self.spread is None
            else (self.fill, self.spread)
        )

    def to_json(self) -> dict[str, list[Any]]:
        given = {key: own.tolist() for key, own in vars(self).items() if own is not None}
        return {key: [x if math.isfinite(x) else None for x in own] for key, own in given.items()}


@dataclass(frozen=True, kw_only=True)
class Manifest:
    format_version: int
    barstore_version: str
    fingerprint: str
    windows: int
    rows: int
    settings: dict[str, Any]
    stats: dict[str, list[float]]
    report: dict[str, Any]
    files: dict[str, dict[str, Any]]
    sources: list[dict[str, Any]]

    @property
    def layout(self) -> IndexLayout:
        return IndexLayout.of(self.settings)

    def write(self, folder: Path) -> None:
        STORE.write_manifest(folder / MANIFEST, vars(self))

    @classmethod
    def read(cls, folder: Path) -> Self:
        body = STORE.read_manifest(folder)
        try:
            manifest = cls(**{entry.name: body[entry.name] for entry in fields(cls)})
            problem = manifest._problem()
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            problem = f"lacks a key or has a wrong one ({error})"
        if problem:
            raise STORE.damaged(folder, f"{MANIFEST} {problem}")
        return manifest

    def _problem(self) -> str | None:
        if wrong := misfit(vars(self), SHAPE):
            return f"lacks {wrong.lstrip('.')!r}, or has the wrong kind of value there"
        if problem := _settings_problem(self.settings) or self._files_problem():
            return problem
        if self.windows < 1:
            return "has no windows"
        Stats.of(self.stats)
        StoredSettings.from_json(self.settings)
        width, lookback = len(self.settings["features"]), self.settings["lookback"]
        mean, std = self.stats["mean"], self.stats["std"]
        if not width or any(len(own) != width for own in self.stats.values()):
            return "does not have one mean and one deviation per feature"
        if not all(map(math.isfinite, mean + std)) or min(std) <= 0:
            return "has statistics that cannot normalise"
        if lookback > self.rows:
            return f"has a lookback of {lookback!r} for {self.rows} rows"
        if self.format_version != (3 if TAIL in self.files else self.layout.version_without_tail):
            return f"has settings that are not those of format version {self.format_version}"
        if self.files[DATA]["bytes"] != self.rows * width * ROW_TYPE.itemsize:
            return f"gives {DATA} a size that is not its rows times its features"
        return None

    def _files_problem(self) -> str | None:
        """Only these names are ever opened, so a manifest cannot point outside its folder."""
        if set(self.files) not in ({DATA, INDEX}, {DATA, INDEX, TAIL, HASHES, HASH_DAYS}):
            return "lists other files than a store's"
        for name, entry in self.files.items():
            size, block = entry["bytes"], entry["block_bytes"]
            if size < 0 or not 1 <= block < 2**31:
                return f"gives {name} an impossible size"
            if len(entry["xxh3_64"]) != -(-size // block):
                return f"does not have one checksum for each block of {name}"
        return None


def size_problem(folder: Path, manifest: Manifest, name: str) -> str | None:
    if not (folder / name).is_file():
        return f"{name} is missing"
    found, wanted = (folder / name).stat().st_size, manifest.files[name]["bytes"]
    if found == wanted or (found > wanted and name in GROWING and (folder / APPENDING).exists()):
        return None
    return f"{name} has {found:,} bytes instead of {wanted:,}"


def _settings_problem(settings: dict[str, Any]) -> str | None:
    if len(settings["features"]) > MAX_FEATURES:
        return f"has more than {MAX_FEATURES:,} features"
    horizons = IndexLayout.of(settings).horizons
    numbers = [*horizons, settings["every"] or 1, settings["lookback"]]
    if not 1 <= len(horizons) <= 16 or min(numbers) < 1 or max(numbers) >= 2**31:
        return "has an impossible lookback, horizon or beat"
    if settings["lookback"] > MAX_LOOKBACK:
        return f"has a lookback above {MAX_LOOKBACK:,}"
    return None


def fingerprint(
    settings: dict[str, Any], stats: dict[str, list[float]], files: dict[str, dict[str, Any]]
) -> str:
    """Names the content, and nothing of where it came from or how it was computed."""
    content = [
        [settings[name] for name in WINDOW_SETTINGS],
        [stats["mean"], stats["std"]],
        [[files[name]["bytes"], files[name]["xxh3_64"]] for name in STORE.files],
    ]
    return xxhash.xxh3_128_hexdigest(json.dumps(content).encode())
