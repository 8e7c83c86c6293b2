"""From what a user gave to a build setting's value. A ValueError says what was expected."""

import datetime as dt
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from barstore.options import Parser, day, integer, items, names, one_of, path, time_span


def day_or_none(value: Any) -> dt.date | str:
    return "none" if value == "none" else day(value)


def names_or_none(value: Any) -> tuple[str, ...]:
    return () if items(value) in ([], ["none"]) else names(value)


def instruments(value: Any) -> tuple[str, ...]:
    if not (isinstance(value, str) and value.startswith("@")):
        return names(value)
    try:
        lines = Path(value[1:]).expanduser().read_text("utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise ValueError(f"names, or @ and a readable UTF-8 file of them ({error})") from None
    return names([name for line in lines for name in items(line) if name])


def scheduler(value: Any) -> Any:
    is_address = isinstance(value, str) and re.fullmatch(r"local:[1-9]\d{0,2}|(?!local:).+", value)
    if not (is_address or hasattr(value, "scheduler_info")):
        raise ValueError("an address such as tcp://host:8786, local:4, or a Dask client")
    return value


def file(value: Any) -> Path:
    return path(value).absolute()  # a later command reads it again, from anywhere


def horizons(value: Any) -> int | tuple[int, ...]:
    found = tuple(dict.fromkeys(map(integer(1), items(value) or [None])))
    if len(found) > 16:
        raise ValueError("at most 16 numbers")
    return found if len(found) > 1 else found[0]


def times_of_day(value: Any) -> tuple[dt.time, ...]:
    try:
        # Not every ISO time: "930" would be refused and "1030.5" misread.
        matches = [re.fullmatch(r"(\d\d?):(\d\d)(?::(\d\d))?", str(at)) for at in items(value)]
        times = {dt.time(int(at[1]), int(at[2]), int(at[3] or 0)) for at in matches if at}
    except ValueError:
        times = set()
    if not times or not all(matches):
        raise ValueError("times of day such as 10:30,14:50")
    return tuple(sorted(times))


def time_of_day(value: Any) -> dt.time:
    try:
        [time] = times_of_day("00:00" if value == "24:00" else value)
    except ValueError:
        raise ValueError("a time of day such as 21:00") from None
    return time


def sessions(value: Any) -> tuple[str, ...]:
    try:
        pairs = [[time_of_day(end.strip()) for end in str(own).split("-")] for own in items(value)]
        return names(sorted(f"{first:%H:%M}-{last:%H:%M}" for first, last in pairs))
    except ValueError:
        raise ValueError("spans of the day such as 09:30-11:30,13:00-15:00") from None


def bar_span(value: Any) -> dt.timedelta:
    if str(value).isdigit() or (span := time_span(value)) >= dt.timedelta(days=1):
        raise ValueError("a span below a day, such as 5m or 1h")
    return span


def by_feature(parse: Parser) -> Parser:
    """A value for all features, values for some as name=value, or both."""

    def parse_all(value: Any) -> tuple[str, ...]:
        pairs = (
            value.items()
            if isinstance(value, Mapping)
            else [str(own).rpartition("=")[::2] for own in items(value)]
        )
        found = {str(name).strip(): parse(str(own).strip()) for name, own in pairs}
        return tuple(f"{name}={own}" if name else str(own) for name, own in found.items())

    return parse_all


def normaliser(value: str) -> str:
    return str(one_of("zscore", "robust", "minmax", "none")(value.lower().replace("-", "")))
