"""The kernels in numpy. All arrays are contiguous, and results are written into given arrays.

Packed rows are kept in runs. A run has room for `stride` rows, a multiple of 8, and holds one whole
column after another. Three kinds of integer records describe where values are:

- A field is (offset, type, scale). Its column starts `offset * stride` bytes into the run. The type
  is the `ord` of a `struct` code. Values of integer types were multiplied by the scale.
- A fragment is (segment, base, stride, first): consecutive rows, from the row `first` of the run
  that starts at the byte `base` of a segment, which is an array of bytes.
- A piece is (fragment, first, count): some consecutive rows of a fragment.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Floats32 = NDArray[np.float32]
Ints = NDArray[np.int64]
Bytes = NDArray[np.uint8]
Fragments = NDArray[np.void]

_MIX = np.uint64(0x9E3779B97F4A7C15)


def pack(
    columns: Sequence[Floats], fields: Ints, run: Bytes, stride: int, first: int, missing: Ints
) -> None:
    """Store each column in its field of `run`, from the row `first` on.

    For each column, `missing` receives the number of NaN and infinite values, which are stored as
    NaN. It receives -1 if the field cannot hold every value exactly.
    """
    for column, (values, field) in enumerate(zip(columns, fields.tolist(), strict=True)):
        offset, kind, scale = field
        stored = run[offset * stride :].view(chr(kind))[first : first + len(values)]
        with np.errstate(all="ignore"):
            if stored.dtype.kind == "f":
                is_gap = ~np.isfinite(values)
                stored[:] = values + 0.0  # -0.0 becomes 0.0, as for integers
                stored[is_gap] = np.nan
                missing[column] = is_gap.sum() if ((stored == values) | is_gap).all() else -1
            else:
                stored[:] = np.rint(values * scale)
                missing[column] = 0 if (stored / scale == values).all() else -1


def locate(starts: Ints, rows: Ints, pieces: Ints) -> int:
    """Write the pieces that hold these rows, in their order, and return the number of pieces.

    `starts` has the number of each fragment's first row, followed by the number of all rows.
    """
    if len(rows) and not starts[0] <= rows.min() <= rows.max() < starts[-1]:
        raise IndexError("a row lies outside the fragments")
    fragments = starts.searchsorted(rows, "right") - 1
    firsts = np.flatnonzero((np.diff(rows, prepend=-2) != 1) | (rows == starts[fragments]))
    fragments, counts = fragments[firsts], np.diff(firsts, append=len(rows))
    pieces[: len(firsts)].T[:] = fragments, rows[firsts] - starts[fragments], counts
    return len(firsts)


def unpack(
    segments: Sequence[Bytes], fields: Ints, fragments: Fragments, pieces: Ints, out: Floats
) -> None:
    """Read the values of the pieces into `out`, which has the shape (columns, rows).

    `fields` has the shape (segments, columns, 3).
    """
    for column, indices, values, scale in _gathered(segments, fields, fragments, pieces):
        out[column, indices] = values if scale == 1 else values / scale


def unpack_whole(
    segments: Sequence[Bytes], fields: Ints, fragments: Fragments, pieces: Ints, out: Ints
) -> None:
    """Like `unpack` for one integer field per segment, but multiply the values by its scale."""
    for _, indices, values, scale in _gathered(segments, fields, fragments, pieces):
        out[indices] = values * np.int64(scale)


def hash_rows(
    times: Ints, columns: Sequence[Floats], multipliers: NDArray[np.uint64], out: NDArray[np.uint32]
) -> None:
    """Hash each row's time and the bits of its finite values, times their column's multiplier."""
    total = times.view(np.uint64) * _MIX
    for values, multiplier in zip(columns, multipliers, strict=True):
        np.add(total, values.view(np.uint64) * multiplier, out=total, where=np.isfinite(values))
    total ^= total >> np.uint64(32)
    out[:] = total * _MIX >> np.uint64(32)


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


def normalise(values: Floats, mean: float, std: float, limit: float, out: Floats32) -> bool:
    """Write `(values - mean) / std` to `out`, and return whether all results are finite.

    Each value is rounded to float32 once, and then clipped to plus or minus `limit`.
    """
    with np.errstate(over="ignore"):
        np.divide(values - mean, std, out=out)
        if limit < np.inf:
            np.clip(out, -np.float32(limit), np.float32(limit), out=out)
    return bool(np.isfinite(out).all())


def transpose(columns: Floats32, rows: Floats32) -> None:
    """Copy `columns` of the shape (features, n or more) to `rows` of the shape (n, features)."""
    rows[:] = columns[:, : len(rows)].T


def merge(records: Ints, starts: Ints, sizes: Ints, out: Ints) -> None:
    """Sort some ranges of the rows of `records` by their first value, keeping ties in order.

    `out` receives the sorted rows as columns, then each one's row number, then its range's number.
    """
    owners = np.repeat(np.arange(len(sizes)), sizes)
    rows = (starts - (np.cumsum(sizes) - sizes))[owners] + np.arange(len(owners))
    order = np.argsort(records[rows, 0], kind="stable")
    out[:-2], out[-2], out[-1] = records[rows[order]].T, rows[order], owners[order]


def _gathered(
    segments: Sequence[Bytes], fields: Ints, fragments: Fragments, pieces: Ints
) -> Iterator[tuple[int, Ints | slice, NDArray[Any], int]]:
    """Yield (column, which of the rows, their packed values, scale) for each segment in use."""
    found, counts = fragments[pieces[:, 0]], pieces[:, 2]
    places = np.cumsum(counts) - counts  # of each piece, among all rows
    used, rows = np.unique(found["segment"]).tolist(), np.arange(counts.sum())
    for number in used:
        inside = found["segment"] == number
        indices = slice(None) if len(used) == 1 else np.flatnonzero(np.repeat(inside, counts))
        own, firsts = found[inside], (found["first"] + pieces[:, 1] - places)[inside]
        for column, (offset, kind, scale) in enumerate(fields[number].tolist()):
            items = segments[number].view(chr(kind))
            starts = (own["base"] + offset * own["stride"]) // items.itemsize + firsts
            positions = np.repeat(starts, counts[inside]) + rows[indices]
            yield column, indices, items.take(positions), scale
