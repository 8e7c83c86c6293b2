"""Scores of a store without a cross-section are judged over time."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import barstore
from barstore.cli.model_commands.evaluate import evaluation_lines
from barstore.train.metrics import validation_figures


def build(out, names, count=3000, common=False):
    """Return a store of hourly bars round the clock, with labels over five bars."""
    rng, times = np.random.default_rng(0), pd.date_range("2024-01-01", periods=count, freq="h")
    steps = rng.normal(0, 0.003, (count, 1 if common else len(names))) * np.ones(len(names))
    bars = pd.DataFrame({"time": times.repeat(len(names)), "symbol": list(names) * count})
    bars["close"] = 20 * np.exp(steps.cumsum(0)).ravel()
    return barstore.build(bars, out, lookback=1, every=1, horizon=5)


@pytest.mark.parametrize("names", ["A", "AB"])
def test_the_figures_equal_scipys(tmp_path, names):
    store = build(tmp_path / "s", names)
    table, rng = store.index.dropna(), np.random.default_rng(1)
    score = (table["label"] + rng.normal(0, 0.03, len(table))).round(3)
    table = table.assign(date=table["time"], score=score)
    result = barstore.evaluate(table, store, cost=2, report=tmp_path / "r.html")
    figures, expected = result["time_series"], []
    for _, own in table.groupby("instrument"):
        x, y, position = own["score"], own["label"], np.sign(own["score"])
        traded = (position - position.shift(5, fill_value=0)).abs()
        net, pairs = position * y - 2e-4 * traded, (y > 0).sum() * (y <= 0).sum()
        expected.append(
            {
                "ic": stats.pearsonr(x, y).statistic,
                "rank_ic": stats.spearmanr(x, y).statistic,
                "auc": stats.mannwhitneyu(x[y > 0], x[y <= 0]).statistic / pairs,
                "hit_rate": (x * y > 0).sum() / (x * y != 0).sum(),
                "gross_return": (position * y).mean(),
                "net_return": net.mean(),
                "turnover": traded.mean(),
                "sharpe": net.mean() / net.std() * (252 * len(own) / 125 / 5) ** 0.5,
            }
        )
    for key, values in pd.DataFrame(expected).items():
        assert_allclose(figures["by_instrument"][key], values, err_msg=key)
        assert figures[key] == pytest.approx(values.mean())
    assert sum(figures["by_day"]["net_return"]) == pytest.approx(figures["net_return"] * 2995 / 5)
    assert (result["rank_ic"] == figures["rank_ic"]) == (names == "A")
    assert figures["deciles"][0] < 0 < figures["deciles"][-1]
    assert (result["view"], result["significant"]) == ("time-series", True)
    assert not [line for _, line in evaluation_lines(result) if "n/a" in line]
    assert (tmp_path / "r.html").read_text().count("<img") == 3
    json.dumps(result, allow_nan=False)
    columns = table["time"], pd.factorize(table["instrument"])[0], table["score"], table["label"]
    validation = validation_figures(*map(np.asarray, columns))
    assert validation == pytest.approx({key: figures[key] for key in validation}, abs=1e-3)


def slow_noise(count, seed):
    """Return scores that change as slowly as a moving average does."""
    return np.convolve(np.random.default_rng(seed).normal(size=count + 19), np.ones(20), "valid")


def test_about_one_instrument_in_twenty_looks_significant_on_noise(tmp_path):
    store = build(tmp_path / "s", [f"N{n}" for n in range(300)], count=800)
    score = np.transpose([slow_noise(800, seed) for seed in range(1, 301)]).ravel()
    table = store.index.assign(date=store.index["time"], score=score)
    each = barstore.evaluate(table, store, view="time-series")["time_series"]["by_instrument"]
    for key in ("ic_t_nw", "rank_ic_t_nw", "net_return_t_nw"):
        assert 0.025 < np.mean(np.abs(each[key]) > 1.96) < 0.09, key


def test_instruments_that_move_together_are_no_more_evidence_than_one(tmp_path):
    store = build(tmp_path / "s", "AB", common=True)
    table = store.index.assign(date=store.index["time"], score=slow_noise(3000, 1).repeat(2))
    figures = barstore.evaluate(table, store)["time_series"]
    assert figures["rank_ic_t_nw"] == pytest.approx(figures["by_instrument"]["rank_ic_t_nw"][0])


def test_two_tables_of_one_instrument_are_compared_over_time(tmp_path):
    store = build(tmp_path / "s", "A")
    noise = store.index.assign(date=store.index["time"], score=slow_noise(3000, 1)).dropna()
    good = noise.assign(score=noise["score"] + 300 * noise["label"])
    [pair] = barstore.evaluate([good, noise], store)["pairs"]
    own, other = (stats.spearmanr(t["score"], t["label"]).statistic for t in (good, noise))
    assert pair["difference"] == pytest.approx(own - other)
    assert pair["difference_t_nw"] > 5
    assert pair["rank_correlation"] == pytest.approx(stats.spearmanr(good.score, noise.score)[0])
    with pytest.raises(barstore.BarstoreError, match="no date has two"):
        barstore.evaluate(good, store, view="cross-section")


def test_horizons_of_trading_time_are_judged_like_as_many_bars(tmp_path):
    rng = np.random.default_rng(0)
    times = pd.date_range("2024-03-04 00:01", periods=1200, freq="min").repeat(4)
    close = np.exp(rng.normal(0, 0.001, (1200, 4)).cumsum(0)).ravel()
    bars = pd.DataFrame({"date": times, "instrument": [*"ABCD"] * 1200, "close": close})
    scores = bars.assign(score=rng.normal(size=len(bars)))[times.minute % 10 == 0]
    results = []
    for horizons, chosen in (("2h,30m", "30m"), ("120,30", 30)):
        out = tmp_path / str(chosen)
        store = barstore.build(bars, out, lookback=1, every="10m", horizon=horizons)
        results.append(barstore.evaluate(scores, store, horizon=chosen, report=f"{out}.html"))
    spans, counts = results
    assert (spans["decay"]["horizon"], spans["overlap"]) == (["30m", "2h"], 3)
    assert spans["decay"]["rank_ic_t_nw"] == pytest.approx(counts["decay"]["rank_ic_t_nw"])
