"""Decompress and decode a text file into blocks of complete UTF-8 lines."""

import codecs
import lzma
import math
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

import pyarrow as pa

from barstore.errors import InputError
from barstore.formatting import first_line
from barstore.pipeline.sources.table import File, NotBarsError

BLOCK_BYTES = 1 << 20
"""The number of bytes that are parsed at once. No line may be longer."""

MAX_EXPANSION = 200
"""How many times larger a file may become when unpacked. Real bars grow 3 to 30 times."""

_TYPICAL_EXPANSION = 5
"""About how many times larger a compressed file of bars is as text."""

COMPRESSIONS = {
    b"\x1f\x8b": "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"BZh": "bz2",
    b"\xfd7zXZ": "xz",
    b"\x04\x22\x4d\x18": "lz4",
}
"""The compression formats, by the first bytes of a file."""

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_CANDIDATES = ("ascii", "utf_8", "gb18030", "utf_16_le", "utf_16_be")
"""The encodings that need no flag, in order of preference. ASCII is the quick case of UTF-8."""
_READ_ERRORS = (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, lzma.LZMAError)


class LimitError(Exception):
    """A file exceeds a size limit. `Content.opened` adds the file's name to the message."""


class Archives:
    """A cache of the last few open zip files, because opening one reads its whole directory.

    A zip file that leaves the cache is closed when its last reader is done.
    """

    def __init__(self) -> None:
        self._open = lru_cache(8)(lambda file: zipfile.ZipFile(_path_or_stream(file)))

    def __reduce__(self) -> tuple[Any, ...]:
        return Archives, ()

    def __getitem__(self, file: File) -> zipfile.ZipFile:
        return self._open(file)


@dataclass(frozen=True, slots=True)
class Content:
    """The uncompressed bytes of a file, or of one member of a zip file."""

    file: File
    compression: str | None = None
    member: tuple[Archives, str] | None = None

    @property
    def name(self) -> str:
        """The name to show in messages."""
        return "/".join([self.file.name, *self.inner_parts])

    @property
    def inner_parts(self) -> tuple[str, ...]:
        """The parts of the path inside a zip file."""
        return tuple(self.member[1].split("/")) if self.member else ()

    @property
    def is_plain(self) -> bool:
        """Whether these are the file's own bytes, so that they can be read from any offset."""
        return not (self.compression or self.member)

    @property
    def size(self) -> int:
        """The number of bytes, which for a compressed file is a guess."""
        if self.member:
            return self.member[0][self.file].getinfo(self.member[1]).file_size
        return self.file.size * (_TYPICAL_EXPANSION if self.compression else 1)

    def place(self, line: int) -> str:
        """Return what messages call the line with this number."""
        return f"line {line:,}"

    @contextmanager
    def opened(self) -> Iterator[Any]:
        """Open a binary stream. Errors in reading it are raised with the file's name."""
        try:
            with closing(self._open()) as stream:
                yield stream
        except LimitError as error:
            message = f"cannot read {self.name}: {error}; check that it holds bars"
            raise InputError(message) from None
        except (*_READ_ERRORS, pa.ArrowException) as error:
            raise self.file.read_error(error) from None

    def _open(self) -> Any:
        if self.member:
            return self.member[0][self.file].open(self.member[1])
        if self.compression == "xz":
            return lzma.open(_path_or_stream(self.file))
        if self.compression:
            buffer_bytes = BLOCK_BYTES if self.file.url else None
            return pa.input_stream(self.file.open(), self.compression, buffer_bytes)
        return self.file.buffered()


