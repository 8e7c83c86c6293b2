"""Tell whether the model saw the days on which its scores are judged."""

from typing import Any

import numpy as np

from barstore.formatting import counted
from barstore.options import day, parsed
from barstore.store.format.index import SPLITS
from barstore.store.reader import Store
from barstore.store.stats.refit_stats import fitted_until
from barstore.store.time.clock import day_number
from barstore.train.dataset.selection import last_day_used
from barstore.train.evaluation.by_date import Columns


def last_days_seen(store: Store, training: dict[str, Any]) -> dict[str, str | None]:
    """Return the last days that the model saw without and with validation, or None if unknown.

    Older runs and scores may record none. The store then tells, if the model was trained on it, or
    scored it and so shares its statistics.
    """
    trained = seen = None
    if training.get("trained_on") == store.fingerprint:
        trained = seen = store.manifest.report["last_day"]
    elif training.get("input") == {"kind": "store", "checksum": store.fingerprint}:
        is_fitted = store.stats.mean.any() and fitted_until(store)
        trained = last_day_used(store, np.arange(0)) if is_fitted else None
    known = {"last_train_day": trained, "last_seen_day": seen}
    return {key: training.get(key) or default for key, default in known.items()}


def check_seen_days(
    store: Store,
    dates: Columns,
    last_days: dict[str, str | None],
    notes: list[str],
    cautions: list[str],
) -> None:
    """Add a message if the model saw any of the `dates`, which have a `day` and a `split`."""
    trained, seen = last_days.values()
    # The label of a decision at the close begins after its day, so the model may know that day.
    days = dates["day"] + (store.daily and not store.settings.at)

    def dates_until(last_day: str | None) -> str:
        last = parsed("the last day that the scores record", last_day or "0001-01-01", day)
        count = np.count_nonzero(days <= day_number(last))
        return f"{count:,} of the {counted(len(days), 'date')} judged" if count else ""

    if share := dates_until(trained):
        cautions.append(
            f"the model's train split, labels and statistics reach to {trained}, which covers "
            f"{share}, so it looks better here than it will on new bars; judge it on days after "
            f"{seen or trained}"
        )
    elif share := dates_until(seen):
        notes.append(
            f"the model's epoch was chosen on validation days up to {seen}, which covers {share}, "
            "so these figures are a little optimistic; later days give a fair test"
        )
    elif not trained and (dates["split"] == SPLITS.index("train")).any():
        notes.append(
            "these dates include the store's train split, and nothing records which days the "
            "model saw; the figures are fair only if each score's model saw no later bars"
        )
