"""Find the dates and ranges of dates in the names of files and folders.

Some spellings can only be a date. Others, such as 240329 and Mar2024, may be a code or a contract's
expiry, and count only if they fit the file's first bar. Patterns are compiled when they are first
used, because most builds need none.
"""

import datetime as dt
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache

from barstore.pipeline.sources.parsing.time_text import MONTHS, order_of, parse_date

START, END = r"(?:^|(?<=[-_#./ ]))", r"(?=$|[-_#./ ])"
"""The two ends of a word in a path."""
_YEAR, _MONTH, _DAY = r"(?:19|20)\d\d", r"(?:0[1-9]|1[0-2])", r"(?:0[1-9]|[12]\d|3[01])"
_ANY_MONTH, _ANY_DAY = r"(?:1[0-2]|0?[1-9])", r"(?:[12]\d|3[01]|0?[1-9])"
_MONTH_NAME = "(?i:sept|" + "|".join(f"{name[:3]}(?:{name[3:]})?" for name in MONTHS) + ")"
_BEFORE, _AFTER = r"(?:(?<![^\W_])|(?<=to)|(?<=[至到]))", r"(?=$|[\W_]|to|[至到])"
_NO_UNIT = r"(?!\d|[-_ ]?(?:(?i:min|hour)|[mMhHdD](?![a-zA-Z])|分))"  # or it is a bar length
_COMPACT = _YEAR + _MONTH + _DAY
_YEAR_FIRST = (
    rf"{_COMPACT}|{_YEAR}[-_./]{_MONTH}[-_./]{_DAY}"
    rf"|{_YEAR}[-_./年]{_ANY_MONTH}[-_./月]{_ANY_DAY}日?{_NO_UNIT}"
)
_YEAR_LAST = rf"\d\d[-.]\d\d[-.]{_YEAR}|{_BEFORE}{_ANY_DAY}[-_.]{_ANY_DAY}[-_.]{_YEAR}"
_QUARTER_OR_WEEK = r"(?i:q[1-4]|[1-4]q|w\d\d|week[-_ ]?\d\d?)"
_SURE_SPELLINGS = (
    _COMPACT * 2,
    rf"{_COMPACT}(?:[T_]?\d{{4}}(?:\d\d)?Z?|T?[0-2]\d)",
    rf"(?:{_YEAR_FIRST})(?:[T_ -]\d\d(?:[-_.:]\d\d){{1,2}}Z?|T\d{{4,6}}Z?)?",
    _YEAR_LAST,
    rf"{_YEAR}(?:[-_./]{_MONTH}|-?Q[1-4]|年(?:{_ANY_MONTH}月)?)",
    rf"{_YEAR}(?:[-_ /]?{_QUARTER_OR_WEEK}|H[12]|M{_MONTH}){_AFTER}",
    rf"{_BEFORE}(?:{_QUARTER_OR_WEEK}[-_ ]?{_YEAR}|1\d{{9}}(?:\d{{3}})?){_AFTER}",  # or an epoch
)
_SURE = rf"(?<!\d)(?:{'|'.join(_SURE_SPELLINGS)})(?!\d)"
_EXCHANGE = r"\.(?:T|TWO?|HK|KL|SR|S[HSZ])$"  # as in 2020.HK
_YEAR_OR_MONTH = rf"{START}({_YEAR}){_MONTH}?(?!{_EXCHANGE}){END}"  # 200012 may also be a code
_CONTRACT = r"(?i)\d[-_ ]?(?:[CP]E?|call|put|fut)(?![a-z])"
_MARK = "\0"  # stands for a date until the words around it have been removed too
_TO = r"[-_ ]*(?:(?i:to|thru|through|until|till)|[~至到])?[-_ ]*"
_SHORT_END = rf"[-_ ](?:to[-_ ]\d\d?(?:[-_.]\d\d)?|(?=[A-Z][a-z]){_MONTH_NAME}){END}"  # as in to_31
_RANGE = rf"(?:(?<![a-zA-Z])(?i:from|since)[-_ ]?)?{_MARK}(?:{_TO}{_MARK})*(?:{_SHORT_END})?"

