"""The book equals one worked out by hand and a slow one, and never trades on later prices."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from barstore import BarstoreError, BarstoreWarning
from barstore.cli.model_commands import backtest as command
from barstore.train.evaluation.backtest.result import summary_rows
from barstore.train.evaluation.backtest.run import backtest
from grids import seeds
from markets import write

pytestmark = pytest.mark.filterwarnings("ignore::barstore.BarstoreWarning")

DAYS = pd.bdate_range("2024-03-04", periods=60)  # from a Monday


def daily(**prices):
    """Return daily bars from each instrument's pairs of open and close. None is a suspension."""
    rows = [
        (day, name, *pair)
        for name, pairs in prices.items()
        for day, pair in zip(DAYS, pairs, strict=False)
        if pair
    ]
    bars = pd.DataFrame(rows, columns=["date", "instrument", "open", "close"])
    return bars.astype({"open": float, "close": float})


def ranked(*orders):
    """Return scores from each day's instruments, the best first."""
    rows = [(DAYS[n], x, -rank) for n, order in enumerate(orders) for rank, x in enumerate(order)]
    return pd.DataFrame(rows, columns=["date", "instrument", "score"])


BARS = daily(
    A=[(10, 10), (10, 11), (12, 12), None, (15, 15), (15, 14)],
    B=[(20, 20), (20, 19), (18, 18), (18, 20), (20, 21), (21, 22)],
    C=[(5, 5), (5, 5), (6, 6), (6, 6), (6, 7), (7, 8)],
)
SCORES = ranked("ABC", "ACB", "CBA", "CBA", "CBA")


def ragged(rng):
    """Return scores and intraday bars, with suspensions, late listings, holes and ties."""
    times = (DAYS[:30].to_numpy()[:, None] + pd.to_timedelta(["10h", "11h", "15h"]).values).ravel()
    frames = []
    for number in range(12):
        closes = 20 * np.exp(np.cumsum(rng.normal(0, 0.02, len(times))))
        opens = closes * np.exp(rng.normal(0, 0.02, len(times)))
        opens[rng.random(len(times)) < 0.1] = np.nan
        bars = pd.DataFrame({"date": times, "instrument": f"S{number}", "open": opens})
        trades = (rng.random(30) > 0.15) & (np.arange(30) >= rng.integers(-20, 15))
        bars["close"] = np.where(np.repeat(trades, 3), closes, 0)  # placeholders
        frames.append(bars[rng.random(len(times)) > 0.1])
    bars = pd.concat(frames).sample(frac=1, random_state=0)
    days = np.unique(bars["date"][bars["close"] != 0].dt.normalize())[rng.integers(9) : -2]
    pairs = pd.MultiIndex.from_product([days, [f"S{n}" for n in range(13)]])
    scores = pairs.to_frame(index=False, name=["date", "instrument"]).sample(frac=0.85)
    scores["score"] = rng.choice([np.nan, *range(8)], len(scores))
    return scores[scores["date"] != days[5]], bars


def slow_book(scores, bars, top, drop=None, cost=(0, 0), limit=np.inf):
    """Return the value at each close, by following the rules of the manual one by one."""
    bars = bars[bars["close"] != 0].sort_values("date")
    by_day = bars.groupby([bars["date"].dt.normalize(), "instrument"])
    opens, closes = by_day["open"].first().unstack(), by_day["close"].last().unstack().ffill()
    cash, shares, values = 1.0, {}, []
    for before, day in zip(opens.index, opens.index[1:], strict=False):
        if not scores["date"].min() <= before <= scores["date"].max():
            continue
        known = scores[scores["date"] == before].dropna()
        best = [name for _, name in sorted(zip(-known["score"], known["instrument"], strict=True))]
        price = opens.loc[day].dropna()
        move = 100 * (price / closes.loc[before] - 1).fillna(0)
        worst = sorted(set(shares) - set(best)) + [x for x in best[top:][::-1] if x in shares]
        for name in [x for x in worst if best and x in price and move[x] > -limit][:drop]:
            cash += shares.pop(name) * price[name] * (1 - cost[1] / 1e4)
        vacancies = top - len(shares)
        each = cash / max(vacancies, 1)
        wanted = [x for x in best if x not in shares and x in price and move[x] < limit]
        for name in wanted[:vacancies]:
            shares[name], cash = each / (1 + cost[0] / 1e4) / price[name], cash - each
        values.append(cash + sum(count * closes.loc[day, x] for x, count in shares.items()))
    return values


