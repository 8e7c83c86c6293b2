"""Parse the values of training options that are more than a number or a name."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from barstore.options import items, number, one_of, path

LOSS_NAMES = ("mse", "huber", "ic", "bce")


def json_object(value: Any) -> dict[str, Any]:
    """Parse a JSON object, or a dict that can be written as one."""
    with suppress(TypeError, ValueError):
        result = json.loads(value if isinstance(value, str) else json.dumps(value))
        if isinstance(result, dict):
            return result
    raise ValueError('a JSON object such as {"hidden": 32}')


def percentiles(value: Any) -> tuple[float, ...]:
    """Parse a lower and an upper percentile. The word "none" gives an empty tuple."""
    if items(value) in ([], ["none"]):
        return ()
    with suppress(ValueError):
        low, high = map(number(0, 100), items(value))
        if low < high:
            return low, high
    raise ValueError("two rising percentiles such as 1,99, or none")


def loss_or_function(value: Any) -> Any:
    """Parse the name of a loss. A function is returned as it is."""
    return value if callable(value) else one_of(*LOSS_NAMES)(value)


def scaling_text(value: Any) -> str:
    """Return --window-norm as text. The dataset checks its methods and features."""
    parts = items(value)
    if isinstance(value, Mapping):
        parts = [f"{feature}={method}" for feature, method in value.items()]
    if not parts or not all(isinstance(part, str) and part for part in parts):
        raise ValueError("relative, zscore, or a choice by feature such as zscore,pe=none")
    return ",".join(parts)


def named_stores(value: Any) -> dict[str, str]:
    """Parse texts such as "daily=PATH", or a mapping of stores or paths, to absolute paths."""
    with suppress(ValueError, TypeError):
        if isinstance(value, Mapping):
            pairs = list(value.items())
        else:
            texts = [value] if isinstance(value, str) else value
            pairs = [(text.partition("=")[::2]) for text in map(os.fspath, texts)]
        stores = {name: path(getattr(store, "path", store)) for name, store in pairs}
        if len(stores) == len(pairs) and all(name and isinstance(name, str) for name in stores):
            return {name: str(store.absolute()) for name, store in stores.items()}
    raise ValueError("NAME=STORE, such as daily=stores/days, with another NAME for each store")
