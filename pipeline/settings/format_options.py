"""The settings that overrule what is detected in the sources."""

import codecs
import datetime as dt
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from barstore.options import Settings, items, names, option, text

TIME_UNITS = ("s", "ms", "us", "ns")


def _renames(value: Any) -> tuple[str, ...]:
    pairs = [f"{a}={b}" for a, b in value.items()] if isinstance(value, Mapping) else items(value)
    if not all(isinstance(pair, str) and re.fullmatch(r".+=[^=]+", pair) for pair in pairs):
        raise ValueError("pairs of the file's name and the new one, such as last=close")
    return tuple(pairs)


def _time_format(value: Any) -> str:
    if unit := re.fullmatch(r"(?:epoch[-_ ]?)?(s|ms|us|ns)", str(value)):
        return unit[1]
    if value == "excel":
        return "excel"
    try:
        moment = dt.datetime(2024, 3, 15, tzinfo=dt.UTC)
        if dt.datetime.strptime(moment.strftime(value), value).date() == moment.date():
            return str(value)
    except (TypeError, ValueError, re.error):
        pass
    raise ValueError("a pattern such as '%d/%m/%Y %H:%M', an epoch unit (s, ms, us, ns) or excel")


def _encoding(value: Any) -> str:
    try:
        "".encode(value)
        return codecs.lookup(value).name
    except (LookupError, TypeError, ValueError):
        raise ValueError("an encoding such as utf-8, gbk or cp1252") from None


def _separator(value: Any) -> str:
    mark = {"tab": "\t", "\\t": "\t", "space": " "}.get(str(value), str(value))
    if not re.fullmatch(r'(?a)[^\w"\r\n\0]', mark) or not mark.isascii():
        raise ValueError("one mark such as ';', or tab or space")
    return mark


def _decimal(value: Any) -> str:
    if (mark := {"point": ".", "comma": ","}.get(str(value), value)) not in (".", ","):
        raise ValueError("point or comma")
    return str(mark)


def _pattern(value: Any) -> str:
    try:
        if (compiled := re.compile(value)).groups == 1 and isinstance(compiled.pattern, str):
            return compiled.pattern
    except (re.error, TypeError):
        pass
    raise ValueError("a regular expression with one group, such as '([A-Z]+)_1m'")


def _query(value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("a query such as 'SELECT * FROM bars'")
    try:
        return Path(value[1:]).expanduser().read_text("utf-8-sig") if value[0] == "@" else value
    except (OSError, UnicodeError) as error:
        raise ValueError(f"a query, or @ and a readable UTF-8 file of one ({error})") from None


@dataclass(frozen=True, kw_only=True)
class FormatSpec(Settings):
    time_column: str | None = option(
        None,
        text,
        "NAME|DATE,TIME",
        "Default: found by name, such as date, time or timestamp.",
        role="window",
    )
    instrument_column: str | None = option(
        None,
        text,
        "NAME",
        "Default: the column or key=value folder named like symbol or code, or else the path.",
        role="window",
    )
    instrument_pattern: str | None = option(
        None,
        _pattern,
        "REGEX",
        "Take the instrument from each file's path: the pattern's group.",
        role="window",
    )
    columns: tuple[str, ...] | None = option(
        None,
        names,
        "A,B",
        "The names of all columns, for text files without a header.",
        role="window",
    )
    rename: tuple[str, ...] | None = option(
        None, _renames, "OLD=NEW,...", "Other names for columns, such as last=close.", role="window"
    )
    time_format: str | None = option(
        None,
        _time_format,
        "FORMAT",
        "Such as '%d/%m/%Y %H:%M'; or s, ms, us, ns, excel.",
        role="window",
    )
    encoding: str | None = option(
        None,
        _encoding,
        "NAME",
        "Of text files. Default: UTF-8, UTF-16 or GBK, as detected.",
        role="window",
    )
    separator: str | None = option(
        None, _separator, "MARK", "Between cells. Default: detected.", role="window"
    )
    decimal: str | None = option(
        None, _decimal, "point|comma", "The decimal mark. Default: detected.", role="window"
    )
    na_values: tuple[str, ...] | None = option(
        None,
        lambda value: names([str(own) for own in items(value)]),
        "A,B",
        "More words or numbers that stand for a missing cell, such as -999.",
        role="window",
    )
    table: str | None = option(
        None,
        text,
        "NAME",
        "The table of a DuckDB file. Default: its only one, or bars.",
        role="window",
    )
    sql: str | None = option(
        None,
        _query,
        "QUERY|@FILE",
        "Read this SELECT's result; the sources are its view `bars`.",
        role="window",
    )
