"""The kernels in numpy. All arrays are contiguous, and results are written into given arrays.

Records are a structured array with one item per bar. A field of a record is described by three
integers: its byte offset, the `ord` of its `struct` type code, and the scale by which values were
multiplied before they were stored. Only integer fields have a scale other than 1.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Records = NDArray[np.void]


def pack(columns: Sequence[Floats], fields: Ints, records: Records, missing: Ints) -> None:
    """Store each column in its field of `records`.

    For each column, `missing` receives the number of NaN and infinite values, which are stored as
    NaN. It receives -1 if the field cannot hold every value exactly.
    """
    for column, (values, field) in enumerate(zip(columns, fields.tolist(), strict=True)):
        stored, scale = _view(records, field), field[2]
        with np.errstate(all="ignore"):
            if stored.dtype.kind == "f":
                is_gap = ~np.isfinite(values)
                packed = (values + 0.0).astype(stored.dtype)  # -0.0 becomes 0.0, as for integers
                packed[is_gap] = np.nan
                missing[column] = is_gap.sum() if ((packed == values) | is_gap).all() else -1
            else:
                packed = np.rint(values * scale).astype(stored.dtype)
                missing[column] = 0 if (packed / scale == values).all() else -1
        stored[:] = packed


def unpack(
    segments: Sequence[Records], starts: Ints, fields: Ints, positions: Ints, out: Floats
) -> None:
    """Read the values at `positions` into `out`, which has the shape (columns, positions).

    The records are split into segments, and `starts` has the position of each segment's first
    record. `fields` has the shape (segments, columns, 3).
    """
    for number, indices, records in _gathered(segments, starts, positions):
        for column, field in enumerate(fields[number].tolist()):
            values = _view(records, field).astype(np.float64)
            out[column, indices] = values if field[2] == 1 else values / field[2]


def unpack_whole(
    segments: Sequence[Records], starts: Ints, fields: Ints, positions: Ints, out: Ints
) -> None:
    """Like `unpack` for one integer field per segment, but multiply the values by its scale."""
    for number, indices, records in _gathered(segments, starts, positions):
        out[indices] = _view(records, fields[number, 0].tolist()) * fields[number, 0, 2]


def add_bits(
    columns: Sequence[Floats], multipliers: NDArray[np.uint64], total: NDArray[np.uint64]
) -> None:
    """Add the bits of each finite value, times its column's multiplier, to its row's `total`.

    The totals are the basis of the bar hashes.
    """
    for values, multiplier in zip(columns, multipliers, strict=True):
        np.add(total, values.view(np.uint64) * multiplier, out=total, where=np.isfinite(values))


def look_up(values: Floats, table: Floats, others: Ints) -> int:
    """Replace each value that is a valid index of `table` with that entry, in place.

    Write the positions of all other values to `others`, and return their number.
    """
    with np.errstate(invalid="ignore"):
        indices = values.astype(np.int64)
    rest = np.flatnonzero((indices != values) | (indices.view(np.uint64) >= len(table)))
    kept = values[rest]
    table.take(indices, mode="clip", out=values)
    values[rest], others[: len(rest)] = kept, rest
    return len(rest)


def deviations(
    values: Floats, weights: Floats, starts: Ints, sums: Floats, squares: Floats
) -> None:
    """Compute the weighted sum and sum of squares of each block, relative to its first value.

    A block runs from one of `starts` to the next. Changing the order of the additions changes the
    rounding, and so every store's fingerprint.
    """
    distances = values - np.repeat(values[starts], np.diff(starts, append=len(values)))
    weighted = distances * weights
    np.add.reduceat(weighted, starts, out=sums)
    weighted *= distances
    np.add.reduceat(weighted, starts, out=squares)


def normalise(
    columns: Floats, mean: Floats, std: Floats, limit: Floats, rows: NDArray[np.float32]
) -> bool:
    """Write `(columns - mean) / std` to `rows`, and return whether all results are finite.

    `columns` has the shape (features, n) and `rows` (n, features). Each value is rounded to float32
    once, and then clipped to plus or minus its feature's `limit`.
    """
    # Padded, because columns that lie a power of two apart evict each other from the CPU cache.
    scaled = np.empty((len(mean), len(rows) + 16), np.float32)[:, : len(rows)]
    with np.errstate(over="ignore"):
        for out, values, centre, scale, bound in zip(
            scaled, columns, mean, std, limit, strict=True
        ):
            np.divide(values - centre, scale, out=out)
            if bound < np.inf:
                np.clip(out, -np.float32(bound), np.float32(bound), out=out)
    rows[:] = scaled.T
    return bool(np.isfinite(rows).all())


def _view(records: Records, field: Sequence[int]) -> NDArray[Any]:
    return records.getfield(np.dtype(chr(field[1])), field[0])


def _gathered(
    segments: Sequence[Records], starts: Ints, positions: Ints
) -> Iterator[tuple[int, Ints | slice, Records]]:
    """For each segment that holds some of `positions`, yield three things.

    They are the segment's number, the indices of those positions, and the records at them.
    """
    if not len(positions):
        return
    low, high = starts.searchsorted([positions.min(), positions.max()], "right") - 1
    if low < 0:
        raise IndexError("a position lies outside the segments")
    for number in range(low, high + 1):
        indices: Ints | slice = slice(None)
        if low < high:
            inside = positions >= starts[number]
            if number < high:
                inside &= positions < starts[number + 1]
            indices = np.flatnonzero(inside)
        if len(wanted := positions[indices]):
            yield number, indices, segments[number].take(wanted - starts[number])
