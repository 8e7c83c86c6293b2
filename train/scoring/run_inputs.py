"""Record in a run how its model's input was made, so that scoring can repeat it."""

from typing import Any

from barstore.store.format.schema import BarRecord
from barstore.store.reader import Store
from barstore.train.dataset.window_dataset import WindowDataset


def record_inputs(dataset: WindowDataset) -> dict[str, Any]:
    """Return the manifest's `store`, and its `inputs` if the model saw more than stored windows."""
    inputs = _refitted(dataset)
    if window_norm := getattr(dataset, "window_norm", None):
        inputs["window_norm"] = window_norm
    if contexts := getattr(dataset, "contexts", None):
        inputs["with_age"] = getattr(dataset, "with_age", 5)
        inputs["contexts"] = {
            name: _describe(context.store) | _refitted(context)
            for name, context in contexts.items()
        }
    return {"store": _describe(dataset.store)} | ({"inputs": inputs} if inputs else {})


def _describe(store: Store) -> dict[str, Any]:
    record = {key: getattr(store.manifest, key) for key in ("fingerprint", "settings", "stats")}
    reported = ("bar_seconds", "market_time", *BarRecord.__struct_fields__)
    return record | {key: store.manifest.report.get(key) for key in reported}


def _refitted(dataset: WindowDataset) -> dict[str, Any]:
    is_stored = dataset.stats is dataset.store.stats
    return {} if is_stored else {"refitted_stats": dataset.stats.to_json()}