def values(*arguments, **settings):
    return backtest(*arguments, **settings)["by_date"]["value"]


def test_a_book_of_five_days_worked_out_by_hand(tmp_path):
    out = tmp_path / "trades.parquet"
    result = backtest(SCORES, BARS, top=2, cost="100,200", limit=15, trades=out)
    # Day 1 buys A and B. Day 2 sells B, and buys it back because C opens 20% up. On day 3, A has
    # no bar and cannot be sold. Day 4 sells A and buys C.
    a, b = 0.5 / 1.01 / 10, 0.5 / 1.01 / 20
    again = b * 0.98 / 1.01
    c = a * 15 * 0.98 / 1.01 / 6
    expected = [11 * a + 19 * b, 12 * a + 18 * again, 12 * a + 20 * again]
    expected += [7 * c + 21 * again, 8 * c + 22 * again]
    assert_allclose(result["by_date"]["value"], expected)
    assert result["by_date"]["date"] == [f"2024-03-{day:02}" for day in (5, 6, 7, 8, 11)]
    assert (result["blocked_buys"], result["blocked_sells"]) == (1, 1)
    assert_allclose(result["gross_return"], 0.75 / 6 * 8 + 22 / 40 - 1)
    paid = 0.01 * (10 * a + 20 * b + 18 * again + 6 * c) + 0.02 * (18 * b + 15 * a)
    assert_allclose(result["costs"], paid)
    turnover = [0.5 / 1.01, 9 * (b + again) / (12 * a + 18 * b)]
    assert_allclose(result["by_date"]["turnover"][:2], turnover)
    trades = pd.read_parquet(out)
    assert " ".join(trades["side"] + trades["instrument"]) == "buyA buyB sellB buyB sellA buyC"
    assert_allclose(trades["shares"], [a, b, b, again, a, c])
    assert_allclose(trades["cost"].sum(), paid)


def test_the_figures_follow_from_the_values():
    result = backtest(ranked(*["BAC"] * 5), BARS, top=1, benchmark="A", days_per_year=250)
    book, index = np.array([20, 19, 18, 20, 21, 22]), np.array([10, 11, 12, 12, 15, 14])
    returns = book[1:] / book[:-1] - 1
    active = returns - (index[1:] / index[:-1] - 1)
    expected = {
        "total_return": 0.1,
        "annual_return": 1.1**50 - 1,
        "max_drawdown": 0.1,
        "sharpe": returns.mean() / returns.std(ddof=1) * 250**0.5,
        "excess_return": -0.3,
        "daily_excess": active.mean(),
        "information_ratio": active.mean() / active.std(ddof=1) * 250**0.5,
    }
    assert {key: result[key] for key in expected} == pytest.approx(expected)
    equal = backtest(SCORES, BARS, top=1)["by_date"]["benchmark"]
    assert_allclose(equal[:2], np.cumprod([3.05 / 3, (12 / 11 + 18 / 19 + 1.2) / 3]))


@pytest.mark.parametrize("seed", seeds(48, default=8))
def test_ragged_markets_equal_the_slow_book(seed, tmp_path, monkeypatch):
    scores, bars = ragged(rng := np.random.default_rng(seed))
    options = [("drop", seed % 3), ("cost", (5, 15)), ("limit", 2.5)]
    rules = dict(pair for bit, pair in enumerate(options) if seed >> bit & 1)
    top, source = int(rng.integers(1, 12)), write(bars, tmp_path / "bars.parquet")
    monkeypatch.setattr("barstore.pipeline.execution.memory_budget._CACHED_ROWS", 50)
    monkeypatch.setattr("barstore.pipeline.execution.memory_budget.STAT_BARS", 10)
    monkeypatch.setattr("barstore.train.evaluation.backtest.book._SPARE", 0)
    monkeypatch.setattr("barstore.train.evaluation.score_table._MOST_BLOCK_ROWS", 256)
    expected = slow_book(scores, bars, top, **rules)
    assert_allclose(values(scores, source, top=top, **rules), expected, rtol=1e-12)


