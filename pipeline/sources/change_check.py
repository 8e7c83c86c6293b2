"""Detect source files that change while they are being read."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from barstore.errors import InputError
from barstore.pipeline.sources.find_files import expand
from barstore.pipeline.sources.table import File, Table


def check_unchanged(tables: Iterable[Table]) -> None:
    """Raise if a file was modified, replaced or removed since it was opened."""
    files = {table.file for table in tables if table.file}
    s3_sources = {file.entry for file in files if file.entry}
    current_objects = {file for source in s3_sources for file in expand(source, [])}
    for file in files:
        if not (file in current_objects if file.url else _is_unchanged(file)):
            raise InputError(
                f"{file.name} changed while it was being read; run this again once it is complete"
            ) from None


def _is_unchanged(file: File) -> bool:
    try:
        now = file.path.stat()
    except OSError:
        return False
    return (now.st_size, now.st_mtime_ns, now.st_ino) == (file.size, file.modified_ns, file.inode)


@contextmanager
def detecting_changes(tables: Iterable[Table]) -> Iterator[None]:
    """Check for changed files when the block ends, or when it raises an `InputError`.

    A change is reported in place of that error, because it is the likely cause.
    """
    try:
        yield
    except InputError:
        check_unchanged(tables)
        raise
    check_unchanged(tables)
