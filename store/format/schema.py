"""The kinds of value in a manifest, which may come from anyone.

A shape is a type or a constant; a tuple of choices; a list of its items' shape; or a dict of its
values' shapes, in which `...` stands for any key. A key that is absent counts as None.
"""

from typing import Any

_TEXT, _TEXTS, _NUMBER, _COUNTS = (str, None), ([str], None), (int, float), {...: int}
_SETTINGS: dict[Any, Any] = {
    "features": [str],
    "log1p": [str],
    **dict.fromkeys(("lookback", "embargo"), int),
    **dict.fromkeys(("every", "min_lookback"), (int, None)),
    **dict.fromkeys(("at", "normalise", "clip"), _TEXTS),
    **dict.fromkeys(("valid_from", "test_from", "end", "stats_from", "sql"), _TEXT),
    "horizon": (int, [int]),
    "missing": ("ffill", "drop", "mean", "error"),
    "label": ("close", "next-open", "vwap", None),
}
_REPORT: dict[Any, Any] = {
    **dict.fromkeys(("files", "instruments", "days", "decisions"), int),
    **dict.fromkeys(("labelled", "clipped_cells"), int),
    **dict.fromkeys(("time_column", "instrument_column", "first_day", "last_day"), str),
    **dict.fromkeys(("left_out", "splits", "missing_cells"), _COUNTS),
    "notes": [str],
    "warnings": [str],
    **dict.fromkeys(("inputs", "appended_to"), _TEXTS),
    "source_rows": {"total": int, "bars": int, ...: int},
    "bar_seconds": (*_NUMBER, None),
    "padded": (int, None),
    "fitted_until": _TEXT,
    "quality": ({...: {"count": int, "example": _TEXT}}, None),
}
SHAPE = {
    **dict.fromkeys(("barstore_version", "fingerprint"), str),
    **dict.fromkeys(("windows", "rows"), int),
    "settings": _SETTINGS,
    "stats": {"mean": [_NUMBER], "std": [_NUMBER], ...: [(*_NUMBER, None)]},
    "report": _REPORT,
    "files": {...: {"bytes": int, "block_bytes": int, "xxh3_64": [str]}},
    "sources": [{"path": str, "bytes": (int, None), "modified_ns": (int, None)}],
}


def misfit(value: Any, shape: Any) -> str | None:
    """The path of the first value that does not fit, such as ".report.days"."""
    if isinstance(shape, tuple):
        return None if any(misfit(value, own) is None for own in shape) else ""
    if isinstance(shape, type):
        return None if type(value) is shape else ""
    if isinstance(shape, list) and isinstance(value, list):
        parts = [(place, own, shape[0]) for place, own in enumerate(value)]
    elif isinstance(shape, dict) and isinstance(value, dict):
        keys = [own for own in (shape | value if ... in shape else shape) if own is not ...]
        parts = [(key, value.get(key), shape.get(key, shape.get(...))) for key in keys]
    else:
        return None if value == shape else ""
    paths = ((key, misfit(own, wanted)) for key, own, wanted in parts)
    return next((f".{key}{path}" for key, path in paths if path is not None), None)
