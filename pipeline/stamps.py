"""Noticing that a source is no longer what it was."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import psutil
import xxhash

from barstore import __version__
from barstore.errors import InputError
from barstore.pipeline.reading.paths import expand
from barstore.pipeline.reading.tables import File, Table

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def check_unchanged(tables: Iterable[Table]) -> None:
    files = {table.file for table in tables if table.file}
    listings = {own.entry for own in files if own.entry}
    objects = {own for entry in listings for own in expand(entry, [])}
    for file in files:
        if not (file in objects if file.url else _is_as_it_was(file)):
            raise InputError(
                f"{file.name} changed while it was being read; run this again once it is whole"
            ) from None


def _is_as_it_was(file: File) -> bool:
    try:
        now = file.path.stat()
    except OSError:
        return False
    return (now.st_size, now.st_mtime_ns, now.st_ino) == (file.size, file.modified_ns, file.inode)


@contextmanager
def noticing_changes(tables: Iterable[Table]) -> Iterator[None]:
    """A change also explains whatever else went wrong in reading."""
    try:
        yield
    except InputError:
        check_unchanged(tables)
        raise
    check_unchanged(tables)


def work_key(*facts: Any) -> str:
    """Return a key that changes with `facts`, with barstore's code and with each reboot."""
    boot = _BOOT_ID.read_text() if _BOOT_ID.exists() else round(psutil.boot_time())
    # An editable install keeps pipeline/ and store/ beside barstore/, and not inside it.
    code = [
        (str(path.relative_to(root)), path.stat().st_mtime_ns)
        for name in ("barstore", "barstore.store", "barstore.pipeline")
        for root in map(Path, import_module(name).__path__)
        for path in sorted(root.rglob("*"))
        if path.suffix in (".py", ".so", ".pyd")
    ]
    return xxhash.xxh3_128_hexdigest(
        json.dumps([__version__, code, boot, facts], default=repr).encode()
    )
