"""`train_walk_forward`: what each period sees, and continuing after a kill or an append."""

import datetime as dt
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose

import barstore
from barstore import atomic_write
from barstore.errors import BarstoreError, InputError, OutputError, SettingsError
from barstore.train.artifacts.saved_run import SavedRun
from barstore.train.artifacts.score_file import read_provenance
from barstore.train.training import step

DAYS = pd.bdate_range("2024-01-02", "2024-04-12", unit="us")
FIRST = "2024-02-15"
STARTS = [FIRST, "2024-03-01", "2024-04-01"]
RIDGE = {"first": FIRST, "retrain": "month", "model": "ridge", "device": "cpu"}
MLP = RIDGE | {"model": "mlp", "width": 4, "epochs": 2, "batch_size": 64, "dropout": 0.1}


def market(seed=0):
    """Return 6 instruments with two bars a day. `signal` drifts upwards, and has gaps."""
    rng = np.random.default_rng(seed)
    times = (DAYS.to_numpy()[:, None] + np.array([10, 15], "m8[h]")).ravel()
    shape = (len(times), 6)
    signal = rng.normal(size=shape) + np.linspace(0, 3, len(times))[:, None]
    columns = {
        "date": times.repeat(6),
        "instrument": np.tile([*"ABCDEF"], len(times)),
        "close": 20 * np.exp(rng.normal(0, 0.01, shape).cumsum(0)).ravel(),
        "signal": np.where(rng.random(shape) < 0.03, np.nan, signal).ravel(),
    }
    return pd.DataFrame(columns)


BARS = market()


def scores_of(result):
    return pd.read_parquet(result["out"])


def assert_same_scores(found, expected, atol=1e-6):
    frames = (each.reset_index(drop=True) for each in (found, expected))
    pd.testing.assert_frame_equal(*frames, rtol=0, atol=atol)


@pytest.fixture
def store(build):
    return build(BARS, lookback=2, horizon=2)


@pytest.mark.parametrize(
    "limits", [{}, {"embargo": 2, "train_days": 15}, {"valid_days": 5, "embargo": 1}], ids=str
)
def test_scores_equal_a_ridge_regression_by_hand(build, tmp_path, limits):
    bars = BARS.fillna(0)
    store = build(bars, lookback=2, horizon=2, valid_from="2024-04-01")
    settings = RIDGE | limits | {"penalty": 0.5, "target": "raw", "clip_labels": "none"}
    result = barstore.train_walk_forward(store, tmp_path / "runs", **settings)

    x = bars[["close", "signal"]].to_numpy().reshape(-1, 2, 6, 2).swapaxes(1, 2)  # day, name, bar
    labels = x[2:, :, 1, 0] / x[:-2, :, 1, 0] - 1
    gap, expected = 2 + limits.get("embargo", 0), []
    edges = [*DAYS.searchsorted(STARTS), len(DAYS)]
    for period, begin, end in zip(result["periods"], edges, edges[1:], strict=False):
        seen = np.arange(begin - gap)[-limits.get("train_days", 0) :]
        if held := limits.get("valid_days"):
            seen = seen[: -held - gap]
        scaled = (x - x[seen].mean((0, 1, 2))) / x[seen].std((0, 1, 2))
        known, y = scaled[seen].reshape(-1, 4), labels[seen].ravel()
        centred = known - known.mean(0)
        weights = np.linalg.solve(np.cov(known.T, ddof=0) + 0.5 * np.eye(4), centred.T @ y / len(y))
        expected.append((scaled[begin:end].reshape(-1, 4) - known.mean(0)) @ weights + y.mean())
        assert (period["train_windows"], period["valid_windows"]) == (len(y), 6 * (held or 0))
        assert period["last_train_day"] == str(DAYS[seen[-1] + 2].date())
    assert [period["first_day"] for period in result["periods"]] == STARTS
    scores = scores_of(result)
    assert_allclose(scores["score"], np.concatenate(expected), atol=1e-7)
    by_day = scores.merge(store.index).dropna().groupby("date")[["score", "label"]]
    rank_ics = by_day.corr("spearman").xs("score", level=1)["label"]
    assert result["rank_ic"] == pytest.approx(rank_ics.mean())
    assert result["periods"][1]["rank_ic"] == pytest.approx(rank_ics["2024-03"].mean())


