"""The kernels in numpy. Every array is contiguous, and results go into those that are given.

Records are a structured array. A field is three integers: its offset in a record, the `ord` of its
`struct` type, and the scale by which a value was multiplied. Only whole types have a scale.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Records = NDArray[np.void]


def pack(columns: Sequence[Floats], fields: Ints, records: Records, missing: Ints) -> None:
    """Each column into its field. `missing` gets its count of NaN and infinite cells, which are
    stored as NaN, or -1 if the field cannot give every value back exactly."""
    for place, (values, field) in enumerate(zip(columns, fields.tolist(), strict=True)):
        own, scale = _view(records, field), field[2]
        with np.errstate(all="ignore"):
            if own.dtype.kind == "f":
                gaps = ~np.isfinite(values)
                packed = (values + 0.0).astype(own.dtype)  # -0.0 becomes 0.0, as in a whole type
                packed[gaps] = np.nan
                missing[place] = gaps.sum() if ((packed == values) | gaps).all() else -1
            else:
                packed = np.rint(values * scale).astype(own.dtype)
                missing[place] = 0 if (packed / scale == values).all() else -1
        own[:] = packed


def unpack(
    segments: Sequence[Records], starts: Ints, fields: Ints, positions: Ints, out: Floats
) -> None:
    """(segments, columns) fields to (columns, positions) values. A segment's records have the
    positions from its start on."""
    for number, places, records in _gathered(segments, starts, positions):
        for column, field in enumerate(fields[number].tolist()):
            values = _view(records, field).astype(np.float64)
            out[column, places] = values if field[2] == 1 else values / field[2]


def unpack_whole(
    segments: Sequence[Records], starts: Ints, fields: Ints, positions: Ints, out: Ints
) -> None:
    """The same for one field of each segment, whose values are multiplied by its scale."""
    for number, places, records in _gathered(segments, starts, positions):
        out[places] = _view(records, fields[number, 0].tolist()) * fields[number, 0, 2]


def add_bits(
    columns: Sequence[Floats], multipliers: NDArray[np.uint64], total: NDArray[np.uint64]
) -> None:
    """Adds each finite cell's bits times its column's multiplier to its row's total."""
    for values, multiplier in zip(columns, multipliers, strict=True):
        np.add(total, values.view(np.uint64) * multiplier, out=total, where=np.isfinite(values))


def look_up(values: Floats, table: Floats, others: Ints) -> int:
    """Replaces each value that is a place in the table. Lists and counts the others' places."""
    with np.errstate(invalid="ignore"):
        places = values.astype(np.int64)
    rest = np.flatnonzero((places != values) | (places.view(np.uint64) >= len(table)))
    kept = values[rest]
    table.take(places, mode="clip", out=values)
    values[rest], others[: len(rest)] = kept, rest
    return len(rest)


def deviations(
    values: Floats, weights: Floats, starts: Ints, sums: Floats, squares: Floats
) -> None:
    """For each block from one start to the next, the weighted sums of the distances from its first
    value, and of their squares. The order of the additions is part of every fingerprint."""
    distances = values - np.repeat(values[starts], np.diff(starts, append=len(values)))
    weighted = distances * weights
    np.add.reduceat(weighted, starts, out=sums)
    weighted *= distances
    np.add.reduceat(weighted, starts, out=squares)


def normalise(
    columns: Floats, mean: Floats, std: Floats, limit: Floats, rows: NDArray[np.float32]
) -> bool:
    """(features, n) values to (n, features) rows, rounded once and then clipped. All finite?"""
    # Padded, since columns that lie a power of two apart evict each other from the cache.
    scaled = np.empty((len(mean), len(rows) + 16), np.float32)[:, : len(rows)]
    with np.errstate(over="ignore"):
        for own, values, centre, scale, most in zip(scaled, columns, mean, std, limit, strict=True):
            np.divide(values - centre, scale, out=own)
            if most < np.inf:
                np.clip(own, -np.float32(most), np.float32(most), out=own)
    rows[:] = scaled.T
    return bool(np.isfinite(rows).all())


def _view(records: Records, field: Sequence[int]) -> NDArray[Any]:
    return records.getfield(np.dtype(chr(field[1])), field[0])


def _gathered(
    segments: Sequence[Records], starts: Ints, positions: Ints
) -> Iterator[tuple[int, Ints | slice, Records]]:
    """Each segment that has some of the positions, their places, and its records there."""
    if not len(positions):
        return
    low, high = starts.searchsorted([positions.min(), positions.max()], "right") - 1
    if low < 0:
        raise IndexError("a position lies outside the segments")
    for number in range(low, high + 1):
        places: Ints | slice = slice(None)
        if low < high:
            inside = positions >= starts[number]
            if number < high:
                inside &= positions < starts[number + 1]
            places = np.flatnonzero(inside)
        if len(own := positions[places]):
            yield number, places, segments[number].take(own - starts[number])
