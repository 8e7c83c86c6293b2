"""One date, or one time of day, as people write it. Each function raises ValueError."""

import datetime as dt
import re
import unicodedata
from functools import lru_cache

from barstore.store.base.units import SECOND
from barstore.store.time.clock import day_number

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = rf"(?:{'|'.join(_MONTHS)})[a-z]*"
_DATE = (
    rf"(?:\d{{1,4}}[-/.年]\d\d?[-/.月]\d{{1,4}}日?|\d\d?[- /]?{_MONTH}[- /]?\d{{2,4}}"
    rf"|{_MONTH}\.? \d\d?,? \d{{4}}|\d{{4}}[- /]{_MONTH}[- /]\d\d?|(?:19|20)\d\d[01]\d[0-3]\d)"
)
DATE = re.compile(_DATE, re.IGNORECASE)
LOOKS_LIKE_TIME = re.compile(
    rf"(?:{_DATE}|\d\d?:\d\d|\d{{9,19}})(?:[-+ T:._\d]|[AP]M|Z|UTC|GMT)*", re.IGNORECASE
)
_CLOCK = re.compile(
    r"(?:(\d\d?):(\d\d)(?::(\d\d)(?:[.,](\d{1,9}))?)?|(\d\d)(\d\d)(?:(\d\d)\.?(\d{3,9})?)?)"
    r" ?([AP]M)? ?(Z|UTC|GMT|(?:UTC|GMT)?([+-])(\d\d):?(\d\d)?)?",
    re.IGNORECASE,
)
BETWEEN = " T-_,"
NO_OFFSET = 1 << 62


def order_of(date: str) -> str | None:
    """ymd, dmy or mdy; or None if this date could be read in two ways."""
    first, second, third = _fields(date)
    if len(first) == 4 and first.isdigit():
        return "ymd"
    if not first.isdigit():
        return "mdy"
    if not second.isdigit():
        return "dmy"
    if len(third) < 4 or max(int(first), int(second)) <= 12:
        return None
    return "dmy" if int(first) > 12 else "mdy"


def _fields(date: str) -> list[str]:
    date = unicodedata.normalize("NFKC", date).strip(BETWEEN)
    if not DATE.fullmatch(date):
        raise ValueError(date)
    return [date[:4], date[4:6], date[6:]] if date.isdigit() else re.findall(r"\d+|[a-zA-Z]+", date)


@lru_cache(maxsize=1 << 14)
def day_of(date: str, order: str) -> int:
    """`order` is for dates that do not show their own."""
    fields = _fields(date)
    if len(fields[0]) == 4 or not "".join(fields).isdigit():
        order = order_of(date) or order
    year, month, day = (fields[order.index(letter)] for letter in "ymd")
    if len(year) not in (2, 4):
        raise ValueError(date)
    century = 0 if len(year) == 4 else 1900 if int(year) >= 69 else 2000
    number = int(month) if month.isdigit() else _MONTHS.index(month[:3].lower()) + 1
    return day_number(dt.date(century + int(year), number, int(day)))


@lru_cache(maxsize=1 << 14)
def clock_of(clock: str, digits: int = 0) -> tuple[int, int]:
    """Microseconds since midnight, and the offset from UTC. Bare digits are padded to `digits`."""
    clock = clock.strip(BETWEEN)
    if not clock:
        return 0, NO_OFFSET
    if not (found := _CLOCK.fullmatch(clock.zfill(digits) if clock.isdigit() else clock)):
        raise ValueError(clock)
    *parts, half, zone, sign, zone_hours, zone_minutes = found.groups("")
    *whole, fraction = parts[:4] if parts[0] else parts[4:]
    hour, minute, second = (int(own or 0) for own in whole)
    if max(minute, second) > 59 or (hour, minute, second) > (24, 0, 0) or (half and hour > 12):
        raise ValueError(clock)
    if half:
        hour = hour % 12 + 12 * (half.upper() == "PM")
    time = (hour * 3_600 + minute * 60 + second) * SECOND + int(fraction.ljust(6, "0")[:6])
    offset = (int(zone_hours or 0) * 60 + int(zone_minutes or 0)) * 60 * SECOND
    return time, (-offset if sign == "-" else offset) if zone else NO_OFFSET


def halves(text: str) -> tuple[str, str]:
    """The date, and whatever follows it."""
    if (colon := text.find(":")) >= 0:
        return text[: max(colon - 2, 0)], text[max(colon - 2, 0) :]
    if not (date := DATE.match(text)):
        raise ValueError(text)
    return text[: date.end()], text[date.end() :]
