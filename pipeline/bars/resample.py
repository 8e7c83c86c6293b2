"""Merge consecutive bars into longer ones, for --resample."""

import numpy as np

from barstore.formatting import duration, listed
from barstore.store.base.units import Floats, Ints
from barstore.store.format.feature_kinds import is_open_interest, is_size, words


def merge_rule(name: str, values: tuple[str, ...]) -> str:
    """Return how the column `name` is merged, given the names of all value columns.

    The rule is "first", "highest", "lowest", "sum", "by volume" (a weighted mean) or "last".
    """
    name_words = words(name)
    if is_open_interest(name) or (is_size(name) and {"bid", "ask"} & set(name_words)):
        return "last"  # a quantity at one moment, so a sum would mean nothing
    if is_size(name) or {"ccy", "amt"} & set(name_words) or name in ("换手率", "成交笔数"):
        return "sum"
    if name_words == ["vwap"] and "volume" in values:
        return "by volume"
    rules = {"open": "first", "high": "highest", "low": "lowest"}
    return next((rules[word] for word in name_words if word in rules), "last")


def merge_note(seconds: int, values: tuple[str, ...]) -> str:
    """Return the summary's sentence on how these columns were merged to bars of `seconds`."""
    rules = listed(f"{name} {merge_rule(name, values)}" for name in values)
    return f"bars were merged to {duration(seconds)}: {rules}"


def merge_bars(
    names: tuple[str, ...], columns: list[Floats], starts: Ints, *, skip_missing: bool
) -> list[Floats]:
    """Return the columns with each group of rows, from one of `starts` to the next, merged.

    With `skip_missing`, a merged value is missing only if all its parts are; otherwise, if any is.
    """
    merged_columns = []
    for name, values in zip(names, columns, strict=True):
        rule, missing = merge_rule(name, names), np.isnan(values)
        with np.errstate(all="ignore"):
            if rule in ("highest", "lowest"):
                result = (np.fmax if rule == "highest" else np.fmin).reduceat(values, starts)
            elif rule == "sum":
                result = np.add.reduceat(np.where(missing, 0, values), starts)
                result[np.logical_and.reduceat(missing, starts)] = np.nan
            else:
                result = _first_or_last(values, starts, first=rule == "first")
            if rule == "by volume":
                weights = np.where(missing, 0, np.nan_to_num(columns[names.index("volume")]))
                total = np.add.reduceat(weights, starts)
                mean = np.add.reduceat(np.where(missing, 0, values) * weights, starts) / total
                result = np.where(total > 0, mean, result)
        if not skip_missing:
            result[np.logical_or.reduceat(missing, starts)] = np.nan
        merged_columns.append(result)
    return merged_columns


def _first_or_last(values: Floats, starts: Ints, *, first: bool) -> Floats:
    """Return each group's first or last value that is not missing, or NaN if it has none."""
    rows = np.where(np.isnan(values), len(values) if first else -1, np.arange(len(values)))
    return np.append(values, np.nan)[(np.minimum if first else np.maximum).reduceat(rows, starts)]
