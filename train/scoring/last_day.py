"""`predict --start last`: find the newest day, and name the instruments that get no score on it."""

import datetime as dt
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from barstore.errors import InputError
from barstore.formatting import counted, listed
from barstore.store.reader import Store
from barstore.store.time.clock import day_text

_REASONS = {
    "bar": "too few bars, missing values, no decision bar, no context, --universe or --where",
    "window": "no recent window in a context",
}
"""Why an instrument has no score on a day on which it has a bar, or a window in the store."""


@dataclass
class LastDay:
    """The newest trading day of an input. Add the instruments that get a score to `scored`."""

    last_days: dict[str, str]
    """The day of each instrument's last bar, or last window."""
    noun: str
    """Which of those two: "bar" or "window"."""
    day: str
    scored: set[str] = field(default_factory=set)

    @classmethod
    def of_store(cls, store: Store, end: dt.date | None) -> Self:
        """Return the last day up to `end` on which the store has a window."""
        if not (count := store.between(None, end).stop):
            raise InputError(f"{store.path} has no window up to --end {end}; {store.day_span}")
        days = np.full(len(store.instruments), never := np.iinfo(np.int32).min, np.int32)
        np.maximum.at(days, store.entries.instrument[:count], store.entries.date[:count])
        pairs = zip(store.instruments, days.tolist(), strict=True)
        last_days = {name: day_text(day) for name, day in pairs if day != never}
        return cls(last_days, "window", max(last_days.values()))

    @classmethod
    def of_bars(cls, last_days: dict[str, str]) -> Self:
        """Return the last day of raw bars, given that of each instrument."""
        return cls(last_days, "bar", max(last_days.values()))

    def keep(self, instruments: Iterable[str]) -> None:
        """Forget the instruments that were not asked for."""
        chosen = set(instruments)
        self.last_days = {name: day for name, day in self.last_days.items() if name in chosen}

    def unscored(self) -> dict[str, str]:
        """Return why each instrument has no score, starting with those that were seen last."""
        newest_first = sorted(self.last_days.items(), key=lambda pair: pair[1], reverse=True)
        return {
            name: _REASONS[self.noun] if day == self.day else f"no {self.noun} after {day}"
            for name, day in newest_first
            if name not in self.scored
        }

    def warnings(self) -> Iterator[str]:
        """Yield a warning that names the instruments without a score, if there are any."""
        by_reason: dict[str, list[str]] = {}
        for name, reason in (unscored := self.unscored()).items():
            by_reason.setdefault(reason, []).append(name)
        if groups := [f"{listed(names, 10)} ({reason})" for reason, names in by_reason.items()]:
            count = counted(len(unscored), "instrument")
            more = "; --json lists the others" * (len(groups) > 5)
            yield f"{count} got no score on {self.day}: {'; '.join(groups[:5])}{more}"
