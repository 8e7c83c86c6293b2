"""Each kind of label, several horizons, and labels from the user's table."""

import numpy as np
import pandas as pd
import pytest
from numpy import nan
from numpy.testing import assert_allclose, assert_array_equal

import barstore
from barstore import BarstoreError
from grids import seeds
from markets import ROOT, contents, days, ragged, write

pytestmark = pytest.mark.filterwarnings("ignore::barstore.BarstoreWarning")


def day_prices(bars, label):
    """Return the price that the label uses, by trading day and instrument, computed by pandas."""
    bars = bars[bars["close"] != 0].replace([np.inf, -np.inf], nan).sort_values("date")
    by_day = bars.groupby([bars["date"].dt.normalize(), "instrument"])
    if label == "next-open":
        prices = by_day["open"].agg(lambda opens: opens.iloc[0])
    else:
        sums = by_day[["amount", "volume"]].sum(skipna=False)
        prices = (sums["amount"] / sums["volume"]).where(sums["volume"] > 0)
    return prices.where(prices > 0).unstack()


@pytest.mark.parametrize("label", ["next-open", "vwap"])
@pytest.mark.parametrize("seed", seeds(6, default=3))
def test_day_labels_equal_pandas_however_the_bars_are_cut(build, shrink, label, seed):
    rng = np.random.default_rng(seed)
    bars = ragged(rng, missing=0.01)
    bars["volume"] = bars["volume"].abs()
    bars["open"], bars["amount"] = bars["close"].shift(), bars["volume"] * bars["close"]
    decisions = [{}, {"at": "10:00,14:00"}, {"every": 3}][seed % 3]
    settings = {"features": "signal", "lookback": 3, "label": label, "horizon": "2,1", **decisions}
    store, prices = build(bars, **settings), day_prices(bars, label)
    keys = pd.MultiIndex.from_frame(store.index[["date", "instrument"]])
    for horizon in (1, 2):
        expected = (prices.shift(-1 - horizon) / prices.shift(-1) - 1).stack().reindex(keys)
        assert expected.notna().any()
        assert_allclose(store.index[f"label_{horizon}"], expected, rtol=1e-12, atol=1e-14)
    assert_array_equal(store.index["label"], store.index["label_2"])
    shrink(chunk_rows=16, run_rows=50, batch_rows=25)
    assert contents(build(bars.sample(frac=1, random_state=0), **settings)) == contents(store)


def test_next_open_starts_the_day_after_and_is_purged_a_day_earlier(build):
    bars = days(A=[1, 1, 1, 1, 1, 1]).assign(open=[10, 20, 30, 60, 30, 33])
    store = build(bars, lookback=1, label="next-open", valid_from="2024-03-08")
    assert_allclose(store.index["label"], [0.5, 1, -0.5, 0.1, nan, nan])
    assert store.index["split"].tolist() == ["train"] * 2 + ["purged"] * 2 + ["valid"] * 2


@pytest.fixture(params=["built now", "the fixture of format 2"])
def two_horizons(request, build):
    if request.param != "built now":
        return barstore.open(ROOT / "tests/fixtures/store-2-horizons")
    bars = days(A=[1, 2, 4, 5, 10, 20], B=[1, 1, 3, 6, None, 6])
    return build(bars, lookback=1, horizon=[1, 3], valid_from="2024-03-08")


def test_purging_follows_the_latest_exit_that_a_window_has(two_horizons):
    index = two_horizons.index.set_index("instrument")
    assert two_horizons.horizons == [1, 3]
    assert_allclose(index.loc["A", "label_3"], [4, 4, 4, nan, nan, nan])
    assert_allclose(index.loc["B", "label_3"], [5, nan, 1, nan, nan])
    assert index.loc["A", "split"].tolist() == ["train", *["purged"] * 3, "valid", "valid"]
    assert index.loc["B", "split"].tolist() == ["train", "train", "purged", "train", "valid"]


def test_the_dataset_chooses_the_horizon(two_horizons):
    assert barstore.WindowDataset(two_horizons)[:][1].tolist() == [1, 0, 2]
    assert barstore.WindowDataset(two_horizons, horizon=3)[:][1].tolist() == [4, 5]
    with pytest.raises(BarstoreError, match=r"horizon 2.* 1, 3"):
        barstore.WindowDataset(two_horizons, horizon=2)


CODES = days(**{"000001": [1, 2, 3, 4], "NA": [5, 6, 7, 8]}).rename(columns={"close": "price"})
LABELS = pd.DataFrame(
    {
        "date": pd.to_datetime(
            ["2024-03-04", "2024-03-05", "2024-03-04", "2024-03-07", "2024-03-04"]
        ),
        "instrument": ["000001", "000001", "NA", "NA", "1"],
        "value": [0.5, -2, nan, 7, 9],
    }
)


@pytest.mark.parametrize("name", ["labels.csv", "labels.csv.gz", "labels.parquet"])
def test_the_users_labels_go_to_their_windows_and_are_purged_by_the_horizon(build, tmp_path, name):
    path = tmp_path / name
    write(LABELS, path) if name.endswith("parquet") else LABELS.to_csv(path, index=False)
    store = build(CODES, lookback=1, labels=path, horizon=2, valid_from="2024-03-07")
    assert_array_equal(store.index["label"], [0.5, nan, -2, nan, nan, nan, nan, 7])
    assert store.index["split"][[0, 2, 7]].tolist() == ["train", "purged", "valid"]
    assert store.table["exit_time"][7].as_py() == pd.Timestamp("2024-03-11 15:00")
    assert store.manifest.report["notes"][-1].startswith("1 label of")
    cut = build(CODES, lookback=1, labels=path, horizon=2, end="2024-03-06")
    assert_array_equal(cut.index["label"], [0.5, nan, nan, nan, nan, nan])


def test_the_users_labels_with_times_go_to_that_decision_alone(build, tmp_path):
    bars = pd.concat([CODES, CODES.assign(date=CODES["date"] - pd.Timedelta(hours=1))])
    path = write(
        LABELS.assign(date=LABELS["date"] + pd.Timedelta(hours=14)), tmp_path / "labels.parquet"
    )
    index = build(bars, lookback=1, every=1, labels=path).index.dropna()
    assert (index["time"].dt.hour.tolist(), index["label"].tolist()) == ([14] * 3, [0.5, -2, 7])


def test_a_dry_run_counts_the_same_labels(tmp_path):
    source = write(days(A=[1, 2, 3, 4]).assign(volume=1, amount=2), tmp_path / "bars.parquet")
    settings = {"lookback": 1, "features": "close", "label": "vwap", "dry_run": True}
    assert barstore.build(source, tmp_path / "s", **settings)["labelled"] == 2


def test_mistakes_are_explained(build, tmp_path):
    path = write(LABELS.assign(instrument=list("VWXYZ")), tmp_path / "labels.parquet")
    for settings, message in (
        ({"label": "vwap"}, "'amount'.*--label vwap"),
        ({"labels": path}, "'V'.*'000001'"),
        ({"labels": path, "horizon": "1,2"}, "one --horizon"),
        ({"labels": tmp_path / "none.csv"}, r"none\.csv"),
        ({"horizon": "1,x"}, "--horizon must be"),
    ):
        with pytest.raises(BarstoreError, match=message):
            build(CODES, lookback=1, **settings)