@pytest.mark.parametrize(
    ("retrain", "first", "starts"),
    [
        ("quarter", "2024-02-17", ["2024-02-17", "2024-04-01"]),
        ("year", FIRST, [FIRST]),
        (20, "2024-02-17", ["2024-02-17", "2024-03-18"]),
        ("month", "2024-03-30", ["2024-04-01"]),
    ],
)
def test_periods_begin_at_first_and_then_by_the_calendar(store, tmp_path, retrain, first, starts):
    settings = RIDGE | {"retrain": retrain, "first": first}
    result = barstore.train_walk_forward(store, tmp_path / "runs", **settings)
    assert [period["first_day"] for period in result["periods"]] == starts
    assert result["scores"] == len(store.between(dt.date.fromisoformat(first), None))


@pytest.mark.filterwarnings("ignore:prices jump")
@pytest.mark.parametrize(
    "until", ["2024-03-01 15:00", pytest.param("2024-03-20 15:00", marks=pytest.mark.exhaustive)]
)
def test_changing_later_bars_changes_no_earlier_score(build, tmp_path, until):
    later, other = BARS["date"] > until, market(seed=1)
    changed = BARS.mask(later, other.assign(close=3 * other["close"], signal=other["signal"] - 9))
    changed = changed[~later | (changed["instrument"] != "B")]
    derive = {"rank": "cs_rank(close / lag(close, days=2))", "level": "mean(signal, 3)"}
    results = []
    for number, bars in enumerate((BARS, changed)):
        store = build(bars, lookback=2, horizon="2,4", missing="mean")
        days = build(bars, lookback=3, derive=derive, window_of="decisions", normalise="robust")
        settings = MLP | {"context": {"days": days}, "valid_days": 5, "window_norm": "close=zscore"}
        results.append(barstore.train_walk_forward(store, tmp_path / str(number), **settings))
    before, after = map(scores_of, results)
    assert_same_scores(after[after["date"] <= until], before[before["date"] <= until], 1e-7)
    both = before.merge(after, on=["date", "instrument"]).query("date > @until")
    assert (both["score_x"] - both["score_y"]).abs().median() > 1e-4


def test_a_context_is_normalised_by_the_windows_that_training_sees(build, tmp_path):
    bars = BARS.fillna(0)
    store, context = build(bars, lookback=2, horizon=2), {"last": build(bars, lookback=1)}
    closing = bars[bars["date"].dt.hour == 15].set_index("date")["signal"]
    barstore.train_walk_forward(store, tmp_path / "runs", context=context, **RIDGE)
    inputs = SavedRun.read(tmp_path / "runs" / FIRST / "seed-0").inputs
    mean = inputs["contexts"]["last"]["refitted_stats"]["mean"][1]
    assert mean == pytest.approx(closing[:"2024-02-12"].mean())
    [fold] = barstore.walk_forward(store, 1, valid_days=10, context=context)
    for dataset in fold:
        assert dataset.contexts["last"].stats.mean[1] == pytest.approx(
            closing[:"2024-03-27"].mean()
        )


def test_one_instrument_is_judged_over_time(build, tmp_path):
    store = build(BARS[BARS["instrument"] == "B"], lookback=2)
    result = barstore.train_walk_forward(store, tmp_path / "runs", **RIDGE)
    both = scores_of(result).merge(store.index)[["score", "label"]]
    assert result["rank_ic"] == pytest.approx(both.corr("spearman").iloc[0, 1])


class Killed(BaseException):
    pass


def test_a_kill_at_any_write_or_step_changes_no_score(store, tmp_path, monkeypatch):
    settings = MLP | {"first": "2024-03-20", "seeds": 2, "checkpoint_seconds": 0, "batch_size": 256}
    expected = barstore.train_walk_forward(store, tmp_path / "whole", **settings)
    events, stop_at = 0, 0

    def interrupted(work):
        def call(*arguments):
            nonlocal events
            if (events := events + 1) == stop_at:
                raise Killed
            return work(*arguments)

        return call

    monkeypatch.setattr(atomic_write, "sync", interrupted(atomic_write.sync))
    monkeypatch.setattr(step.TrainStep, "step", interrupted(step.TrainStep.step))
    kills = 0
    while True:  # each attempt gets a little further than the one before
        events, stop_at = 0, 1 + kills % 12
        try:
            result = barstore.train_walk_forward(store, tmp_path / "killed", **settings)
            break
        except Killed:
            kills += 1
            assert kills < 200
    assert kills > 12
    assert_same_scores(scores_of(result), scores_of(expected), atol=0)
    assert result["periods"] == expected["periods"]


