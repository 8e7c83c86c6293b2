"""Splits at the exact times of their boundaries."""

import datetime as dt

import numpy as np
import pytest

from barstore.store.base.units import DAY
from barstore.store.format.index import NOT_A_TIME, SPLITS
from barstore.store.splits import Splitter
from barstore.store.time.clock import Clock
from barstore.store.time.trading_days import DayRule

BOUNDARY = 5 * DAY


@pytest.mark.parametrize(
    ("decision", "exit_time", "embargo", "split"),
    [
        (0, BOUNDARY - 1, 0, "train"),
        (0, BOUNDARY, 0, "purged"),
        (0, BOUNDARY - DAY - 1, 1, "train"),
        (0, BOUNDARY - DAY, 1, "purged"),
        (BOUNDARY - 1, NOT_A_TIME, 0, "train"),
        (BOUNDARY, BOUNDARY + DAY, 0, "valid"),
    ],
)
def test_the_first_moment_of_a_split_belongs_to_it(decision, exit_time, embargo, split):
    rule = DayRule()
    days = rule.trading_days(set(rule.day_codes(np.arange(10) * DAY)), Clock(None))
    splitter = Splitter.of({"valid": dt.date(1970, 1, 6)}, embargo, days)
    [found] = splitter.split(np.array([decision]), np.array([exit_time]))
    assert SPLITS[found] == split
    assert splitter.fitted(np.array([decision])).tolist() == [split != "valid"]
