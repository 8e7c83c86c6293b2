"""Sources that live in Python: frames, Arrow tables and datasets, and streams of them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import pyarrow as pa

from barstore.errors import InputError
from barstore.formatting import first_line
from barstore.pipeline.sources.table import (
    UNKNOWN_ROWS,
    Block,
    Request,
    Table,
    even_parts,
    numbered,
)

_SAMPLE_ROWS = 1 << 12


def _library(value: Any) -> set[str]:
    """Found by name, so that none is imported for this."""
    return {kind.__module__.partition(".")[0] for kind in type(value).__mro__}


def is_frame(value: Any) -> bool:
    in_memory = _library(value) & {"pandas", "polars"} and hasattr(value, "shape")
    return isinstance(value, pa.Table | pa.RecordBatch) or bool(
        in_memory and hasattr(value, "columns")
    )


def table_of(value: Any, name: str) -> Table | None:
    if is_frame(value):
        return FrameTable(value, name)
    if "pyarrow" in _library(value) and hasattr(value, "count_rows") and hasattr(value, "scanner"):
        return DatasetTable(value, name)
    if hasattr(value, "collect_batches"):  # a lazy frame of polars
        return StreamTable(value.collect_batches(), name)
    if hasattr(value, "to_reader"):
        return StreamTable(value.to_reader(), name)
    if hasattr(value, "__arrow_c_stream__"):
        with _reading(name):
            return StreamTable(pa.RecordBatchReader.from_stream(value), name)
    return None


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        raise InputError(
            f"cannot read {name} ({first_line(error)}); check where it comes from"
        ) from error


def _whole(column: Any) -> pa.Array:
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


class FrameTable(Table):
    """Converted a slice at a time, so that it is never held twice."""

    def __init__(self, frame: Any, name: str) -> None:
        self.name, self.rows = name, len(frame)
        self._slices: list[Callable[[int, int], Any]]
        if "pandas" in _library(frame):
            names, self._slices = self._of_pandas(frame)
        else:
            names = frame.columns if "polars" in _library(frame) else frame.schema.names
            self._slices = [
                self._of_arrow(frame[own] if isinstance(own, str) else own) for own in frame.columns
            ]
        self.schema = pa.schema([(own, self._kind(n)) for n, own in enumerate(names)])

    def _of_pandas(self, frame: Any) -> tuple[list[str], list[Callable[[int, int], Any]]]:
        if frame.columns.nlevels > 1:
            raise InputError(
                f"{self.name} has {frame.columns.nlevels} levels of columns; give each instrument "
                "its own rows with .stack()"
            )

        def level(n: int) -> Callable[[int, int], Any]:
            return lambda start, stop: _from_pandas(frame.index[start:stop].get_level_values(n))

        def column(n: int) -> Callable[[int, int], Any]:
            own = frame.iloc[:, n]
            return lambda start, stop: _from_pandas(own.iloc[start:stop])

        names = [str(own) for own in frame.columns]
        levels = {
            f"__index_level_{n}__" if own is None else str(own): level(n)
            for n, own in enumerate(frame.index.names)
            if own not in names and type(frame.index).__name__ != "RangeIndex"
        }
        self.levels = len(levels)
        return [*levels, *names], [*levels.values(), *map(column, range(len(names)))]

    @staticmethod
    def _of_arrow(column: Any) -> Callable[[int, int], Any]:
        if hasattr(column, "to_arrow"):
            return lambda start, stop: column[start:stop].to_arrow()
        return lambda start, stop: column[start:stop]

    def _kind(self, position: int) -> pa.DataType:
        for start in range(0, max(self.rows, 1), _SAMPLE_ROWS):
            kind = self._slices[position](start, start + _SAMPLE_ROWS).type
            if not pa.types.is_null(kind) or start >= 16 * _SAMPLE_ROWS:
                break
        return kind

    def parts(self, rows: int) -> list[tuple[range | None, int]]:
        return even_parts(self.rows, rows)

    def columns(self, positions: Sequence[int], span: range, rows: int) -> Iterator[list[pa.Array]]:
        for start in span[::rows]:
            yield [_whole(self._slices[n](start, min(start + rows, span.stop))) for n in positions]

    def blocks(self, request: Request) -> Iterator[Block]:
        span = request.span or range(self.rows)
        return numbered(self.columns(request.positions, span, request.batch_rows), request)


def _from_pandas(values: Any) -> pa.Array:
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # objects of several kinds are read as their text
        blanks = values.isna()
        return pa.array([None if no else str(own) for own, no in zip(values, blanks, strict=True)])


class DatasetTable(Table):
    def __init__(self, dataset: Any, name: str) -> None:
        self.name, self._dataset = name, dataset
        with _reading(name):
            self.schema, self.rows = dataset.schema.remove_metadata(), dataset.count_rows()

    def blocks(self, request: Request) -> Iterator[Block]:
        names = [self.schema.names[n] for n in request.positions]
        with _reading(self.name):
            batches = self._dataset.to_batches(
                columns=list(dict.fromkeys(names)),
                batch_size=request.batch_rows,
                batch_readahead=0,
                fragment_readahead=1,
                use_threads=False,
            )
            yield from numbered(([own[name] for name in names] for own in batches), request)


class StreamTable(Table):
    """Frames that can be had only once. The first is kept, to be looked at beforehand."""

    counted, one_pass = False, True

    def __init__(self, frames: Iterable[Any], name: str) -> None:
        self.name = name
        self._rest = (self._checked(own) for own in frames)
        with _reading(name):
            self._first = next((own for own in self._rest if own.rows), None)
        self.schema = self._first.schema if self._first else pa.schema([])
        self.rows = UNKNOWN_ROWS if self._first else 0

    def _checked(self, frame: Any) -> FrameTable:
        if not is_frame(frame):
            raise InputError(f"{self.name} gave a {type(frame).__name__}; give batches or frames")
        return FrameTable(frame, self.name)

    def head(self, position: int) -> pa.Array:
        return self._first.head(position) if self._first else pa.nulls(1)

    def blocks(self, request: Request) -> Iterator[Block]:
        frames, self._first = chain([self._first] if self._first else [], self._rest), None
        with _reading(self.name):
            yield from numbered(
                (own for frame in frames for own in self._columns(frame, request)), request
            )

    def _columns(self, frame: FrameTable, request: Request) -> Iterator[list[pa.Array]]:
        positions = []
        for wanted in (self.schema.field(n) for n in request.positions if frame.rows):
            position = frame.schema.get_field_index(wanted.name)
            kind = frame.schema.types[position] if position >= 0 else None
            is_time = any(own and pa.types.is_temporal(own) for own in (kind, wanted.type))
            if kind is None or (
                is_time and getattr(kind, "tz", "") != getattr(wanted.type, "tz", "")
            ):
                raise InputError(
                    f"a later batch of {self.name} has no column {wanted.name!r} of type "
                    f"{wanted.type}; give every batch the same columns"
                )
            positions.append(position)
        return frame.columns(positions, range(frame.rows), request.batch_rows)
