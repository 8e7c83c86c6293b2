"""The hour that repeats when summer time ends, in training and from `predict` to `evaluate`."""

import numpy as np
import pandas as pd
import pytest

import barstore
from barstore import BarstoreError, BarstoreWarning
from barstore.cli.model_commands.predict import score_to_file
from barstore.train.dataset import selection
from barstore.train.sampling.samplers import DaySampler

ZONE = "Europe/London"  # on 2024-10-27, 01:00 to 02:00 happens twice


def market(freq, keep=1.0):
    """Return bars of 6 instruments round the clock. `utc` is each bar's time in minutes."""
    times, rng = (
        pd.date_range("2024-10-26", "2024-10-28", freq=freq, tz="UTC"),
        np.random.default_rng(0),
    )
    bars = pd.DataFrame({"time": times.repeat(6), "symbol": list("ABCDEF") * len(times)})
    bars["utc"] = (bars["time"] - times[0]).dt.total_seconds() / 60
    bars["close"] = 20 + rng.random(len(bars))
    return bars[rng.random(len(bars)) < keep]


def build(bars, out, **settings):
    settings = {"tz": ZONE, "features": "close,utc", "normalise": "none"} | settings
    return barstore.build(bars, out, lookback=1, every=1, **settings)


def with_instants(store):
    return store.index.assign(date=store.index["time"], utc=store.windows(slice(None))[:, -1, 1])


@pytest.mark.parametrize(
    ("freq", "keep", "offsets"), [("30min", 0.8, False), ("h", 1, False), ("30min", 0.8, True)]
)
def test_each_pass_has_its_own_scores_figures_and_batch(tmp_path, monkeypatch, freq, keep, offsets):
    monkeypatch.setattr(selection, "_WINDOWS_AT_ONCE", 3)
    bars = market(freq, keep)
    if offsets:
        bars.assign(time=bars["time"].dt.tz_convert(ZONE)).to_csv(tmp_path / "b.csv", index=False)
    store = build(
        tmp_path / "b.csv" if offsets else bars, tmp_path / "s", tz=None if offsets else ZONE
    )
    table = with_instants(store)
    table["score"] = np.random.default_rng(1).normal(size=len(table))
    groups = [group for _, group in table.dropna().groupby("utc")]
    for scores in (table, table.sort_values("instrument", kind="stable")):
        result = barstore.evaluate(scores[["date", "instrument", "score"]], store)
        assert (result["judged"], result["warnings"]) == (table["label"].count(), [])
        assert result["by_date"]["date"].count("2024-10-27 01:00:00") == 2
        expected = [g["score"].corr(g["label"]) if len(g) > 1 else None for g in groups]
        assert result["by_date"]["ic"] == pytest.approx(expected)
    dataset = barstore.WindowDataset(store)
    batches = DaySampler(dataset, by_time=True, shuffle=False).batches(0, 0)
    assert [list(dataset.indices[items]) for items in batches] == [list(g.index) for g in groups]


def test_validation_and_every_form_of_scores_agree(tmp_path):
    bars = market("30min")
    store = build(bars, tmp_path / "s", valid_from="2024-10-27", normalise=None)
    run = barstore.train_model(store, tmp_path / "run", model="linear", epochs=1, target="rank")
    for name in ("s.csv", "s.parquet"):
        score_to_file(run, store, tmp_path / name, None, {})
    for scores in (tmp_path / "s.csv", tmp_path / "s.parquet", barstore.predict(run, bars)):
        result = barstore.evaluate(scores, store)
        assert (result["dates"], result["coverage"]) == (50, 1)
        assert result["rank_ic"] == pytest.approx(run["rank_ic"], abs=1e-3)


def test_real_conflicts_are_refused_and_a_lone_score_is_not_guessed(tmp_path):
    store = build(bars := market("30min"), tmp_path / "s")
    table = with_instants(store).assign(score=lambda t: t["label"])[["date", "instrument", "score"]]
    for time in ("00:30", "01:00", "02:00"):
        extra = table[table["date"] == f"2024-10-27 {time}"][:1].assign(score=9.0)
        with pytest.raises(
            BarstoreError, match=f"A has two values of 'score' on 2024-10-27 {time}"
        ):
            barstore.evaluate(pd.concat([table, extra]), store)
    assert barstore.evaluate(pd.concat([table, table]), store)["ic"] == pytest.approx(1)
    with pytest.warns(BarstoreWarning, match="12 scores matched no window"):
        result = barstore.evaluate(
            table.drop_duplicates(["date", "instrument"], keep="last"), store
        )
    assert result["ic"] == pytest.approx(1)
    with pytest.warns(BarstoreWarning, match="matched no window"):  # a store without that hour
        barstore.evaluate(table, build(bars, tmp_path / "earlier", end="2024-10-26"))
    table.rename(columns={"score": "value"}).to_csv(labels := tmp_path / "labels.csv")
    with pytest.raises(BarstoreError, match="two values of 'value'"):
        build(bars, tmp_path / "labelled", labels=labels)