@dataclass(frozen=True, slots=True)
class TextDecoder:
    """The encoding and the line ending of a text file."""

    encoding: str
    cr_only: bool
    """Whether lines end in a carriage return alone, as on old Macs."""

    @classmethod
    def from_head(cls, head: bytes, encoding: str | None, name: str) -> tuple[Self, str]:
        """Return the decoder for a file that starts with `head`, and `head` as text.

        `encoding` is the value of --encoding. A byte order mark overrides it.
        """
        marked = (codec for mark, codec in _BYTE_ORDER_MARKS.items() if head.startswith(mark))
        encoding = next(marked, encoding) or _detect_encoding(head, name)
        try:
            text = codecs.getincrementaldecoder(encoding)("replace").decode(head)
        except UnicodeError as error:
            message = f"{name} is not {encoding} ({first_line(error)}); check --encoding"
            raise InputError(message) from None
        cr_only = "\r" in text and "\n" not in text.rstrip()
        text = text.removeprefix("\ufeff")
        return cls(encoding, cr_only), text.replace("\r", "\n") if cr_only else text

    @property
    def splittable(self) -> bool:
        """Whether a line starts after every newline byte, so that the file can be cut there."""
        return not self.cr_only and not self.encoding.startswith(("utf-16", "utf-32"))

    def blocks(
        self, stream: Any, size: int | None = None, max_bytes: float = math.inf
    ) -> Iterator[tuple[bytes, bool]]:
        """Yield blocks of complete UTF-8 lines, each with whether it is the last block.

        This reads the next `size` bytes. Without `size` it reads to the end of the stream, and
        raises LimitError after `max_bytes`. A short read marks the end of the stream. It is added
        to the block before it, so that a footer is never cut in two.
        """
        chunks = _read_to_end(stream, max_bytes) if size is None else _read_exactly(stream, size)
        if not self.splittable:
            texts = codecs.iterdecode(chunks, self.encoding, "replace")
            chunks = ((t.replace("\r", "\n") if self.cr_only else t).encode() for t in texts)
        pending = b""
        for chunk in chunks:
            if len(chunk) < BLOCK_BYTES // 8:
                pending += chunk
                continue
            if cut := pending.rfind(b"\n") + 1:
                yield self._to_utf8(pending[:cut]), False
            elif len(pending) >= BLOCK_BYTES:
                raise line_too_long()
            pending = pending[cut:] + chunk
        yield self._to_utf8(pending), True

    def _to_utf8(self, block: bytes) -> bytes:
        if self.encoding == "utf-8" or not self.splittable or block.isascii():
            return block
        return block.decode(self.encoding, "replace").encode()


def line_too_long() -> LimitError:
    """Return the error for a line that does not fit in one block."""
    return LimitError(f"it has a line of over {BLOCK_BYTES:,} bytes, which is the limit")


def _path_or_stream(file: File) -> Any:
    return file.buffered() if file.url else file.path


def _read_to_end(stream: Any, max_bytes: float) -> Iterator[bytes]:
    while chunk := stream.read(BLOCK_BYTES):
        if (max_bytes := max_bytes - len(chunk)) < 0:
            raise LimitError(f"it unpacks to over {MAX_EXPANSION} times its size, the limit")
        yield chunk


def _read_exactly(stream: Any, size: int) -> Iterator[bytes]:
    return (stream.read(min(BLOCK_BYTES, size - done)) for done in range(0, size, BLOCK_BYTES))


def _detect_encoding(head: bytes, name: str) -> str:
    """Return the encoding of a file that has no byte order mark, or raise if none fits.

    The sample ends at the last line break, on an even byte, so that no character is cut in two.
    The library's ranking is not used, because it is made for prose and fails on tables of names:
    it rejects 贵州茅台 in GBK, and takes 酒ETF in UTF-8 for GBK.
    """
    from charset_normalizer import from_bytes  # slow to import, and only text files need it

    end = max(head.rfind(b"\n"), head.rfind(b"\r")) + 1
    sample = head[: end - end % 2] or head
    matches = from_bytes(
        sample,
        steps=1,
        chunk_size=64,
        threshold=math.inf,
        cp_isolation=list(_CANDIDATES),
        preemptive_behaviour=False,
    )
    if found := [m.encoding for m in matches if _is_plausible(m.encoding, str(m))]:
        best = min(found, key=_CANDIDATES.index)
        return "utf-8" if best == "ascii" else codecs.lookup(best).name
    if b"\0" in head[:512]:
        raise NotBarsError(
            f"{name} is neither text nor a kind of file that barstore reads; convert it to "
            "Parquet or CSV, or leave it out"
        )
    is_table = len(re.findall(rb"\d[,;\t|]", head)) > 2 * head.count(b"\n")
    raise (InputError if is_table else NotBarsError)(
        f"{name}: the text is not UTF-8, UTF-16 or GBK; name its encoding, such as "
        "--encoding cp1252"
    )


def _is_plausible(encoding: str, text: str) -> bool:
    """Return whether decoded text can be right. Nearly any bytes are valid GB18030 or UTF-16.

    Text has no zero characters, and UTF-16 has a line break. Two thirds of Chinese characters must
    be in the everyday set, GB2312, or else Börse in cp1252 would be read as B鰎se.
    """
    if "\0" in text[:512]:
        return False
    if encoding == "gb18030":
        everyday = len(text.encode("gb2312", "ignore").decode("gb2312"))
        return 3 * (len(text) - everyday) <= len(text) - len(text.encode("ascii", "ignore"))
    return not encoding.startswith("utf_16") or "\n" in text or "\r" in text
