"""Memory-map an Arrow IPC file that may come from an untrusted source."""

import struct
from pathlib import Path

import pyarrow as pa


def map_ipc(path: Path) -> tuple[pa.RecordBatchFileReader, pa.Buffer]:
    """Map an Arrow IPC file, and return its reader and the buffer of the complete file.

    Raise ValueError if it is compressed, because a small compressed file can expand to any size.
    """
    with pa.memory_map(str(path)) as file:
        mapping = file.read_buffer()
    reader = pa.ipc.open_file(mapping)  # this checks the footer, and reads no batch
    try:
        if _is_compressed(memoryview(mapping)):
            raise ValueError("it is compressed")
    except (struct.error, OverflowError):
        raise ValueError("its footer points outside the file") from None
    return reader, mapping


def _is_compressed(data: memoryview) -> bool:
    """Return whether any batch is compressed, by following the file's FlatBuffers offsets.

    pyarrow cannot tell without decompressing the batch.
    """

    def number(kind: str, at: int) -> int:
        return int(struct.unpack_from("<" + kind, data, at if at >= 0 else len(data))[0])

    def field(table: int, slot: int) -> int:
        """Return the offset of the table or vector in a table's slot, or 0 if it is empty."""
        slots = table - number("i", table)
        at = number("H", slots + 4 + 2 * slot) if 4 + 2 * slot < number("H", slots) else 0
        return at and table + at + number("I", table + at)

    footer = len(data) - 10 - number("i", len(data) - 10)
    footer += number("I", footer)
    for slot, is_dictionary in ((2, True), (3, False)):
        blocks = field(footer, slot)
        for block in range(number("I", blocks) if blocks else 0):
            message = number("q", blocks + 4 + 24 * block)
            if number("i", message) != -1:
                return True  # written before Arrow 1.0, which marked compression elsewhere
            table = message + 8 + number("I", message + 8)
            batch = field(field(table, 2), 1) if is_dictionary else field(table, 2)
            if field(batch, 3) or field(table, 4):  # a message's metadata can mark it too
                return True
    return False
