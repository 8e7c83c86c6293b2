"""Mapping an Arrow IPC file that may come from anyone."""

import struct
from pathlib import Path

import pyarrow as pa


def map_ipc(path: Path) -> tuple[pa.RecordBatchFileReader, pa.Buffer]:
    """Raises ValueError for a compressed file, whose buffers could claim any size."""
    with pa.memory_map(str(path)) as file:
        mapping = file.read_buffer()
    reader = pa.ipc.open_file(mapping)  # this checks the footer, and reads no batch
    try:
        if _is_compressed(memoryview(mapping)):
            raise ValueError("it is compressed")
    except (struct.error, OverflowError):
        raise ValueError("its footer points outside it") from None
    return reader, mapping


def _is_compressed(data: memoryview) -> bool:
    """pyarrow does not say before it has unpacked a batch, so follow the flatbuffers' offsets."""

    def number(kind: str, at: int) -> int:
        return int(struct.unpack_from("<" + kind, data, at if at >= 0 else len(data))[0])

    def field(table: int, slot: int) -> int:
        """Where the table or the vector in that slot starts, or 0."""
        slots = table - number("i", table)
        at = number("H", slots + 4 + 2 * slot) if 4 + 2 * slot < number("H", slots) else 0
        return at and table + at + number("I", table + at)

    footer = len(data) - 10 - number("i", len(data) - 10)
    footer += number("I", footer)
    for slot, of_dictionaries in ((2, True), (3, False)):
        blocks = field(footer, slot)
        for block in range(number("I", blocks) if blocks else 0):
            message = number("q", blocks + 4 + 24 * block)
            if number("i", message) != -1:
                return True  # from before Arrow 1.0, which marked compression elsewhere
            table = message + 8 + number("I", message + 8)
            batch = field(field(table, 2), 1) if of_dictionaries else field(table, 2)
            if field(batch, 3) or field(table, 4):  # so may a message's own metadata
                return True
    return False