_FIELDS = {
    "Y": f"(?P<year>{_YEAR})",
    "y": r"(?P<year>[0-3]\d)",
    "m": f"(?P<month>{_MONTH})",
    "n": f"(?P<month>{_ANY_MONTH})",
    "b": f"(?P<month>{_MONTH_NAME})",
    "d": f"(?P<day>{_DAY})",
    "e": f"(?P<day>{_ANY_DAY})(?:st|nd|rd|th)?",
    "-": "[-_./ ]",
    "+": ",?[-_./ ]?",
}
_WITH_YEAR = ("mdY", "dmY", "e+b+Y", "b+e+Y", "Y+b+e", "Y-n", "n-Y", "b+Y", "Y+b", "mY")
_WITH_NAME = ("e+b+y", "b-e-y", "b+y", "e+b", "b+e", "b")
_IN_PAIRS = ("y-m-d", "n-e-y", "e-n-y", "m-d")
_LIKE_CODES = ("ymd", "mdy", "dmy", "md")
"""These four hold the spellings that must fit the first bar, in the letters of `_FIELDS`."""
_SLACK = dt.timedelta(4)  # a file that is named after a holiday or a weekend starts this much later

FirstDate = Callable[[], dt.date]
"""Gives the date of a file's first bar. It is called only if needed, because it reads the file."""


class DateRemover:
    """Removes dates from the paths of one build. `stems` are the names of all its files."""

    def __init__(self, stems: Iterable[str]) -> None:
        stems = set(stems)
        numbers = (stem for stem in stems if stem.isdigit() and len(stem) in (4, 6))
        self._has_numeric_codes = not all(re.match(_YEAR_OR_MONTH, stem) for stem in numbers)

        not_a_clock = rf"{_COMPACT}_(?![0-2]\d([0-5]\d){{1,2}}$)\d{{4,6}}"  # as in 20240314_600000
        self._has_codes_after_dates = any(re.fullmatch(not_a_clock, stem) for stem in stems)

        def fits_all(form: str) -> bool:
            digits = re.compile(rf"(?<!\d)\d{{{2 * len(form)}}}(?!\d)")
            return all(_pattern(form).search(stem) for stem in stems if digits.search(stem))

        self._fits_all = cache(fits_all)  # if some such digits are no date, all are codes

    def without_dates(self, path: str, first_date: FirstDate) -> tuple[str, str]:
        """Return a path without its dates, and the same with those that may be an expiry left in.

        Both have "/" between their parts, and as many parts as `path`.
        """
        stem, marked = path.rpartition("/")[2], path
        if self._has_codes_after_dates:
            marked = re.sub(rf"({_COMPACT})_(?=\d+$)", r"\1-", path)
        # Ranges come first, because 01-2024-02-2024 also holds 2024-02.
        if len(re.findall(_YEAR, stem)) > 1 and not re.search(rf"(?:{_YEAR_FIRST})(?!\d)", stem):
            for form in (*_WITH_YEAR, "Ym", "Y"):
                marked = _mark_fitting(marked, form, first_date, only_ranges=True)
        marked = sure = re.sub(_SURE, _mark, marked)
        if _MARK not in marked.rpartition("/")[2] and not re.search(_CONTRACT, stem):
            for form in self._possible_forms(marked):
                if _pattern(form).search(marked):
                    is_full = "Y" in form and "day" in _pattern(form).groupindex
                    # Where a folder names the day, a shorter date is more likely an expiry.
                    if is_full or abs((date_in(path) or dt.date.max) - first_date()) > _SLACK:
                        marked = _mark_fitting(marked, form, first_date)

        def mark_if_date(found: re.Match[str]) -> str:
            is_code = self._has_numeric_codes and found[0] == stem
            return found[0] if is_code or abs(int(found[1]) - first_date().year) > 1 else _MARK

        def remove(marked: str) -> str:
            marked = re.sub(_YEAR_OR_MONTH, mark_if_date, marked)
            if (day := re.search(rf"(?<={_MARK}/)\d\d?$", marked)) and not date_in(path):
                marked = marked[: day.start()] if int(day[0]) == first_date().day else marked
            return re.sub(_RANGE, "", marked)

        short = remove(marked)
        return short, short if marked == sure else remove(sure)

    def _possible_forms(self, path: str) -> list[str]:
        """Rule out most spellings quickly, because a build may have very many files."""
        forms = list(_WITH_YEAR if re.search(_YEAR, path) else ())
        forms += _WITH_NAME if re.search(_MONTH_NAME, path) else ()
        forms += _IN_PAIRS if re.search(r"\d[-_./ ]\d\d", path) else ()
        return [*forms, *filter(self._fits_all, _LIKE_CODES if re.search(r"\d{4}", path) else ())]


