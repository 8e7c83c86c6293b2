"""The types of the values in a store's manifest, and the check that a manifest has them.

A manifest may come from anyone, so it is checked before use. A key with a default may be absent,
because older releases did not write it. Unknown keys are ignored.
"""

import re
import reprlib
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

import msgspec
from msgspec import Meta, Struct

from barstore.formatting import counted
from barstore.store.format.index_layout import MAX_FEATURES, MAX_LOOKBACK, IndexLayout
from barstore.store.format.label_kinds import LABEL_KINDS, LabelKind

_T = TypeVar("_T")
_Positive = Annotated[int, Meta(ge=1, le=2**31 - 1)]


class StoredSettings(Struct, frozen=True, kw_only=True):
    """The build options that a store or a run records, with the types that they have in JSON.

    Each field is the flag of the same name in docs/reference.md. Days, times, time spans and
    paths are text.
    """

    features: Annotated[list[str], Meta(min_length=1, max_length=MAX_FEATURES)]
    log1p: list[str]
    normalise: list[str] | None = None
    clip: list[str] | None = None
    lookback: Annotated[int, Meta(ge=1, le=MAX_LOOKBACK)]
    min_lookback: int | None = None
    at: list[str] | None = None
    every: _Positive | None = None
    horizon: _Positive | Annotated[list[_Positive], Meta(min_length=1, max_length=16)]
    label: Annotated[str, Meta(pattern=rf"^({'|'.join(LABEL_KINDS)})\Z")] = "close"
    labels: str | None = None
    missing: Literal["ffill", "drop", "mean", "error"]
    max_gap: str | None = None

    start: str | None = None
    end: str | None = None
    instruments: list[str] | None = None
    duplicates: str = "error"

    time_column: str | None = None
    instrument_column: str | None = None
    instrument_pattern: str | None = None
    columns: list[str] | None = None
    rename: list[str] | None = None
    time_format: str | None = None
    encoding: str | None = None
    separator: str | None = None
    decimal: str | None = None
    na_values: list[str] | None = None
    table: str | None = None
    sql: str | None = None

    tz: str | None = None
    day_start: str | None = None
    night_dates: str | None = None
    calendar: str | None = None
    stamp: str | None = None
    resample: str | None = None
    sessions: list[str] | None = None
    adjust: str | None = None
    universe: str | None = None

    valid_from: str | None = None
    test_from: str | None = None
    embargo: int
    stats_from: str | None = None

    @classmethod
    def from_json(cls, settings: Mapping[str, Any]) -> Self:
        """Return a manifest's `settings` with types. Raise ValueError if one is invalid."""
        return convert(settings, cls, "settings")

    @property
    def layout(self) -> IndexLayout:
        """The optional columns that these settings give the index."""
        return IndexLayout.for_windows(self.lookback, self.min_lookback, self.horizon)

    @property
    def is_daily(self) -> bool:
        """Whether an instrument has at most one decision per trading day."""
        return not self.every and len(self.at or ()) < 2

    @property
    def label_kind(self) -> LabelKind:
        """The kind that `--label` chose. It is `close` when `--labels` supplies the labels."""
        return LABEL_KINDS[self.label]

    @property
    def horizon_in_bars(self) -> bool:
        """Whether horizons count bars. Otherwise they count trading days."""
        return self.label_kind.counts_bars and bool(self.every) and not self.labels

    def describe_label(self, horizon: int) -> str:
        """Return a phrase for the label at this horizon, such as "the return over 5 bars"."""
        span = counted(horizon, "bar" if self.horizon_in_bars else "trading day")
        if self.labels:
            return f"a label of your own, with an exit after {span}"
        return f"the return over {span}{self.label_kind.entry_text}"


def convert(raw: Any, schema: type[_T], name: str = "") -> _T:
    """Return parsed JSON as a `schema`. `name` is the key that holds `raw` in the manifest.

    Raise ValueError if it does not fit. The message names the first wrong key and its value, and
    completes a sentence that starts with the name of the file.
    """
    try:
        return msgspec.convert(raw, schema)
    except msgspec.ValidationError as error:
        reason, _, path = str(error).partition(" - at `$")
    path = path.rstrip("`").partition("[...]")[0]  # msgspec does not name the keys of a dict
    if reason.startswith("Object missing"):
        key = f"{name}{path}.{reason.split('`')[1]}"
        raise ValueError(f"lacks the key `{key.lstrip('.')}`")
    for step in re.findall(r"\w+", path):
        raw = raw[int(step) if step.isdigit() else step]
    key = f"{name}{path}".lstrip(".")
    raise ValueError(f"has an invalid `{key}`: {reprlib.repr(raw)} ({reason})")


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
