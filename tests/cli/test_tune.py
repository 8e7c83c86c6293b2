import pytest
import torch

import barstore
from barstore.train.profiling import tune
from barstore.train.profiling.timing import Timing
from barstore.train.settings.run_options import TuneSpec


def test_the_line_that_tune_prints_can_be_pasted(cli, keyed_store):
    result = cli("tune", keyed_store.path, "--seconds", 1, "--batch-size", 32)
    assert "DataLoader num_workers=2 persistent_workers=True" in result.stdout
    assert result.rows["limit"].startswith(("data:", "transfer:", "compute:"))
    dataset = barstore.WindowDataset(keyed_store)
    batches = eval(result.rows["best"], {"barstore": barstore, "torch": torch, "dataset": dataset})
    assert sum(len(x) for x, _ in batches) == len(dataset)


@pytest.mark.parametrize(("step_ms", "limit"), [(0, "data"), (500, "compute")])
def test_json_names_the_limit(cli, keyed_store, step_ms, limit):
    words = ["--seconds", 1, "--step-ms", step_ms, "--device", "cpu", "--json"]
    facts = cli("tune", keyed_store.path, *words).facts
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

    monkeypatch.setattr(tune, "time_loader", timed)
    facts = tune.Tuner(keyed_store, TuneSpec(step_ms=1, batch_size=32, device="cpu")).run()
    assert best in facts["best"]
    swept = {name for trial in facts["trials"] for name in trial["settings"]}
    assert swept >= {"threads", "cache", "num_workers", "persistent_workers", "prefetch_factor"}
    assert {trial["settings"]["batch_size"] for trial in facts["trials"]} == {16, 32, 64}


def test_trials_that_do_not_fit_in_the_time_are_skipped_with_a_note(keyed_store):
    facts = tune.Tuner(keyed_store, TuneSpec(step_ms=60_000, seconds=1)).run()
    assert not any(trial["with_step"] for trial in facts["trials"])
    assert "some trials did not fit in the time; raise --seconds" in facts["notes"]
