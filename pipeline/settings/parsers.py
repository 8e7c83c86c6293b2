"""Parsers for the values of build options. `barstore.options` has the general ones.

Each parser raises a ValueError whose message completes the sentence "--flag must be ...".
"""

import codecs
import datetime as dt
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from barstore.options import Parser, day, items, names, one_of, path, time_span
from barstore.store.format.label_kinds import horizon, horizon_size


def day_or_none(value: Any) -> dt.date | str:
    """Parse a date, or the word "none", which is returned unchanged."""
    return "none" if value == "none" else day(value)


def names_or_none(value: Any) -> tuple[str, ...]:
    """Parse a list of names. The word "none" gives an empty list."""
    return () if items(value) in ([], ["none"]) else names(value)


def _read_named_file(value: str, expected: str) -> str:
    """Return the text of the file that a value such as "@members.txt" names."""
    try:
        return Path(value[1:]).expanduser().read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ValueError(
            f"{expected}, or @ and the path of a readable UTF-8 file ({error})"
        ) from None


def instruments(value: Any) -> tuple[str, ...]:
    """Parse instrument names, or "@" and the path of a file that lists them."""
    if isinstance(value, str) and value.startswith("@"):
        lines = _read_named_file(value, "names").splitlines()
        value = [name for line in lines for name in items(line) if name]
    return names(value)


def query(value: Any) -> str:
    """Parse an SQL query, or "@" and the path of a file that holds one."""
    if not isinstance(value, str) or not value.strip():
        raise ValueError("a query such as 'SELECT * FROM bars'")
    return _read_named_file(value, "a query") if value.startswith("@") else value


def scheduler(value: Any) -> Any:
    """Parse the address of a Dask scheduler, "local:N", or a Dask client."""
    is_address = isinstance(value, str) and re.fullmatch(r"local:[1-9]\d{0,2}|(?!local:).+", value)
    if not (is_address or hasattr(value, "scheduler_info")):
        raise ValueError("an address such as tcp://host:8786, local:4, or a Dask client")
    return value


def absolute_path(value: Any) -> Path:
    """Parse a path and make it absolute, so that a later command finds it from any folder."""
    return path(value).absolute()


def every(value: Any) -> int | str:
    """Parse a number of bars, or a span of at most 24 hours."""
    if isinstance(found := horizon(value), str) and horizon_size(found) > 86_400:
        raise ValueError("a number of bars, or a span of at most 24h")
    return found


def condition(value: Any) -> str:
    """Parse the expression of --where. It is compiled once the columns are known."""
    if not isinstance(value, str) or not value.strip():
        raise ValueError("an expression such as 'volume > 0'")
    return value.strip()


def times_of_day(value: Any) -> tuple[dt.time, ...]:
    """Parse times written as H:MM or H:MM:SS, and return them sorted and without repeats.

    `time.fromisoformat` is not used, because it rejects "9:30" and misreads "1030.5".
    """
    with suppress(ValueError):
        matches = [re.fullmatch(r"(\d\d?):(\d\d)(?::(\d\d))?", str(at)) for at in items(value)]
        times = {dt.time(int(at[1]), int(at[2]), int(at[3] or 0)) for at in matches if at}
        if times and all(matches):
            return tuple(sorted(times))
    raise ValueError("times of day such as 10:30,14:50")


def time_of_day(value: Any) -> dt.time:
    """Parse one time of day. "24:00" is midnight."""
    try:
        [time] = times_of_day("00:00" if value == "24:00" else value)
    except ValueError:
        raise ValueError("a time of day such as 21:00") from None
    return time


def sessions(value: Any) -> tuple[str, ...]:
    """Parse trading sessions, and return them sorted, each written as "HH:MM-HH:MM"."""
    try:
        pairs = [[time_of_day(at.strip()) for at in str(span).split("-")] for span in items(value)]
        return names(sorted(f"{first:%H:%M}-{last:%H:%M}" for first, last in pairs))
    except ValueError:
        raise ValueError("ranges of time such as 09:30-11:30,13:00-15:00") from None


def bar_length(value: Any) -> dt.timedelta:
    """Parse the length of a bar, which must have a unit and be at most a day."""
    if str(value).isdigit() or (span := time_span(value)) > dt.timedelta(days=1):
        raise ValueError("a span below a day, such as 5m or 1h, or else 1d")
    return span


