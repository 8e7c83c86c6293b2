"""Each kind of label, several horizons, and labels from the user's table."""

import numpy as np
import pandas as pd
import pytest
from numpy import nan
from numpy.testing import assert_allclose, assert_array_equal

import barstore
from barstore import BarstoreError, BarstoreWarning
from grids import exhaustive, seeds
from markets import PANELS, ROOT, contents, days, ragged, trading, write

pytestmark = pytest.mark.filterwarnings("ignore::barstore.BarstoreWarning")


def day_prices(bars, label):
    """Return the price that the label uses, by trading day and instrument, computed by pandas."""
    bars = bars[bars["close"] != 0].replace([np.inf, -np.inf], nan).sort_values("date")
    by_day = bars.groupby([bars["date"].dt.normalize(), "instrument"])
    if label == "next-open":
        prices = by_day["open"].agg(lambda opens: opens.iloc[0])
    else:
        sums = by_day[["amount", "volume"]].agg(lambda values: values.sum(skipna=False))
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


def test_purging_follows_the_longest_horizon(two_horizons):
    index = two_horizons.index.set_index("instrument")
    assert two_horizons.horizons == [1, 3]
    assert_allclose(index.loc["A", "label_3"], [4, 4, 4, nan, nan, nan])
    assert_allclose(index.loc["B", "label_3"], [5, nan, 1, nan, nan])
    assert index.loc["A", "split"].tolist() == ["train", *["purged"] * 3, "valid", "valid"]
    second = "train" if "fixtures" in two_horizons.path.parts else "purged"  # its exit is absent
    assert index.loc["B", "split"].tolist() == ["train", second, "purged", "train", "valid"]


def test_the_dataset_chooses_the_horizon(two_horizons):
    assert barstore.WindowDataset(two_horizons)[:][1].tolist()[:2] == [1, 0]
    assert barstore.WindowDataset(two_horizons, horizon=3)[:][1].tolist() == [4, 5]
    with pytest.raises(BarstoreError, match=r"horizon 2.* 1, 3"):
        barstore.WindowDataset(two_horizons, horizon=2)


DAYS = [str(day.date()) for day in pd.bdate_range("2024-03-04", periods=16)]
KINDS = [
    {"horizon": "1,4"},
    {"horizon": "4,1", "at": "09:33,09:36", "embargo": 1},
    {"horizon": "2,30", "every": 1},
    {"horizon": "1,4", "label": "next-open"},
    {"horizon": "1,4", "label": "vwap", "every": 3},
]


def walk(rng, names="ABCDEF"):
    """Return eight bars a day of a random walk, with amounts that agree with it."""
    bars = trading(DAYS, "09:31-09:38", names=names)
    steps = pd.Series(rng.normal(0, 0.002, len(bars)))
    close = 50 * np.exp(steps.groupby(bars["instrument"]).cumsum())
    volume = rng.integers(100, 1000, len(bars)).astype(float)
    return bars.assign(close=close, open=close + 0.01, volume=volume, amount=close * volume)


def damaged(bars, rng, first_day):
    """From `first_day` on, delete and spoil random days and bars, and delist A."""
    late = bars["date"] >= first_day
    day = bars.groupby(["instrument", bars["date"].dt.date]).ngroup()
    gone = (rng.random(day.max() + 1) < 0.3)[day] | (rng.random(len(bars)) < 0.2)
    bars = bars.copy()
    bars.loc[late & (rng.random(len(bars)) < 0.2), ["close", "open", "amount"]] = nan
    return bars[~(late & (gone | (bars["instrument"] == "A")))]


