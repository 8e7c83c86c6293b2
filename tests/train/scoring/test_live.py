"""`Scorer` and `barstore score`: refusals, saving, side tables, sources and real bars."""

import io
import json
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import barstore
from barstore.cli.model_commands.score import score
from barstore.errors import BarstoreWarning, DamageError, InputError, OutputError, SettingsError
from barstore.train.scoring.live import Scorer
from markets import ROOT, days, write

TIMES = pd.DatetimeIndex(
    [f"2024-03-{day:02} {hour}:00" for day in (4, 5, 6, 7, 8, 11, 12, 13) for hour in (10, 11, 14)]
).as_unit("us")
NAMES = ["000001", "000002", "B"]
BARS = pd.MultiIndex.from_product([TIMES, NAMES], names=["date", "instrument"]).to_frame(False)
BARS["close"], BARS["volume"] = np.random.default_rng(0).uniform(9, 11, (2, len(BARS))).round(2)
HISTORY, LATER = BARS[BARS["date"] < TIMES[15]], BARS[BARS["date"] >= TIMES[15]]
DERIVE = {"step": "close / lag(close, 1) - 1", "busy": 'cs_zscore(sum(volume, "today"))'}
CSI300 = ROOT.parent / "shared" / "data" / "csi300" / "bars"


def train(folder, bars=BARS, **settings):
    store = barstore.build(bars, folder / "store", **{"lookback": 3} | settings)
    barstore.train_model(store, folder / "run", model="ridge", target="raw")
    return folder / "run"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("live"), derive=DERIVE, every=1)


def at(number):
    return BARS[BARS["date"] == TIMES[number]]


def replay(scorer, bars):
    return pd.concat([scorer.update(part) for _, part in bars.groupby("date")], ignore_index=True)


def assert_same(found, expected):
    assert len(found)
    found, expected = (each.reset_index(drop=True) for each in (found, expected))
    pd.testing.assert_frame_equal(found, expected, rtol=0, atol=1e-5)


def later_scores(run, bars=BARS, **settings):
    return barstore.predict(run, bars, start="2024-03-11", **settings)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (at(15).assign(close=10.001), "000001 at 2024-03-11 10:00:00 has changed"),
        (at(15).assign(instrument=["0", "1", "2"]), "0 at 2024-03-11 10:00:00 is too old"),
        (at(3).assign(date=pd.Timestamp("2024-03-05 10:30")), "is too old"),
        (at(16).assign(close=10.001), "conflicting duplicates"),
        (at(17).assign(close="high"), "'high'"),
    ],
)
def test_a_refused_update_changes_nothing(run, tmp_path, bad, message):
    scorer = Scorer(run, HISTORY)
    first = scorer.update(at(15))
    scorer.save(tmp_path / "before")
    with pytest.raises(InputError, match=message):
        scorer.update([at(16), bad])
    scorer.save(tmp_path / "after")
    with np.load(tmp_path / "before") as before, np.load(tmp_path / "after") as after:
        np.testing.assert_equal(dict(before), dict(after))
    assert_same(pd.concat([first, replay(scorer, LATER)]), later_scores(run))


def test_repeats_placeholders_and_empty_frames_give_no_score(run):
    scorer = Scorer(run, HISTORY)
    for bars in (HISTORY, LATER[:0], at(15).assign(close=0.0), LATER[:0]):
        assert scorer.update(bars).empty
    assert_same(scorer.update(BARS), later_scores(run))


def test_a_missing_value_is_refused_with_the_policy_error(tmp_path):
    run = train(tmp_path, every=1, missing="error")
    scorer = Scorer(run, HISTORY)
    with pytest.raises(InputError, match="B at 2024-03-11 10:00:00 has no volume"):
        scorer.update(at(15).assign(volume=[1, 2, None]))
    assert_same(replay(scorer, LATER), later_scores(run))


def test_waiting_says_why_an_instrument_has_no_score(run):
    scorer = Scorer(run, HISTORY)
    assert scorer.waiting == {}
    bars = LATER.replace({"B": "NEW"})
    assert replay(scorer, bars[:3])["instrument"].tolist() == NAMES[:2]
    assert scorer.waiting == {
        "B": "it has had no bar since 2024-03-08",
        "NEW": "it has 1 of the 3 bars that a window needs",
    }
    scorer.update(bars[3:9])
    assert scorer.waiting["NEW"] == "its window lacks a value of step"
    assert scorer.update(bars[9:12])["instrument"].tolist() == [*NAMES[:2], "NEW"]


def test_a_decision_at_a_time_is_scored_once_as_soon_as_it_is_certain(tmp_path):
    run, bars = train(tmp_path, at="11:00"), BARS.drop(at(16).index[-1])
    scorer = Scorer(run, HISTORY)
    found = [scorer.update(bars[bars["date"] == time]) for time in TIMES[15:18]]
    assert list(map(len, found)) == [0, 3, 0]
    assert_same(found[1], later_scores(run, bars)[:3])
    assert found[1]["instrument"].tolist() == ["B", *NAMES[:2]]  # its last bar was at 10:00