@pytest.mark.parametrize(
    ("cut", "options"),
    [("2024-03-01 15:00", {"horizon": "1,4"}), ("2024-03-12 10:00", {"every": 1})],
)
def test_an_append_trains_only_new_periods_and_keeps_old_scores(build, tmp_path, cut, options):
    store, out = build(BARS[BARS["date"] <= cut], lookback=2, **options), tmp_path / "runs"
    old = scores_of(barstore.train_walk_forward(store, out, **RIDGE))
    files = {file: file.stat().st_mtime_ns for file in out.glob("*/**/*.*")}
    barstore.append(store.path, BARS[BARS["date"] > cut])
    result = barstore.train_walk_forward(store.path, out, **RIDGE)
    new = scores_of(result)
    assert (result["trained"], result["new_scores"]) == (1, len(new) - len(old))
    assert files == {file: file.stat().st_mtime_ns for file in files}
    assert new[: len(old)].equals(old)
    at_once = barstore.train_walk_forward(store.path, tmp_path / "at_once", **RIDGE)
    assert_same_scores(new, scores_of(at_once))

    written = (out / "scores.parquet").stat().st_mtime_ns
    again = barstore.train_walk_forward(store.path, out, **RIDGE)
    assert (again["trained"], again["new_scores"]) == (0, 0)
    assert (out / "scores.parquet").stat().st_mtime_ns == written


def test_a_context_that_missed_an_append_stops_the_new_periods(build, tmp_path):
    old = BARS[BARS["date"] < "2024-03-15"]
    store, context = (build(old, lookback=bars).path for bars in (2, 3))
    settings = RIDGE | {"context": {"other": context}}
    barstore.train_walk_forward(store, tmp_path / "runs", **settings)
    barstore.append(store, BARS)
    with pytest.raises(InputError, match="ends on 2024-03-14; append to it too"):
        barstore.train_walk_forward(store, tmp_path / "runs", **settings)
    barstore.append(context, BARS)
    continued = barstore.train_walk_forward(store, tmp_path / "runs", **settings)
    fresh = barstore.train_walk_forward(store, tmp_path / "fresh", **settings)
    assert_same_scores(scores_of(continued), scores_of(fresh))


def test_past_scores_stand_when_their_bars_are_corrected(build, tmp_path):
    store, out = build(BARS[BARS["date"] < "2024-03-13"], lookback=2), tmp_path / "runs"
    settings = RIDGE | {"retrain": 10}
    old = scores_of(barstore.train_walk_forward(store, out, **settings))
    corrected = BARS.assign(signal=BARS["signal"] + (BARS["date"] > "2024-02-20"))
    rebuilt = build(corrected[corrected["date"].dt.day != 21], lookback=2, stats_from=store.path)
    result = barstore.train_walk_forward(rebuilt, out, **settings)
    assert scores_of(result)[: len(old)].equals(old)
    starts = [period["first_day"] for period in result["periods"]]
    assert starts == [FIRST, "2024-02-29", "2024-03-14", "2024-03-29", "2024-04-12"]


def test_predict_and_export_repeat_the_scores_of_each_period(store, build, tmp_path):
    days = build(BARS, lookback=3, window_of="decisions", min_lookback=1)
    settings = MLP | {"seeds": 2, "context": {"days": days}, "window_norm": "close=relative"}
    result = barstore.train_walk_forward(store, out := tmp_path / "runs", **settings)
    scores = scores_of(result)
    for source in (store, BARS):
        assert_same_scores(barstore.predict(out, source, start="2024-01-10"), scores)
    march = {"start": "2024-03-01", "end": "2024-03-31"}
    seeds = [barstore.predict(seed, store, **march)["score"] for seed in out.glob("2024-03-01/s*")]
    assert (seeds[0] != seeds[1]).all()
    assert_allclose(
        barstore.predict(out / STARTS[1], store, **march)["score"], np.mean(seeds, 0), atol=1e-7
    )
    assert_allclose(scores[scores["date"].dt.month == 3]["score"], np.mean(seeds, 0), atol=1e-7)
    barstore.export(out, tmp_path / "latest.json")
    latest = barstore.predict(tmp_path / "latest.json", BARS, start=STARTS[-1])
    assert_same_scores(latest, scores[scores["date"] >= STARTS[-1]])
    periods = read_provenance(out / "scores.parquet")["periods"]
    assert all(period["last_seen_day"] < period["first_day"] for period in periods)
    assert barstore.evaluate(result["out"], store)["rank_ic"] == pytest.approx(result["rank_ic"])
    with pytest.raises(SettingsError, match="models saw those days"):
        barstore.predict(out, store, end="2024-02-14")


def test_an_instance_of_your_own_model_starts_anew_in_each_period(store, tmp_path):
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(4, 1))
    settings, weights = RIDGE | {"model": model, "epochs": 1}, model[1].weight.clone()
    whole = scores_of(barstore.train_walk_forward(store, tmp_path / "whole", **settings))
    last = barstore.train_walk_forward(store, tmp_path / "last", **settings | {"first": STARTS[-1]})
    assert_same_scores(scores_of(last), whole[whole["date"] >= STARTS[-1]])
    assert_same_scores(barstore.predict(tmp_path / "whole", store, model=model), whole)
    assert model[1].weight.equal(weights)


