"""`append` and `predict` notice too little history for --sql, and days that arrive in part."""

import warnings

import numpy as np
import pandas as pd
import pytest

import barstore
from barstore.errors import BarstoreError
from barstore.pipeline.sources.sql.reach import Step, reach_of
from barstore.store.base.units import DAY

DAYS = pd.bdate_range("2024-03-04", periods=10)
OWN = "PARTITION BY instrument ORDER BY time"
AVERAGE = f"SELECT *, avg(close) OVER ({OWN} ROWS 30 PRECEDING) AS x FROM bars"
SELF_JOIN = """SELECT a.*, (SELECT avg(close) FROM bars b WHERE b.instrument = a.instrument
    AND b.time BETWEEN a.time - INTERVAL 3 DAY AND a.time) AS x FROM bars a"""


def market(names="AB", days=DAYS):
    """Return 13 bars a day, stamped with their start, from 09:30 to 15:30."""
    times = (days.to_numpy()[:, None] + np.arange(570, 960, 30).astype("m8[m]")).ravel()
    bars = pd.DataFrame([(t, n) for n in names for t in times], columns=["time", "instrument"])
    return bars.assign(close=20 + np.random.default_rng(0).random(len(bars)))


def warned(call, *arguments, **keywords):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", barstore.BarstoreWarning)
        call(*arguments, **keywords)
    return " ".join(str(w.message) for w in caught if w.category is barstore.BarstoreWarning)


@pytest.mark.parametrize(
    ("window", "step"),
    [
        (f"avg(x) OVER ({OWN} ROWS 10 * 2 PRECEDING)", Step(20)),
        (f"lag(x, 3) OVER ({OWN})", Step(3)),
        (f"sum(x) OVER ({OWN} RANGE INTERVAL 3 DAY PRECEDING)", Step(span=3 * DAY)),
        (f"sum(x) OVER ({OWN})", Step()),
        ("sum(x) OVER (PARTITION BY instrument, time::DATE ORDER BY time)", Step(same_day=True)),
        ("rank() OVER (PARTITION BY time ORDER BY x)", None),
    ],
)
def test_the_reach_follows_from_the_parse(window, step):
    reach = reach_of(f"SELECT *, {window} AS y FROM bars")
    assert (reach.known, reach.chains) == (True, {(step,)} if step else set())


def test_steps_add_up_and_a_self_join_is_unknown():
    sql = f"WITH a AS ({AVERAGE}) SELECT lag(x) OVER ({OWN}), lag(close, 2) OVER ({OWN}) FROM a"
    assert reach_of(sql).chains == {(Step(30),), (Step(30), Step(1)), (Step(2),)}
    assert not reach_of(SELF_JOIN).known


@pytest.mark.parametrize(
    "sql", [AVERAGE, SELF_JOIN, f"{AVERAGE} QUALIFY count(*) OVER ({OWN} ROWS 30 PRECEDING) > 30"]
)
@pytest.mark.parametrize(
    "more",
    [
        {"resample": "1h"},
        pytest.param({}, marks=pytest.mark.exhaustive),
        pytest.param({"calendar": "XNYS"}, marks=pytest.mark.exhaustive),
    ],
)
def test_append_refuses_too_little_history(tmp_path, sql, more):
    bars, settings = market(), {"lookback": 2, "stamp": "start", "sql": sql, **more}
    store = barstore.build(bars[bars.time < DAYS[8]], tmp_path / "s", **settings)
    whole = barstore.build(bars, tmp_path / "w", stats_from=store.path, **settings)
    said = r"over 30 bars.* only 13 bars.*at least 3[01]" if sql == AVERAGE else "earlier bars"
    if "QUALIFY" not in sql:
        with pytest.raises(BarstoreError, match=said):
            barstore.append(store, bars[bars.time > DAYS[7]])
        with pytest.raises(BarstoreError, match="earlier bars"):  # enough bars, but with a hole
            barstore.append(store, bars[~bars.time.between(DAYS[6], DAYS[7])])
    store = barstore.append(store, bars[bars.time > DAYS[2 if sql == SELF_JOIN else 5]])
    np.testing.assert_allclose(store.windows(slice(None)), whole.windows(slice(None)), atol=1e-5)


@pytest.mark.parametrize("sql", [AVERAGE, f"SELECT *, sum(close) OVER ({OWN}) AS x FROM bars"])
def test_an_instruments_whole_history_is_enough(tmp_path, sql):
    bars = market(days=DAYS[:3])
    settings = {"lookback": 2, "stamp": "start", "resample": "1h", "sql": sql}
    store = barstore.build(bars[bars.time < DAYS[2]], tmp_path / "s", **settings)
    with pytest.raises(BarstoreError, match=r"all that the store has \(26 of A"):
        barstore.append(store, bars[bars.time > DAYS[1]])
    assert len(barstore.append(store, bars)) == 6


def test_predict_warns_of_too_little_history_and_of_a_partial_day(tmp_path, train):
    bars = pd.concat([market("ABCDEFGH"), market("N", DAYS[6:])])
    store = barstore.build(bars[bars.time < DAYS[9]], tmp_path / "s", lookback=4, sql=AVERAGE)
    train(store, run := tmp_path / "run")
    assert not warned(barstore.predict, run, bars)
    assert not warned(barstore.predict, run, bars, instruments=["N"], start="2024-03-13")
    late = bars[bars.time > DAYS[5]]
    said = warned(barstore.predict, run, late)
    assert "over 30 bars" in said
    assert "16 windows" in said
    assert "--start 2024-03-13" in said
    assert not warned(barstore.predict, run, late, start="2024-03-13")
    cut = bars[(bars.time < DAYS[9]) | ((bars.time.dt.hour < 12) & (bars.instrument < "F"))]
    said = (
        "2024-03-15 has 5 bars per instrument instead of 13, its last bar at 11:30 instead of "
        "15:30, 5 instruments instead of"
    )
    assert said in warned(barstore.predict, run, cut)
    assert said in warned(barstore.append, store, cut)
    assert said in warned(barstore.predict, run, store.path)
    assert not warned(barstore.predict, run, store.path, end="2024-03-14")
    assert not warned(barstore.append, store, bars)
    assert not warned(barstore.predict, run, store.path)


@pytest.mark.exhaustive
def test_a_known_half_day_and_a_few_suspended_names_are_usual(tmp_path):
    bars = market("ABCDEFGH", pd.bdate_range("2024-06-24", "2024-07-03"))
    old, new = bars[bars.time < "2024-07-03"], bars[bars.time > "2024-07-03"]
    store = barstore.build(old, tmp_path / "s", lookback=4, stamp="start", calendar="XNYS")
    assert not warned(barstore.append, store, new[new.instrument > "B"])


def test_a_query_on_offsets_refuses_the_repeated_hour(tmp_path):
    times = pd.date_range("2024-10-26", periods=60, freq="h", tz="Europe/London")
    pd.DataFrame({"time": times, "symbol": "A", "close": 1}).to_csv(file := tmp_path / "a.csv")
    settings = {"lookback": 1, "every": 1, "sql": "FROM bars", "duplicates": "last"}
    with pytest.raises(BarstoreError, match=r"--sql.*give --tz"):
        barstore.build(file, tmp_path / "s", **settings)
    assert len(barstore.build(file, tmp_path / "s", tz="Europe/London", **settings)) == 60
