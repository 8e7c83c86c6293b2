"""One definition per setting, from which flags, TOML keys, keywords and manifests all follow."""

import datetime as dt
import difflib
import math
import operator
import os
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, Self

from barstore.errors import SettingsError

StrPath = str | os.PathLike[str]

Parser = Callable[[Any], Any]
"""Takes a value as a flag, TOML or Python gives it. A ValueError says what it must be."""

Role = Literal["feature", "window", "range", "label", "split", "resource"]


def option(
    default: Any, parse: Parser, metavar: str = "", help: str = "", *, role: Role | None = None
) -> Any:
    metadata = {"parse": parse, "metavar": metavar, "help": help, "role": role}
    return field(default=default, metadata=metadata)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parsed(name: str, value: Any, parse: Parser) -> Any:
    try:
        return parse(value)
    except ValueError as error:
        raise SettingsError(f"{name} must be {error}, not {value!r}") from None


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A group of options that parses and checks itself."""

    def __post_init__(self) -> None:
        for entry in fields(self):
            value = getattr(self, entry.name)
            value = entry.default if value is None else value
            if value is not None:
                value = parsed(self.spelled(entry.name), value, entry.metadata["parse"])
            object.__setattr__(self, entry.name, value)

    @staticmethod
    def spelled(name: str) -> str:
        """An option as errors call it."""
        return flag(name)

    @classmethod
    def pick(cls, values: Mapping[str, Any]) -> Self:
        """This group's share of `values`."""
        return cls(**{entry.name: values.get(entry.name) for entry in fields(cls)})

    def to_json(self) -> dict[str, Any]:
        return {entry.name: _plain(getattr(self, entry.name)) for entry in fields(self)}


@dataclass(frozen=True, kw_only=True)
class Keywords(Settings):
    """Options that are given in Python alone."""

    @staticmethod
    def spelled(name: str) -> str:
        return name


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dt.timedelta):
        return f"{value.total_seconds():.0f}s"
    return str(value) if isinstance(value, dt.date | dt.time | Path) else value


def gather(
    groups: Iterable[type[Settings]], given: Mapping[str, Any], config: StrPath | None
) -> dict[str, Any]:
    """The values of a TOML file, overruled by those `given`. Unknown names are refused."""
    known = [entry.name for group in groups for entry in fields(group)]
    values: dict[str, Any] = {}
    for origin, where in ((_read_toml(config), f" in {config}"), (given, "")):
        for name, value in origin.items():
            if name not in known:
                close = difflib.get_close_matches(name, known, 1)
                advice = f"did you mean {close[0]!r}?" if close else f"use {', '.join(known)}"
                raise SettingsError(f"unknown setting {name!r}{where}; {advice}")
            if value is not None:
                values[name] = value
    return values


def _read_toml(config: StrPath | None) -> dict[str, Any]:
    if config is None:
        return {}
    try:
        table = tomllib.loads(Path(config).read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise SettingsError(
            f"cannot read --config {config}: {error}; it takes TOML such as `lookback = 64`"
        ) from None
    return {key.replace("-", "_"): value for key, value in table.items()}


def integer(least: int, most: int = 2**31 - 1) -> Parser:
    def parse(value: Any) -> int:
        try:
            number = int(value) if isinstance(value, str) else operator.index(value)
        except (TypeError, ValueError):
            number = None
        if number is None or isinstance(value, bool) or number < least:
            raise ValueError(f"a whole number of at least {least}")
        if number > most:
            raise ValueError(f"at most {most:,}")
        return number

    return parse


def number(least: float, most: float) -> Parser:
    def parse(value: Any) -> float:
        try:
            found = math.nan if isinstance(value, bool) else float(value)
        except (TypeError, ValueError):
            found = math.nan
        if not least <= found <= most:
            raise ValueError(f"a number from {least:g} to {most:g}")
        return found

    return parse


def switch(value: Any) -> bool:
    if value not in (True, False):
        raise ValueError("True or False")
    return bool(value)


def one_of(*choices: str) -> Parser:
    def parse(value: Any) -> str:
        if value not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return str(value)

    return parse


def text(value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise ValueError("a name")
    return value


def path(value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ValueError("a path")
    return Path(value).expanduser()


def items(value: Any) -> list[Any]:
    """The items of a list, or of text with commas between them."""
    if isinstance(value, str):
        return [item.strip() for item in value.split(",")]
    return list(value) if isinstance(value, Iterable) else [value]


def names(value: Any) -> tuple[str, ...]:
    found = items(value)
    if not found or not all(isinstance(name, str) and name for name in found):
        raise ValueError("one or more names, as text, such as a,b")
    return tuple(str(name) for name in found)


def day(value: Any) -> dt.date:
    try:
        moment = dt.datetime.fromisoformat(str(value))
    except ValueError:
        moment = None
    if moment is None or moment.time() != dt.time():
        raise ValueError("a whole day such as 2024-03-01")
    return moment.date()


def check_days(start: dt.date | None, end: dt.date | None) -> None:
    if start and end and start > end:
        raise SettingsError(f"--start {start} is after --end {end}; swap them")


def _measure(value: Any, units: Mapping[str, int], example: str) -> float:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *([a-z]*)", str(value).strip().lower())
    if not match or match[2] not in units or float(match[1]) == 0:
        raise ValueError(example)
    return float(match[1]) * units[match[2]]


def byte_count(value: Any) -> int:
    units = {"": 1, "b": 1}
    for power, letter in enumerate("kmgt", start=1):
        units |= {letter: 1000**power, f"{letter}b": 1000**power, f"{letter}ib": 1024**power}
    return round(_measure(value, units, "a size such as 512MB or 2GB"))


def time_span(value: Any) -> dt.timedelta:
    if isinstance(value, dt.timedelta):
        value = f"{value.total_seconds():f}s"
    units = {"s": 1, "m": 60, "min": 60, "h": 3_600, "d": 86_400, "": 86_400}
    seconds = _measure(value, units, "a span such as 30m, 12h or 5d")
    if not 1 <= seconds <= 36_500 * 86_400:
        raise ValueError("between 1s and 36500d")
    return dt.timedelta(seconds=round(seconds))
