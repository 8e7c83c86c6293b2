'''Declare each option once, and derive its flag, TOML key, keyword and manifest entry from that.

An option is a field of a `Settings` dataclass. The docstring below the field is its `--help` text:

    lookback: int = option(64, integer(1), "BARS", role="window")
    """Number of bars in a window."""

The second half of this module holds the parsers for common kinds of value.
'''

import datetime as dt
import difflib
import math
import operator
import os
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, Self

from barstore.errors import SettingsError

StrPath = str | os.PathLike[str]

Parser = Callable[[Any], Any]
"""A function that converts a value from a flag, a TOML file or Python to an option's type.

For a bad value it raises a ValueError whose message completes the sentence "--flag must be ...".
"""

Role = Literal["feature", "window", "range", "label", "split", "resource"]
"""What a build option decides. `predict` repeats a run's "feature" and "window" options.

- feature: the features and their normalisation, which the statistics depend on.
- window: everything else that decides a model's input, including how the bars are read.
- range: the first and the last day.
- label: the labels.
- split: the split dates, and where the statistics come from.
- resource: memory, threads and workers, which never change the result.
"""


_OTHER_FLAG_NAMES = {"context": "with"}
"""The flag and TOML key of each option whose own name would be a Python keyword."""


def option(
    default: Any,
    parse: Parser,
    metavar: str = "",
    help: str = "",
    *,
    role: Role | None = None,
    repeated: bool = False,
) -> Any:
    """Return the dataclass field for an option.

    `metavar` stands for the value in `--help`. `help` is added after the field's docstring there,
    and is for text that must be computed. Every build option needs a `role`. A `repeated`
    flag may be given several times, and `parse` then receives the list of its values.
    """
    metadata = {"parse": parse, "metavar": metavar, "help": help, "role": role}
    return field(default=default, metadata=metadata | {"repeated": repeated})


def flag(name: str) -> str:
    """Return the flag for an option's name, such as `--max-gap` for `max_gap`."""
    return "--" + _OTHER_FLAG_NAMES.get(name, name).replace("_", "-")


def parsed(name: str, value: Any, parse: Parser) -> Any:
    """Return `parse(value)`. Raise a SettingsError that mentions `name` if the value is invalid."""
    try:
        return parse(value)
    except ValueError as error:
        raise SettingsError(f"{name} must be {error}, not {value!r}") from None


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A group of options that parses and checks its values. None selects an option's default."""

    def __post_init__(self) -> None:
        for entry in fields(self):
            value = getattr(self, entry.name)
            value = entry.default if value is None else value
            if value is not None:
                name = entry.name if isinstance(self, KeywordSettings) else flag(entry.name)
                value = parsed(name, value, entry.metadata["parse"])
            object.__setattr__(self, entry.name, value)

    @classmethod
    def pick(cls, values: Mapping[str, Any]) -> Self:
        """Create the group from its options in `values`, and ignore all other keys."""
        return cls(**{entry.name: values.get(entry.name) for entry in fields(cls)})

    def to_json(self) -> dict[str, Any]:
        """Return the options as JSON values, which `pick` accepts again."""
        return {entry.name: _json_value(getattr(self, entry.name)) for entry in fields(self)}


class KeywordSettings(Settings):
    """A group of options that only Python callers give, so errors name the keyword, not a flag."""


def _json_value(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_json_value(item) for item in value]
    if hasattr(value, "to_json"):
        return value.to_json()
    if isinstance(value, dt.timedelta):
        return f"{value.total_seconds():.0f}s"
    return str(value) if isinstance(value, dt.date | dt.time | Path) else value


def merge_options(
    groups: Iterable[type[Settings]], given: Mapping[str, Any], config: StrPath | None
) -> dict[str, Any]:
    """Return the values of the TOML file `config`, overridden by those `given` that are not None.

    Raise SettingsError for a name that is not an option of any of the `groups`.
    """
    known = [entry.name for group in groups for entry in fields(group)]
    values: dict[str, Any] = {}
    for origin, where in ((_read_toml(config), f" in {config}"), (given, "")):
        for name, value in origin.items():
            if name not in known:
                similar = difflib.get_close_matches(name, known, 1)
                advice = f"did you mean {similar[0]!r}?" if similar else f"use {', '.join(known)}"
                raise SettingsError(f"unknown setting {name!r}{where}; {advice}")
            if value is not None:
                values[name] = value
    return values


