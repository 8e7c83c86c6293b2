"""Reading bars as a store or a run says. What it says may have been written by anyone."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from barstore.errors import InputError, SettingsError
from barstore.formatting import listed
from barstore.options import flag
from barstore.pipeline.settings.build_options import BuildSettings
from barstore.pipeline.sources.scan.column_roles import MissingFeatureError
from barstore.store.reader import Store


def replay(
    stored: Mapping[str, Any], given: Mapping[str, Any]
) -> tuple[BuildSettings, frozenset[str]]:
    """The settings, and the names of those that the user did not give."""
    names = frozenset(stored.keys() - given.keys())
    for name in names & {"sql", "instruments"}:
        if isinstance(stored[name], str) and stored[name].startswith("@"):
            raise InputError(
                f"the stored {flag(name)} names a file, {stored[name]}, which barstore never "
                f"records; if you trust it, give it again with {flag(name)}"
            )
    return BuildSettings.of({**stored, **given}, None), names


@contextmanager
def needed_by(noun: str, settings: BuildSettings) -> Iterator[None]:
    """Features that are replayed cannot be chosen again, so a refusal must not advise that."""
    try:
        yield
    except MissingFeatureError as error:
        features = listed(settings.window.features or (), 40)
        raise InputError(f"{error.problem}; the {noun} needs {features}") from None


def replay_store(
    store: Store, given: Mapping[str, Any], **changes: Any
) -> tuple[BuildSettings, frozenset[str]]:
    """With the store's statistics, unless `changes` has another stats_from."""
    stored = store.manifest.settings
    for name in ("universe", "labels"):
        if name in given and not stored.get(name):
            raise SettingsError(
                f"{store.path} was built without {flag(name)}; drop it, or build the store again"
            )
    return replay(stored | {"stats_from": store.path} | changes, given)