def shape_of(name: str) -> str:
    """Return a name with its digits and months masked, so that ES_Mar24 equals ES_Jun25."""
    return re.sub(rf"\d+|{_MONTH_NAME}", "0", name)


def date_in(path: str) -> dt.date | None:
    """Return the day that the last part of a path with a date names, if it names one clearly."""
    pattern = rf"(?<!\d)(?:{_YEAR_FIRST}|{_YEAR_LAST}|{_DAY}{_DAY}{_YEAR})(?!\d)"
    if not (found := [*re.finditer(pattern, path)]):
        return None
    part_start = path.rfind("/", 0, found[-1].start())
    text, *others = {match[0] for match in found if match.start() > part_start}
    if not re.match(_COMPACT, text):
        text = re.sub(r"^(\d\d)(\d\d)(\d{4})$", r"\1-\2-\3", text.replace("_", "-"))
    with suppress(ValueError):
        if not others and (order := order_of(text)):
            return dt.date(1970, 1, 1) + dt.timedelta(parse_date(text, order))
    return None


@cache
def _pattern(form: str) -> re.Pattern[str]:
    no_exchange = r"(?!\.[A-Z]{2})" * (form in _LIKE_CODES)  # as in 300124.SZ
    before = r"(?<!\d)" if form in ("mdY", "dmY") else _BEFORE
    return re.compile(
        before + "".join(map(_FIELDS.__getitem__, form)) + _NO_UNIT + no_exchange + _AFTER
    )


def _mark(found: re.Match[str]) -> str:
    return _MARK + f"/{_MARK}" * found[0].count("/")


def _mark_fitting(path: str, form: str, first: FirstDate, *, only_ranges: bool = False) -> str:
    """Mark the dates of one spelling that fit the first bar, or that form a range which does."""
    found, chosen = [*_pattern(form).finditer(path)], set[int]()
    for n, match in enumerate(found):
        if n and re.fullmatch(_TO, path[found[n - 1].end() : match.start()]):
            start, end = (_period(ends, first().year) for ends in found[n - 1 : n + 1])
            slack = dt.timedelta(366) if "Y" in form else _SLACK
            may_be_code = form == "Y" and found[n - 1].start() == path.rfind("/") + 1  # 2002_2024
            last = start[1] if may_be_code else end[1]
            chosen |= {n - 1, n} if start[0] - slack <= first() <= last + slack else set()
        elif not only_ranges and not _may_be_ticker(match, form):
            days = 730 if form in ("mdY", "dmY") else 1 if form in _LIKE_CODES else _SLACK.days
            (begins, ends), slack = _period(match, first().year), dt.timedelta(days)
            chosen |= {n} if begins - slack <= first() <= ends + slack else set()
    for match in (found[n] for n in sorted(chosen, reverse=True)):
        path = path[: match.start()] + _mark(match) + path[match.end() :]
    return path


def _may_be_ticker(match: re.Match[str], form: str) -> bool:
    """Return whether the name of a month may be a ticker, as in NYSE_MAR, MAR_2024 or mar.csv."""
    if "b" not in form or {"Y", "e"} <= set(form):
        return False
    (start, end), name = match.span("month"), match["month"]
    starts_part = start == match.string.rfind("/", 0, start) + 1
    is_word = len(name) == 3 and not match.string[end : end + 1].isdigit() and not name.istitle()
    return is_word and (starts_part or (form == "b" and name.isupper()))


def _period(match: re.Match[str], default_year: int) -> tuple[dt.date, dt.date]:
    """Return about the first and the last day of the day, month or year that `match` names."""
    fields = match.groupdict()
    year, month = int(fields.get("year", default_year)), fields.get("month", "1").lower()
    number = int(month) if month.isdigit() else [name[:3] for name in MONTHS].index(month[:3]) + 1
    start = dt.date(year + 2000 * (year < 100), number, 1)
    start += dt.timedelta(int(fields.get("day", 1)) - 1)
    return start, start + dt.timedelta(0 if "day" in fields else 30 if "month" in fields else 365)
