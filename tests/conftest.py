import itertools
from dataclasses import replace

import pytest

import barstore
from barstore.pipeline import budget, job, survey
from markets import write


@pytest.fixture
def build(tmp_path):
    """Builds a new store from a frame, a table, a list of them (a file each) or a path."""
    numbers = itertools.count()

    def build(bars, **settings):
        folder = tmp_path / f"build{next(numbers)}"
        if not hasattr(bars, "exists"):
            for number, part in enumerate(bars if isinstance(bars, list) else [bars]):
                write(part, folder / "bars" / f"part-{number}.parquet")
            bars = folder / "bars"
        return barstore.build(bars, folder / "store", **settings)

    return build


@pytest.fixture
def shrink(monkeypatch):
    """Makes a small market take the paths of a huge one: many runs, and instruments cut by time."""
    monkeypatch.setattr(survey, "STAT_BARS", 8)

    def shrink(**sizes):
        monkeypatch.setattr(
            job, "plan_budget", lambda *a, **k: replace(budget.plan_budget(*a, **k), **sizes)
        )

    return shrink
