"""Parse `--join [NAME=]FILE[@TIME]`, and record it in a manifest."""

import datetime as dt
import glob
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from barstore.options import names
from barstore.pipeline.settings.parsers import time_of_day

_EXPECTED = "side tables such as industry.csv, valuation.csv@15:00 or index=csi300.csv"


@dataclass(frozen=True)
class JoinSpec:
    """One side table, as the user gave it or as a store recorded it."""

    source: Any
    """A path, or anything else that bars may be. It is None for the record of a frame."""
    at: dt.time | None = None
    """The time of day from which a row with a bare date is known."""
    prefix: str | None = None
    """The table's column `close` is called `{prefix}_close`."""
    columns: tuple[str, ...] | None = None
    """The columns that a store takes from the table, with the prefix. None means all."""

    @property
    def name(self) -> str:
        """The file's name, or "a frame", for messages."""
        return Path(self.source).name if isinstance(self.source, str) else "a frame"

    def to_json(self) -> dict[str, Any]:
        """Return the manifest's entry, which `side_tables` accepts again."""
        return {
            "path": self.source if isinstance(self.source, str) else None,
            "at": self.at and str(self.at),
            "prefix": self.prefix,
            "columns": self.columns and list(self.columns),
        }


def side_tables(value: Any) -> tuple[JoinSpec, ...] | None:
    """Parse one side table or a list. A dict gives each of its tables a prefix."""
    if isinstance(value, Mapping):
        return tuple(_side_table(table, prefix) for prefix, table in value.items()) or None
    is_one = not isinstance(value, list | tuple) or _has_time(value)
    return tuple(map(_side_table, [value] if is_one else value)) or None


def _has_time(value: Any) -> bool:
    """Return whether `value` is a pair of a table and a time of day."""
    is_pair = isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], str | dt.time)
    return is_pair and bool(re.fullmatch(r"[\d:]+", str(value[1])))


def _side_table(value: Any, prefix: str | None = None) -> JoinSpec:
    if isinstance(value, JoinSpec):
        return value
    at, columns = None, None
    if isinstance(value, Mapping) and value.keys() == {"path", "at", "prefix", "columns"}:
        at, prefix = value["at"], value["prefix"]
        value, columns = value["path"], value["columns"] and names(value["columns"])
    elif _has_time(value):
        value, at = value
    elif value is None or isinstance(value, bool | int | float):
        raise ValueError(_EXPECTED)
    if isinstance(value, str | os.PathLike):
        value = os.fspath(value)
        if not os.path.lexists(value) and (found := re.fullmatch(r"(.+)@(\d[\d:.]*)", value)):
            value, at = found.groups()
        found = re.fullmatch(r"([^\W\d]\w*)=(.+)", value)
        if found and not glob.glob(value):  # noqa: PTH207 (a folder may be named key=value)
            prefix, value = found.groups()
        value = _absolute(value)
    try:
        time = None if at is None else time_of_day(at)
    except ValueError:
        raise ValueError(_EXPECTED) from None
    if str(at) == "24:00" or not (prefix is None or str(prefix).isidentifier()):
        raise ValueError(_EXPECTED)
    return JoinSpec(value, time, prefix, columns)


def _absolute(path: str) -> str:
    """Return a path or pattern that a later command finds from any folder."""
    if not path:
        raise ValueError(_EXPECTED)
    if "://" in path:
        return path
    pattern, here = Path(path).expanduser(), str(Path.cwd())
    return str(Path(here if os.path.lexists(pattern) else glob.escape(here), pattern))
