"""The methods of --normalise, and --clip."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import barstore
from barstore import BarstoreError, BarstoreWarning
from grids import seeds
from markets import contents, days, minutes, ragged

SETTINGS = {"lookback": 4, "every": 1, "valid_from": "2024-02-20", "missing": "drop"}


@pytest.mark.filterwarnings("ignore:prices jump")
@pytest.mark.parametrize("seed", seeds(4, default=2))
@pytest.mark.parametrize("method", ["robust", "minmax"])
def test_a_normaliser_is_that_of_the_stacked_training_windows(build, shrink, method, seed):
    bars = ragged(np.random.default_rng(seed))
    plain = build(bars, normalise="none", **SETTINGS)
    windows = plain.windows(slice(None)).astype(float)
    values = windows[plain.index["time"] < SETTINGS["valid_from"]].reshape(-1, 3)
    centre, scale = values.min(0), np.ptp(values, 0)
    if method == "robust":
        centre = np.median(values, 0)
        scale = 1.4826 * np.median(abs(values - centre), 0)
    shrink()
    store = build(bars, normalise=method, **SETTINGS)
    assert_allclose([store.stats.mean, store.stats.std], [centre, scale], rtol=1e-5, atol=1e-6)
    assert_allclose(store.windows(slice(None)), (windows - centre) / scale, atol=1e-4)
    expected = contents(store)
    shrink(chunk_rows=16, run_rows=16)
    assert contents(build(bars[::-1], normalise=method, threads=3, **SETTINGS)) == expected
    bars.loc[bars["date"] >= SETTINGS["valid_from"], "signal"] *= 9
    assert build(bars, normalise=method, **SETTINGS).manifest.stats == store.manifest.stats


def test_a_median_is_exact_among_neighbouring_floats(build):
    closes = 1e9 + np.random.default_rng(0).permutation(40_001) * 2.0**-20
    stats = build(minutes(A=closes), lookback=1, every=1, normalise="robust").stats
    assert (stats.mean[0], stats.std[0]) == (np.median(closes), 1.4826 * 10_000 * 2.0**-20)


def test_each_feature_has_its_own_method_and_limit(build):
    bars = days(A=[1, 2, 3, 4, 100]).assign(a=[5, 6, np.nan, 7, 10], b=[0, 10, 20, 30, 40])
    settings = {"normalise": "robust,a=min-max,b=none", "clip": {"close": 2}, "missing": "mean"}
    store = build(bars, lookback=1, **settings)
    expected = [np.array([-2, -1, 0, 1, 2 * 1.4826]) / 1.4826, [0, 0.2, 0.4, 0.4, 1], bars["b"]]
    assert_allclose(store.windows(slice(None))[:, 0].T, expected, atol=1e-6)
    again = build(bars, lookback=1, missing="mean", stats_from=store.path)
    assert contents(again) == contents(store)
    with pytest.raises(BarstoreError, match="--clip"):
        build(bars, lookback=1, stats_from=store.path, clip=3)


def test_a_feature_that_is_mostly_one_value_keeps_a_scale(build):
    with pytest.warns(BarstoreWarning, match="most of close is one value"):
        store = build(days(A=[5, 5, 5, 9]), lookback=1, normalise="robust")
    assert store.stats.std == pytest.approx([np.std([5, 5, 5, 9])])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"normalise": "rank"}, "--normalise.*zscore, robust"),
        ({"normalise": "nope=robust"}, "--normalise .*nope"),
        ({"clip": "-1"}, "--clip must be"),
    ],
)
def test_an_impossible_normaliser_is_refused(build, settings, message):
    with pytest.raises(BarstoreError, match=message):
        build(days(A=[1, 2]), lookback=1, **settings)


def test_a_run_refuses_a_store_with_another_clip(build, train, tmp_path):
    bars = days(A=[1, 2, 3], B=[4, 6, 9])
    train(build(bars, lookback=1), tmp_path / "run", model="linear")
    with pytest.raises(BarstoreError, match=r"statistics \(clip\)"):
        barstore.predict(tmp_path / "run", build(bars, lookback=1, clip=1))
