"""The options of `evaluate`. The docstring of each is its `--help` text."""

import datetime as dt
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from barstore import keywords as kw
from barstore.errors import SettingsError
from barstore.options import Settings, byte_count, day, integer, names, number, one_of, option, path
from barstore.store.format import label_kinds


def _tables(value: Any) -> Any:
    """Return side tables as they are, or None for an empty list. Their reader checks them."""
    return None if isinstance(value, list | tuple) and not value else value


@dataclass(frozen=True, kw_only=True)
class EvaluateSpec(Settings):
    """The options of `evaluate`."""

    split: str | None = option(None, one_of("train", "valid", "test", "purged", "all"), "NAME")
    """Split of the store to evaluate on: train, valid, test, purged or all. Default: all for the
    scores of a walk-forward and with --start or --end; otherwise valid if it has scores, or else
    test, or else train."""
    start: dt.date | None = option(None, day, "DATE")
    """First trading day to evaluate. Default: no limit."""
    end: dt.date | None = option(None, day, "DATE")
    """Last trading day to evaluate. Default: no limit."""
    horizon: label_kinds.Horizon | None = option(None, label_kinds.horizon, "N|SPAN")
    """Horizon of the label to compare the scores with. It must be one that the store was built
    with. Default: the horizon that the run was trained on, or else the store's first."""
    neutralise: Any = option(None, _tables, "FILE[@TIME]", repeated=True)
    """Side table of groups, such as industries, and of numbers, such as sizes. Only the part of
    each date's scores that it does not explain is evaluated. May be repeated. Default: evaluate the
    scores as they are."""
    on: tuple[str, ...] | None = option(None, names, "A,B")
    """Columns of --neutralise to use. Default: all."""
    view: str = option("auto", one_of("auto", "cross-section", "time-series"), "NAME")
    """What a score is compared with: cross-section (the other instruments of its date), time-series
    (its instrument's other dates) or auto (time-series if most dates have under 3 instruments)."""
    cost: float | None = option(None, number(0, 10_000), "BP")
    """Cost of trading in the time-series view, in basis points of the value traded. Default: 0."""
    days_per_year: float = option(252, number(1, 366), "DAYS")
    """Number of trading days in a year, used to annualise the Sharpe ratio."""
    report: Path | None = option(None, path, "FILE.html")
    """Also write an HTML report with charts to this file. Default: no report."""
    run: Path | None = option(None, path, "RUN")
    """Run that made the (first) scores. It supplies the last day that the model saw, the default
    horizon and the report's learning curve. Default: what barstore predict recorded with the
    scores."""
    memory: int = option("1GB", byte_count, "SIZE")
    """Memory to plan for, such as 512MB. It never changes the result."""
    threads: int | None = option(None, integer(1), "N")
    """Maximum number of threads. Fewer are used if --memory is too small for them. Default: one
    per core."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.start and self.end and self.start > self.end:
            raise SettingsError(f"--start {self.start} is after --end {self.end}; swap them")
        if self.on and self.neutralise is None:
            raise SettingsError("--on chooses columns of a side table; name it with --neutralise")


class EvaluateOptions(TypedDict, total=False):
    """Keywords of `barstore.evaluate`: the flags of `barstore evaluate`, with underscores."""

    split: kw.Text
    start: kw.Day
    end: kw.Day
    horizon: kw.Integer | str
    neutralise: Any
    on: kw.Names
    view: kw.Text
    cost: kw.Number
    days_per_year: kw.Number
    report: kw.File
    run: kw.File
    memory: kw.Number
    threads: kw.Integer