def test_later_bars_and_scores_change_no_earlier_value():
    scores, bars = ragged(np.random.default_rng(1))
    rules = {"top": 4, "drop": 2, "cost": 10, "limit": 3}
    before = pd.DataFrame(backtest(scores, bars, **rules)["by_date"])
    bars.loc[bars["date"] > DAYS[20], ["open", "close"]] *= 1.1
    scores.loc[scores["date"] >= DAYS[19], "score"] *= -1
    after = pd.DataFrame(backtest(scores, bars, **rules)["by_date"])
    is_early = pd.to_datetime(before["date"]) < DAYS[20]
    assert before[is_early].equals(after[is_early])
    assert (before["value"] != after["value"])[~is_early].all()


def test_knowing_the_gap_earns_nothing_that_the_limit_forbids():
    bars = daily(A=[(1.1**day, 1.1**day) for day in range(4)], B=[(1, 1)] * 4)
    assert_allclose(values(ranked("AB", "AB", "AB"), bars, top=1), [1, 1.1, 1.21])
    assert_allclose(values(ranked("AB", "AB", "AB"), bars, top=1, limit=10), 1)


def test_a_fall_of_exactly_the_limit_cannot_be_sold():
    bars = daily(A=[(10, 10), (10, 10), (9, 8)], B=[(1, 1)] * 3)
    assert_allclose(values(ranked("AB", "BA"), bars, top=1, limit=10), [1, 0.8])


def test_the_limit_may_be_a_column_as_it_was_known_at_the_open():
    limits = pd.DataFrame({"instrument": [*"ABCC"], "board": [15, 15, 15, 25]})
    rules = {"top": 2, "limit": "board"}
    for changed, same_as in ((1, 25), (2, 15)):  # C opens 20% up on day 2
        limits["date"] = DAYS[[0, 0, 0, changed]]
        found = values(SCORES, BARS, join=(limits, "15:00"), **rules)
        assert found == values(SCORES, BARS, top=2, limit=same_as)
    with pytest.raises(BarstoreError, match=r"is 0\.15 for A .* in percent"):
        values(SCORES, BARS, join=limits.assign(board=0.15), **rules)


def test_the_reading_flags_apply_to_the_table_of_limits(saved):
    limits = saved("instrument,board\nA,none given\nB,15\nC,15\nC,25\n")
    flags = {"join": limits, "limit": "board", "na_values": "none given"}
    for kept, same_as in (("first", 15), ("last", 25)):
        found = values(SCORES, BARS, top=2, duplicates=kept, **flags)
        assert found == values(SCORES, BARS, top=2, limit=same_as)


def test_adjust_universe_and_dates_apply(saved):
    expected, split = values(SCORES, BARS, top=2), BARS.assign(factor=1.0)
    split.loc[split["date"] > DAYS[1], ["open", "close", "factor"]] *= [0.5, 0.5, 2]
    assert values(SCORES, split, top=2, adjust="factor") == expected
    with pytest.warns(BarstoreWarning, match="as in a split: A on 2024-03-06"):
        values(SCORES, split, top=2)
    universe = saved("instrument,start,end\nA,2024-01-01,\nB,2024-01-01,\nC,2024-03-07,\n")
    members = SCORES[(SCORES["instrument"] != "C") | (SCORES["date"] >= DAYS[3])]
    assert values(SCORES, BARS, top=1, universe=universe) == values(members, BARS, top=1)
    middle = SCORES[SCORES["date"].isin(DAYS[1:3])]
    assert values(SCORES, BARS, top=1, start=DAYS[1], end=DAYS[3]) == values(middle, BARS, top=1)


def test_scores_of_other_tools(tmp_path):
    expected = values(SCORES, BARS, top=2)
    series = SCORES.rename(columns={"date": "datetime"}).set_index(["datetime", "instrument"])
    (series := series["score"].rename(None)).to_csv(path := tmp_path / "pred.csv")
    at_close = SCORES.assign(date=SCORES["date"] + pd.Timedelta("15h"))
    for scores in (series, path, at_close):
        assert values(scores, BARS, top=2) == expected


