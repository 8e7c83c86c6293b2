"""Scoring stores and raw bars, score files, exports, and runs of earlier formats."""

import json
import shutil
import sys

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch
import xxhash
from numpy.testing import assert_allclose

import barstore
from barstore import BarstoreError, BarstoreWarning
from barstore.cli.model_commands.predict import score_to_file
from barstore.train.artifacts.saved_run import RUN
from barstore.train.artifacts.score_file import read_provenance
from barstore.train.dataset.batch import Batch
from barstore.train.scoring.batch_scorer import BATCHES_PER_GROUP, score_in_groups
from markets import ROOT, days, ragged, write

CODES = ["000001", "1", "1E5", "NA"]
BARS = days(**{code: 1000 * n + np.arange(1, 21) for n, code in enumerate(CODES)})
RUN_2_SCORES = [0.000454, 0.223096, 0.020323, 0.18353, 0.038497, 0.167054]
SMALL = {"epochs": 1, "batch_size": 16, "width": 8, "feed_forward": 8, "device": "cpu"}


@pytest.fixture
def source(tmp_path):
    return write(BARS, tmp_path / "bars.parquet")


@pytest.fixture
def store(build, source):
    return build(source, lookback=3, valid_from="2024-03-25")


@pytest.fixture
def run(store, tmp_path):
    barstore.train_model(store, tmp_path / "run", **SMALL)
    return tmp_path / "run"


def to_file(run, source, out, **settings):
    return score_to_file(run, source, out, None, settings)


def assert_same_scores(found, expected):
    pd.testing.assert_frame_equal(found, expected.reset_index(drop=True), rtol=0, atol=1e-5)


class LastValue(torch.nn.Linear):
    """Returns the first feature of the decision bar, so a score identifies its window."""

    def forward(self, windows):
        return windows[:, -1, 0] + 0 * self.bias


@pytest.mark.parametrize("batch_size", [1, 7, 512])
def test_each_score_decodes_to_its_own_key(store, source, tmp_path, batch_size, device):
    run = barstore.train_model(store, tmp_path / "echo", model=LastValue(1, 1), target="raw")
    for windows in (store, source):
        settings = {"model": LastValue(1, 1), "batch_size": batch_size, "device": device}
        scores = barstore.predict(run, windows, **settings)
        assert scores.columns.tolist() == ["date", "instrument", "score"]
        assert scores[["date", "instrument"]].equals(store.index[["date", "instrument"]])
        keyed = scores.merge(BARS.assign(date=BARS["date"].dt.normalize()))
        assert len(keyed) == 4 * 18
        closes = keyed["score"] * store.stats.std[0] + store.stats.mean[0]
        assert_allclose(closes, keyed["close"], atol=0.01)


