"""`barstore explain` finds where a planted signal is."""

import numpy as np
import pandas as pd
import pytest

import barstore
from barstore import BarstoreError, BarstoreWarning
from barstore.cli.model_commands.explain import explain

SETTINGS = {"lookback": 8, "features": "a,b,c", "log1p": "none", "valid_from": "2024-05-01"}


def planted(instruments, days):
    """Return daily bars whose next return follows the feature b of two bars ago."""
    rng = np.random.default_rng(0)
    a, b, c, noise = rng.normal(size=(4, days, instruments))
    closes = np.cumprod(1 + 0.01 * (np.roll(b, 3, 0) + noise), 0)
    keys = pd.bdate_range(end="2024-09-02", periods=days), [f"N{n}" for n in range(instruments)]
    columns = {"close": closes.ravel(), "a": a.ravel(), "b": b.ravel(), "c": c.ravel()}
    index = pd.MultiIndex.from_product(keys, names=["date", "instrument"])
    return pd.DataFrame(columns, index).reset_index()


@pytest.mark.parametrize(("instruments", "days"), [(20, 160), (1, 900)])
def test_the_planted_feature_and_its_bars_rank_first(build, tmp_path, instruments, days):
    store = build(planted(instruments, days), **SETTINGS)
    run = barstore.train_model(store, tmp_path / "run", model="ridge")
    found = barstore.explain(run, store, batch_size=77)
    assert found["shuffled_within"] == ("date" if instruments > 1 else "instrument")
    assert found["rank_ic"] == pytest.approx(run["rank_ic"])
    for first, *others in (found["features"], found["lookback"]):
        assert first.get("feature", first.get("bars_back")) in ("b", [2, 3])
        assert first["rank_ic_lost"] == pytest.approx(found["rank_ic"], abs=0.2)
        assert all(abs(row["rank_ic_lost"]) < 0.05 for row in others)
    assert found == barstore.explain(run, store, batch_size=77)


def test_a_walk_forward_with_a_context_and_two_horizons_is_explained(build, tmp_path, capsys):
    bars = planted(20, 160)
    store = build(bars, **SETTINGS | {"features": "a", "horizon": [2, 1], "min_lookback": 2})
    options = {"context": {"days": build(bars, **SETTINGS)}, "horizon": [2, 1], "model": "ridge"}
    run = barstore.train_walk_forward(store, tmp_path / "runs", first="2024-06-03", **options)
    assert barstore.explain(run, store)["rank_ic"] == pytest.approx(run["rank_ic"])
    explain(run, store, horizon=1, windows=400, parts=8)
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("measured on  400 windows, 2024-06-03 to")
    assert lines[3].endswith("days: b")
    assert lines[7].endswith("days: 2 bars before the decision")
    with pytest.raises(BarstoreError, match="no output for --horizon 5"):
        barstore.explain(run, store, horizon=5)


def test_days_that_the_model_saw_get_a_warning(build, tmp_path):
    store = build(planted(20, 160), **SETTINGS)
    run = barstore.train_model(store, tmp_path / "run", model="ridge")
    with pytest.warns(BarstoreWarning, match="what it memorised counts here too"):
        barstore.explain(run, store, split="train")
    with pytest.raises(BarstoreError, match="no labelled window within --split"):
        barstore.explain(run, store, split="test")
