"""Read bars with the settings of a store or a run. Their manifests are not trusted."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from barstore.errors import InputError, SettingsError
from barstore.formatting import listed
from barstore.options import flag, parsed
from barstore.pipeline.settings.build_options import BuildSettings
from barstore.pipeline.settings.join_options import side_tables
from barstore.pipeline.sources.scan.column_roles import MissingFeatureError
from barstore.store.base.units import SECOND
from barstore.store.reader import Store
from barstore.store.tail import AppendState, BarInterval

EARLIER_DEFAULTS = {"int96": "local"}
"""How bars were read before these options existed. It applies where a manifest lacks the key."""


def replay(
    stored: Mapping[str, Any], given: Mapping[str, Any]
) -> tuple[BuildSettings, frozenset[str]]:
    """Return the stored settings overruled by the given ones, and the names of those kept."""
    names = frozenset(stored.keys() - given.keys())
    for name in names & {"sql", "instruments"}:
        if isinstance(stored[name], str) and stored[name].startswith("@"):
            raise InputError(
                f"the stored {flag(name)} names a file, {stored[name]}, which barstore never "
                f"records; if you trust it, give it again with {flag(name)}"
            )
    if "derive" in names and any(item.lstrip().startswith("@") for item in stored["derive"] or ()):
        raise InputError(
            "the stored --derive names a file, which barstore never records; build the store again"
        )
    values = {**stored, **given}
    if "join" in given:  # `open_side_tables` finds the recorded tables that these replace
        if not stored.get("join"):
            raise SettingsError("the features use no side table; drop --join")
        newer = parsed("--join", given["join"], side_tables) or ()
        values["join"] = [*stored["join"], *newer]
    return BuildSettings.of(values, None), names


def replay_store(
    store: Store, given: Mapping[str, Any], changes: Mapping[str, Any]
) -> tuple[BuildSettings, frozenset[str]]:
    """Call `replay` with a store's settings and statistics, after applying `changes` to them."""
    for name in ("universe", "labels"):
        if name in given and not getattr(store.settings, name):
            raise SettingsError(
                f"{store.path} was built without {flag(name)}; drop it, or build the store again"
            )
    return replay(
        {**EARLIER_DEFAULTS, **store.manifest.settings, "stats_from": store.path, **changes}, given
    )


def run_interval(store: Mapping[str, Any]) -> BarInterval | None:
    """Return the bar interval in a run's record of its store, if the record shows it."""
    if record := store.get("market_time"):
        return BarInterval(record["bar_length"], record["closed"]) if record["bar_length"] else None
    settings, seconds = store["settings"], store.get("bar_seconds")  # all that older runs have
    known = seconds and settings.get("stamp") == "start" and not settings.get("resample")
    return BarInterval(round(store["bar_seconds"] * SECOND), True) if known else None


def stored_interval(state: AppendState) -> BarInterval | None:
    """Return the bar interval that a store recorded, or None if its bars showed none."""
    return BarInterval(state.step, state.closed) if state.step else None


@contextmanager
def features_needed_by(noun: str, settings: BuildSettings) -> Iterator[None]:
    """Reword the error for a missing feature: stored features cannot be chosen again."""
    try:
        yield
    except MissingFeatureError as error:
        features = listed(settings.window.features or (), 40)
        raise InputError(f"{error.problem}; the {noun} needs {features}") from None
