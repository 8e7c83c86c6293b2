import json
import re

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import barstore
from barstore.cli.app import _app
from markets import assert_same_windows, trading

pytestmark = pytest.mark.filterwarnings("ignore::barstore.BarstoreWarning")
DATES = pd.bdate_range("2024-03-04", periods=8).date


def market():
    bars = trading(DATES, "09:31-10:30", names="ABC")
    return bars.assign(high=bars["close"] + 1, low=bars["close"] - 1)


def flawed():
    """Return the market with one or two flaws of each kind except price jumps."""
    bars = market()
    name, day, minute = bars["instrument"], bars["date"].dt.day, bars["date"].dt.minute
    bars.loc[(name == "B") & (day == 5) & (minute.isin([40, 41])), "high"] = 1
    bars.loc[(name == "C") & (day == 7), "close"] = 1280
    removed = (
        (day == 6) | ((name == "A") & (day == 8)) | ((name == "B") & (day == 11) & (minute == 0))
    )
    bars = bars[~removed & ~((name == "C") & (day == 12) & (minute % 5 > 0))]
    return pd.concat([bars, bars[bars["high"] == 1]])


def findings(store):
    return {
        kind: (found["count"], found["example"])
        for kind, found in store.manifest.report["quality"].items()
        if found["count"]
    }


def test_clean_bars_have_no_finding(build):
    assert findings(build(market(), lookback=1)) == {}


@pytest.mark.parametrize("sizes", [{}, {"chunk_rows": 16, "run_rows": 16}])
def test_each_flaw_is_counted_with_an_example(build, shrink, sizes):
    shrink(**sizes)
    assert findings(build(flawed(), lookback=1)) == {
        "missing_days": (1, "2024-03-06"),
        "absent_days": (1, "A on 2024-03-08"),
        "short_days": (2, "B on 2024-03-11, with 59 bars of 60"),
        "high_below_low": (2, "B at 2024-03-05 09:40:00"),
        "frozen_days": (1, "C on 2024-03-07"),
        "mixed_bar_lengths": (1, "C on 2024-03-12, with bars of 5 min"),
    }
    assert set(findings(build(flawed(), lookback=1, start="2024-03-11"))) == {
        "short_days",
        "mixed_bar_lengths",
    }


@pytest.mark.parametrize(
    ("closes", "expected"),
    [
        ([100, 100, 75, 75], {"price_jumps": (1, "A on 2024-03-05, from 100 to 75")}),
        ([100, 100, 200, 200], {"price_jumps": (1, "A on 2024-03-05, from 100 to 200")}),
        ([100, 100, 80, 80], {}),  # within a daily limit
        ([50, 100, 50, 50], {}),  # one bad price before the night
        ([100, 100, 50, 100], {}),  # and one after it
    ],
)
def test_an_overnight_jump_counts_only_between_calm_bars(build, closes, expected):
    bars = trading(DATES[:2], "09:31-09:32").assign(close=closes)
    assert findings(build(bars, lookback=1)) == expected


def test_a_market_that_trades_at_weekends_can_miss_a_sunday(build):
    bars = trading(pd.date_range("2024-03-04", periods=9).date, "09:31-09:32")
    store = build(bars[bars["date"].dt.day != 10], lookback=1)
    assert findings(store) == {"missing_days": (1, "2024-03-10")}


def test_where_every_day_differs_only_one_under_half_the_usual_is_short(build):
    lengths = zip(DATES, [20, 18, 22, 15, 21, 5, 19, 23], strict=True)
    bars = pd.concat([trading([date], f"09:01-09:{length:02}") for date, length in lengths])
    short_days = findings(build(bars, lookback=1))["short_days"]
    assert short_days == (1, "A on 2024-03-11, with 5 bars of 20")


def test_inspect_prints_the_findings_and_draws_a_page(build, tmp_path):
    name = "<script>$x_$</script>"
    bars = flawed().rename(columns={"low": name}).replace({"instrument": {"A": name}})
    store = build(bars, lookback=5, valid_from="2024-03-11")

    def inspect(*flags):
        words = ["inspect", str(store.path), *map(str, flags)]
        done = CliRunner().invoke(_app("inspect"), words, catch_exceptions=False)
        assert (done.exit_code, done.stderr) == (0, "")
        return done.stdout

    assert "2 short days, such as B on 2024-03-11" in inspect()
    facts = json.loads(inspect("--report", page := tmp_path / "store.html", "--json"))
    html = page.read_text()
    assert html.count("<img") == 3 + 3 + 4
    assert "<script" not in html
    assert not re.search(r'(src|href)="(?!data:)', html)
    assert (facts["report"], facts["quality"]["frozen_days"]["count"]) == (str(page), 1)


NAN = float("nan")
OHLC = ["open", "high", "low", "close"]