def test_a_night_before_a_holiday_joins_the_day_that_follows(tmp_path):
    starts = [f"2024-03-{day:02} 21:00" for day in (1, 4, 5, 6, 7)]
    ends = [f"2024-03-{day:02} 10:00" for day in (4, 5, 6, 7, 12)]
    bars = BARS[:30].assign(date=np.repeat(pd.DatetimeIndex(sorted(starts + ends)), 3))
    derive = {"total": 'sum(volume, "today") + weekday', "before": "lag(close, days=1)"}
    run = train(tmp_path, bars, day_start="21:00", derive=derive, lookback=2, every=1)
    scorer = Scorer(run, bars[:24])
    assert_same(scorer.update(bars[24:27]), barstore.predict(run, bars[:27])[-3:])
    assert_same(scorer.update(bars[27:]), barstore.predict(run, bars)[-3:])


def test_night_bars_may_carry_the_date_of_their_trading_day(tmp_path):
    bars = BARS.assign(date=BARS["date"] + pd.to_timedelta(11 * (BARS["date"].dt.hour == 10), "h"))
    run = train(tmp_path, bars, day_start="21:00", night_dates="trading", derive=DERIVE, every=1)
    scorer = Scorer(run, bars[:45])
    found = pd.concat([scorer.update(bars[n : n + 3]) for n in range(45, len(bars), 3)])
    assert found["date"].iloc[0] == pd.Timestamp("2024-03-08 21:00")
    assert_same(found, later_scores(run, bars))


def test_newer_side_tables_are_used_and_saved(tmp_path):
    table = pd.DataFrame({"date": "2024-03-01", "instrument": NAMES, "worth": [1.0, 2, 4]})
    newer = pd.concat([table, table.assign(date="2024-03-08", worth=[3.0, 1, 2])])
    members = table.assign(start="2024-03-01", end="2024-12-31")[["instrument", "start", "end"]]
    universe = write(members, tmp_path / "all.parquet")
    fewer = write(members.assign(end=["2024-03-11", *members["end"][1:]]), tmp_path / "few.parquet")
    run = train(tmp_path, join=table, universe=universe, derive="w = cs_zscore(worth * close)")
    scorer = Scorer(run, HISTORY, join=table)
    with pytest.raises(SettingsError, match=r"replaces no side table.*worth"):
        scorer.update(at(15), join=table.rename(columns={"worth": "size"}))
    first = scorer.update(LATER[:9], join=newer, universe=fewer)
    expected = later_scores(run, join=newer, universe=fewer)
    scorer.save(tmp_path / "scorer")
    fewer.unlink()
    assert_same(pd.concat([first, Scorer.load(tmp_path / "scorer").update(LATER[9:])]), expected)


def test_a_query_of_single_bars_is_applied_and_one_that_looks_back_is_refused(tmp_path):
    run = train(tmp_path / "a", sql="SELECT *, close * volume AS worth FROM bars", every=1)
    assert_same(Scorer(run, HISTORY).update(LATER), later_scores(run))
    earlier = "lag(close, 1, 0) OVER (PARTITION BY instrument ORDER BY time)"
    run = train(tmp_path / "b", sql=f"SELECT *, {earlier} AS earlier FROM bars")
    with pytest.raises(SettingsError, match=r"combines several bars.*--derive"):
        Scorer(run, HISTORY)


def test_a_daily_context_with_its_own_history_gives_the_scores_of_the_store(tmp_path):
    daily = barstore.build(BARS, tmp_path / "daily", resample="1d", lookback=2)
    store = barstore.build(BARS, tmp_path / "store", lookback=2, at="11:00")
    barstore.train_model(store, run := tmp_path / "run", model="ridge", context={"daily": daily})
    with pytest.warns(BarstoreWarning, match="has one window a day"):
        Scorer(run, HISTORY)
    scorer, found = Scorer(run, HISTORY, context={"daily": HISTORY}), []
    for _, day in LATER.groupby(LATER["date"].dt.date):
        found.append(replay(scorer, day))
        assert scorer.update(None, context={"daily": day}).empty
    assert_same(pd.concat(found), later_scores(run))


@pytest.mark.exhaustive
def test_a_walk_forward_scores_with_its_latest_models(tmp_path):
    prices = np.random.default_rng(1).uniform(9, 11, (3, 40))
    bars = days(A=prices[0], B=prices[1], C=prices[2])
    store = barstore.build(bars, tmp_path / "store", lookback=3)
    settings = {"first": "2024-04-01", "retrain": 10, "model": "mlp", "epochs": 1, "seeds": 2}
    barstore.train_walk_forward(store, runs := tmp_path / "runs", **settings)
    is_new = bars["date"] >= "2024-04-22"
    Scorer(runs, bars[~is_new]).save(tmp_path / "scorer")
    found = replay(Scorer.load(tmp_path / "scorer"), bars[is_new])
    assert_same(found, barstore.predict(runs, bars, start="2024-04-22"))