def definitions(value: Any) -> tuple[str, ...] | None:
    """Parse one item of --derive, a list of them, or a dict of expressions by name."""
    if isinstance(value, Mapping):
        if not all(isinstance(name, str) and name.isidentifier() for name in value):
            raise ValueError("expressions by name, where a name has only letters, digits and _")
        value = [
            name if name == text == "alpha158" else f"{name} = {text}"
            for name, text in value.items()
        ]
    found = [value] if isinstance(value, str) else items(value)
    if not all(isinstance(item, str) and item.strip() for item in found):
        raise ValueError("NAME=EXPRESSION, @FILE or alpha158")
    return tuple(found) or None


def window_of(value: Any) -> str | None:
    """Parse "bars" or "decisions". The first is the default, so it is returned as None."""
    return None if one_of("bars", "decisions")(value) == "bars" else "decisions"


def per_feature(parse: Parser) -> Parser:
    """Return a parser for a value for all features, `name=value` pairs for some, or both.

    The parser also takes a dict. Its result is text again, such as ("robust", "volume=none").
    """

    def parse_all(value: Any) -> tuple[str, ...]:
        pairs = (
            value.items()
            if isinstance(value, Mapping)
            else [str(item).rpartition("=")[::2] for item in items(value)]
        )
        found = {str(name).strip(): parse(str(item).strip()) for name, item in pairs}
        return tuple(f"{name}={item}" if name else str(item) for name, item in found.items())

    return parse_all


def normaliser(value: str) -> str:
    """Parse the name of a normalisation method, ignoring case and hyphens."""
    return str(one_of("zscore", "robust", "minmax", "none")(value.lower().replace("-", "")))


def renames(value: Any) -> tuple[str, ...]:
    """Parse `old=new` pairs of column names, or a dict of them."""
    pairs = [f"{a}={b}" for a, b in value.items()] if isinstance(value, Mapping) else items(value)
    if not all(isinstance(pair, str) and re.fullmatch(r".+=[^=]+", pair) for pair in pairs):
        raise ValueError("pairs of a column's old and new name, such as last=close")
    return tuple(pairs)


def time_format(value: Any) -> str:
    """Parse an epoch unit, "excel", or a `strptime` pattern that holds a complete date."""
    if unit := re.fullmatch(r"(?:epoch[-_ ]?)?(s|ms|us|ns)", str(value)):
        return unit[1]
    if value == "excel":
        return "excel"
    with suppress(TypeError, ValueError, re.error):
        sample = dt.datetime(2024, 3, 15, tzinfo=dt.UTC)
        if dt.datetime.strptime(sample.strftime(value), value).date() == sample.date():
            return str(value)
    raise ValueError("a pattern such as '%d/%m/%Y %H:%M', an epoch unit (s, ms, us, ns) or excel")


def encoding(value: Any) -> str:
    """Parse the name of a text encoding, and return its standard spelling."""
    with suppress(LookupError, TypeError, ValueError):
        "".encode(value)  # rejects codecs that are not for text, such as base64
        return codecs.lookup(value).name
    raise ValueError("an encoding such as utf-8, gbk or cp1252")


def separator(value: Any) -> str:
    """Parse a CSV separator: one ASCII character, or the word "tab" or "space"."""
    character = {"tab": "\t", "\\t": "\t", "space": " "}.get(str(value), str(value))
    if not re.fullmatch(r'(?a)[^\w"\r\n\0]', character) or not character.isascii():
        raise ValueError("one character such as ';', or tab or space")
    return character


def decimal_mark(value: Any) -> str:
    """Parse "point" or "comma", and return the character."""
    if (character := {"point": ".", "comma": ","}.get(str(value), value)) not in (".", ","):
        raise ValueError("point or comma")
    return str(character)


def na_values(value: Any) -> tuple[str, ...]:
    """Parse a list of words or numbers, and return each as text."""
    return names([str(item) for item in items(value)])


def instrument_pattern(value: Any) -> str:
    """Parse a regular expression that has exactly one group."""
    with suppress(re.error, TypeError):
        if (compiled := re.compile(value)).groups == 1 and isinstance(compiled.pattern, str):
            return compiled.pattern
    raise ValueError("a regular expression with one group, such as '([A-Z]+)_1m'")
