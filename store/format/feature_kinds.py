"""Guess from a feature's name whether it is a price or a size, such as a volume."""

import re

_VOLUMES = {"volume", "amount", "size", "qty", "quantity"}
_COUNTS = {"count", "trades", "transactions", "tickvol"}
_RATIOS = {"ratio", "rate", "pct", "percent", "log", "imbalance", "change", "return"}
_PRICES = {"open", "high", "low", "close", "price", "vwap", "twap", "bid", "ask", "mid", "settle"}
_QUALIFIERS = {"pre", "prev", "last", "avg", "best", "limit", "up", "down", "settlement", "px"}


def words(name: str) -> list[str]:
    """Split a name in snake_case or CamelCase into lower-case words."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def is_size(name: str) -> bool:
    """Return whether the name is that of a volume, an amount, a count or an open interest."""
    parts = set(words(name))
    return bool(parts & (_VOLUMES | _COUNTS) or is_open_interest(name)) and not parts & _RATIOS


def is_open_interest(name: str) -> bool:
    """Return whether the name means open interest, in English or Chinese."""
    return {"open", "interest"} <= set(words(name)) or name == "持仓量"


def is_price(name: str) -> bool:
    """Return whether the name is that of a price.

    Every word must be a price or qualify one, so `close_ret` and `is_open` are not prices.
    """
    parts = set(words(name))
    is_known_name = name.lower() in ("preclose", "prevclose") or name.endswith("价")
    return is_known_name or bool(parts & _PRICES and parts <= _PRICES | _QUALIFIERS)
