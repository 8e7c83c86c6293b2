"""Read and write index.arrow, which has one entry per window.

The file has a single record batch, so that each column can be mapped as one numpy array.
"""

import io
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from barstore.store.base.arrow_file import map_ipc
from barstore.store.base.arrow_numpy import from_texts, to_numpy
from barstore.store.base.flat_files import ArrayFile
from barstore.store.format.index_layout import IndexLayout

SPLITS = ("train", "valid", "test", "purged")
PURGED = SPLITS.index("purged")
NOT_A_TIME = np.iinfo(np.int64).min

_COLUMNS = {
    "start": (pa.int64(), np.dtype("<i8")),
    "time": (pa.timestamp("us"), np.dtype("<M8[us]")),
    "date": (pa.date32(), np.dtype("<i4")),
    "instrument": (pa.dictionary(pa.int32(), pa.string()), np.dtype("<i4")),
    "label": (pa.float64(), np.dtype("<f8")),
    "exit_time": (pa.timestamp("us"), np.dtype("<M8[us]")),
    "split": (pa.dictionary(pa.int8(), pa.string()), np.dtype("i1")),
    "bars": (pa.int32(), np.dtype("<i4")),
}
_DATE_RANGE = (-719_162, 2_932_896)  # the years 1 to 9999
_NULL_BITS_AT_ONCE = 1 << 20


def _schema(layout: IndexLayout) -> pa.Schema:
    names = [name for name in _COLUMNS if layout.padded or name != "bars"] + layout.labels[1:]
    return pa.schema({name: _column(name)[0] for name in names})


def _column(name: str) -> tuple[pa.DataType, np.dtype[Any]]:
    """Return a column's Arrow and numpy types. The names that are not listed are `label_N`."""
    return _COLUMNS.get(name, _COLUMNS["label"])


def entry_bytes(layout: IndexLayout) -> int:
    """Return the size of one window's entry in the index."""
    return sum(_column(name)[1].itemsize for name in _schema(layout).names)


@dataclass(frozen=True, kw_only=True, eq=False)
class Entries:
    """The index, or a range of it, as arrays with one item per window."""

    start: NDArray[np.int64]  # the window's first row in the data file
    time: NDArray[np.datetime64]  # the decision bar's local time
    date: NDArray[np.int32]  # the trading day, in days since 1970
    instrument: NDArray[np.int32]  # an index into the sorted list of instruments
    labels: dict[str, NDArray[np.float64]]  # by column name, in the order of the horizons
    exit_time: NDArray[np.datetime64]  # the latest exit of the window's labels, or NaT
    split: NDArray[np.int8]  # an index into SPLITS
    bars: NDArray[np.int32] | None = None  # the rows that are not padding; None if none is padded

    @classmethod
    def of(cls, batch: pa.RecordBatch) -> Self:
        """Return views of the columns of a record batch, without copying."""
        arrays = {name: to_numpy(batch[name], _column(name)[1]) for name in batch.schema.names}
        labels = {name: arrays.pop(name) for name in list(arrays) if name.startswith("label")}
        return cls(labels=labels, **arrays)

    def __getitem__(self, part: slice) -> Self:
        """Return a copy of a range of the entries."""
        labels = {name: column[part].copy() for name, column in self.labels.items()}
        arrays = {name: array for name, array in vars(self).items() if name != "labels"}
        copies = {name: array[part].copy() for name, array in arrays.items() if array is not None}
        return type(self)(labels=labels, **copies)

    def problem(self, instruments: int, lookback: int) -> str | None:
        """Return what is wrong if a value is out of range, or else None.

        `start` is not checked here, because `Store.starts` checks it at every read.
        """
        limits = {
            "instrument": (0, instruments - 1),
            "split": (0, PURGED),
            "bars": (1, lookback),
            "date": _DATE_RANGE,
        }
        for name, (low, high) in limits.items():
            column = getattr(self, name)
            if column is not None and (column.min() < low or column.max() > high):
                return f"has a value out of range in its column {name}"
        return None


def bar_mask(bars: NDArray[np.integer], lookback: int) -> NDArray[np.bool_]:
    """Return a (windows, lookback) mask that is true on the last `bars` rows of each window."""
    return np.arange(lookback, 0, -1, dtype=np.int32) <= bars[:, None]


