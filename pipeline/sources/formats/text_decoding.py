"""A text file as whole lines of UTF-8, through its compression and its encoding."""

import codecs
import lzma
import math
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any, Self

import pyarrow as pa

from barstore.errors import InputError
from barstore.formatting import first_line
from barstore.pipeline.sources.table import File, NotBarsError

BLOCK_BYTES = 1 << 20
"""Parsed at once, and so also the longest line."""

MOST_EXPANSION = 200
"""Real bars unpack to 3 to 30 times their size."""

COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"BZh": "bz2", b"\xfd7zXZ": "xz"}
_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_DAMAGE = (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, lzma.LZMAError)


class LimitError(Exception):
    pass


class Archives:
    """Keeps the last few zip files open, since opening one reads its whole directory."""

    def __init__(self) -> None:
        self._open: dict[File, zipfile.ZipFile] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Archives, ()

    def __getitem__(self, file: File) -> zipfile.ZipFile:
        recent = self._open
        if (archive := recent.get(file)) is None:
            archive = zipfile.ZipFile(file.buffered() if file.url else file.path)
            # Replaced whole, for other threads. One that drops out closes with its last reader.
            self._open = dict([*recent.items(), (file, archive)][-8:])
        return archive


@dataclass(frozen=True, slots=True)
class Content:
    """A file's bytes, or those of a member of a zip file."""

    file: File
    compression: str | None = None
    member: tuple[Archives, str] | None = None

    @property
    def name(self) -> str:
        return f"{self.file.name}/{self.member[1]}" if self.member else self.file.name

    @contextmanager
    def opened(self) -> Iterator[Any]:
        try:
            with closing(self._open()) as file:
                yield file
        except LimitError as error:
            raise InputError(
                f"cannot read {self.name}: {error}; check that it holds bars"
            ) from None
        except (*_DAMAGE, pa.ArrowException) as error:
            raise self.file.blame(error) from None

    def _open(self) -> Any:
        if self.member:
            return self.member[0][self.file].open(self.member[1])
        if self.compression == "xz":
            return lzma.open(self.file.buffered() if self.file.url else self.file.path)
        if self.compression:
            return pa.input_stream(
                self.file.open(), self.compression, BLOCK_BYTES if self.file.url else None
            )
        return self.file.buffered()


@dataclass(frozen=True, slots=True)
class Coding:
    encoding: str
    old_mac: bool  # lines end in a carriage return alone

    @classmethod
    def of(cls, head: bytes, wanted: str | None, name: str) -> tuple[Self, str]:
        """From a file's first bytes, and their text."""
        marked = [encoding for mark, encoding in _MARKS.items() if head.startswith(mark)]
        encoding = marked[0] if marked else wanted or _unmarked(head, name)
        try:
            text = codecs.getincrementaldecoder(encoding)("replace").decode(head)
        except UnicodeError as error:
            raise InputError(
                f"{name} is not {encoding} ({first_line(error)}); check --encoding"
            ) from None
        old_mac = "\r" in text and "\n" not in text.rstrip()
        text = text.removeprefix("\ufeff")
        return cls(encoding, old_mac), text.replace("\r", "\n") if old_mac else text

    @property
    def splittable(self) -> bool:
        """Whether a line starts after every newline byte."""
        return not self.old_mac and not self.encoding.startswith(("utf-16", "utf-32"))

    def blocks(
        self, file: Any, size: int | None = None, most: float = math.inf
    ) -> Iterator[tuple[bytes, bool]]:
        """Whole lines of the next `size` bytes, and whether they are the last.

        The file is refused once it has given more than `most` bytes.
        """
        chunks = _chunks(file, size) if size is not None else _limited(file, most)
        if not self.splittable:
            texts = codecs.iterdecode(chunks, self.encoding, "replace")
            chunks = ((own.replace("\r", "\n") if self.old_mac else own).encode() for own in texts)
        held = b""
        for chunk in chunks:
            if len(chunk) < BLOCK_BYTES // 8:  # the end: a footer must not be cut in two
                held += chunk
                continue
            if cut := held.rfind(b"\n") + 1:
                yield self._utf8(held[:cut]), False
            elif len(held) >= BLOCK_BYTES:
                raise LimitError(f"it has a line of over {BLOCK_BYTES:,} bytes, the limit")
            held = held[cut:] + chunk
        yield self._utf8(held), True

    def _utf8(self, block: bytes) -> bytes:
        if self.encoding == "utf-8" or not self.splittable or block.isascii():
            return block
        return block.decode(self.encoding, "replace").encode()


def _limited(file: Any, most: float) -> Iterator[bytes]:
    while chunk := file.read(BLOCK_BYTES):
        if (most := most - len(chunk)) < 0:
            raise LimitError(f"it unpacks to over {MOST_EXPANSION} times its size, the limit")
        yield chunk


def _chunks(file: Any, size: int) -> Iterator[bytes]:
    return (file.read(min(BLOCK_BYTES, size - done)) for done in range(0, size, BLOCK_BYTES))


def _unmarked(head: bytes, name: str) -> str:
    even, odd = head[:512:2].count(0), head[1:512:2].count(0)
    if max(even, odd) > min(len(head), 512) // 4 and not min(even, odd):
        return "utf-16-be" if even else "utf-16-le"
    if even + odd:
        raise NotBarsError(
            f"{name} is neither text nor a kind of file that barstore reads; convert it to "
            "Parquet or CSV, or leave it out"
        )
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError as error:
        # Nearly any bytes are valid GBK, so ask that most be its everyday characters.
        everyday = 2 * len(re.findall(rb"[\xa1-\xf7][\xa1-\xfe]", head))
        if everyday < 0.8 * len(re.findall(rb"[\x80-\xff]", head)):
            line = head.count(b"\n", 0, error.start) + 1
            is_table = len(re.findall(rb"\d[,;\t|]", head)) > 2 * head.count(b"\n")
            raise (InputError if is_table else NotBarsError)(
                f"{name}, line {line}: the text is not UTF-8, UTF-16 or GBK; name its encoding, "
                "such as --encoding cp1252"
            ) from None
        return "gb18030"
    return "utf-8"
