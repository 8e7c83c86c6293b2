"""Read and write manifest.json, which says what a store holds and how it was built.

docs/format.md lists every key, and `schema.py` gives their types.
"""

import json
import math
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

import numpy as np
import xxhash

from barstore.atomic_write import MANIFEST, Artifact
from barstore.store.base.units import Floats
from barstore.store.format.index_layout import NEWEST_VERSION, IndexLayout
from barstore.store.format.schema import ManifestSchema, StoredSettings, check_file_entries, convert

DATA = "windows.f32"
INDEX = "index.arrow"
TAIL, HASHES, HASH_DAYS = "tail.arrow", "marks.u32", "marks.days"
FEATURE_STATE = "features.npz"
"""What an append needs to continue the features. Only a store with feature rows has it."""
APPENDING = "appending"
"""While a store has this file, its GROWING files may be longer than its manifest says."""
GROWING = (DATA, HASHES, HASH_DAYS)
"""The files that an append extends. It replaces the others."""
STORE = Artifact(
    noun="store",
    version=NEWEST_VERSION,
    files=(DATA, INDEX),
    command="build",
    extras=(TAIL, HASHES, HASH_DAYS, FEATURE_STATE, APPENDING),
)
ROW_TYPE = np.dtype("<f4")

WINDOW_SETTINGS = ("features", "log1p", "lookback")
"""Together with the statistics, these settings define what the numbers in a window mean."""


@dataclass(frozen=True, eq=False)
class Stats:
    """The normalisation statistics, with one value per feature in each array.

    A stored value is `(x - mean) / std`, where `x` is taken after log1p.
    """

    mean: Floats
    """The centre. It is the mean only for a z-score."""
    std: Floats
    """The scale. It is the standard deviation only for a z-score."""
    fill: Floats | None = None
    """The true means, if any feature is not a z-score. `--missing mean` fills with them."""
    spread: Floats | None = None
    """The true standard deviations, if any feature is not a z-score."""
    clip: Floats | None = None
    """The limits of `--clip`, infinite for a feature that has none."""

    @classmethod
    def of(cls, saved: dict[str, list[float]]) -> Self:
        """Return the statistics in a manifest's `stats`."""
        names = [entry.name for entry in fields(cls) if entry.name in saved]
        arrays = {name: np.array(saved[name], float) for name in names}
        if "clip" in arrays:
            arrays["clip"][np.isnan(arrays["clip"])] = np.inf
        return cls(**arrays)

    @property
    def moments(self) -> tuple[Floats, Floats]:
        """The true mean and standard deviation of the training values, for any normaliser."""
        if self.fill is None or self.spread is None:
            return self.mean, self.std
        return self.fill, self.spread

    def to_json(self) -> dict[str, list[Any]]:
        """Return the statistics as a manifest stores them, with null for an infinite limit."""
        lists = {key: array.tolist() for key, array in vars(self).items() if array is not None}
        return {key: [x if math.isfinite(x) else None for x in lists[key]] for key in lists}


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """The content of a store's manifest.json.

    The dicts are kept exactly as they were read, with any unknown keys, because the checksum and
    the fingerprint are computed from them. Use `Store.settings` to look up a setting.
    """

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
        """The optional columns of the store's index."""
        return StoredSettings.from_json(self.settings).layout

    def write(self, folder: Path) -> None:
        """Write manifest.json into `folder`."""
        STORE.write_manifest(folder / MANIFEST, vars(self))

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read and check the manifest of the store in `folder`. Raise DamageError if invalid."""
        body = STORE.read_manifest(folder)
        try:
            _check(body)
        except ValueError as error:
            raise STORE.damaged(folder, f"{MANIFEST} {error}") from None
        return cls(**{entry.name: body[entry.name] for entry in fields(cls)})


def _check(body: dict[str, Any]) -> None:
    """Raise ValueError if a key of a manifest is missing, invalid, or contradicts another."""
    manifest = convert(body, ManifestSchema)
    settings, files, rows = manifest.settings, manifest.files, manifest.rows
    # Only these names are ever opened, so a manifest cannot point outside its folder.
    for_append = {TAIL, HASHES, HASH_DAYS, *[FEATURE_STATE] * settings.has_feature_rows}
    if files.keys() not in ({DATA, INDEX}, {DATA, INDEX, *for_append}):
        raise ValueError("lists other files than a store's")
    check_file_entries(files)
    if absent := {"total", "bars"} - manifest.report.source_rows.keys():
        raise ValueError(f"lacks the key `report.source_rows.{min(absent)}`")
    for key, values in convert(body["stats"], dict[str, list[float | None]], "stats").items():
        if len(values) != len(settings.features):
            raise ValueError(f"has {len(values)} values in `stats.{key}`, not one per feature")
    if settings.lookback > rows:
        raise ValueError(f"has a lookback of {settings.lookback} for {rows} rows")
    version = body["format_version"]
    if version != settings.format_version(has_tail=TAIL in files):
        raise ValueError(f"has settings that are not those of format version {version}")
    if files[DATA]["bytes"] != rows * len(settings.features) * ROW_TYPE.itemsize:
        raise ValueError(f"gives {DATA} a size that is not its rows times its features")


def size_problem(folder: Path, manifest: Manifest, name: str) -> str | None:
    """Return what is wrong if a store's file is missing or has the wrong size, or else None."""
    if not (folder / name).is_file():
        return f"{name} is missing"
    found, wanted = (folder / name).stat().st_size, manifest.files[name]["bytes"]
    if found == wanted or (found > wanted and name in GROWING and (folder / APPENDING).exists()):
        return None
    return f"{name} has {found:,} bytes instead of {wanted:,}"


def fingerprint(
    settings: dict[str, Any], stats: dict[str, list[float]], files: dict[str, dict[str, Any]]
) -> str:
    """Return a hash of a store's windows, index and statistics.

    It does not depend on the paths of the sources or on how the work was divided.
    """
    content = [
        [settings[name] for name in WINDOW_SETTINGS],
        [stats["mean"], stats["std"]],
        [[files[name]["bytes"], files[name]["xxh3_64"]] for name in STORE.files],
    ]
    return xxhash.xxh3_128_hexdigest(json.dumps(content).encode())
