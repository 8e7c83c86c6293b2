"""Files of scores: date, instrument, score, as Parquet or CSV."""

import warnings
from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from barstore.errors import BarstoreWarning, OutputError
from barstore.publish import staged_file

SCHEMA = pa.schema({"date": pa.timestamp("us"), "instrument": pa.string(), "score": pa.float32()})
_ROW_GROUP_ROWS = 1 << 18


def write_scores(pieces: Iterable[pa.RecordBatch], out: Path, *, daily: bool) -> int:
    """Returns the number of scores. Only an earlier file of scores is replaced."""
    suffix = out.suffix.lower()
    if suffix not in (".parquet", ".csv"):
        raise OutputError(f"--out {out} must end in .parquet or .csv")
    with staged_file(out) as draft:
        if out.exists() and not _holds_scores(out, suffix):
            raise OutputError(f"{out} exists and is not a file of scores; choose another --out")
        return (
            _write_csv(pieces, draft, daily) if suffix == ".csv" else _write_parquet(pieces, draft)
        )


def _holds_scores(path: Path, suffix: str) -> bool:
    try:
        schema = pyarrow.csv.open_csv(path).schema if suffix == ".csv" else pq.read_schema(path)
    except (OSError, pa.ArrowException):
        return False
    return bool(schema.names == SCHEMA.names)


def _write_parquet(pieces: Iterable[pa.RecordBatch], path: Path) -> int:
    count, group = 0, SCHEMA.empty_table()
    with pq.ParquetWriter(path, SCHEMA) as writer:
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
            names = pc.replace_substring_regex(piece["instrument"], r"^([=+\-@\t\r])", r"'\1")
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
