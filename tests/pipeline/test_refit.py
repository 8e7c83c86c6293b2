"""A refit, and each fold of walk_forward, equals a store that was built with those dates."""

import pickle
import shutil

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import barstore
from barstore import BarstoreError
from grids import seeds
from markets import ROOT, assert_same_windows, contents, days, keyed, ragged, random_settings, raw

pytestmark = pytest.mark.filterwarnings("ignore::barstore.BarstoreWarning")


@pytest.mark.parametrize("seed", seeds(16, default=8))
def test_a_refit_equals_a_rebuild(seed, build, tmp_path):
    rng = np.random.default_rng(seed)
    boundaries = {"valid_from": "2024-03-05", "test_from": "2024-03-14", "embargo": seed % 3}
    for _ in range(20):  # some random markets have no window
        bars, settings = ragged(rng), random_settings(rng)
        settings["normalise"] = ["zscore", "robust", "minmax", "none"][seed % 4]
        try:
            store, rebuilt = build(bars, **settings), build(bars, **settings | boundaries)
            break
        except BarstoreError:
            continue
    else:
        pytest.fail("every market was refused")
    shutil.rmtree(store.path.parent / "bars")
    refitted = barstore.refit(store, tmp_path / "refitted", **boundaries)
    assert_same_windows(refitted, rebuilt, 1e-4)
    assert_allclose(refitted.stats.std, rebuilt.stats.std, 1e-5)
    assert refitted.manifest.settings == rebuilt.manifest.settings
    assert refitted.manifest.report["splits"] == rebuilt.manifest.report["splits"]


def test_boundaries_stay_unless_given_and_a_refitted_store_takes_more_bars(build):
    bars = keyed()
    early, settings = bars[bars["date"] < "2024-05-15"], {"lookback": 4, "valid_from": "2024-04-01"}
    store = build(early, **settings)
    store = barstore.refit(store, store.path, test_from="2024-05-01", overwrite=True)
    assert contents(store) == contents(build(early, test_from="2024-05-01", **settings))
    with pytest.raises(BarstoreError, match=r"--valid-from.*`none`"):
        barstore.refit(store, store.path, valid_from="2024-05-06", overwrite=True)
    barstore.refit(store, store.path, valid_from="2024-05-06", test_from="none", overwrite=True)
    rebuilt = build(bars, lookback=4, valid_from="2024-05-06")
    assert_same_windows(barstore.append(store.path, bars), rebuilt, 1e-4)


def test_padding_stays_zero_under_new_statistics(build, tmp_path):
    store = build(days(A=[1, 3, 8, 20]), lookback=2, min_lookback=1)
    refitted = barstore.refit(store, tmp_path / "refitted", valid_from="2024-03-06")
    assert_allclose(refitted.stats.mean, [5 / 3], 1e-5)
    assert refitted.windows(slice(None))[0, 0, 0] == 0


def test_statistics_from_before_an_append_or_from_another_store_are_fitted_again(build):
    bars = days(A=[1, 2, 3, 6])
    early = build(bars[:2], lookback=1)
    for store in (build(bars, lookback=1, stats_from=early.path), barstore.append(early, bars)):
        assert_allclose(store.stats.mean, [1.5])
        assert_allclose(barstore.refit(store, store.path, overwrite=True).stats.mean, [3], 1e-5)


def test_a_store_of_format_1_is_refitted(tmp_path):
    old = barstore.open(ROOT / "tests/fixtures/store-1")
    new = barstore.refit(old, tmp_path / "new", valid_from="2024-03-06")
    assert raw(new) == raw(old)
    assert_allclose(new.stats.mean, [8.25])
    assert new.index["split"].tolist() == ["purged"] * 2 + ["valid"] * 4


def test_what_cannot_be_refitted_is_refused(build, tmp_path):
    with pytest.raises(BarstoreError, match="clip"):
        barstore.refit(build(keyed(), lookback=2, clip=1), tmp_path / "a", valid_from="2024-04-01")
    store = build(keyed(), lookback=2)
    with pytest.raises(BarstoreError, match="before 2020-01-01"):
        barstore.refit(store, tmp_path / "a", valid_from="2020-01-01")
    with (store.path / "windows.f32").open("r+b") as file:
        file.write(b"oops")
    with pytest.raises(BarstoreError, match=r"damaged.*windows\.f32"):
        barstore.refit(store.path, tmp_path / "a", valid_from="2024-04-01")


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({}, {}),
        ({"min_lookback": 2, "missing": "mean", "normalise": "robust"}, {"features": ["b", "a"]}),
        ({"at": "10:00,15:00"}, {"relative": True, "train_days": 10}),
    ],
)
def test_each_fold_equals_a_store_built_for_it(build, settings, options, device):
    bars, settings = keyed(), settings | {"lookback": 6, "horizon": 2}
    bars.loc[::7, "a"] = np.nan
    store = build(bars, test_from="2024-05-20", **settings)
    folds = list(barstore.walk_forward(store, 3, valid_days=8, embargo=1, **options))
    options = options.copy()
    rolling = options.pop("train_days", None)
    dates = [store.index["date"][valid.indices].agg(["min", "max"]) for _, valid in folds]
    assert [f"{span['min']:%m-%d}" for span in dates] == ["04-16", "04-26", "05-08"]
    assert f"{dates[-1]['max']:%m-%d}" == "05-15"  # later labels would end in the test split
    for fold, (first, last) in zip(folds, dates, strict=True):
        start = rolling and np.busday_offset(first.date(), -rolling).item()
        rebuilt = build(bars, start=start, valid_from=first, embargo=1, **settings)
        for split, dataset in fold._asdict().items():
            wanted = barstore.WindowDataset(rebuilt, split, end=last, **options)[:]
            [batch] = barstore.loader(
                pickle.loads(pickle.dumps(dataset)), 999, shuffle=False, device=device
            )
            torch.testing.assert_close(
                [*batch], [*wanted], atol=1e-4, rtol=1e-4, check_device=False
            )
            torch.testing.assert_close(dataset[3][0], wanted[0][3], atol=1e-4, rtol=1e-4)
            assert_allclose(dataset.stats.mean, rebuilt.stats.mean, 1e-5)


def test_too_many_folds_are_refused_at_once(keyed_store):
    with pytest.raises(BarstoreError, match="folds or valid_days"):
        barstore.walk_forward(keyed_store, 10, valid_days=10)
