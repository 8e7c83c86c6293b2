"""The limits of the store format, and the columns that a store's settings give its index.

This module does not import numpy, so that `--help` starts quickly.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from barstore.store.format.label_kinds import Horizon

NEWEST_VERSION = 4
VERSION_4_OPTIONS = ("derive", "join", "join_age", "window_of", "where", "same_day")
"""A manifest has these settings only if they are set, and the store then has format version 4.
Releases that do not know them can still open, and append to, every other store."""
MAX_LOOKBACK = 1_000_000
MAX_FEATURES = 4_096


@dataclass(frozen=True)
class IndexLayout:
    """The optional columns of an index: `bars` if windows are padded, and a label per horizon."""

    padded: bool
    horizons: tuple[Horizon, ...]

    @classmethod
    def for_windows(
        cls, lookback: int, min_lookback: int | None, horizon: Horizon | Sequence[Horizon]
    ) -> Self:
        """Return the layout that these three build options give."""
        horizons = (horizon,) if isinstance(horizon, int | str) else tuple(horizon)
        return cls(padded=min_lookback not in (None, lookback), horizons=horizons)

    @property
    def labels(self) -> list[str]:
        """The name of the label column of each horizon."""
        return ["label", *(f"label_{horizon}" for horizon in self.horizons[1:])]

    @property
    def version_without_tail(self) -> int:
        """The format version of a store that has this index but not the files for appending."""
        return 2 if self.padded or len(self.horizons) > 1 else 1


def by_feature(
    features: Iterable[str], given: Iterable[str] | None, default: str
) -> dict[str, str]:
    """Return each feature's value of a setting such as `["robust", "volume=none"]`.

    An item without a name applies to all features that no other item names.
    """
    values = dict(item.rpartition("=")[::2] for item in given or ())
    return {name: values.get(name, values.get("", default)) for name in features}
