"""Files of scores: date, instrument, score, as Parquet or CSV, and what made them."""

import json
import warnings
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from barstore.atomic_write import staged_file, writing
from barstore.errors import BarstoreWarning, OutputError
from barstore.store.base.flat_files import digest
from barstore.store.value_table import FORMULA

SCHEMA = pa.schema({"date": pa.timestamp("us"), "instrument": pa.string(), "score": pa.float32()})
_ROW_GROUP_ROWS = 1 << 16
_FORMAT = "barstore scores"
_KEY = b"barstore"


def check_destination(out: Path) -> None:
    """Only an earlier file of scores is replaced."""
    suffix = out.suffix.lower()
    if suffix not in (".parquet", ".csv"):
        raise OutputError(f"--out {out} must end in .parquet or .csv")
    with writing(out):
        if out.exists() and not _holds_scores(out, suffix):
            raise OutputError(f"{out} exists and is not a file of scores; choose another --out")
        if suffix == ".csv" and _sidecar(out).exists() and _read_sidecar(out) is None:
            raise OutputError(f"{_sidecar(out)} exists and is not barstore's; choose another --out")


def write_scores(
    pieces: Iterable[pa.RecordBatch],
    out: Path,
    provenance: dict[str, Any],
    *,
    daily: bool,
) -> int:
    """Returns the number of scores."""
    record = {"format": _FORMAT, **provenance}
    with ExitStack() as drafts:
        draft = drafts.enter_context(staged_file(out))
        if out.suffix.lower() == ".parquet":
            schema = SCHEMA.with_metadata({_KEY: json.dumps(record)})
            return _write_parquet(pieces, draft, schema)
        count = _write_csv(pieces, draft, daily)
        text = json.dumps(record | {"scores": digest(draft)}, indent=1)
        drafts.enter_context(staged_file(_sidecar(out))).write_text(text + "\n", "utf-8")
        return count


def read_provenance(scores: Path) -> dict[str, Any]:
    """Empty unless barstore wrote this very file."""
    if (record := _read_sidecar(scores)) is not None:
        return record if record.get("scores") == digest(scores) else {}
    try:
        return dict(json.loads(pq.read_schema(scores).metadata[_KEY]))
    except (OSError, KeyError, TypeError, ValueError, pa.ArrowException):
        return {}


def _sidecar(scores: Path) -> Path:
    """A CSV has no place for a record, since readers would trip over a comment."""
    return scores.with_name(scores.name + ".json")


def _read_sidecar(scores: Path) -> dict[str, Any] | None:
    try:
        record = dict(json.loads(_sidecar(scores).read_bytes()))
    except (OSError, TypeError, ValueError):
        return None
    return record if record.get("format") == _FORMAT else None


def _holds_scores(path: Path, suffix: str) -> bool:
    try:
        schema = pyarrow.csv.open_csv(path).schema if suffix == ".csv" else pq.read_schema(path)
    except (OSError, pa.ArrowException):
        return False
    return bool(schema.names == SCHEMA.names)


def _write_parquet(pieces: Iterable[pa.RecordBatch], path: Path, schema: pa.Schema) -> int:
    count, group = 0, SCHEMA.empty_table()
    with pq.ParquetWriter(path, schema) as writer:
        for piece in pieces:
            count += len(piece)
            if len(group) >= _ROW_GROUP_ROWS:
                writer.write_table(group)
                group = SCHEMA.empty_table()
            group = pa.concat_tables([group, pa.table(piece)])
        writer.write_table(group)
    return count


def _write_csv(pieces: Iterable[pa.RecordBatch], path: Path, daily: bool) -> int:
    count, escaped = 0, False
    with path.open("wb") as file:
        file.write(",".join(SCHEMA.names).encode() + b"\n")
        for piece in pieces:
            dates = piece["date"].cast(pa.date32()) if daily else piece["date"]
            # Quotes alone do not stop a spreadsheet from running a cell as a formula.
            names = pc.replace_substring_regex(piece["instrument"], f"^({FORMULA})", r"'\1")
            escaped |= not names.equals(piece["instrument"])
            rows = pa.record_batch([dates, names, piece["score"]], names=SCHEMA.names)
            pyarrow.csv.write_csv(rows, file, pyarrow.csv.WriteOptions(include_header=False))
            count += len(piece)
    if escaped:
        warnings.warn(
            "instruments that a spreadsheet would take for formulas were written after an "
            "apostrophe; a .parquet --out keeps them as they are",
            BarstoreWarning,
            stacklevel=3,
        )
    return count