@pytest.mark.parametrize(
    ("written", "read"),
    [
        ([0, 41, 39, 40], [NAN, 41, 39, 40]),
        ([-1, 41, 39, 40], [NAN, 41, 39, 40]),
        ([40, 0, 39, 40], [40, NAN, 39, 40]),
        ([40, 41, 0, 40], [40, 41, NAN, 40]),
        ([40, 41, -999, 40], [40, 41, NAN, 40]),
        ([0, 41, 0, 40], [NAN, 41, NAN, 40]),
        ([0, 0, 0, 40], [NAN, NAN, NAN, 40]),
        ([-1, -1, -1, 2], [NAN, NAN, NAN, 2]),
        ([0, 4, 1, 2], [NAN, 4, 1, 2]),
        ([0, 1, -2, -1], None),  # the rest are bars of a spread
        ([-3, -1, -4, -2], None),
        ([0, 2, 0, 1], None),
        ([1, 1, -1, 1], None),
        ([0.5, 0.6, -0.01, 0.5], None),
        ([-0.01, 0.5, -0.01, 0.5], None),
    ],
)
def test_a_price_of_zero_or_less_is_missing_unless_its_bar_trades_there(build, written, read):
    before = [5, 7, 4, 6]
    bars = trading(DATES[:1], "09:31-09:32").drop(columns="close")
    bars[OHLC] = np.array([before, written], float)
    store, is_missing = build(bars, lookback=1, every=1), np.isnan(read or written)
    values = store.windows([1]).ravel() * store.stats.std + store.stats.mean
    assert values == pytest.approx(np.where(is_missing, before, written), abs=1e-3)
    assert store.manifest.report["quality"]["zero_prices"]["count"] == is_missing.sum()


def with_bad_values():
    bars = market().assign(open=lambda bars: bars["close"], volume=100.0)
    bars["amount"] = bars["close"] * bars["volume"]
    name, day, minute = bars["instrument"], bars["date"].dt.day, bars["date"].dt.minute
    bars.loc[(name != "A") & day.isin([5, 12]) & (minute == 31), "open"] = 0
    bars.loc[(name == "C") & day.isin([6, 13]) & (minute == 45), "volume"] = -5
    bars.loc[(name == "A") & day.isin([7, 11]), "volume"] = 1
    bars.loc[(name == "B") & (minute == 31), ["volume", "amount"]] = 0
    return bars


BAD_VALUES = {
    "zero_prices": (4, "the open of B at 2024-03-05 09:31:00"),
    "negative_volumes": (2, "C at 2024-03-06 09:45:00"),
    "amount_out_of_range": (2, "A on 2024-03-07, where it is 100 times the close"),
}


def test_bad_values_are_counted_alike_in_any_layout_and_after_an_append(build, shrink):
    bars, settings = with_bad_values(), {"lookback": 3, "every": 7, "valid_from": "2024-03-07"}
    whole, first = build(bars, **settings), build(bars[bars["date"] < "2024-03-09"], **settings)
    barstore.append(first.path, bars)
    shrink(chunk_rows=64, run_rows=64, batch_rows=16)
    mixed = bars.sample(frac=1, random_state=0)
    for store in (whole, barstore.Store(first.path), build([mixed[:99], mixed[99:]], **settings)):
        assert findings(store) == BAD_VALUES
    assert_same_windows(barstore.Store(first.path), whole)


@pytest.mark.parametrize("multiple", [100, 0.01])
@pytest.mark.parametrize("row", [1, 7, -2])
def test_one_bar_with_a_wrong_amount_is_found(build, row, multiple):
    bars = market().assign(volume=2.0, amount=lambda bars: 2 * bars["close"])
    bars.iloc[row, bars.columns.get_loc("amount")] *= multiple
    name, time = bars.iloc[row][["instrument", "date"]]
    example = f"{name} on {time:%Y-%m-%d}, where it is {multiple} times the close"
    assert findings(build(bars, lookback=1)) == {"amount_out_of_range": (1, example)}


def test_a_query_keeps_the_zeros_of_a_spread(build):
    bars = trading(DATES[:1], "09:31-09:32").assign(open=1.0, high=1.0, low=[1.0, 0.0], close=1.0)
    query = "SELECT * REPLACE (+open AS open, +high AS high, +low AS low) FROM bars"
    assert "zero_prices" in findings(build(bars, lookback=1, every=1))
    store = build(bars, lookback=2, features="low", normalise="none", sql=query)
    assert store.windows([0]).ravel().tolist() == [1, 0]


def test_adjusted_prices_are_compared_with_an_adjusted_amount(build):
    bars = market().assign(volume=2, amount=lambda bars: 2 * bars["close"], factor=9)
    assert findings(build(bars, lookback=1, adjust="factor")) == {}


def test_a_column_that_a_query_computes_is_not_taken_for_a_price(build):
    query = "SELECT * REPLACE (low - close + 1 AS low) FROM bars"
    assert "zero_prices" not in findings(build(market(), lookback=1, sql=query))
