import json
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import barstore
from markets import days, ragged, run_barstore, write


@pytest.fixture
def source(tmp_path):
    bars = ragged(np.random.default_rng(3))
    return write(pd.concat([bars, bars.query("close > 0")[:7]]), tmp_path / "bars.parquet")


def test_the_summary_accounts_for_every_row_and_decision(source, tmp_path):
    words = ["--lookback", 9, "--missing", "drop", "--end", "2024-03-15", "--json"]
    facts = json.loads(run_barstore("build", source, "--out", tmp_path / "s", *words).stdout)
    bars = pd.read_parquet(source)
    read = bars[bars["date"] < "2024-03-16"]
    real = read[read["close"] != 0].drop_duplicates()
    assert facts["source_rows"] == {
        "total": len(bars),
        "not_selected": len(bars) - len(read),
        "placeholders": (read["close"] == 0).sum(),
        "equal_duplicates": 7,
        "overruled_duplicates": 0,
        "outside_hours": 0,
        "merged": 0,
        "bars": len(real),
    }
    decisions = real.groupby(["instrument", real["date"].dt.date]).ngroups
    assert facts["windows"] + sum(facts["left_out"].values()) == facts["decisions"] == decisions
    del facts["seconds"]
    assert json.loads(run_barstore("inspect", tmp_path / "s", "--json").stdout) == facts
    printed = run_barstore("inspect", tmp_path / "s").stdout
    assert "7 equal duplicates" in printed
    assert f"{facts['left_out']['missing_cell']} with a missing cell" in printed


def test_a_dry_run_foretells_the_build_and_leaves_nothing(tmp_path):
    source = write(ragged(np.random.default_rng(3), missing=0), tmp_path / "bars.parquet")
    words = ["build", source, "--out", tmp_path / "new" / "s", "--lookback", 9, "--dry-run"]
    needs = json.loads(run_barstore(*words, "--json").stdout)
    assert "bars of 30 min" in run_barstore(*words).stdout
    assert list(tmp_path.iterdir()) == [source]
    store = barstore.build(source, tmp_path / "s", lookback=9)
    assert (needs["windows"], needs["rows"]) == (len(store), store.manifest.rows)
    written = sum(file["bytes"] for file in store.manifest.files.values())
    assert needs["store_bytes"] == pytest.approx(written, abs=3000)


def test_flags_overrule_the_config(source, tmp_path):
    config = tmp_path / "build.toml"
    config.write_text('lookback = 5\nhorizon = 2\nvalid-from = 2024-03-01\nfeatures = ["close"]')
    run_barstore("build", source, "--out", tmp_path / "s", "--config", config, "--lookback", 7)
    settings = {"lookback": 7, "horizon": 2, "valid_from": "2024-03-01", "features": ["close"]}
    expected = barstore.build(source, tmp_path / "t", **settings)
    assert barstore.open(tmp_path / "s").fingerprint == expected.fingerprint


def test_a_damaged_store_exits_with_1(build):
    store = build(days(A=[1, 2]), lookback=1)
    (store.path / "index.arrow").unlink()
    done = run_barstore("inspect", store.path)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_build_leaves_nothing(source, tmp_path, number):
    program = f"""
import os, signal, time
from barstore.cli.app import main
from barstore.pipeline import build
signal.signal(signal.SIGINT, signal.default_int_handler)
build.write_rows = lambda *_: (os.kill(os.getpid(), {int(number)}), time.sleep(60))
main()
"""
    words = ["build", source, "--out", tmp_path / "s", "--lookback", "2"]
    done = subprocess.run([sys.executable, "-c", program, *words], capture_output=True, text=True)
    assert done.returncode == 128 + number
    assert "Traceback" not in done.stderr
    assert list(tmp_path.iterdir()) == [source]


def test_the_demo_learns_its_planted_signal_and_its_run_scores_again(tmp_path):
    demo = tmp_path / "demo"
    facts = json.loads(run_barstore("demo", "--out", demo, "--json").stdout)
    assert facts["synthetic"]
    assert facts["rank_ic"] > 0.3

    run_barstore("predict", demo / "run", demo / "store", "--out", tmp_path / "again.parquet")
    assert (tmp_path / "again.parquet").read_bytes() == (demo / "scores.parquet").read_bytes()
    scored = barstore.open(demo / "store").index.merge(pd.read_parquet(demo / "scores.parquet"))
    by_day = scored.query("split == 'valid'").dropna().groupby("date")[["score", "label"]]
    for key, method in (("ic", "pearson"), ("rank_ic", "spearman")):
        expected = by_day.corr(method).xs("score", level=1)["label"].mean()
        assert facts[key] == pytest.approx(expected, abs=1e-4)


def test_training_without_a_valid_split_says_so(source, tmp_path):
    store = barstore.build(source, tmp_path / "s", lookback=4)
    done = run_barstore("train", store.path, "--out", tmp_path / "run", "--epochs", 1)
    assert done.returncode == 0
    assert "no validation IC" in done.stdout
