"""Refuse to search a Delta, Iceberg or Hudi table's folder for files.

Such a folder keeps the files of deleted and replaced rows. Only the table's log says which rows
are live.
"""

import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import accumulate, chain, product
from pathlib import Path

from barstore.errors import InputError, RemoteError
from barstore.pipeline.sources.find_files import PARQUET, suffix_of
from barstore.pipeline.sources.table import File
from barstore.store.base import s3

_FORMATS = {
    "_delta_log": ("a Delta", "deltalake.DeltaTable(path).to_pyarrow_dataset()"),
    "metadata": ("an Iceberg", "pyiceberg's table.scan().to_arrow_batch_reader()"),
    ".hoodie": ("a Hudi", "the result of a snapshot query as Arrow batches"),
}
"""The folder of each format's log, with the format's name and a way to read its live rows."""
_LOG_FILE = re.compile(
    r"(.*?)/(_delta_log|\.hoodie|metadata(?=/(v\d+|\d{5,}-[^/]+)(\.gz)?\.metadata\.json))/"
)


def check_table_logs(files: list[File]) -> list[str]:
    """Raise if a Parquet file was found inside a table that has a log. Warn if one was named.

    The user may have named the live files, but a shell's wildcard names the others too.
    """
    files = [file for file in files if suffix_of(file.path.name) in (*PARQUET, "")]
    real = {path: path.resolve() for path in {file.path.parent for file in files if not file.url}}
    folders = {parent for path in real.values() for parent in (path, *path.parents)}
    tops = {s3.fixed_part(file.entry) for file in files if file.entry and file.found}
    matches = map(_LOG_FILE.match, chain(_local_logs(folders), _s3_logs(tops)))
    for root, log in sorted({match.group(1, 2) for match in matches if match}):
        kind, rows = _FORMATS[log]
        inside = [
            file
            for file in files
            if (file.url or f"{real[file.path.parent].as_posix()}/").startswith(f"{root}/")
        ]
        problem = f"{root} is {kind} table, whose folder also holds deleted and replaced rows"
        if any(file.found for file in inside):
            raise InputError(
                f"{problem}; export its live rows to another folder, or in Python pass {rows}"
            )
        if inside:
            return [f"{problem}; its log is not read, so name only files whose rows are all live"]
    return []


def _local_logs(folders: set[Path]) -> Iterator[str]:
    """Yield the paths that may be part of a log in one of `folders`."""
    for folder, log in product(folders, _FORMATS):
        with suppress(OSError):
            yield from (path.as_posix() for path in (folder / log / "*", *(folder / log).iterdir()))


def _s3_logs(tops: set[str]) -> Iterator[str]:
    """Yield the URLs below `tops`, and those that may be part of a log in a folder above one."""

    def listing(url: str) -> list[str]:
        with suppress(RemoteError):  # a policy may allow only the source's own prefix
            return [found.url for found in s3.list_folder(url)]
        return []

    parents = (accumulate(top.split("/")[2:-1], "{}/{}".format) for top in tops)
    above = {f"{s3.SCHEME}{parent}/{log}" for parent in chain(*parents) for log in _FORMATS}
    with ThreadPoolExecutor(s3.REQUESTS_AT_ONCE) as pool:
        yield from chain.from_iterable(pool.map(listing, tops | above))