def map_index(path: Path, layout: IndexLayout) -> tuple[pa.RecordBatch, pa.Buffer]:
    """Map an index, and return it and the buffer of the file. Raise ValueError if it is invalid."""
    reader, mapping = map_ipc(path)
    if reader.schema != _schema(layout) or reader.num_record_batches != 1:
        raise ValueError("it does not have the columns of an index")
    batch = reader.get_batch(0)
    batch.validate()
    batch["instrument"].dictionary.validate(full=True)
    if not batch["split"].dictionary.equals(from_texts(SPLITS)) or any(
        batch[name].null_count for name in batch.schema.names if name != "exit_time"
    ):
        raise ValueError("it has null values, or unknown splits")
    return batch, mapping


class IndexWriter:
    """Writes an index of `count` windows, of which `labelled` have an exit time.

    The complete file is laid out first, so that ranges of entries can be written in any order.
    """

    def __init__(
        self, path: Path, count: int, labelled: int, instruments: Sequence[str], layout: IndexLayout
    ) -> None:
        _write_blank(path, _schema(layout), count, labelled, instruments)
        self._batch, mapping = map_index(path, layout)
        self._base: int = mapping.address
        self._file = ArrayFile(path.open("r+b"))
        self._file.reserve(mapping.size)

    def write(self, first: int, entries: Entries) -> None:
        """Write `entries` as the windows numbered from `first`."""
        for name in self._batch.schema.names:
            values = entries.labels[name] if name in entries.labels else getattr(entries, name)
            offset = self._offset(name, 1) + first * values.itemsize
            self._file.write(offset, values)

    def finish(self) -> None:
        """Mark the exit times of unlabelled windows as null. Call this after the last write."""
        if self._batch["exit_time"].null_count:
            exits = Entries.of(self._batch).exit_time.view(np.int64)
            for first in range(0, len(exits), _NULL_BITS_AT_ONCE):
                known = exits[first : first + _NULL_BITS_AT_ONCE] != NOT_A_TIME
                offset = self._offset("exit_time", 0) + first // 8
                self._file.write(offset, np.packbits(known, bitorder="little"))

    def close(self) -> None:
        """Close and unmap the file."""
        self._file.file.close()
        del self._batch

    def _offset(self, column: str, buffer: int) -> int:
        """Return the file offset of a column's null bitmap (buffer 0) or values (buffer 1)."""
        return int(self._batch[column].buffers()[buffer].address - self._base)


def _write_blank(
    path: Path, schema: pa.Schema, count: int, labelled: int, instruments: Sequence[str]
) -> None:
    """Write an index file of the final size, in which every value is zero."""
    with tempfile.TemporaryFile(dir=path.parent) as sparse_file:
        sparse_file.truncate(count * 8)  # zeros that take neither memory nor disk space
        zeros = pa.py_buffer(np.memmap(sparse_file, np.uint8, "r"))
        names = {"instrument": from_texts(instruments), "split": from_texts(SPLITS)}
        columns: list[Any] = []
        for name in schema.names:
            kind, dtype = _column(name)
            values = zeros.slice(0, count * dtype.itemsize)
            if name in names:
                column = pa.DictionaryArray.from_buffers(kind, count, [None, values], names[name])
            elif name == "exit_time" and labelled < count:
                valid = zeros.slice(0, (count + 7) // 8)
                column = pa.Array.from_buffers(kind, count, [valid, values], count - labelled)
            else:
                column = pa.Array.from_buffers(kind, count, [None, values])
            columns.append(column)
        with _SkippingFile(path, zeros) as file, pa.ipc.new_file(file, schema) as writer:
            writer.write_batch(pa.RecordBatch.from_arrays(columns, schema=schema))


class _SkippingFile(io.BufferedWriter):
    """A new file that seeks past the buffer `zeros`. Writing it would write the index twice."""

    def __init__(self, path: Path, zeros: pa.Buffer) -> None:
        super().__init__(io.FileIO(path, "x"))
        self._zeros = zeros

    def write(self, data: Any) -> int:
        if isinstance(data, pa.Buffer) and data.address == self._zeros.address:
            self.seek(len(data), io.SEEK_CUR)
            return len(data)
        return super().write(data)
