"""The options of `barstore explain`. The docstring of each is its `--help` text."""

import datetime as dt
from dataclasses import dataclass

from barstore import keywords as kw
from barstore.options import day, integer, one_of, option
from barstore.store.format import label_kinds
from barstore.store.format.label_kinds import Horizon
from barstore.train.settings import parsers
from barstore.train.settings.keywords import BatchOptions, NamedStores
from barstore.train.settings.run_options import SEED, BatchSpec


@dataclass(frozen=True, kw_only=True)
class ExplainSpec(BatchSpec):
    """Which windows are scored, and how they are shuffled."""

    split: str | None = option(None, one_of("train", "valid", "test", "all"), "NAME")
    """Split to measure on: train, valid, test or all. Default: all for a walk-forward or with
    --start or --end, and otherwise the first of valid, test and train that has labels."""
    start: dt.date | None = option(None, day, "DAY")
    """First trading day to measure on. Default: the split's first."""
    end: dt.date | None = option(None, day, "DAY")
    """Last trading day to measure on. Default: the split's last."""
    horizon: Horizon | None = option(None, label_kinds.horizon, "N")
    """Horizon of the label, and of the model's output if it has several. Default: the run's
    first."""
    context: dict[str, str] | None = option(None, parsers.named_stores, "NAME=STORE", repeated=True)
    """Store for a context of the run. Default: the store that the run was trained with."""
    parts: int = option(4, integer(1, 1000), "N")
    """Number of equal parts that the lookback is cut into."""
    windows: int = option(50_000, integer(100), "N")
    """If there are more windows than this, use evenly spaced dates that hold about this many. They
    are scored once for each feature and each part."""
    seed: int = option(0, SEED, "N")
    """Random seed of the shuffle."""


class ExplainOptions(BatchOptions, total=False):
    """Keywords of `barstore.explain`: the flags of `barstore explain`."""

    split: kw.Text
    start: kw.Day
    end: kw.Day
    horizon: kw.Integer
    context: NamedStores
    parts: kw.Integer
    windows: kw.Integer
    seed: kw.Integer