@pytest.mark.filterwarnings("ignore::barstore.BarstoreWarning")
@pytest.mark.parametrize(
    "seed",
    [pytest.param(n, marks=() if n in (0, 3, 6, 9) else pytest.mark.exhaustive) for n in range(12)],
)
def test_bars_score_as_their_store_does_however_they_are_cut(seed, build, shrink, tmp_path):
    rng = np.random.default_rng(seed)
    bars = ragged(rng)
    settings = [{}, {"at": "10:00,14:00"}, {"every": 1}, {"every": 7}][seed % 4] | {
        "lookback": [3, 12, 60][seed % 3],
        "min_lookback": 2 if seed > 5 else None,
        "missing": ["ffill", "mean"][seed // 3 % 2],
        "features": ["signal", "volume"],
    }
    if seed % 2:
        bars["date"] = bars["date"].dt.tz_localize("America/New_York")
    source = write(bars.sample(frac=1, random_state=0), tmp_path / "bars.parquet")
    store = build(source, **settings)
    run = barstore.train_model(store, tmp_path / "run", target="raw", max_steps=2, **SMALL)
    expected = barstore.predict(run, store)
    assert expected["score"].std() > 0.01
    from_bars = barstore.predict(run, source, batch_size=24)
    assert_same_scores(from_bars, expected)
    assert barstore.predict(run, source, batch_size=24, memory="200MB", chunk_size=1).equals(
        from_bars
    )
    shrink(chunk_rows=16, run_rows=50, batch_rows=25)
    assert barstore.predict(run, source, batch_size=24).equals(from_bars)
    late = expected[expected["date"] >= "2024-03-12"]
    assert_same_scores(barstore.predict(run, source, start="2024-03-12"), late)


def test_any_batch_scorer_gets_each_batch_once_and_in_order():
    class FirstValue:
        def score(self, batches):
            return np.concatenate([batch.x[:, 0, 0].numpy() for batch in batches])

    count = 2 * BATCHES_PER_GROUP + 1
    batches = [Batch(x, torch.empty(0)) for x in torch.arange(count).reshape(count, 1, 1, 1)]
    groups = list(score_in_groups(FirstValue(), batches))
    assert list(map(len, groups)) == [BATCHES_PER_GROUP, BATCHES_PER_GROUP, 1]
    assert np.concatenate(groups).tolist() == list(range(count))


def test_scores_that_are_not_finite_are_counted_in_a_warning(store, tmp_path):
    class Infinite(LastValue):
        def forward(self, windows):
            return super().forward(windows) / 0

    run = barstore.train_model(store, tmp_path / "run", model=LastValue(1, 1), epochs=1)
    with pytest.warns(BarstoreWarning, match=f"{len(store)} windows held values too extreme"):
        barstore.predict(run, store, model=Infinite(1, 1))


def test_new_bars_take_the_runs_statistics_and_their_last_day_is_scored(
    run, store, build, tmp_path
):
    new = days(Z=[5000, 7000, 6000, 9000])
    scores = barstore.predict(run, write(new, tmp_path / "new.parquet"))
    assert scores["date"].dt.day.tolist() == [6, 7]
    assert_same_scores(scores, barstore.predict(run, build(new, lookback=3, stats_from=store.path)))


def test_start_end_and_instruments_choose_windows(run, store, source):
    everything = barstore.predict(run, store.path)
    for windows in (store, source):
        some = barstore.predict(run, windows, start="2024-03-12", end="2024-03-13")
        assert_same_scores(some, everything[16:24])
        assert_same_scores(barstore.predict(run, windows, instruments="NA"), everything[3::4])
    with pytest.raises(BarstoreError, match="its days run from 2024-03-06 to 2024-03-29"):
        barstore.predict(run, store, start="2025-01-01")


def test_the_runs_instruments_hold_unless_all_are_asked_for(build, source, tmp_path):
    run = barstore.train_model(
        build(source, lookback=3, instruments="1,NA"), tmp_path / "r", **SMALL
    )
    assert "--instruments '*'" in to_file(run, source, tmp_path / "s.csv")["notes"][0]
    assert set(barstore.predict(run, source)["instrument"]) == {"1", "NA"}
    assert set(barstore.predict(run, source, instruments="*")["instrument"]) == set(CODES)


def test_with_several_decisions_a_day_the_date_is_the_decision_time(run, store, build):
    each_bar = build(BARS, lookback=3, every=1, stats_from=store.path)
    assert barstore.predict(run, each_bar)["date"].equals(each_bar.index["time"])


@pytest.mark.parametrize("name", ["scores.csv", "scores.parquet"])
def test_files_hold_the_same_scores_and_replace_only_scores(run, store, tmp_path, name):
    out = tmp_path / name
    for _ in range(2):
        to_file(run, store, out)
    if out.suffix == ".csv":
        assert out.read_text().splitlines()[1].startswith('2024-03-06,"000001",')
        types = {"instrument": str, "score": "float32"}
        written = pd.read_csv(out, dtype=types, keep_default_na=False, parse_dates=["date"])
        written["date"] = written["date"].dt.as_unit("us")
    else:
        written = pd.read_parquet(out)
    pd.testing.assert_frame_equal(written, barstore.predict(run, store), check_exact=True)
    out.write_text("my,own\n1,2\n")
    with pytest.raises(BarstoreError, match="is not a file of scores"):
        to_file(run, store, out)


def test_moving_or_exporting_the_run_and_deleting_the_store_changes_no_byte(
    run, store, source, tmp_path
):
    to_file(run, source, first := tmp_path / "first.parquet")
    shutil.rmtree(store.path)
    moved = run.rename(tmp_path / "moved")
    barstore.export(moved, text := tmp_path / "model.json")
    text.write_bytes(b"\xef\xbb\xbf" + text.read_text("ascii").replace("\n", "\r\n").encode())
    for name in ("checkpoint.safetensors", "last.safetensors", "metrics.jsonl"):
        (moved / name).unlink()
    for same in (moved, text):
        to_file(same, source, again := tmp_path / "again.parquet")
        assert again.read_bytes() == first.read_bytes()


def test_scores_record_the_run_and_the_input(run, store, source, tmp_path):
    other = barstore.train_model(store, tmp_path / "other", seed=1, **SMALL)
    to_file(run, store, tmp_path / "a.parquet")
    to_file(run, source, tmp_path / "b.csv")
    from_store = json.loads(pq.read_schema(tmp_path / "a.parquet").metadata[b"barstore"])
    from_bars = json.loads((tmp_path / "b.csv.json").read_text())
    assert from_store["input"] == {"kind": "store", "checksum": store.fingerprint}
    digest = xxhash.xxh3_128_hexdigest(xxhash.xxh3_128_hexdigest(source.read_bytes()).encode())
    assert from_bars["input"] == {"kind": "bars", "files": 1, "checksum": digest}
    assert (
        from_store["run"]
        == from_bars["run"]
        != to_file(other, store, tmp_path / "c.csv")["run_checksum"]
    )


def test_an_edited_csv_loses_its_provenance(run, store, tmp_path):
    checksum = to_file(run, store, out := tmp_path / "scores.csv")["run_checksum"]
    assert read_provenance(out)["run"] == checksum
    out.write_text(out.read_text() + "2024-04-01,A,1\n")
    assert read_provenance(out) == {}


def test_a_formula_stays_text_in_a_csv_and_is_read_back(run, store, build, tmp_path):
    formula = build(days(**{"=1+1": [1, 2, 3, 4]}), lookback=3, stats_from=store.path)
    with pytest.warns(BarstoreWarning, match="apostrophe"):
        to_file(run, formula, tmp_path / "s.csv")
    assert pd.read_csv(tmp_path / "s.csv")["instrument"][0] == "'=1+1"
    with pytest.warns(BarstoreWarning, match="train split"):
        assert barstore.evaluate(tmp_path / "s.csv", formula)["coverage"] == 1


def test_a_store_that_differs_from_the_run_raises_with_both_sides(run, build):
    with pytest.raises(BarstoreError, match="lookback: it has 4, and the run was trained on 3"):
        barstore.predict(run, build(BARS, lookback=4))
    with pytest.raises(BarstoreError, match=r"statistics .* --stats-from"):
        barstore.predict(run, build(BARS, lookback=3))
    with pytest.raises(
        BarstoreError, match=r"features: it has \['close', 'a'\], and .* \['close'\]"
    ):
        barstore.predict(run, build(BARS.assign(a=BARS["close"]), lookback=3))


def test_a_store_with_a_clip_that_the_run_lacks_raises(run, source, build):
    clipped = build(source, lookback=3, valid_from="2024-03-25", clip=1)
    with pytest.raises(BarstoreError, match=r"statistics \(clip\): it has \[1.0\], .* None"):
        barstore.predict(run, clipped)


def test_bars_that_cannot_be_scored_are_explained(run, store, tmp_path):
    lacking = write(BARS.rename(columns={"close": "mid"}), tmp_path / "lacking.parquet")
    for source, settings, message in (
        (lacking, {}, "has no value column 'close' .*; the run needs close$"),
        (
            write(days(A=[1, 2]), tmp_path / "short.parquet"),
            {},
            "2 for short history.*needs 3 bars",
        ),
        (tmp_path / "nowhere", {}, "nowhere does not exist"),
        (store, {"tz": "UTC"}, "--tz is for reading bars"),
        (store, {"lookback": 5}, "unknown setting 'lookback'"),
        (store, {"model": "gru"}, "holds the built-in model transformer; leave out --model"),
    ):
        with pytest.raises(BarstoreError, match=message):
            barstore.predict(run, source, **settings)


def test_damaged_weights_raise(run, store, tmp_path):
    barstore.export(run, text := tmp_path / "model.json")
    intact, weights = text.read_text(), run / "weights.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x01")
    with pytest.raises(BarstoreError, match=r"weights\.safetensors does not match its checksum"):
        barstore.predict(run, store)
    for damaged in (intact[:-900], intact[:-900] + intact[-899:]):
        text.write_text(damaged)
        with pytest.raises(BarstoreError, match=r"model\.json is damaged") as raised:
            barstore.predict(text, store)
        assert raised.value.exit_code == 1


