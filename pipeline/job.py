"""Everything about a build that can be settled, or refused, before a bar is read."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from barstore.errors import InputError, SettingsError
from barstore.pipeline.budget import Budget, plan_budget
from barstore.pipeline.clock import day_text
from barstore.pipeline.columns import Columns, map_columns
from barstore.pipeline.labels import Labeller
from barstore.pipeline.market import Market
from barstore.pipeline.settings import BuildSettings
from barstore.pipeline.sources import Source, SourceFile, find_paths, read_footers
from barstore.pipeline.survey import LEFT_OUT, Survey
from barstore.store.keyed import Keyed
from barstore.store.manifest import Stats
from barstore.store.reader import Store
from barstore.wording import counted, listed


@dataclass(kw_only=True, eq=False)
class Job:
    settings: BuildSettings  # with the features and log1p filled in
    default_features: bool
    files: list[SourceFile]
    columns: Columns
    budget: Budget
    stats: Stats | None  # from --stats-from
    given_labels: Keyed | None  # from --labels
    notes: list[str]  # what was assumed
    warnings: list[str] = field(default_factory=list)

    def use_features(self, features: tuple[str, ...]) -> None:
        log1p = tuple(name for name in self.columns.log1p if name in features)
        window = replace(self.settings.window, features=features, log1p=log1p)
        self.settings = replace(self.settings, window=window)

    def check_windows(self, market: Market, survey: Survey) -> None:
        """Refuse a store that would be useless, and warn of what was asked for in vain."""
        if not len(survey.windows):
            raise InputError(f"no window: {self._why_no_window(market, survey)}")
        if not survey.fitted and self.stats is None:
            split, first = next(iter(self.settings.split.boundaries.items()))
            raise SettingsError(
                f"no window is decided before --{split}-from {first}, so there is nothing to fit "
                f"statistics on ({_span(market)}); move it later, or give --stats-from"
            )
        wanted = self.settings.read.instruments or ()
        if absent := sorted(set(wanted) - set(market.bars.instruments)):
            self.warnings.append(f"--instruments names some that have no bars: {listed(absent)}")

    def note_clipped(self, cells: int) -> None:
        if cells:
            self.warnings.append(f"{counted(cells, 'value')} beyond float32 were set to its limit")

    def labeller(self, market: Market) -> Labeller:
        return Labeller(market, self.settings, self.given_labels)

    def check_labels(self, market: Market, survey: Survey) -> None:
        if given := self.given_labels:
            if not survey.labelled:
                raise InputError(
                    f"no label in {given.source} matches a window: they run from "
                    f"{given.describe()}, and {_span(market)}, with "
                    f"{listed(map(repr, market.bars.instruments), 3)}; make the two agree"
                )
            if (unused := int(np.count_nonzero(~np.isnan(given.values))) - survey.labelled) > 0:
                self.notes.append(f"{counted(unused, 'label')} of {given.source} went to no window")
        elif market.columns.close is None and not self.settings.window.label_columns:
            self.warnings.append("the bars have no close column, so the store has no labels")
        elif not survey.labelled:
            self.warnings.append("no window has an exit --horizon later, so there are no labels")

    def _why_no_window(self, market: Market, survey: Survey) -> str:
        window, left_out = self.settings.window, survey.left_out
        if left_out["missing_cell"]:
            [(name, cells)] = survey.missing_cells.most_common(1)
            return (
                f"each one that is long enough has a missing cell ({name} lacks {cells:,} values); "
                "leave that out of --features, or use another --missing"
            )
        if left_out["long_gap"]:
            return "each one that is long enough spans a pause above --max-gap; raise that"
        if left_out["short_history"] or market.bars.counts.max() < window.fewest_bars:
            flag = "--min-lookback" if window.padded else "--lookback"
            return (
                f"no decision has the {counted(window.fewest_bars, 'bar')} that {flag} asks for "
                f"(the longest instrument has {market.bars.counts.max():,}, by "
                f"{market.columns.instrument}); lower it"
            )
        return f"no bar is a decision ({_span(market)}); check --start, --at and --every"

    def report(self, market: Market, survey: Survey) -> dict[str, Any]:
        """What a dry run and a build both say. docs/format.md describes the keys."""
        calendar, left_out = market.bars.calendar, survey.left_out
        return {
            "files": len(self.files),
            "time_column": self.columns.time,
            "instrument_column": self.columns.instrument,
            "zone": self.columns.clock.zone,
            "instruments": len(market.bars.instruments),
            "days": len(calendar),
            "first_day": day_text(calendar[0]),
            "last_day": day_text(calendar[-1]),
            "bar_seconds": market.bars.bar_seconds(),
            "source_rows": market.row_counts(),
            "decisions": len(survey.windows) + left_out.total(),
            "left_out": {reason: left_out[reason] for reason in LEFT_OUT},
            "labelled": survey.labelled,
            "padded": survey.padded,
            "notes": self.notes,
            "warnings": list(self.warnings),
        }


def _span(market: Market) -> str:
    first, last = market.bars.calendar[[0, -1]]
    return f"the bars read run from {day_text(first)} to {day_text(last)}"


def prepare(source: Source, settings: BuildSettings) -> Job:
    notes: list[str] = []
    window = settings.window
    donor = Store(settings.split.stats_from) if settings.split.stats_from else None
    if donor is not None:
        theirs = {name: tuple(donor.manifest.settings[name]) for name in ("features", "log1p")}
        window = replace(
            window,
            features=window.features or theirs["features"],
            log1p=theirs["log1p"] if window.log1p is None else window.log1p,
        )
    files = read_footers(find_paths(source, notes))
    with_rows = [file for file in files if file.rows]
    if not with_rows:
        others = ", nor has any other source" if len(files) > 1 else ""
        raise InputError(f"{files[0].path} is empty: it has no rows{others}; check the export")
    if empty := [file.path for file in files if not file.rows]:
        notes.append(f"{counted(len(empty), 'file')} had no rows, such as {empty[0]}")
    columns = map_columns(with_rows, settings.read, window, notes)
    if donor is not None:
        for name, ours in (("features", columns.features), ("log1p", columns.log1p)):
            if ours != theirs[name]:
                raise SettingsError(
                    f"--{name} is {listed(ours)}, but the statistics of {donor.path} are for "
                    f"{listed(theirs[name])}; leave out --{name}"
                )
    budget = plan_budget(
        settings.resources,
        files=len(files),
        total_rows=columns.total_rows,
        columns=len(columns.values),
        lookback=window.lookback,
    )
    job = Job(
        settings=settings,
        default_features=window.features is None,
        files=files,
        columns=columns,
        budget=budget,
        stats=None if donor is None else donor.stats,
        given_labels=Keyed.read(window.labels, ("value", "label")) if window.labels else None,
        notes=notes,
    )
    job.use_features(columns.features)
    return job
