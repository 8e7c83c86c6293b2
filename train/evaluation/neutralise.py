"""Remove from each date's scores what a side table explains, such as a bet on an industry."""

import re
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from barstore.errors import InputError
from barstore.formatting import listed
from barstore.store.base.units import Floats, Ints
from barstore.store.reader import Store
from barstore.store.time.clock import Clock
from barstore.train.metrics import Sections
from barstore.train.settings.evaluation_options import EvaluateSpec

_ROUNDING = 1e-11
"""A residual below this fraction of its date's largest score is rounding, which must not rank."""
_NAME_LIKE = 0.9
"""A text column with this many groups for each instrument names the instruments."""
_BUILD_ADVICE = re.compile(r"; [^;]*--(features|na-values|separator|time-format|tz)[^;]*$")
_ADVICE = "; correct the table, with local dates such as 2024-03-01, or choose columns with --on"


class Neutraliser:
    """The tables of `--neutralise`, as they were known at each decision of a store."""

    def __init__(self, spec: EvaluateSpec, store: Store, clock: Clock | None) -> None:
        from barstore.pipeline.sources.side_tables.read_joined import read_joined

        try:
            joined = read_joined(
                spec.neutralise,
                clock,
                option="--neutralise",
                columns=spec.on,
                zone=store.settings.tz,
            )
        except InputError as error:  # its advice may name flags that only a build has
            raise InputError(_BUILD_ADVICE.sub(_ADVICE, str(error))) from None
        self._store, self.notes, self.warnings = store, list(joined.notes), list(joined.warnings)
        groups: dict[str, int] = {}
        numeric: list[str] = []
        for table in joined.tables:
            if table.instruments is None:
                raise InputError(
                    f"{table.name} has no instrument column, so it cannot tell the scores of a "
                    "date apart; add one"
                )
            numeric += [name for name in table.columns if name not in table.groups]
            for name, texts in table.groups.items():
                if len(texts) < _NAME_LIKE * len(table.instruments):
                    groups[name] = len(texts)
                else:
                    self.notes.append(
                        f"{table.name}: {name!r} is left out, because it has a group for nearly "
                        "every instrument, which would leave nothing of the scores"
                    )
        self._groups = sorted(groups, key=groups.__getitem__, reverse=True)
        self.columns = [*self._groups, *numeric]
        if not self.columns:
            raise InputError(
                f"--neutralise has only {listed(joined.text)}, with a group for nearly every "
                "instrument; give a column such as an industry or a size"
            )
        self._lookup = joined.lookup(store.instruments, store.entries.date[:1].astype(np.int64))
        self.warnings += self._lookup.warnings

    def residuals(
        self, part: slice, dates: Sections, is_scored: NDArray[np.bool_], scores: Sequence[Floats]
    ) -> tuple[list[Floats], list[NDArray[np.bool_]]]:
        """Return the residuals of each array of scores, and the dates of which nothing is left.

        The scores are those of the windows `part`. One that lacks a column's value becomes NaN.
        """
        entries = self._store.entries
        keys = entries.instrument[part], entries.time[part].view(np.int64), entries.date[part]
        instrument, local, day = (key.astype(np.int64) for key in keys)
        values = self._lookup.values(self.columns, instrument, local, day)
        kept = is_scored & ~np.isnan(values).any(0)
        dates, values = dates.where(kept), values[:, kept]
        groups = values[: len(self._groups)].astype(np.int64)
        ranks = [dates.ranks(np.ascontiguousarray(row)) for row in values[len(groups) :]]
        found = _residuals(dates, [x[kept] for x in scores], groups, ranks)
        residuals, explained = [], []
        for x, rest in zip((x[kept] for x in scores), found, strict=True):
            low, high = dates.reduce(np.minimum, x), dates.reduce(np.maximum, x)
            rest[np.abs(rest) <= dates.spread(_ROUNDING * np.maximum(high, -low))] = 0
            explained.append((high > low) & (dates.reduce(np.maximum, np.abs(rest)) == 0))
            residuals.append(np.full(len(kept), np.nan))
            residuals[-1][kept] = rest
        return residuals, explained


def _residuals(dates: Sections, scores: list[Floats], groups: Ints, ranks: list[Floats]) -> Floats:
    """Return the least-squares residuals on a constant, the `groups` and the `ranks`, by date.

    Subtracting the means of the first groups from both sides gives the same residuals as a column
    for each of them would, and leaves few columns to fit.
    """
    first = groups[0] if len(groups) else np.zeros(len(scores[0]), np.int64)
    cells = dates.spread(np.arange(len(dates.counts))) * (first.max(initial=0) + 1) + first
    if cells.max(initial=0) > 4 * len(cells):
        cells = np.unique(cells, return_inverse=True)[1]
    columns = np.array([_demeaned(column, cells) for column in (*scores, *ranks)])
    residuals = columns[: len(scores)]
    for start, stop in pairwise(np.unique(dates.bounds) if ranks or len(groups) > 1 else ()):
        part = slice(start, stop)
        others = [row == code for row in groups[1:, part] for code in np.unique(row)]
        x = np.array([*columns[len(scores) :, part], *(_demeaned(d, first[part]) for d in others)])
        residuals[:, part] -= np.linalg.lstsq(x.T, residuals[:, part].T)[0].T @ x
    return residuals


def _demeaned(values: NDArray[np.float64 | np.bool_], cells: Ints) -> Floats:
    result: Floats = values - (np.bincount(cells, values) / np.bincount(cells).clip(1))[cells]
    return result