def test_of_several_scores_a_day_one_must_be_picked():
    early = SCORES.assign(date=SCORES["date"] + pd.Timedelta("10h"))
    late = early.assign(date=SCORES["date"] + pd.Timedelta("15h"), score=-SCORES["score"])
    with pytest.raises(BarstoreError, match=r"2 scores of A on 2024-03-04.* --at 15:00"):
        values(both := pd.concat([late, early]), BARS)
    assert values(both, BARS, top=1, at="14:00") == values(SCORES, BARS, top=1)
    assert values(both, BARS, top=1, at="15:00") == values(late, BARS, top=1)


def test_scores_of_a_sunday_trade_on_monday():
    sunday = ranked("CAB").assign(date=pd.Timestamp("2024-03-10"))
    assert_allclose(values(sunday, BARS, top=1), [8 / 7])


@pytest.mark.parametrize(
    ("scores", "settings", "message"),
    [
        (SCORES.assign(instrument=SCORES["instrument"] + "X"), {}, "no instrument.*'AX'.*'A'"),
        (SCORES.assign(date=SCORES["date"] + pd.Timedelta("99D")), {}, "no day.*to 2024-03-11"),
        (SCORES.assign(date=SCORES["date"] - pd.Timedelta("99D")), {}, "no day"),
        (pd.concat([SCORES, SCORES.assign(score=9)]), {}, "A has two values of 'score'"),
        (SCORES, {"benchmark": "Z"}, "--benchmark Z has no bars"),
        (SCORES, {"instruments": "Z"}, "no score .* is left"),
        (SCORES, {"start": "2025-01-01"}, "no score lies between"),
        (SCORES, {"cost": "1,2,3"}, "--cost must be one or two"),
        (SCORES, {"limit": -1}, "--limit must be a percentage"),
        (SCORES, {"limit": "board"}, "give its table with --join"),
        (SCORES, {"rename": "open=first"}, "needs open and close"),
    ],
)
def test_bad_input_gets_one_clear_error(tmp_path, scores, settings, message):
    bars = write(BARS, tmp_path / "bars.parquet")
    with pytest.raises(BarstoreError, match=message):
        backtest(scores, bars, trades=tmp_path / "trades.csv", **settings)
    assert list(tmp_path.iterdir()) == [bars]


@pytest.mark.parametrize(
    ("scores", "message"),
    [
        (SCORES.assign(score=1), "are equal"),
        (pd.concat([SCORES, SCORES[:2]]), "2 duplicates"),
        (ranked("ABC", "A", "ABC"), "1 day had far fewer scores than the usual 3"),
        (ranked("aBC"), "'a' for their 'A'"),
        (ranked("ABCD"), "without bars cannot be bought: D"),
        (ranked(*["ABC"] * 8), "2 dates were not used, the first on 2024-03-12"),
    ],
)
def test_doubtful_scores_get_one_warning(scores, message):
    [warning] = backtest(scores, BARS, top=1)["warnings"]
    assert message in warning


def test_a_holding_without_bars_gets_a_warning():
    bars = daily(A=[(1, 1)] * 2, B=[(1, 1)] * 22)
    assert not backtest(ranked(*["AB"] * 20), bars, top=1)["warnings"]
    [warning] = backtest(ranked(*["AB"] * 21), bars, top=1)["warnings"]
    assert "no bar for 20 trading days, and kept their last close: A on 2024-04-02" in warning


def test_names_stay_text_in_a_spreadsheet_and_no_other_file_is_replaced(tmp_path):
    names = {"A": "=1+1", "B": "000001", "C": "平安"}
    scores, bars = (frame.replace({"instrument": names}) for frame in (SCORES, BARS))
    for _ in range(2):
        result = backtest(scores, bars, top=3, trades=(out := tmp_path / "trades.csv"))
    assert list(pd.read_csv(out)["instrument"]) == ["'=1+1", "000001", "平安"]
    assert out.read_text("utf-8").startswith("\ufeff")
    assert "as text, or it takes 000001 for a number" in result["notes"][-1]
    backtest(SCORES, BARS, top=3, trades=out)
    assert out.read_text("ascii").startswith('"date"')
    scores.to_csv(out)
    with pytest.raises(BarstoreError, match="is not a file of trades"):
        backtest(scores, bars, trades=out)


