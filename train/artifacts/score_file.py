"""Write score files (date, instrument, score) as Parquet or CSV, with their provenance.

The provenance records which run and which input made the scores. Parquet holds it in its
metadata. For a CSV it goes in a JSON file beside it, because many readers reject comments.
"""

import json
import re
import warnings
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
from numpy.typing import NDArray

from barstore.atomic_write import staged_file, writing
from barstore.errors import BarstoreWarning, OutputError
from barstore.store.base.flat_files import digest
from barstore.store.format.label_kinds import Horizon
from barstore.store.value_table import FORMULA

SCHEMA = pa.schema({"date": pa.timestamp("us"), "instrument": pa.string(), "score": pa.float32()})
_ROW_GROUP_ROWS = 1 << 16
_FORMAT = "barstore scores"
RECORD_KEY = "barstore"
"""The key of the provenance in a Parquet file's metadata, and in a DataFrame's `attrs`."""


def schema_of(horizons: Sequence[Horizon]) -> pa.Schema:
    """Return the columns of a run's scores. Of several horizons, each adds its `score_N`."""
    others = [(f"score_{each}", pa.float32()) for each in horizons if len(horizons) > 1]
    return pa.schema([*SCHEMA, *others])


def score_columns(scores: NDArray[Any], horizons: Sequence[Horizon]) -> dict[str, NDArray[Any]]:
    """Return a scorer's result as the last columns of `schema_of`. `score` is the first horizon."""
    columns = list(scores.reshape(-1, len(horizons)).T)
    return dict(zip(schema_of(horizons).names[2:], [columns[0], *columns], strict=False))


def check_destination(out: Path) -> None:
    """Raise `OutputError` unless `out` is a new .parquet or .csv file, or an earlier score file."""
    suffix = out.suffix.lower()
    if suffix not in (".parquet", ".csv"):
        raise OutputError(f"--out {out} must end in .parquet or .csv")
    with writing(out):
        if out.exists() and not _is_score_file(out, suffix):
            raise OutputError(f"{out} exists and is not a file of scores; choose another --out")
        if suffix == ".csv" and _sidecar(out).exists() and _read_sidecar(out) is None:
            raise OutputError(f"{_sidecar(out)} exists and is not barstore's; choose another --out")


def write_scores(
    batches: Iterable[pa.RecordBatch],
    out: Path,
    provenance: dict[str, Any],
    *,
    daily: bool,
    schema: pa.Schema = SCHEMA,
) -> int:
    """Write `batches` to `out` atomically, and return the number of scores.

    With `daily`, the dates in a CSV have no time of day.
    """
    record = {"format": _FORMAT, **provenance}
    with ExitStack() as stack:
        staged = stack.enter_context(staged_file(out))
        if out.suffix.lower() == ".parquet":
            schema = schema.with_metadata({RECORD_KEY: json.dumps(record)})
            return _write_parquet(batches, staged, schema)
        count = _write_csv(batches, staged, schema.names, daily)
        text = json.dumps(record | {"scores": digest(staged)}, indent=1)
        stack.enter_context(staged_file(_sidecar(out))).write_text(text + "\n", "utf-8")
        return count


def read_provenance(scores: Path) -> dict[str, Any]:
    """Return a score file's provenance, or {} if it has none or the CSV was changed."""
    if (record := _read_sidecar(scores)) is not None:
        return record if record.get("scores") == digest(scores) else {}
    try:
        metadata = pq.read_metadata(scores).metadata
        if text := metadata.get(RECORD_KEY.encode()):
            return dict(json.loads(text))
        return dict(json.loads(metadata[b"PANDAS_ATTRS"])[RECORD_KEY])  # from `to_parquet`
    except (OSError, AttributeError, KeyError, TypeError, ValueError, pa.ArrowException):
        return {}


def _sidecar(scores: Path) -> Path:
    """Return the path of the JSON file that holds the provenance of a CSV."""
    return scores.with_name(scores.name + ".json")


def _read_sidecar(scores: Path) -> dict[str, Any] | None:
    try:
        record = dict(json.loads(_sidecar(scores).read_bytes()))
    except (OSError, TypeError, ValueError):
        return None
    return record if record.get("format") == _FORMAT else None


def _is_score_file(path: Path, suffix: str) -> bool:
    try:
        schema = pyarrow.csv.open_csv(path).schema if suffix == ".csv" else pq.read_schema(path)
    except (OSError, pa.ArrowException):
        return False
    others = (re.fullmatch(r"score_\d+[smh]?", name) for name in schema.names[3:])
    return schema.names[:3] == SCHEMA.names and all(others)


def _write_parquet(batches: Iterable[pa.RecordBatch], path: Path, schema: pa.Schema) -> int:
    """Write `batches`, joined into row groups of a useful size. Return the number of rows."""
    count, row_group = 0, schema.empty_table()
    with pq.ParquetWriter(path, schema) as writer:
        for batch in batches:
            count += len(batch)
            if len(row_group) >= _ROW_GROUP_ROWS:
                writer.write_table(row_group)
                row_group = schema.empty_table()
            row_group = pa.concat_tables([row_group, pa.table(batch)])
        writer.write_table(row_group)
    return count


def _write_csv(
    batches: Iterable[pa.RecordBatch], path: Path, columns: list[str], daily: bool
) -> int:
    """Write `batches`, and return the number of rows.

    An instrument that looks like a formula gets a leading apostrophe. Quotes alone would not stop
    a spreadsheet from running it.
    """
    count, escaped = 0, False
    with path.open("wb") as file:
        file.write(",".join(columns).encode() + b"\n")
        for batch in batches:
            dates = batch["date"].cast(pa.date32()) if daily else batch["date"]
            names = pc.replace_substring_regex(batch["instrument"], f"^({FORMULA})", r"'\1")
            escaped |= not names.equals(batch["instrument"])
            rows = pa.record_batch([dates, names, *batch.columns[2:]], names=columns)
            pyarrow.csv.write_csv(rows, file, pyarrow.csv.WriteOptions(include_header=False))
            count += len(batch)
    if escaped:
        message = (
            "some instruments look like spreadsheet formulas, so they were written with a leading "
            "apostrophe; give a .parquet file as --out to keep them unchanged"
        )
        warnings.warn(message, BarstoreWarning, stacklevel=3)
    return count