def test_a_short_history_is_warned_of(tmp_path):
    run = train(tmp_path, derive="mean3 = mean(close, days=4)")
    with pytest.warns(BarstoreWarning, match="reach of 3 days.*at least 4 trading days"):
        Scorer(run, HISTORY[18:])


def test_a_history_that_lacks_instruments_of_a_cross_section_is_warned_of(run):
    with pytest.warns(BarstoreWarning, match="instrument"):
        Scorer(run, HISTORY[HISTORY["instrument"] == "B"])


def test_the_state_does_not_grow_with_the_bars(run, tmp_path):
    scorer, sizes = Scorer(run, HISTORY), []
    for week in range(1, 4):
        scorer.update(BARS.assign(date=BARS["date"] + pd.Timedelta(weeks=2 * week)))
        scorer.save(tmp_path / "scorer")
        with np.load(tmp_path / "scorer", allow_pickle=False) as arrays:
            sizes.append(sum(arrays[name].nbytes for name in arrays.files[1:]))
    assert len(set(sizes)) == 1


def test_only_a_whole_saved_scorer_is_loaded_or_replaced(run, tmp_path):
    scorer, file = Scorer(run, HISTORY), tmp_path / "scorer"
    file.write_text("notes")
    with pytest.raises(OutputError, match="not a saved scorer"):
        scorer.save(file)
    with pytest.raises(InputError, match="not a saved scorer"):
        Scorer.load(file)
    file.unlink()
    scorer.save(file)
    data = file.read_bytes()
    for damaged in (data[:-100], data[:300] + b"?" + data[301:]):
        file.write_bytes(damaged)
        with pytest.raises(DamageError, match="is damaged"):
            Scorer.load(file)


def as_json_lines(bars):
    return bars.astype({"date": str}).to_json(orient="records", lines=True)


@pytest.mark.parametrize(
    "text",
    [
        LATER.to_csv(index=False),
        "\ufeff" + LATER.to_csv(index=False, sep=";", decimal=",", lineterminator="\r\n"),
        "\n".join(at(n).to_csv(index=False) for n in range(15, 24)),
        as_json_lines(LATER),
    ],
    ids=["csv", "spreadsheet", "repeated header", "json"],
)
def test_the_command_scores_lines(run, tmp_path, monkeypatch, capsys, text):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    score(run, [write(HISTORY, tmp_path / "history.parquet")])
    found = pd.read_csv(io.StringIO(capsys.readouterr().out), dtype={"instrument": str})
    expected = later_scores(run)
    assert_same(found.astype(expected.dtypes), expected)


def test_a_cut_line_and_a_frame_without_instruments_are_refused(run, tmp_path, monkeypatch):
    text = at(15).to_csv(index=False) + "2024-03-11 10:00:00,C"
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    with pytest.raises(InputError, match="line 5 of the input is not a bar"):
        score(run, [write(HISTORY, tmp_path / "history.parquet")])
    with pytest.raises(InputError, match="no column that names the instrument"):
        Scorer(run, HISTORY).update(at(15)[:1].drop(columns="instrument"))


def test_the_command_answers_before_its_input_ends_and_stops_at_a_changed_bar(run, tmp_path):
    history = write(HISTORY, tmp_path / "history.parquet")
    command = [sys.executable, "-m", "barstore", "score", run, "--history", history, "--json"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as process:
        print(as_json_lines(LATER[:4]), end="", file=process.stdin, flush=True)
        first = [json.loads(process.stdout.readline()) for _ in NAMES]
        _, errors = process.communicate(as_json_lines(at(15).assign(close=1.5)))
    expected = later_scores(run)[:3]
    assert_same(pd.DataFrame(first).astype(expected.dtypes), expected)
    assert process.returncode == InputError.exit_code
    assert "lines 5 to 7 of the input: the bar of 000001 at 2024-03-11 10:00:00 has" in errors


@pytest.mark.exhaustive
@pytest.mark.skipif(not CSI300.exists(), reason="needs the bars of the CSI 300")
@pytest.mark.parametrize("recipe", [True, False])
def test_the_last_five_days_of_real_bars(tmp_path, recipe):
    bars = pd.read_parquet(sorted(CSI300.glob("*.parquet"))[-1])
    bars = bars.rename(columns={bars.select_dtypes("datetime").columns[0]: "date"})
    settings = tomllib.loads(Path(ROOT, "examples/csi300/store.toml").read_text())
    run = train(tmp_path, bars, **settings if recipe else {"lookback": 64})
    start = bars["date"].dt.normalize().drop_duplicates().sort_values().iloc[-5]
    scorer = Scorer(run, bars[bars["date"] < start])
    found = replay(scorer, bars[bars["date"] >= start])
    found = found.drop_duplicates(["date", "instrument"], keep="last")
    assert_same(found, barstore.predict(run, bars, start=start.date()))