def test_a_bad_report_path_is_refused_before_any_trade_is_written(tmp_path):
    with pytest.raises(BarstoreError, match=r"must end in \.html"):
        backtest(SCORES, BARS, trades=tmp_path / "t.csv", report=tmp_path / "r.pdf")
    assert not list(tmp_path.iterdir())


def test_the_report_gets_each_names_profit_and_the_scores_skill(tmp_path, monkeypatch):
    books = []
    report = "barstore.train.evaluation.html_report.write_backtest_report"
    monkeypatch.setattr(report, lambda _, book, rows: books.append(book))
    backtest(SCORES, BARS, top=2, cost=50, report=tmp_path / "report.html")
    [book] = books
    assert_allclose(book.profit.sum(), book.value[-1] - 1)
    assert_allclose(book.profit[0], 0.5 / 1.005 * 1.5 * 0.995 - 0.5)  # A, from 10 to 15
    opens = BARS.pivot_table("open", "date", "instrument")
    returns = (opens.shift(-2) / opens.shift(-1) - 1).iloc[0]
    scores = SCORES[:3].set_index("instrument")["score"]
    assert_allclose(book.rank_ic[0], scores.rank().corr(returns.rank()), atol=1e-12)
    assert_allclose(book.deciles[0, [0, -1]], returns[["C", "A"]])


def test_the_command_prints_its_result_and_writes_a_report(tmp_path, capsys):
    scores, bars = write(SCORES, tmp_path / "s.parquet"), write(BARS, tmp_path / "b.parquet")
    command.backtest(str(scores), [str(bars)], top="2", report=str(tmp_path / "r.html"))
    assert "top 2, no costs, no price limit" in capsys.readouterr().out
    assert "top 2, no costs" in (tmp_path / "r.html").read_text("utf-8")
    command.backtest(str(scores), [str(bars)], top="2", as_json=True)
    assert json.loads(capsys.readouterr().out)["by_date"]["value"] == values(SCORES, BARS, top=2)


@pytest.mark.parametrize(("order", "side"), [("AB", "above"), ("BA", "below")])
def test_the_verdict_says_on_which_side_of_the_benchmark_the_book_is(order, side):
    rising = np.cumprod(1.01 + np.random.default_rng(0).normal(0, 0.002, 30))
    bars = daily(A=[(price, price) for price in rising], B=[(1, 1)] * 30)
    heading, line = next(summary_rows(backtest(ranked(*[order] * 29), bars, top=1)))
    assert heading == "verdict"
    assert line.endswith(f"it is {side} zero by more than chance explains")


def test_the_help_speaks_of_scores_and_not_of_windows():
    assert not [name for name, text in command.backtest.help_texts().items() if "window" in text]


def test_days_that_the_model_was_trained_on_get_a_warning():
    (scores := SCORES.copy()).attrs["barstore"] = {"last_train_day": "2024-03-06"}
    [warning] = backtest(scores, BARS, top=1)["warnings"]
    assert "covers 2 of the book's 5 days" in warning
    assert not backtest(scores, BARS, top=1, start="2024-03-06")["warnings"]


def test_a_trading_day_opens_with_its_night_session():
    times = ["03-07 14:00", "03-08 14:00", "03-08 21:01", "03-11 09:01", "03-11 14:00"]
    times = pd.to_datetime([f"2024-{time}" for time in times]).tz_localize("Asia/Shanghai")
    bars = pd.DataFrame({"date": times, "instrument": "A", "open": [1, 2, 4, 5, 6], "close": 8})
    friday = ranked("A").assign(date=pd.Timestamp("2024-03-08"))
    assert values(friday, bars, top=1, day_start="21:00") == [8 / 4]
    hours = pd.to_timedelta(["14h", "21h", "25h"])  # the last is on Saturday
    scores = pd.concat([friday.assign(date=friday["date"] + hour) for hour in hours])
    assert values(scores, bars, top=1, day_start="21:00", at="15:00") == [8 / 4]
    for at in (None, "21:00"):
        with pytest.raises(BarstoreError, match=r"night session.* --at 15:00"):
            values(scores, bars, day_start="21:00", at=at)
