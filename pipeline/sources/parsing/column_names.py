"""The names that vendors give their columns. Every name here is in the form of `folded`."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache


@lru_cache(maxsize=4096)
def folded(name: str) -> str:
    """Return a name in lower case, without spaces, underscores or MetaTrader's angle brackets."""
    return re.sub(r"[\s_<>]", "", name.lower())


def _names(text: str) -> tuple[str, ...]:
    return tuple(map(folded, text.split()))


PLAIN_TIME_NAMES = _names("date datetime time timestamp")
"""The usual names of a time column, which are preferred to the other `TIME_NAMES`."""
BAR_STARTS = _names("open_time start_time window_start bob")
"""Names which say that a timestamp is the start of its bar."""
TIME_NAMES = (
    *PLAIN_TIME_NAMES,
    *BAR_STARTS,
    *_names("""trade_time trade_date trading_date trading_day
    bar_time day minute dt ts t ts_event eob unix
    time_stamp local_time gmt_time utc_time time_key
    日期 时间 日期时间 时间戳 交易时间 交易日期 交易日"""),
)
INSTRUMENT_NAMES = (
    *_names("instrument symbol code ticker"),
    *_names("""ts_code order_book_id stock_code sec_code wind_code local_symbol vt_symbol sym pair
    instrument_id 股票代码 证券代码 合约代码 基金代码 代码"""),
)
SPELLINGS = {
    "open": _names("open open_price 开盘 开盘价"),
    "high": _names("high high_price highest_price 最高 最高价"),
    "low": _names("low low_price lowest_price 最低 最低价"),
    "close": _names("close close_price 收盘 收盘价"),
    "volume": _names("volume vol 成交量"),
    "amount": _names("amount amt money turnover total_turnover 成交额 成交金额"),
}
"""The names of each standard column."""
SHORT_SPELLINGS = (
    {"open": "o", "high": "h", "low": "l", "close": "c"},
    {"close": "c", "volume": "v"},
    {"open": "open", "high": "max", "low": "min"},
)
"""Ambiguous names of standard columns. They count only if a table has every name of one set."""
CLOCK_NAMES = _names("minute update_time")
"""Names of a column that can only be a time of day, next to a date column."""
TRADING_DAY_NAMES = _names("trading_day trading_date 交易日")
FIRST_DAY_NAMES = _names("start start_date from in_date entry_date begin 纳入日期 开始日期")
LAST_DAY_NAMES = _names("end end_date to until 结束日期")
FACTOR_NAMES = _names("factor adj_factor adjust_factor adjustment_factor 复权因子")
KNOWN = frozenset(TIME_NAMES + INSTRUMENT_NAMES + FIRST_DAY_NAMES + LAST_DAY_NAMES).union(
    *SPELLINGS.values()
)
"""The names by which a line of a text file is recognised as its header."""

_METADATA_NAMES = _names(
    "close_time end_time ts_init ignore adjustflag rtype publisher_id datetime_nano"
)
_NOT_VALUES = frozenset(TIME_NAMES + INSTRUMENT_NAMES + _METADATA_NAMES)
_STANDARD = {name: standard for standard, names in SPELLINGS.items() for name in names}
_AFFIXED = re.compile(rf"(?i)(.*[\W_]|)({'|'.join(_STANDARD)})([\W_].*|)")
_QUALIFIER = re.compile(r"[A-Z]?[a-z_ ]+|(?i:bid|ask|mid|adj|px|price|bar|stock|last|[hq]fq|s_dq)")
_TRANSFORM = re.compile(
    r"(?i)(?<![a-z])(ret(urn)?s?|ratio|rel|norm\w*|scaled|z|zscore|rank|pct|log|chg|change|diff|lag"
    r"|pre|prev|next|[se]?ma\d\d?|mean|std)(?![a-z])"
)
"""Words which say that a column such as `close_ret` is computed from a price, and is not one."""
_TIME_WORD = re.compile(
    r"(?i)time|date|stamp|epoch|unix|(?<![a-z])(ts|dt|at|start|begin|end|hhmm|hhmmss)$|时间|日期"
)
_INDEX = re.compile(r"__index_level_\d+__|Unnamed: \d+|index|")


@lru_cache(maxsize=4096)
def folded_without_unit(name: str) -> str:
    """Return the folded name without a unit or a number: "5. Volume (lots)" becomes "volume"."""
    return re.sub(r"^\d\.(?=[a-z])|[(\uff08\[].*[)\uff09\]]$", "", folded(name))


def is_index(name: str) -> bool:
    """Return whether `name` is one that pandas gives to an unnamed index when it saves it."""
    return bool(_INDEX.fullmatch(name))


def is_value(name: str) -> bool:
    """Return whether a column may be a feature: it is not a key, an index or vendor metadata."""
    return folded(name) not in _NOT_VALUES and not is_index(name)


def suggests_time(name: str) -> bool:
    """Return whether a name is like that of a time column, as `bar_timestamp` is."""
    return bool(_TIME_WORD.search(name)) or is_index(name)


def affixes(names: Iterable[str]) -> list[tuple[str, str]]:
    """Return the prefix and the suffix of each set of prices, such as `("AAPL.", "")`.

    A set has a close and three more standard columns, or one more if an instrument is its affix.
    """
    found = defaultdict(set)
    for match in filter(None, map(_AFFIXED.fullmatch, names)):
        found[match[1], match[3]].add(_STANDARD.get(match[2].lower()))
    return [
        affix
        for affix, standards in found.items()
        if "close" in standards
        and len(standards) >= (2 if instrument_in(*affix) else 4)
        and not _TRANSFORM.search(" ".join(affix))
    ]


def instrument_in(prefix: str, suffix: str) -> str | None:
    """Return the instrument that an affix names, or None if it is a word such as `adj` or `bid`."""
    name = (prefix + suffix).strip("._-:/|,'\"()[] ")
    return name if name and not _QUALIFIER.fullmatch(name) else None