def test_export_replaces_only_an_export(run):
    with pytest.raises(BarstoreError, match="is not an exported run"):
        barstore.export(run, run / "manifest.json")
    with pytest.raises(BarstoreError, match="holds no weights"):
        barstore.export(run / "manifest.json", run.parent / "model.json")


def test_a_users_model_is_imported_only_when_they_name_it(store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_net.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Module):\n"
        "    def __init__(self, lookback, features, hidden):\n"
        "        super().__init__()\n"
        "        self.first = self.tied = torch.nn.Linear(lookback * features, hidden)\n"
        "    def forward(self, x):\n"
        "        return self.first(x.flatten(1)).sum(1)\n"
    )
    run = barstore.train_model(store, "custom", model="my_net:Net", model_args='{"hidden": 5}')
    del sys.modules["my_net"]
    with pytest.raises(BarstoreError, match="my_net:Net, which is imported only if you name it"):
        barstore.predict(run, store)
    with pytest.raises(BarstoreError, match="add --model my_net:Net"):
        barstore.train_model(store, "custom", resume=True)
    body = RUN.read_manifest(tmp_path / "custom")
    forged = shutil.copytree("custom", tmp_path / "forged")
    RUN.write_manifest(
        forged / "manifest.json", body | {"model": body["model"] | {"kind": "my_net:Net"}}
    )
    with pytest.raises(BarstoreError, match="a model of the kind 'my_net:Net'"):
        barstore.predict(forged, store)
    assert "my_net" not in sys.modules
    assert len(barstore.predict(run, store, model="my_net.py:Net")) == len(store)
    with pytest.raises(BarstoreError, match=r"weights do not fit .*LastValue: Missing key"):
        barstore.predict(run, store, model=LastValue(1, 1))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("run-1", [0.073138, 0.925136, 0.110439, 0.063079, 0.116452, 0.452563]),
        ("run-2", RUN_2_SCORES),
        ("run-2.json", RUN_2_SCORES),
    ],
)
def test_a_run_of_each_format_gives_its_scores(tmp_path, name, expected):
    fixtures = shutil.copytree(ROOT / "tests/fixtures", tmp_path / "moved")
    bars = write(days(**{"000001": [1, 2, 4, 5], "B": [10, 20, 10, 15]}), tmp_path / "bars.parquet")
    for source in (fixtures / "store-1", bars):
        assert_allclose(barstore.predict(fixtures / name, source)["score"], expected, atol=1e-5)


