"""`--universe` and `--adjust`: who was a member, and what a price was worth, on each day."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import barstore
from barstore import BarstoreError, BarstoreWarning
from barstore.pipeline.sources.side_tables import universe as universe_module
from markets import contents, days, decided, raw, trading, write

BARS = days(**{"001": [1, 2, 3, 4, 5], "B": [11, 12, 13, 14, 15], "C": [7] * 5})


@pytest.mark.parametrize(
    "content",
    [
        "date,code\n2024-03-05,001\n2024-03-06,001\n2024-03-08,001\n2024-03-07,B\n2024-03-08,B\n",
        "Instrument;Start;End\n001;20240305;20240306\nB;20240307;\n001;20240308;99991231\nZ;20240305;\n",
        "001\t2024-03-05\t2024-03-05\n001\t2024-03-05\t2024-03-06\n001\t2024-03-08\t2030-01-01\nB\t2024-03-07\t2030-01-01\n",
        "2024-03-05,001\n2024-03-06,001\n2024-03-08,001\n2024-03-07,B\n2024-03-08,B\n",
        pd.DataFrame(
            {
                "symbol": ["001", "001", "B"],
                "start": pd.to_datetime(["2024-03-05", "2024-03-08", "2024-03-07"]),
                "end": pd.to_datetime(["2024-03-06", None, None]),
            }
        ),
    ],
)
def test_members_decide_and_their_windows_look_further_back(build, saved, tmp_path, content):
    universe = (
        saved(content, "u.csv")
        if isinstance(content, str)
        else write(content, tmp_path / "u.parquet")
    )
    with pytest.warns(BarstoreWarning, match="no member on 1 trading day, the first on 2024-03-04"):
        store = build(BARS, lookback=2, universe=universe)
    windows = [[1, 2], [2, 3], [13, 14], [4, 5], [14, 15]]
    assert (raw(store), decided(store, "date")) == (
        windows,
        ["03-05", "03-06", "03-07", "03-08", "03-08"],
    )
    assert store.index["label"][1] == pytest.approx(4 / 3 - 1)  # it exits after leaving
    assert store.stats.mean == pytest.approx([np.mean(windows)])
    assert store.manifest.report["left_out"]["not_in_universe"] == 10


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("code,weight\n001,0.5\n", "name them date and instrument"),
        ("date,code,active\n2024-03-05,B,0\n", "column 'active', but every row counts"),
        ("date,code\n", "one table with rows"),
        ("date,code\n2024-03-05,B\n2024-03-05,\n", "line 3: column 'code' is empty"),
        ("code,start,end\nB,2024-03-07,later\n", "line 2: column 'end' .* not a date"),
        ("code,start,end\nB,2024-03-07,2024-03-01\n", "line 2: column 'end' .* before the start"),
        ("code,start,end\nB,2024-03-07,\nC,soon,\n", "line 3: column 'start' holds 'soon'"),
        ("date,code\n2024-03-05,1\n", "it has '1'.*with '001'"),
    ],
)
def test_a_universe_with_a_mistake_is_explained(build, saved, content, message):
    with pytest.raises(BarstoreError, match=message):
        build(BARS, lookback=1, universe=saved(content, "u.csv"))


def test_periods_may_nest_and_may_be_merged_while_reading(tmp_path, monkeypatch):
    monkeypatch.setattr(universe_module, "_ROWS_BEFORE_MERGING", 1)
    starts, ends = np.array([[1, 2, 9, 8, 8], [5, 3, 9, 8, 8]], "M8[D]").astype("M8[s]")
    periods = pd.DataFrame({"code": "A", "start": starts, "end": ends})
    periods.to_parquet(path := tmp_path / "u.parquet", row_group_size=2)
    universe, all_days = universe_module.Universe.read(path, None), np.arange(11)
    is_member = universe.holds(universe.ids(["A"] * 11), all_days)
    assert all_days[is_member].tolist() == [1, 2, 3, 4, 5, 8, 9]
    assert universe.empty_days(all_days).tolist() == [0, 6, 7, 10]


def test_labels_and_the_universe_accept_the_same_vendor_headers(build, saved):
    content = "Export\ntrade_date;ts_code;label\n20240304;001;0,5\n20240305;B;-2,25\nTotal;;\n"
    path = saved(content, "both.csv")
    with pytest.warns(BarstoreWarning, match="no member"):
        store = build(BARS, lookback=1, universe=path, labels=path)
    assert store.index["label"].tolist() == [0.5, -2.25]
    assert "below the table" in " ".join(store.manifest.report["notes"])


def test_predict_keeps_to_the_universe_unless_told(build, train, saved, tmp_path):
    universe = saved("code,start,end\nB,2024-01-01,\n", "u.csv")
    train(build(BARS, lookback=1, universe=universe), tmp_path / "run", model="linear")
    assert set(barstore.predict(tmp_path / "run", BARS)["instrument"]) == {"B"}
    assert len(barstore.predict(tmp_path / "run", BARS, universe="*")) == len(BARS)


def split_bars():
    """Return bars without a stock split, and the same bars with a 2-for-1 split on day three."""
    bars = trading(pd.bdate_range("2024-03-04", periods=5).date, "09:31-09:34")
    unsplit = bars.assign(
        open=bars["close"] - 1, volume=10.0, amount=bars["close"] * 10, rsi=50 + bars.index
    )
    factor = np.where(bars["date"] < "2024-03-06", 1.0, 2.0)
    return unsplit, unsplit.assign(
        close=unsplit["close"] / factor, open=unsplit["open"] / factor, factor=factor
    )


@pytest.mark.parametrize("label", ["close", "next-open"])
def test_a_split_is_no_return(build, label, recwarn):
    unsplit, traded = split_bars()
    store = build(traded, lookback=6, adjust="factor", label=label)
    assert contents(store) == contents(build(unsplit, lookback=6, label=label))
    assert not [warning for warning in recwarn if "split" in str(warning.message)]


def test_a_vwap_label_is_adjusted_too(build):
    unsplit, traded = split_bars()
    traded["volume"] *= traded["factor"]
    labels = [
        build(bars, lookback=1, label="vwap", adjust=factor).index["label"]
        for bars, factor in ((unsplit, None), (traded, "factor"))
    ]
    assert_allclose(*labels)


def test_an_unadjusted_split_gets_a_warning(build):
    with pytest.warns(BarstoreWarning, match=r"A on 2024-03-06, from 1001.75 to 501\b.*--adjust"):
        build(split_bars()[1], lookback=1)


@pytest.mark.parametrize("factor", [np.nan, 0.0, np.inf])
def test_a_traded_bar_needs_a_usable_factor_and_a_placeholder_does_not(build, factor):
    traded = split_bars()[1]
    traded.loc[2, ["close", "factor"]] = 0, factor
    settings = {"lookback": 4, "adjust": "factor", "features": "close"}
    assert contents(build(traded, **settings)) == contents(build(traded.drop(2), **settings))
    traded.loc[6, "factor"] = factor
    with pytest.raises(BarstoreError, match=f"row 7: column 'factor' holds {factor}"):
        build(traded, **settings)


def test_only_prices_are_adjusted_and_a_query_sees_them_so(build):
    unsplit, traded = (
        bars.assign(close_ret=bars.index, is_open=bars.index % 2) for bars in split_bars()
    )
    sql = "SELECT *, close / lag(close) OVER (ORDER BY time) AS move FROM bars"
    assert contents(build(traded, lookback=1, adjust="factor", sql=sql)) == contents(
        build(unsplit, lookback=1, sql=sql)
    )
