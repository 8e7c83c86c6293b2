"""Merging neighbouring bars into longer ones."""

import numpy as np

from barstore.store.base.units import Floats, Ints
from barstore.store.format.feature_kinds import is_open_interest, is_size, words


def merge_rule(name: str, values: tuple[str, ...]) -> str:
    """first, highest, lowest, sum, by volume (a weighted mean) or last."""
    own = words(name)
    if is_open_interest(name) or (is_size(name) and {"bid", "ask"} & set(own)):
        return "last"  # a level, and not a flow
    if is_size(name) or {"ccy", "amt"} & set(own) or name in ("换手率", "成交笔数"):
        return "sum"
    if own == ["vwap"] and "volume" in values:
        return "by volume"
    rules = {"open": "first", "high": "highest", "low": "lowest"}
    return next((rules[word] for word in own if word in rules), "last")


def merged(
    names: tuple[str, ...], columns: list[Floats], starts: Ints, *, skip_missing: bool
) -> list[Floats]:
    """One row for each stretch from a start to the next."""
    result = []
    for name, values in zip(names, columns, strict=True):
        rule, missing = merge_rule(name, names), np.isnan(values)
        with np.errstate(all="ignore"):
            if rule in ("highest", "lowest"):
                own = (np.fmax if rule == "highest" else np.fmin).reduceat(values, starts)
            elif rule == "sum":
                own = np.add.reduceat(np.where(missing, 0, values), starts)
                own[np.logical_and.reduceat(missing, starts)] = np.nan
            else:
                own = _outermost(values, starts, first=rule == "first")
            if rule == "by volume":
                weights = np.where(missing, 0, np.nan_to_num(columns[names.index("volume")]))
                total = np.add.reduceat(weights, starts)
                mean = np.add.reduceat(np.where(missing, 0, values) * weights, starts) / total
                own = np.where(total > 0, mean, own)
        if not skip_missing:
            own[np.logical_or.reduceat(missing, starts)] = np.nan
        result.append(own)
    return result


def _outermost(values: Floats, starts: Ints, *, first: bool) -> Floats:
    """The first or the last value that is not missing."""
    places = np.where(np.isnan(values), len(values) if first else -1, np.arange(len(values)))
    return np.append(values, np.nan)[(np.minimum if first else np.maximum).reduceat(places, starts)]
