"""Convert between numpy and Arrow arrays, mostly without copying.

pyarrow's own conversions import pandas, which takes 0.35 s.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray


def to_numpy(array: pa.Array, dtype: DTypeLike) -> NDArray[Any]:
    """Return a view of a fixed-width array. The values at its nulls are arbitrary."""
    values = np.frombuffer(array.buffers()[1], dtype, array.offset + len(array))
    return values[array.offset :]


def from_numpy(values: NDArray[Any], kind: pa.DataType) -> pa.Array:
    """Return `values` as an Arrow array of type `kind`, which must have the same item size."""
    buffer = pa.py_buffer(np.ascontiguousarray(values).view(np.uint8))
    return pa.Array.from_buffers(kind, len(values), [None, buffer])


def from_texts(texts: Sequence[str]) -> pa.Array:
    """Return an Arrow string array of `texts`."""
    encoded = [text.encode() for text in texts]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    return pa.StringArray.from_buffers(len(texts), *map(pa.py_buffer, (offsets, b"".join(encoded))))


def is_null(array: pa.Array) -> NDArray[np.bool_]:
    """Return a mask of the nulls of an array, which must have a null bitmap."""
    bits = np.unpackbits(np.frombuffer(array.buffers()[0], np.uint8), bitorder="little")
    return ~bits[array.offset : array.offset + len(array)].view(np.bool_)


def repeated(text: str, count: int) -> pa.Array:
    """Return an Arrow string array of `count` copies of `text`."""
    encoded = text.encode()
    offsets = np.arange(count + 1, dtype=np.int32) * len(encoded)
    return pa.StringArray.from_buffers(count, pa.py_buffer(offsets), pa.py_buffer(encoded * count))


def text_offsets(array: pa.Array) -> NDArray[np.int32]:
    """Return the byte offset at which each string of an array starts, and the last one's end."""
    return np.frombuffer(array.buffers()[1], np.int32, len(array) + 1, 4 * array.offset)


def text_bytes(array: pa.Array) -> NDArray[np.uint8]:
    """Return the UTF-8 bytes of all strings of an array, end to end."""
    first, stop = text_offsets(array)[[0, -1]]
    return np.frombuffer(array.buffers()[2] or b"", np.uint8)[first:stop]