@pytest.mark.parametrize("noun", ["bar", "window"])
def test_start_last_scores_the_newest_day_and_names_who_has_no_score(
    run, store, build, tmp_path, noun
):
    before, last = sorted(set(BARS["date"]))[-2:]
    is_gone = (BARS["instrument"] == "1") & (BARS["date"] == last)
    is_new = (BARS["instrument"] == "NA") & (BARS["date"] < before)
    source = bars = BARS[~is_gone & ~is_new]
    if noun == "window":
        source = build(bars, lookback=3, stats_from=store.path)
    with pytest.warns(BarstoreWarning, match=rf"no score on {last.date()}: .*1 \(no {noun} after"):
        facts = to_file(run, source, tmp_path / "last.parquet", start="last")
    assert facts["day"] == str(last.date())
    assert facts["unscored"].pop("1") == f"no {noun} after {before.date()}"
    assert list(facts["unscored"]) == ["NA"] * (noun == "bar")
    expected = barstore.predict(run, source, start=last.date())
    assert_same_scores(pd.read_parquet(facts["out"]), expected)
    earlier = barstore.predict(run, source, start="last", end=before.date(), instruments=["1"])
    assert list(earlier["instrument"]) == ["1"]
    assert earlier.attrs["barstore"]["unscored"] == {}