@pytest.mark.parametrize("settings", KINDS)
@pytest.mark.parametrize("seed", seeds(5, default=1))
def test_bars_after_the_boundary_do_not_choose_the_training_windows(build, settings, seed):
    bars = walk(rng := np.random.default_rng(seed))
    trained = []
    for source in (bars, damaged(bars, rng, DAYS[10]), bars[bars["date"] < DAYS[11]]):
        index = build(source, as_is=True, lookback=2, valid_from=DAYS[10], **settings).index
        index = index[index["split"] == "train"].filter(regex="time|instrument|label_")
        trained.append(index.dropna(thresh=3).astype(str).to_numpy().tolist())
    assert trained[0]
    assert trained[0] == trained[1] == trained[2]


@pytest.mark.parametrize("settings", KINDS)
@pytest.mark.parametrize("seed", seeds(5, default=1))
def test_appends_move_the_exits_that_were_only_due_as_a_rebuild_does(build, settings, seed):
    rng = np.random.default_rng(seed)
    bars = damaged(walk(rng), rng, DAYS[6])
    bars.loc[bars["date"].dt.day % 5 == 0, "volume"] /= 100
    settings = {**settings, "lookback": 2, "valid_from": DAYS[9], "as_is": True}
    store = build(bars[bars["date"] < DAYS[7]], **settings)
    for cut in (f"{DAYS[8]} 09:34", DAYS[12], "2025"):
        store = barstore.append(store, known := bars[bars["date"] < cut])
        assert (
            store.table.to_pandas()
            .drop(columns="start")
            .equals(
                build(known, stats_from=store.path, **settings)
                .table.to_pandas()
                .drop(columns="start")
            )
        )


@pytest.mark.parametrize(
    ("column", "factor", "changed_days", "wrong_days"),
    [
        ("volume", 0.01, [5], [3, 4]),  # lots on one day
        ("close", 1 / 3, range(6), range(5)),  # adjusted for a split, unlike the amount
        ("close", 0.97, range(6), [4]),  # adjusted for a dividend, which spoils only one return
    ],
)
def test_no_label_comes_from_a_vwap_that_disagrees_with_the_closes(
    build, shrink, column, factor, changed_days, wrong_days
):
    bars, settings = walk(np.random.default_rng(0), "AB"), {"lookback": 1, "label": "vwap"}
    expected = build(bars, **settings).index.set_index(["instrument", "date"])["label"]
    assert expected.count() == 2 * (len(DAYS) - 2)
    expected.loc["B", [DAYS[n] for n in wrong_days]] = nan
    is_changed = bars["date"].dt.strftime("%F").isin([DAYS[n] for n in changed_days])
    bars.loc[is_changed & (bars["instrument"] == "B"), column] *= factor
    shrink(chunk_rows=32)
    with pytest.warns(BarstoreWarning, match=rf"left out {len(wrong_days)} label.*for B it is"):
        assert_array_equal(build(bars, **settings).index["label"], expected)


@pytest.mark.parametrize("adjust", [None, "factor"])
def test_a_vwap_on_another_scale_is_refused_with_a_query_that_corrects_it(build, adjust):
    bars = walk(np.random.default_rng(0), "A").assign(factor=3.0)
    bars["amount"] *= 3  # a contract's multiplier, or an amount that is adjusted already
    settings = {"lookback": 1, "label": "vwap", "features": "close", "adjust": adjust}
    with pytest.raises(BarstoreError, match="A it is 3 times the close on 2024-03-05") as error:
        build(bars, **settings)
    store = build(bars, sql=str(error.value).split('"')[1], **settings)
    assert store.index["label"].count() == len(DAYS) - 2


@pytest.mark.skipif(not PANELS.exists(), reason="the real panels are not present")
@pytest.mark.parametrize("panel", [exhaustive("csi300/bars"), exhaustive("ashare-5m")])
def test_real_splits_are_not_vwap_returns(build, panel):
    labels = build(PANELS / "data" / panel, lookback=1, label="vwap").index["label"]
    assert labels.min() > -0.2
    assert labels.count() > 0.85 * len(labels)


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
    source = write(days(A=[2, 2, 2, 2]).assign(volume=1, amount=2), tmp_path / "bars.parquet")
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
