import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import barstore
from barstore import BarstoreError, BarstoreWarning
from barstore.train.training import loop
from barstore.train.training.checkpoint import Checkpoint
from barstore.train.training.data import TrainingData
from barstore.train.training.step import TrainStep
from markets import ROOT

RICH = {"dropout": 0.2, "jitter": 0.1, "mixup": 0.2, "accumulate": 2, "epochs": 3}  # 7 steps each


def result(run):
    """All that a run holds, but for its timings."""
    lines = [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]
    names = ("weights.safetensors", "last.safetensors")
    history = json.loads(Path(run, "manifest.json").read_text())["training"]["history"]
    return (
        [Path(run, name).read_bytes() for name in names],
        history,
        [(own["kind"], own["step"]) for own in lines],
    )


def fail_at(monkeypatch, step, failure):
    original, steps = TrainStep.step, iter(range(1, 10**6))
    monkeypatch.setattr(
        TrainStep, "step", lambda *a: failure(*a) if next(steps) == step else original(*a)
    )


def raising(error):
    def failure(*_):
        raise error

    return failure


@pytest.mark.parametrize("step", [2, 7, 8, 12, 21])
@pytest.mark.parametrize("seconds", [0, 60])
def test_a_crashed_and_resumed_run_equals_an_uninterrupted_one(
    train, keyed_store, tmp_path, monkeypatch, step, seconds
):
    monkeypatch.setattr(loop, "STEPS_A_RECORD", 5)
    settings = RICH | {"schedule": "cosine", "checkpoint_seconds": seconds}
    expected = result(train(**settings))
    fail_at(monkeypatch, step, raising(KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        train(out=tmp_path / "cut", **settings)
    saved = Checkpoint.read(tmp_path / "cut").progress.step
    assert saved == (step - 1 if seconds == 0 else (step - 1) // 7 * 7)
    with pytest.raises(BarstoreError, match="has not finished training"):
        barstore.predict(tmp_path / "cut", keyed_store)
    assert result(barstore.train_model(keyed_store, tmp_path / "cut", resume=True)) == expected


@pytest.mark.parametrize(
    ("first", "more"),
    [
        *(({"max_steps": steps}, {}) for steps in (3, 7, 10)),
        ({"epochs": 1}, {}),
        ({"max_steps": 7}, {"precision": "fp16", "loss": "ic"}),
        ({"epochs": 1}, {"loss": "ic"}),
    ],
)
def test_a_finished_run_can_be_taken_further(train, keyed_store, first, more):
    short = train(**RICH | more | first)
    assert short["stopped_by"] in first
    assert short["history"][-1]["step"] == first.get("max_steps", short["history"][0]["step"])
    longer = barstore.train_model(keyed_store, short, resume=True, epochs=3)
    assert result(longer) == result(train(**RICH | more))


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_a_signal_in_the_middle_of_a_step_loses_nothing(train, keyed_store, tmp_path, name):
    program = f"""
import os, signal, torch
from barstore.cli.app import main
signal.signal(signal.SIGINT, signal.default_int_handler)
step, steps = torch.optim.Adam.step, iter(range(1, 999))
def interrupted(self):
    step(self)
    if next(steps) == 17:
        os.kill(os.getpid(), signal.{name})
torch.optim.Adam.step = interrupted
main()
"""
    flags = "--epochs 2 --batch-size 32 --width 8 --feed-forward 8 --dropout 0.1 --device cpu"
    words = ["train", keyed_store.path, "--out", tmp_path / "cut", *flags.split()]
    done = subprocess.run([sys.executable, "-c", program, *words], capture_output=True, text=True)
    if name != "SIGKILL":
        assert (done.returncode, done.stderr.count("\n")) == (128 + getattr(signal, name), 1)
        assert "--resume" in done.stderr
    assert Checkpoint.read(tmp_path / "cut").progress.step == (13 if name == "SIGKILL" else 17)
    (litter := tmp_path / "cut/.checkpoint.safetensors.0badf00d.partial").write_text("half")
    resumed = barstore.train_model(keyed_store, tmp_path / "cut", resume=True)
    assert result(resumed) == result(train(dropout=0.1))
    assert not litter.exists()


def poisoned(learner, *_):
    for weights in learner.network.module.parameters():
        weights.data.fill_(torch.nan)
    return torch.tensor(1.0)


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        (
            raising(torch.OutOfMemoryError("CUDA out of memory")),
            "ran out of memory; lower --batch-size",
        ),
        (lambda *_: torch.empty(2**60), "ran out of memory"),
        (
            lambda *_: torch.tensor(torch.inf),
            "loss is not finite at step 20; lower --learning-rate",
        ),
        (poisoned, "weights are not finite at step 20"),
    ],
)
def test_a_failure_ends_with_advice_and_the_last_checkpoint_intact(
    train, keyed_store, tmp_path, monkeypatch, failure, message
):
    expected = result(train())
    fail_at(monkeypatch, 20, failure)
    with pytest.raises(BarstoreError, match=f"{message}.*checkpoint of step 19 .* is intact"):
        train(out=tmp_path / "cut", checkpoint_seconds=0)
    assert result(barstore.train_model(keyed_store, tmp_path / "cut", resume=True)) == expected


@pytest.mark.parametrize("steps", [5, 13])
def test_a_run_that_is_cut_off_in_its_last_validation_still_ends_at_max_steps(
    train, keyed_store, tmp_path, monkeypatch, steps
):
    expected = result(train(max_steps=steps, schedule="cosine"))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TrainingData, "validate", raising(KeyboardInterrupt))
        train(out=tmp_path / "cut", max_steps=steps, schedule="cosine")
    assert result(barstore.train_model(keyed_store, tmp_path / "cut", resume=True)) == expected


