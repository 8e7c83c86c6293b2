"""Write a run's folder, and export a run as one file."""

import base64
import json
import shutil
from pathlib import Path
from typing import Any

import xxhash

from barstore.atomic_write import MANIFEST, staged_file
from barstore.errors import OutputError
from barstore.options import StrPath, one_of, parsed, path
from barstore.train.artifacts.saved_run import (
    CHECKSUM_KEYS,
    EXPORT_KEY,
    EXPORTED_MEMBERS,
    METRICS,
    RUN,
    TEXT_MODEL,
    WEIGHT_FILES,
    SavedRun,
    member_folders,
    read_run,
)

_VERSION_2_MODELS = ("transformer", "gru", "linear", "custom")


def write_run(folder: Path, manifest: dict[str, Any], weights: dict[str, bytes]) -> None:
    """Write the "best" and "last" `weights`, and then the manifest with their checksums.

    If the process is killed before the manifest is written, --resume finishes the run from its
    checkpoint. The format is the oldest that can hold the run.
    """
    for which, data in weights.items():
        with staged_file(folder / WEIGHT_FILES[which]) as staged:
            staged.write_bytes(data)
        manifest = manifest | {CHECKSUM_KEYS[which]: xxhash.xxh3_128_hexdigest(data)}
    is_plain = "inputs" not in manifest and isinstance(manifest["target"], dict)
    if is_plain and manifest["model"]["kind"] in _VERSION_2_MODELS:
        manifest = manifest | {"format_version": 2}
    _publish(folder, manifest, [])


def write_ensemble(folder: Path, members: list[str]) -> None:
    """Write the manifest of a run whose `members` are finished runs in these subfolders."""
    checksums = {name: SavedRun.read(folder / name).checksum for name in members}
    _publish(folder, {"members": checksums}, members)
    for name in (*RUN.files, METRICS, TEXT_MODEL):
        (folder / name).unlink(missing_ok=True)


def _publish(folder: Path, manifest: dict[str, Any], keep: list[str]) -> None:
    """Write the manifest, and then remove the seeds of an earlier run that it does not name."""
    with staged_file(folder / MANIFEST) as staged:
        RUN.write_manifest(staged, manifest)
    for name in {member.name for member in member_folders(folder)}.difference(keep):
        shutil.rmtree(folder / name)


def export(run: StrPath, out: StrPath, *, weights: str = "best") -> dict[str, Any]:
    """Write a run as one JSON file, which `predict` accepts in place of the run's folder.

    It holds the models of all seeds. Of a walk-forward, it holds those of the latest period.
    `weights` chooses the "best" or the "last" epoch. Return the file's path (`out`), its size
    (`bytes`) and the run's `checksum`. An existing file is replaced only if it is an export.
    """
    models = read_run(run, parsed("--weights", weights, one_of(*WEIGHT_FILES))).latest()
    file: Path = parsed("--out", out, path)
    with staged_file(file) as staged:
        if file.exists() and not _is_export(file):
            raise OutputError(f"{file} exists and is not an exported run; choose another --out")
        members = [
            saved.manifest | {EXPORT_KEY: base64.b64encode(saved.weights).decode()}
            for saved in models.periods[0].models
        ]
        RUN.write_manifest(staged, members[0] if len(members) == 1 else {EXPORTED_MEMBERS: members})
    return {"out": str(file.absolute()), "bytes": file.stat().st_size, "checksum": models.checksum}


def _is_export(file: Path) -> bool:
    try:
        return not {EXPORT_KEY, EXPORTED_MEMBERS}.isdisjoint(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError):
        return False
