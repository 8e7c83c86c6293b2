"""manifest.json: what a store holds and what made it. docs/format.md lists every key."""

import json
import math
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self, get_origin

import numpy as np
import xxhash
from numpy.typing import NDArray

from barstore.publish import MANIFEST, Artifact
from barstore.store.layout import NEWEST_VERSION, Layout

DATA = "windows.f32"
INDEX = "index.arrow"
STORE = Artifact(noun="store", version=NEWEST_VERSION, files=(DATA, INDEX), command="build")
ROW_TYPE = np.dtype("<f4")

WINDOW_SETTINGS = ("features", "log1p", "lookback")
"""The settings that, with the statistics, give the numbers in a window their meaning."""


@dataclass(frozen=True, eq=False)
class Stats:
    """What each feature was normalised with, after log1p: the centre and the scale."""

    mean: NDArray[np.float64]
    std: NDArray[np.float64]
    fill: NDArray[np.float64] | None = None  # the means, where the centres are something else
    clip: NDArray[np.float64] | None = None  # infinite for a feature without a limit

    @classmethod
    def of(cls, saved: dict[str, list[float]]) -> Self:
        fill, clip = (
            np.array(saved[key], float) if key in saved else None for key in ("fill", "clip")
        )
        clip = clip if clip is None else np.where(np.isnan(clip), np.inf, clip)
        return cls(np.array(saved["mean"]), np.array(saved["std"]), fill, clip)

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
    def layout(self) -> Layout:
        return Layout.of(self.settings)

    def write(self, folder: Path) -> None:
        STORE.write_manifest(folder / MANIFEST, vars(self))

    @classmethod
    def read(cls, folder: Path) -> Self:
        body = STORE.read_manifest(folder)
        try:
            manifest = cls(**{entry.name: body[entry.name] for entry in fields(cls)})
            problem = manifest._problem()
        except (KeyError, TypeError) as error:
            problem = f"lacks a key or has a wrong one ({error})"
        if problem:
            raise STORE.damaged(folder, f"{MANIFEST} {problem}")
        return manifest

    def _problem(self) -> str | None:
        for entry in fields(self):
            if type(getattr(self, entry.name)) is not (get_origin(entry.type) or entry.type):
                return f"has the wrong kind of value for {entry.name!r}"
        width, lookback = len(self.settings["features"]), self.settings["lookback"]
        mean, std = self.stats["mean"], self.stats["std"]
        if not width or any(len(own) != width for own in self.stats.values()):
            return "does not have one mean and one deviation per feature"
        if not all(map(math.isfinite, mean + std)) or min(std) <= 0:
            return "has statistics that cannot normalise"
        if type(lookback) is not int or not 1 <= lookback <= self.rows:
            return f"has a lookback of {lookback!r} for {self.rows} rows"
        if self.format_version != self.layout.format_version:
            return f"has settings that are not those of format version {self.format_version}"
        if self.files[DATA]["bytes"] != self.rows * width * ROW_TYPE.itemsize:
            return f"gives {DATA} a size that is not its rows times its features"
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
