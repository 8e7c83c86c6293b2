"""`build --like`: take the settings of another store."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from barstore.options import StrPath
from barstore.pipeline.builder.stored_settings import EARLIER_DEFAULTS, replay
from barstore.pipeline.settings.build_options import (
    BuildSettings,
    MarketSpec,
    SplitSpec,
    WindowSpec,
    options_with_role,
)
from barstore.store.reader import Store, as_store

_REPLACES = {
    "at": ("every",),
    "every": ("at",),
    "label": ("labels",),
    "labels": ("label", "same_day"),
    "derive": ("features", "log1p"),
    "features": ("log1p",),
    "stats_from": options_with_role("feature"),
}
"""For a given option, the stored ones that make no sense beside it."""
_DECIDE_STATISTICS = {
    *(entry.name for group in (WindowSpec, MarketSpec, SplitSpec) for entry in fields(group)),
    "sql",
} - {*options_with_role("label")}


def settings_like(
    like: Store | StrPath, given: Mapping[str, Any]
) -> tuple[BuildSettings, frozenset[str], str]:
    """Return a store's settings overruled by the given ones, the names of those kept, and a note.

    The statistics are the store's too, unless a given option would have changed them.
    """
    store = as_store(like)
    stored = {**EARLIER_DEFAULTS, **store.manifest.settings, "stats_from": None}
    dropped = {name for option in given for name in _REPLACES.get(option, ())}
    kept = {name: value for name, value in stored.items() if name not in dropped}
    others = {name: value for name, value in given.items() if name != "join"}
    if "join" in given:  # `replay` would take them for newer copies of the stored tables
        kept["join"] = given["join"]
    settings, replayed = replay(kept | {"stats_from": store.path}, others)
    used = settings.to_json() | ({} if "stats_from" in given else {"stats_from": None})
    if any(used.get(name) != stored.get(name) for name in _DECIDE_STATISTICS):
        split = replace(settings.split, stats_from=given.get("stats_from"))
        settings, taken = replace(settings, split=split), "the settings, but not the statistics,"
    else:
        taken = "the settings and the statistics"
    days = [f"--{n} {stored[n]}" for n in ("start", "end") if n in replayed and stored.get(n)]
    note = f"--like took {taken} of {store.path}" + f", with {' and '.join(days)}" * bool(days)
    return settings, replayed, note
