"""Views between numpy and Arrow. pyarrow's own conversions import pandas, which takes 0.35 s."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray


def to_numpy(array: pa.Array, dtype: DTypeLike) -> NDArray[Any]:
    """The values of a fixed-width array, with whatever lies beneath its nulls."""
    values = np.frombuffer(array.buffers()[1], dtype, array.offset + len(array))
    return values[array.offset :]


def from_numpy(values: NDArray[Any], kind: pa.DataType) -> pa.Array:
    buffer = pa.py_buffer(np.ascontiguousarray(values).view(np.uint8))
    return pa.Array.from_buffers(kind, len(values), [None, buffer])


def from_texts(texts: Sequence[str]) -> pa.Array:
    encoded = [text.encode() for text in texts]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.string(), len(texts), buffers)


def is_null(array: pa.Array) -> NDArray[np.bool_]:
    bits = np.unpackbits(np.frombuffer(array.buffers()[0], np.uint8), bitorder="little")
    return ~bits[array.offset : array.offset + len(array)].view(np.bool_)


def repeated(text: str, count: int) -> pa.Array:
    encoded = text.encode()
    offsets = np.arange(count + 1, dtype=np.int32) * len(encoded)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(encoded * count)]
    return pa.Array.from_buffers(pa.string(), count, buffers)


def text_offsets(array: pa.Array) -> NDArray[np.int32]:
    return np.frombuffer(array.buffers()[1], np.int32, len(array) + 1, 4 * array.offset)


def text_bytes(array: pa.Array) -> NDArray[np.uint8]:
    first, stop = text_offsets(array)[[0, -1]]
    return np.frombuffer(array.buffers()[2] or b"", np.uint8)[first:stop]
