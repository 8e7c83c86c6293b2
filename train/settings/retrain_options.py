"""The options of `barstore walk-forward` that `train` does not have.

The docstring of each option is its `--help` text.
"""

import datetime as dt
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from barstore import keywords as kw
from barstore.errors import SettingsError
from barstore.options import Settings, day, integer, option
from barstore.train.settings.keywords import TrainOptions

MONTHS = {"month": 1, "quarter": 3, "year": 12}
"""The calendar periods of --retrain, with their lengths in months."""


def _period(value: Any) -> str | int:
    """Parse the name of a calendar period, or a number of trading days."""
    with suppress(ValueError):
        return value if isinstance(value, str) and value in MONTHS else int(integer(1)(value))
    raise ValueError("month, quarter, year or a number of trading days")


@dataclass(frozen=True, kw_only=True)
class RetrainSpec(Settings):
    """When models are trained, and on which days."""

    first: dt.date = option(None, day, "DAY")
    """First day to score. The first period begins here. Default: none; it is required."""
    retrain: str | int = option("quarter", _period, "PERIOD")
    """When a new period begins, with new models: at each calendar month, quarter or year, or every
    N trading days."""
    train_days: int | None = option(None, integer(1), "N")
    """Use only the last N trading days of the windows that a period's models may see, including
    the --valid-days. Default: all earlier days."""
    valid_days: int = option(0, integer(0), "N")
    """Keep the last N of those days out of training, and choose the best epoch on them. With 0,
    the last epoch is kept."""
    embargo: int = option(0, integer(0), "DAYS")
    """Leave out the windows whose labels end within this many trading days before a period, or
    before its --valid-days."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.first:
            raise SettingsError("give the first day to score, such as --first 2024-10-01")
        if self.train_days and self.train_days <= self.valid_days:
            raise SettingsError(
                f"--train-days {self.train_days} includes the --valid-days {self.valid_days}, "
                "which leaves no day to train on; raise it"
            )


@dataclass(frozen=True, kw_only=True)
class WorkerSpec(Settings):
    """Where the models are trained, if not in this process."""

    scheduler: Any = option(None, lambda value: value, "ADDRESS|local:N")
    """Train on the Dask cluster at this address, such as tcp://host:8786, or with local:N on N new
    local processes. Each worker trains one period and seed at a time. Default: use only this
    process."""


class WalkForwardOptions(TrainOptions, total=False):
    """Keywords of `barstore.train_walk_forward`: the flags of `barstore walk-forward`."""

    first: kw.Day
    retrain: kw.Integer
    train_days: kw.Integer
    valid_days: kw.Integer
    embargo: kw.Integer
    scheduler: Any