def test_dask_gives_the_scores_of_one_process(store, tmp_path):
    distributed = pytest.importorskip("distributed")
    settings = MLP | {"seeds": 2}
    expected = barstore.train_walk_forward(store, tmp_path / "local", **settings)
    cluster = {"processes": False, "n_workers": 2, "threads_per_worker": 2}
    with distributed.Client(**cluster, dashboard_address=None, protocol="inproc") as client:
        result = barstore.train_walk_forward(store, tmp_path / "dask", client=client, **settings)
    assert result["trained"] == 6
    assert_same_scores(scores_of(result), scores_of(expected), atol=0)


@pytest.mark.exhaustive
def test_the_command_resumes_after_sigkill_on_worker_processes(store, tmp_path):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in MLP.items()]
    command = [sys.executable, "-m", "barstore", "walk-forward", store.path, *flags, "--seeds=2"]
    command += ["--out", tmp_path / "killed"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline().startswith("model 1/6")
        process.kill()
    result = json.loads(subprocess.check_output([*command, "--scheduler=local:1", "--json"]))
    expected = barstore.train_walk_forward(store, tmp_path / "whole", **MLP, seeds=2)
    assert 0 < result["trained"] < 6
    assert_same_scores(scores_of(result), scores_of(expected))


def test_a_clipped_store_keeps_its_statistics_only_if_they_saw_no_scored_day(build, tmp_path):
    early, late = (build(BARS, lookback=2, clip=2, valid_from=day) for day in (FIRST, "2024-02-16"))
    result = barstore.train_walk_forward(early, tmp_path / "runs", **RIDGE)
    manifest = json.loads((tmp_path / "runs" / STARTS[1] / "seed-0/manifest.json").read_text())
    assert "inputs" not in manifest
    assert result["scores"] == 6 * (DAYS >= FIRST).sum()
    for stores in ({"store": late}, {"store": early, "context": {"other": late}}):
        with pytest.raises(InputError, match=r"is clipped.* up to 2024-02-15.*--valid-from"):
            barstore.train_walk_forward(out=tmp_path / "refused", **stores, **RIDGE)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"first": None}, "such as --first"),
        ({"first": "2024-01-03"}, "no label ends before 2024-01-03"),
        ({"first": "2024-05-01"}, "no window from --first"),
        ({"retrain": "week"}, "month, quarter, year or a number"),
        ({"valid_days": 40}, "leaves none to train on"),
        ({"valid_days": 5, "train_days": 5}, "includes the --valid-days"),
        ({"model": "mlp", "patience": 1}, "add --valid-days"),
        ({"scheduler": "local:0"}, "--scheduler"),
    ],
)
def test_a_mistake_is_explained_and_removes_nothing(store, tmp_path, change, message):
    result = barstore.train_walk_forward(store, tmp_path / "runs", **RIDGE | {"retrain": "year"})
    with pytest.raises(BarstoreError, match=message):
        barstore.train_walk_forward(store, tmp_path / "runs", overwrite=True, **RIDGE | change)
    assert len(scores_of(result)) == result["scores"]


def test_other_settings_stores_and_folders_are_refused(store, build, tmp_path):
    barstore.train_walk_forward(store, out := tmp_path / "runs", **RIDGE)
    with pytest.raises(SettingsError, match=r"--embargo 0, and now it is 1.*--overwrite"):
        barstore.train_walk_forward(store, out, **RIDGE, embargo=1)
    with pytest.raises(InputError, match=r"differs from the run in its statistics.*--overwrite"):
        barstore.train_walk_forward(build(market(1), lookback=2, horizon=2), out, **RIDGE)
    with pytest.raises(SettingsError, match="--label close, and now it is next-open"):
        other = build(
            BARS.assign(open=1.0), lookback=2, horizon=2, stats_from=store.path, label="next-open"
        )
        barstore.train_walk_forward(other, out, **RIDGE)
    with pytest.raises(OutputError, match="is not a walk-forward"):
        barstore.train_walk_forward(store, store.path, overwrite=True, **RIDGE)
    with pytest.raises(OutputError, match="holds more than a run"):
        barstore.train_model(store, out, model="ridge", overwrite=True)
    settings = RIDGE | {"first": STARTS[-1], "overwrite": True}
    assert barstore.train_walk_forward(store, out, **settings)["scores"] == 60
    assert [folder.name for folder in out.glob("2024*")] == STARTS[-1:]
