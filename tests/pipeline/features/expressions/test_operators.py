"""Each operator gives the slow answer, on ragged markets and on real bars."""

from fractions import Fraction
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from barstore.pipeline.features.expressions.alpha158 import ALPHA158
from grids import exhaustive, sampled

from .expression_markets import ACROSS, COLUMNS, evaluate, market, over_spans
from .slow_features import slow_values

DATA = Path(__file__).parents[5] / "shared/data"
SPANS = ["1", "2", "5", "12", "days=1", "days=3", '"today"']
NAN = np.nan


def assert_slow_answer(bars, texts, atol=1e-9):
    for text, found, expected in zip(
        texts, evaluate(bars, texts), slow_values(bars, texts), strict=True
    ):
        np.testing.assert_allclose(found, expected, rtol=2e-7, atol=atol, err_msg=text)


def series(*values):
    times = pd.date_range("2024-01-01", periods=len(values), freq="min")
    return pd.DataFrame({"date": times, "instrument": "A", "x": np.array(values, float)})


@pytest.mark.parametrize("span", SPANS)
@pytest.mark.parametrize("seed", [0, exhaustive(1), exhaustive(2)])
def test_operators_over_a_span(span, seed):
    assert_slow_answer(market(seed, instruments=3), over_spans("close", span))


@pytest.mark.parametrize(("span", "seed"), sampled([(s, n) for s in SPANS for n in (3, 4)], 2))
def test_a_level_of_1e9_costs_no_precision(span, seed):
    # Subtracting 1e9 is exact, so the slow answer on the remainder has no error from the level.
    bars, levels = market(seed, instruments=3), "first sum mean min max median quantile wma ema lag"
    texts = [text for text in over_spans("large", span) if text.split("(")[0] not in levels.split()]
    expected = slow_values(bars.assign(large=bars["large"] - 1e9), texts)
    np.testing.assert_allclose(evaluate(bars, texts), expected, rtol=1e-9, atol=1e-11)


def test_an_outlier_leaves_no_trace_once_it_is_out_of_the_span():
    values = np.random.default_rng(0).normal(size=60) * 1e-3
    texts = [text.replace("volume", "x * x") for text in over_spans("x", "7")]
    calm = evaluate(series(*values), texts)
    for at in range(8, 15):
        found = evaluate(series(*values[:at], 1e15, *values[at + 1 :]), texts)
        for text, row, expected in zip(texts, found, calm, strict=True):
            after = at + (28 if "ema" in text else 8)
            np.testing.assert_array_equal(row[after:], expected[after:], err_msg=text)


def test_a_constant_span_is_exact():
    texts = [f"{name}(x, 5)" for name in ("std", "slope", "mean", "wma", "skew", "kurt", "rsquare")]
    found = evaluate(
        series(7.3, 1e9, *[0.1] * 4, NAN, *[0.1] * 9), [*texts, "corr(x, bar_of_day, 5)"]
    )
    np.testing.assert_array_equal(found[:, 6:].T, [[0, 0, 0.1, 0.1, NAN, NAN, NAN, NAN]] * 10)


def test_equal_shares_are_ties():
    values = np.random.default_rng(0).integers(0, 2, 200)
    [found] = evaluate(series(*values), ["mean(x, 5)"])
    np.testing.assert_array_equal(found[4:], np.convolve(values, np.ones(5), "valid") / 5)


def test_sums_and_means_of_prices_are_rounded_once():
    prices = (12 + np.random.default_rng(0).integers(-1, 2, 500).cumsum() / 100).round(2)
    sums = [sum(map(Fraction, prices[at : at + 10])) for at in range(491)]
    found = evaluate(series(*prices), ["sum(x, 10)", "mean(x, 10)"])[:, 9:]
    assert found.T.tolist() == [[float(total), float(total / 10)] for total in sums]


@pytest.mark.parametrize("span", [300, 8_200])
def test_order_statistics_of_long_spans(span):
    random = np.random.default_rng(span)
    values = random.normal(size=2 * span + 500).cumsum().round()
    values[random.random(len(values)) < 0.1] = NAN
    texts = [f"median(x, {span})", f"quantile(x, {span}, 0.9)", f"rank(x, {span})"]
    pytest.importorskip("barstore.kernels.compiled_series")
    rolling = pd.Series(values).rolling(span, min_periods=1)
    expected = np.array([rolling.median(), rolling.quantile(0.9), rolling.rank(pct=True)])
    for reload in (False, True):
        found = evaluate(series(*values), texts, [span + 7, span + 8, 2 * span], reload)
        np.testing.assert_allclose(found[:, span - 1 :], expected[:, span - 1 :], rtol=1e-12)


