import json

import pytest
import torch

import barstore
from barstore.train.profiling import tune
from barstore.train.profiling.timing import Timing
from barstore.train.settings.run_options import TuneSpec
from markets import run_barstore


def test_the_line_that_tune_prints_can_be_pasted(keyed_store):
    done = run_barstore("tune", keyed_store.path, "--seconds", 3, "--batch-size", 32, check=True)
    assert "DataLoader num_workers=2 persistent_workers=True" in done.stdout
    assert "\nlimit " in done.stdout
    dataset = barstore.WindowDataset(keyed_store)
    line = done.stdout.splitlines()[-1].removeprefix("best").strip()
    batches = eval(line, {"barstore": barstore, "torch": torch, "dataset": dataset})
    assert sum(len(x) for x, _ in batches) == len(dataset)


@pytest.mark.parametrize(("step_ms", "limit"), [(0, "data"), (500, "compute")])
def test_json_names_the_limit(keyed_store, step_ms, limit):
    words = ["--seconds", 1, "--step-ms", step_ms, "--device", "cpu", "--json"]
    facts = json.loads(run_barstore("tune", keyed_store.path, *words, check=True).stdout)
    assert (facts["limit"], facts["batch_ms"]["compute"]) == (limit, step_ms)
    assert facts["trials"][0]["alone"] > 0


@pytest.mark.parametrize(
    ("gain", "waiting", "best"),
    [
        (1.05, 0.5, "shuffle=True, device"),
        (1.5, 0.5, "shuffle=True, threads=0, device"),
        (1.5, 0.01, "shuffle=True, device"),
    ],
)
def test_only_a_clear_gain_changes_a_setting(keyed_store, monkeypatch, gain, waiting, best):
    def timed(batches, *_):
        return Timing(1e6 * (gain if getattr(batches, "threads", 1) == 0 else 1), waiting)

    monkeypatch.setattr(tune, "time_feed", timed)
    facts = tune.Tuner(keyed_store, TuneSpec(step_ms=1, batch_size=32, device="cpu")).run()
    assert best in facts["best"]
    swept = {name for trial in facts["trials"] for name in trial["settings"]}
    assert swept >= {"threads", "cache", "num_workers", "persistent_workers", "prefetch_factor"}
    assert {trial["settings"]["batch_size"] for trial in facts["trials"]} == {16, 32, 64}


def test_what_does_not_fit_in_the_time_is_skipped_and_said(keyed_store):
    facts = tune.Tuner(keyed_store, TuneSpec(step_ms=60_000, seconds=1)).run()
    assert not any(trial["with_step"] for trial in facts["trials"])
    assert "some trials did not fit in the time; raise --seconds" in facts["notes"]
