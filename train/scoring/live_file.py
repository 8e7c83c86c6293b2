"""Write and read a saved `Scorer`: a numpy .npz file of plain arrays, of which one holds JSON."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any
from zipfile import BadZipFile

import numpy as np

from barstore.atomic_write import staged_file
from barstore.errors import DamageError, InputError, OutputError
from barstore.formatting import first_line
from barstore.train.artifacts.saved_run import Period, RunModels, SavedRun

if TYPE_CHECKING:
    from barstore.pipeline.live.feed import Feed

_RECORD = "barstore_scorer"
_VERSION = 1


def write_scorer(
    file: Path, models: RunModels, feeds: "dict[str, Feed]", own_sources: list[str]
) -> None:
    """Replace `file` in one step. An existing file is replaced only if it is a saved scorer."""
    from barstore.pipeline.live.saved_feed import save_feed

    members, records, arrays = models.periods[0].models, {}, dict[str, Any]()
    for n, (name, feed) in enumerate(feeds.items()):
        records[name], groups = save_feed(feed)
        arrays |= {f"{n}/{group}/{key}": x for group in groups for key, x in groups[group].items()}
    arrays |= {f"weights{n}": np.frombuffer(one.weights, np.uint8) for n, one in enumerate(members)}
    record = {
        "format_version": _VERSION,
        "models": [member.manifest for member in members],
        "inputs": records,
        "own_sources": own_sources,
    }
    encoded = np.frombuffer(json.dumps(record, default=_plain).encode(), np.uint8)
    with staged_file(file) as staged:
        if file.exists() and file.stat().st_size and not _is_scorer(file):
            raise OutputError(f"{file} exists and is not a saved scorer; choose another name")
        with staged.open("wb") as stream:
            np.savez(stream, allow_pickle=False, **{_RECORD: encoded}, **arrays)


def read_scorer(file: Path) -> "tuple[RunModels, dict[str, Feed], list[str]]":
    """Return what `write_scorer` was given. The file's checksums reveal any damage."""
    from barstore.pipeline.live.saved_feed import load_feed

    if not _is_scorer(file):
        problem = "is not a saved scorer" if file.exists() else "does not exist"
        raise InputError(f"{file} {problem}; give a file that Scorer.save wrote")
    try:
        with file.open("rb") as stream, np.load(stream, allow_pickle=False) as arrays:
            record, feeds = json.loads(arrays[_RECORD].tobytes()), {}
            if record["format_version"] != _VERSION:
                raise InputError(
                    f"{file} was saved by another version of barstore; make a new scorer from the "
                    "history"
                )
            for n, (name, saved) in enumerate(record["inputs"].items()):
                groups: dict[str, dict[str, Any]] = {}
                for key in (key for key in arrays.files if key.startswith(f"{n}/")):
                    _, group, part = key.split("/", 2)
                    groups.setdefault(group, {})[part] = arrays[key]
                feeds[name] = load_feed(saved, groups)
            manifests = enumerate(record["models"])
            members = [SavedRun(each, arrays[f"weights{n}"].tobytes()) for n, each in manifests]
            return RunModels([Period(None, members)]), feeds, record["own_sources"]
    except (BadZipFile, EOFError, LookupError, OSError, TypeError, ValueError) as error:
        if isinstance(error, InputError):
            raise
        raise DamageError(
            f"{file} is damaged ({first_line(error)}); make a new scorer from the history"
        ) from None


def _is_scorer(file: Path) -> bool:
    """Return whether a file begins as a zip file whose first member is the record."""
    try:
        with file.open("rb") as stream:
            return stream.read(30 + len(_RECORD))[30:] == _RECORD.encode()
    except OSError:
        return False


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else str(value)