def test_operators_on_one_bar_and_the_clock():
    texts = [
        f"(close - 500) {symbol} (volume / 100)"
        for symbol in ["+", "-", "*", "/", "**", "<", "<=", ">", ">=", "==", "!=", "&", "|"]
    ]
    texts += [
        f"{name}(close - 500)"
        for name in ["abs", "sign", "sqrt", "exp", "log", "log1p", "is_missing", "-", "~"]
    ]
    texts += ["minimum(close, volume)", "maximum(2, wild)", "clip(wild, -1, volume)", "exp(large)"]
    texts += [
        "where(volume, close, wild)",
        "fill(close, wild)",
        "1 ** close",
        "close ** 0",
        "1 + 2",
    ]
    texts += [
        "minute_of_day + 0",
        "bar_of_day + 0",
        "weekday + 0",
        'sum(1, "today")',
        "lag(close, 0)",
    ]
    assert_slow_answer(market(0), texts)


@pytest.mark.parametrize("group", ["", ", sector", ", close"])
def test_operators_across_instruments(group):
    bars = market(0, instruments=9, days=2)
    assert_slow_answer(bars, [f"{name}({x}{group})" for name in ACROSS for x in COLUMNS[:2]])


def test_ranks_of_a_wide_cross_section_with_any_distribution():
    random, n = np.random.default_rng(0), 3_000
    columns = {
        "normal": random.normal(size=n),
        "ties": random.integers(0, 5, n) * 1.0,
        "tails": random.standard_cauchy(n) ** 5,
        "powers": 2.0 ** random.integers(-1070, 1020, n),
        "edges": random.choice([-1.7e308, 0, 5e-324, 1.7e308], n),
    }
    names = [f"S{number:04}" for number in range(n)]
    bars = pd.DataFrame({"date": pd.Timestamp("2024-01-01"), "instrument": names, **columns})
    found = evaluate(bars, [f"cs_rank({name})" for name in columns])
    np.testing.assert_array_equal(found.T, bars[list(columns)].rank(pct=True))


def test_another_instrument():
    assert_slow_answer(market(0), ['of("S001", close)', 'close / of("S003", mean(close, 3))'])


def test_a_value_of_another_instrument_expires_after_trading_days():
    days = pd.to_datetime(["2024-01-04", "2024-01-05", "2024-01-08", "2024-01-09"])
    bars = pd.DataFrame(
        {"date": [*days, days[0]], "instrument": [*"AAAAB"], "x": [1.0, 2, 3, 4, 9]}
    )
    for cuts in ([], [1, 2, 3]):
        [found] = evaluate(bars, ['of("B", x)'], cuts, reload=True, max_age=2)
        np.testing.assert_array_equal(found, [9, 9, 9, NAN, 9])


def test_alpha158_by_hand():
    close = np.array([10.0, 11, 13, 12, 12, 16])
    bars = series(*close).assign(
        open=close - 1, high=close + 2, low=close - 4, close=close, volume=[1.0, 2, 4, 8, 4, 2]
    )
    found = dict(zip(ALPHA158, evaluate(bars, ALPHA158)[:, -1], strict=True))
    expected = {
        "KMID": 1 / 15, "KLOW2": 3 / 6, "KSFT": 2 / 15, "VWAP0": 46 / 48, "ROC5": 10 / 16,
        "MA5": 12.8 / 16, "BETA5": 0.9 / 16, "QTLU5": 13.6 / 16, "RANK5": 1, "RSV5": 9 / 11,
        "IMXD5": 4 / 5, "CNTP5": 3 / 5, "CNTD5": 2 / 5, "SUMN5": 1 / 8, "VMA5": 2, "VSUMD5": 1 / 13,
    }  # fmt: skip
    assert len(found) == 158 and np.isnan(found["MA10"])
    assert {name: found[name] for name in expected} == pytest.approx(expected)


@pytest.mark.skipif(not DATA.exists(), reason="needs the real panels")
@pytest.mark.parametrize("panel", ["csi300/bars", exhaustive("ashare-1m"), exhaustive("ashare-5m")])
def test_real_bars(panel):
    bars = pd.read_parquet(DATA / panel, columns=["date", "instrument", "close", "volume"])
    bars = bars[bars["instrument"].isin(bars["instrument"].unique()[:3]) & (bars["close"] != 0)]
    bars = bars.astype({"instrument": str, "close": float, "volume": float})
    bars = (
        bars.sort_values(["instrument", "date"])
        .groupby("instrument")
        .head(100 if "csi" in panel else 600)
    )
    texts = [text for span in ("20", "days=2", '"today"') for text in over_spans("close", span)]
    texts += [f"{name}(close / lag(close, 1))" for name in ACROSS]
    assert_slow_answer(bars.reset_index(drop=True), texts)
