"""Noticing that a source is no longer what it was."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from barstore.errors import InputError
from barstore.pipeline.sources.find_files import expand
from barstore.pipeline.sources.table import File, Table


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
def detecting_changes(tables: Iterable[Table]) -> Iterator[None]:
    """A change also explains whatever else went wrong in reading."""
    try:
        yield
    except InputError:
        check_unchanged(tables)
        raise
    check_unchanged(tables)
