"""Parse one date or one time of day from text. Every function raises ValueError if it cannot.

`dateutil` is no substitute. It rejects 24:00 and 2024年3月4日, and it guesses the order of day and
month for each value, where barstore decides that once for a source.
"""

import datetime as dt
import re
import unicodedata
from functools import lru_cache

from barstore.store.base.units import HOUR, MINUTE, SECOND
from barstore.store.time.clock import day_number

MONTHS = (
    *("january", "february", "march", "april", "may", "june", "july", "august"),
    *("september", "october", "november", "december"),
)
_MONTHS = [name[:3] for name in MONTHS]
_MONTH = rf"(?:{'|'.join(_MONTHS)})[a-z]*"
_ZONE_HOURS = {
    **{"EST": -5, "EDT": -4, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7, "BST": 1, "CET": 1},
    **{"CEST": 2, "EET": 2, "EEST": 3, "MSK": 3, "HKT": 8, "SGT": 8, "JST": 9, "KST": 9},
    **{"AEST": 10, "AEDT": 11},
}
_LOCAL_ZONES = ("CST", "CDT", "IST", "ET", "CT", "PT")
"""Abbreviations that do not fix an offset: CST is used in Chicago and in China."""
_ZONE_WORDS = "|".join([*_ZONE_HOURS, *_LOCAL_ZONES])
_ZONE_NAME = r"[A-Z][A-Za-z_]+(?:[-/][\w+-]+)*"
_DATE = (
    rf"(?:\d{{1,4}}[-/.年]\d\d?[-/.月]\d{{1,4}}日?|\d\d?[- /]?{_MONTH}[- /]?\d{{2,4}}"
    rf"|{_MONTH}\.? \d\d?,? \d{{4}}|\d{{4}}[- /]{_MONTH}[- /]\d\d?|(?:19|20)\d\d[01]\d[0-3]\d)"
)
DATE = re.compile(_DATE, re.IGNORECASE)
"""A date such as 2024-03-01, 1.3.24, 1 Mar 2024, March 1, 2024 or 20240301."""
LOOKS_LIKE_TIME = re.compile(
    rf"(?:{_DATE}|\d\d?:\d\d?|\d{{9,19}})(?:[-+ T:._\d]|[AP]M|Z|UTC|GMT)*"
    rf"(?:(?<=\W)(?:{_ZONE_WORDS})|\[?[a-z]+/[\w/+-]+\]?)?",
    re.IGNORECASE,
)
"""A loose pattern for a date, a time of day, a timestamp or an epoch time."""
_TIME_OF_DAY = re.compile(
    r"(?:(\d\d?):(\d\d?)(?::(\d\d?)(?:[.,](\d{1,9}))?)?|(\d\d)(\d\d)(?:(\d\d)\.?(\d{3,9})?)?)"
    r" ?([AP]M)? ?(Z|UTC|GMT|(?:UTC|GMT)?([+-])(\d\d?)(?::?(\d\d))?)?"
    rf"(?: ?({_ZONE_WORDS})|(?(10)(?: ?[A-Z]+|\[{_ZONE_NAME}\])|(?!)))?",
    re.IGNORECASE,
)
_SEPARATORS = " T-_,"
"""The characters that may stand between a date and a time of day."""
NO_OFFSET = 1 << 62
"""The UTC offset that is reported for text without one."""


def order_of(date: str) -> str | None:
    """Return the order of a date's fields: "ymd", "dmy" or "mdy", or None if it is ambiguous."""
    first, second, third = _date_fields(date)
    if len(first) == 4 and first.isdigit():
        return "ymd"
    if not first.isdigit():
        return "mdy"
    if not second.isdigit():
        return "dmy"
    if len(third) < 4 or max(int(first), int(second)) <= 12:
        return None
    return "dmy" if int(first) > 12 else "mdy"


def _date_fields(date: str) -> list[str]:
    date = unicodedata.normalize("NFKC", date).strip(_SEPARATORS)
    if not DATE.fullmatch(date):
        raise ValueError(date)
    return [date[:4], date[4:6], date[6:]] if date.isdigit() else re.findall(r"\d+|[a-zA-Z]+", date)


@lru_cache(maxsize=1 << 14)
def parse_date(date: str, order: str) -> int:
    """Return a date as days since 1970.

    `order` applies unless the date starts with a four-digit year or has a month's name. A
    two-digit year is taken to lie between 1969 and 2068.
    """
    fields = _date_fields(date)
    if len(fields[0]) == 4 or not "".join(fields).isdigit():
        order = order_of(date) or order
    year, month, day = (fields[order.index(letter)] for letter in "ymd")
    if len(year) not in (2, 4):
        raise ValueError(date)
    century = 0 if len(year) == 4 else 1900 if int(year) >= 69 else 2000
    month_number = int(month) if month.isdigit() else _MONTHS.index(month[:3].lower()) + 1
    return day_number(dt.date(century + int(year), month_number, int(day)))


@lru_cache(maxsize=1 << 14)
def parse_time_of_day(text: str, digits: int = 0) -> tuple[int, int]:
    """Return the time since midnight and the UTC offset, both in microseconds.

    Empty text is midnight. Bare digits are padded with zeros to `digits`, so that 931 is 09:31.
    """
    if not (text := text.lstrip(_SEPARATORS).rstrip(" -_,")):
        return 0, NO_OFFSET
    if not (match := _TIME_OF_DAY.fullmatch(text.zfill(digits) if text.isdigit() else text)):
        raise ValueError(text)
    *fields, am_pm, zone, sign, zone_hours, zone_minutes, word = match.groups("")
    *integers, fraction = fields[:4] if fields[0] else fields[4:]
    hour, minute, second = (int(field or 0) for field in integers)
    if max(minute, second) > 59 or (hour, minute, second) > (24, 0, 0) or (am_pm and hour > 12):
        raise ValueError(text)
    if am_pm:
        hour = hour % 12 + 12 * (am_pm.upper() == "PM")
    time = (hour * 3_600 + minute * 60 + second) * SECOND + int(fraction.ljust(6, "0")[:6])
    if not zone and word.upper() in _ZONE_HOURS:
        return time, _ZONE_HOURS[word.upper()] * HOUR
    offset = (int(zone_hours or 0) * 60 + int(zone_minutes or 0)) * MINUTE
    return time, (-offset if sign == "-" else offset) if zone else NO_OFFSET


def split_timestamp(text: str) -> tuple[str, str]:
    """Split a timestamp into its date and its time of day, which may be empty."""
    if (colon := text.find(":")) >= 0:
        return text[: max(colon - 2, 0)], text[max(colon - 2, 0) :]
    if not (date := DATE.match(text)):
        raise ValueError(text)
    return text[: date.end()], text[date.end() :]


def zone_suffix(text: str) -> str:
    """Return the end of a time that names its zone, such as " US/Eastern", or else ""."""
    found = re.search(rf"(?<=[\dM]) +({_ZONE_NAME})$", text)
    is_other = not found or re.fullmatch(rf"[AP]M|(?:UTC|GMT).*|{_ZONE_WORDS}", found[1], re.I)
    return found[0] if found and not is_other and re.search(r":|\d{4} +\d{4}", text) else ""