def test_a_failed_overwrite_changes_nothing(train):
    run = Path(train())
    before = {path: path.read_bytes() for path in run.iterdir()}
    with pytest.raises(BarstoreError, match="not finite"):
        train(out=run, overwrite=True, learning_rate=1e30)
    assert {path: path.read_bytes() for path in run.iterdir()} == before


def test_an_overwritten_run_scores_as_before_until_the_new_one_is_whole(
    train, keyed_store, monkeypatch
):
    before = barstore.predict(run := train(), keyed_store)
    with pytest.raises(BarstoreError, match="already exists"):
        train(out=run)
    fail_at(monkeypatch, 20, raising(KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        train(out=run, seed=1, overwrite=True)
    assert barstore.predict(run, keyed_store).equals(before)
    assert result(barstore.train_model(keyed_store, run, resume=True)) == result(train(seed=1))
    assert result(train(out=run, seed=2, overwrite=True)) == result(train(seed=2))
    assert Checkpoint.read(Path(run)).settings["seed"] == 2
    assert not Path(run, "pending").exists()


def test_resuming_without_a_checkpoint_starts_afresh_and_says_so(train):
    with pytest.warns(BarstoreWarning, match="starts from the beginning"):
        assert result(train(resume=True)) == result(train())


def test_what_cannot_be_resumed_is_refused(train, keyed_store, tmp_path):
    run = Path(train(max_steps=2))
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/metrics.jsonl").write_text("{}")
    old = shutil.copytree(ROOT / "tests/fixtures/run-1", tmp_path / "old")
    for store, out, settings, message in (
        (keyed_store, run, {"seed": 1}, "the checkpoint has --seed 0, and now it is 1"),
        (ROOT / "tests/fixtures/store-1", run, {}, f"fingerprint {keyed_store.fingerprint}, and"),
        (keyed_store, tmp_path / "theirs", {}, "exists and is not a run"),
        (keyed_store, old, {}, "has no checkpoint.safetensors"),
    ):
        with pytest.raises(BarstoreError, match=message):
            barstore.train_model(store, out, resume=True, **settings)
    (run / "manifest.json").unlink()
    with pytest.raises(BarstoreError, match="unfinished run; add --resume"):
        train(out=run)
    whole = (file := run / "checkpoint.safetensors").read_bytes()
    for damaged in (whole[:-9], whole[:-1] + bytes([whole[-1] ^ 1])):
        file.write_bytes(damaged)
        with pytest.raises(BarstoreError, match=r"checkpoint\.safetensors is damaged"):
            barstore.train_model(keyed_store, run, resume=True)


def test_a_checkpoint_of_format_2_resumes(tmp_path):
    run = shutil.copytree(ROOT / "tests/fixtures/run-2", tmp_path / "run")
    resumed = barstore.train_model(ROOT / "tests/fixtures/store-1", run, resume=True, epochs=3)
    assert [own["step"] for own in resumed["history"]] == [1, 2, 3]