def _read_toml(config: StrPath | None) -> dict[str, Any]:
    try:
        table = {} if config is None else tomllib.loads(Path(config).read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise SettingsError(
            f"cannot read --config {config}: {error}; it takes TOML such as `lookback = 64`"
        ) from None
    own_names = {key: name for name, key in _OTHER_FLAG_NAMES.items()}
    return {own_names.get(key, key).replace("-", "_"): value for key, value in table.items()}


def integer(minimum: int, maximum: int = 2**31 - 1) -> Parser:
    """Return a parser for integers from `minimum` to `maximum`. It rejects booleans and floats."""

    def parse(value: Any) -> int:
        try:
            result = int(value) if isinstance(value, str) else operator.index(value)
        except (TypeError, ValueError):
            result = None
        if result is None or isinstance(value, bool) or result < minimum:
            raise ValueError(f"a whole number of at least {minimum}")
        if result > maximum:
            raise ValueError(f"at most {maximum:,}")
        return result

    return parse


def number(minimum: float, maximum: float) -> Parser:
    """Return a parser for floats from `minimum` to `maximum`. It rejects booleans and NaN."""

    def parse(value: Any) -> float:
        try:
            result = math.nan if isinstance(value, bool) else float(value)
        except (TypeError, ValueError):
            result = math.nan
        if not minimum <= result <= maximum:
            raise ValueError(f"a number from {minimum:g} to {maximum:g}")
        return result

    return parse


def switch(value: Any) -> bool:
    """Parse True or False."""
    if value not in (True, False):
        raise ValueError("True or False")
    return bool(value)


def one_of(*choices: str) -> Parser:
    """Return a parser that accepts only the `choices`."""

    def parse(value: Any) -> str:
        if value not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return str(value)

    return parse


def text(value: Any) -> str:
    """Parse a string that is not empty."""
    if not isinstance(value, str) or not value:
        raise ValueError("a name")
    return value


def path(value: Any) -> Path:
    """Parse a path, and expand a leading `~`."""
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ValueError("a path")
    return Path(value).expanduser()


def items(value: Any) -> list[Any]:
    """Return the items of an iterable or of comma-separated text. Any other value is one item."""
    if isinstance(value, str):
        return [item.strip() for item in value.split(",")]
    return list(value) if isinstance(value, Iterable) else [value]


def names(value: Any) -> tuple[str, ...]:
    """Parse one or more names, given as a list or as comma-separated text."""
    found = items(value)
    if not found or not all(isinstance(name, str) and name for name in found):
        raise ValueError("one or more names, as text, such as a,b")
    return tuple(str(name) for name in found)


def day(value: Any) -> dt.date:
    """Parse a date. A timestamp is accepted only if its time is midnight."""
    with suppress(ValueError):
        if (moment := dt.datetime.fromisoformat(str(value))).time() == dt.time():
            return moment.date()
    raise ValueError("a whole day such as 2024-03-01")


def _quantity(value: Any, units: Mapping[str, int], expected: str) -> float:
    """Parse a positive number with a unit, such as "1.5h", and return it in the base unit."""
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *([a-z]*)", str(value).strip().lower())
    if not match or match[2] not in units or float(match[1]) == 0:
        raise ValueError(expected)
    return float(match[1]) * units[match[2]]


def byte_count(value: Any) -> int:
    """Parse a size such as "2GB" (decimal) or "2GiB" (binary). A bare number is in bytes."""
    units = {"": 1, "b": 1}
    for power, letter in enumerate("kmgt", start=1):
        units |= {letter: 1000**power, f"{letter}b": 1000**power, f"{letter}ib": 1024**power}
    return round(_quantity(value, units, "a size such as 512MB or 2GB"))


def time_span(value: Any) -> dt.timedelta:
    """Parse a time span such as "30m", rounded to seconds. A bare number is in days."""
    if isinstance(value, dt.timedelta):
        value = f"{value.total_seconds():f}s"
    units = {"s": 1, "m": 60, "min": 60, "h": 3_600, "d": 86_400, "": 86_400}
    seconds = _quantity(value, units, "a span such as 30m, 12h or 5d")
    if not 1 <= seconds <= 36_500 * 86_400:
        raise ValueError("between 1s and 36500d")
    return dt.timedelta(seconds=round(seconds))
