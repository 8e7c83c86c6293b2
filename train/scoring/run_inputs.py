"""Record in a run how its model's input was made, and check that other stores give the same."""

from collections.abc import Mapping
from typing import Any

from barstore.errors import InputError
from barstore.store.format.manifest import WINDOW_SETTINGS
from barstore.store.format.schema import BarRecord, StoredSettings
from barstore.store.reader import Store
from barstore.train.artifacts.saved_run import SavedRun
from barstore.train.dataset.window_dataset import WindowDataset


def record_inputs(dataset: WindowDataset) -> dict[str, Any]:
    """Return the manifest's `store`, and its `inputs` if the model saw more than stored windows."""
    inputs = _refitted(dataset)
    if dataset.columns or dataset.lookback != dataset.store.lookback:
        inputs["chosen"] = {"features": dataset.features, "lookback": dataset.lookback}
    if dataset.window_norm:
        inputs["window_norm"] = dataset.window_norm
    if contexts := dataset.contexts.items():
        inputs["with_age"] = dataset.with_age
        inputs["contexts"] = {name: _describe(one.store) | _refitted(one) for name, one in contexts}
    return {"store": _describe(dataset.store)} | ({"inputs": inputs} if inputs else {})


def _describe(store: Store) -> dict[str, Any]:
    record = {key: getattr(store.manifest, key) for key in ("fingerprint", "settings", "stats")}
    reported = ("bar_seconds", "market_time", *BarRecord.__struct_fields__)
    return record | {key: store.manifest.report.get(key) for key in reported}


def _refitted(dataset: WindowDataset) -> dict[str, Any]:
    is_stored = dataset.stats is dataset.store.stats
    return {} if is_stored else {"refitted_stats": dataset.stats.to_json()}


def check_stores(
    store: Store, contexts: Mapping[str, Store], saved: SavedRun, advice: str | None = None
) -> None:
    """Raise `InputError` unless the stores' windows were prepared like the training windows."""
    _check_store(store, saved.manifest["store"], advice)
    for name, record in saved.contexts.items():
        _check_store(contexts[name], record, advice)


def _check_store(store: Store, record: Mapping[str, Any], advice: str | None) -> None:
    settings, stats = StoredSettings.from_json(record["settings"]), record["stats"]
    keys = (*WINDOW_SETTINGS, "derive", "window_of")
    pairs = {key: (getattr(store.settings, key), getattr(settings, key)) for key in keys}
    for key in stats | store.manifest.stats:
        pairs[f"statistics ({key})"] = store.manifest.stats.get(key), stats.get(key)
    advice = advice or (
        "score the raw bars instead, or build the store with --stats-from the training store and "
        f"--lookback {settings.lookback}"
    )
    for name, (found, expected) in pairs.items():
        if found != expected:
            raise InputError(
                f"{store.path} differs from the run in its {name}: it has {found}, and the run was "
                f"trained on {expected}; {advice}"
            )
