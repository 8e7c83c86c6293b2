"""What a feature's name says of it."""

import re

_SIZES = {
    "volume",
    "amount",
    "count",
    "trades",
    "transactions",
    "size",
    "qty",
    "quantity",
    "tickvol",
}
_RATIOS = {"ratio", "rate", "pct", "percent", "log", "imbalance", "change", "return"}
_PRICES = {"open", "high", "low", "close", "price", "vwap", "twap", "bid", "ask", "mid", "settle"}
_OF_PRICES = {"pre", "prev", "last", "avg", "best", "limit", "up", "down", "settlement", "px"}


def words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def is_size(name: str) -> bool:
    own = set(words(name))
    return bool(own & _SIZES or is_open_interest(name)) and not own & _RATIOS


def is_open_interest(name: str) -> bool:
    return {"open", "interest"} <= set(words(name)) or name == "持仓量"


def is_price(name: str) -> bool:
    """Every word of it must say so: close_ret and is_open are no prices."""
    own = set(words(name))
    spelled = name.lower() in ("preclose", "prevclose") or name.endswith("价")
    return spelled or bool(own & _PRICES and own <= _PRICES | _OF_PRICES)
