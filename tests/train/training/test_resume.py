"""Training that is interrupted, resumed or extended ends with the same run as without a stop."""

import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch

import barstore
from barstore import BarstoreError, BarstoreWarning
from barstore.staging import staging_folder
from barstore.train.training import loop, run_folder
from barstore.train.training.checkpoint import Checkpoint
from barstore.train.training.data import TrainingData
from barstore.train.training.step import TrainStep
from markets import ROOT

SMALL = {"width": 8, "feed_forward": 8, "layers": 1, "epochs": 2, "batch_size": 64, "device": "cpu"}
"""An epoch has 7 batches."""
RANDOMISED = {"dropout": 0.2, "jitter": 0.1, "mixup": 0.2, "accumulate": 2, "epochs": 3}
"""Uses every random generator. An epoch has 4 steps, and its last step has only one batch."""


@pytest.fixture(autouse=True)
def _frequent_step_records(monkeypatch):
    monkeypatch.setattr(loop, "STEPS_PER_RECORD", 3)


@pytest.fixture(scope="module")
def train(keyed_store, tmp_path_factory):
    """Like the shared fixture, but with a smaller model and fewer steps."""

    def train(out=None, **settings):
        out = out or tmp_path_factory.mktemp("resume") / "run"
        return barstore.train_model(keyed_store, out, **SMALL | settings)

    return train


@pytest.fixture(scope="module")
def uninterrupted(train):
    """Return a function that gives the `contents` of a normal run, and trains each only once."""
    return cache(lambda **settings: contents(train(**settings)))


def contents(run):
    """Return the weights, the history and the metrics of a run, without its timings."""
    lines = [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]
    return (
        [Path(run, name).read_bytes() for name in ("weights.safetensors", "last.safetensors")],
        json.loads(Path(run, "manifest.json").read_text())["training"]["history"],
        [(line["kind"], line["step"]) for line in lines],
    )


def fail_at(monkeypatch, step, failure):
    """Call `failure` in place of `TrainStep.step` at this step, counted from 1."""
    original, steps = TrainStep.step, iter(range(1, 10**6))
    monkeypatch.setattr(
        TrainStep, "step", lambda *args: (failure if next(steps) == step else original)(*args)
    )


def raising(error):
    def failure(*_):
        raise error

    return failure


def crash_points():
    """Yield each step with and without checkpoints within the epoch. Five run by default."""
    default = [(2, 60), (4, 0), (5, 60), (8, 60), (12, 0)]
    for case in ((step, seconds) for step in range(1, 13) for seconds in (0, 60)):
        yield pytest.param(*case, marks=() if case in default else pytest.mark.exhaustive)


@pytest.mark.parametrize(("step", "seconds"), list(crash_points()))
def test_a_crashed_and_resumed_run_equals_an_uninterrupted_one(
    train, uninterrupted, keyed_store, tmp_path, monkeypatch, step, seconds
):
    settings, out = RANDOMISED | {"schedule": "cosine"}, tmp_path / "cut"
    expected = uninterrupted(**settings)
    fail_at(monkeypatch, step, raising(KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        train(out=out, checkpoint_seconds=seconds, **settings)
    assert Checkpoint.read(out).progress.step == (step - 1 if seconds == 0 else (step - 1) // 4 * 4)
    with pytest.raises(BarstoreError, match="has not finished training"):
        barstore.predict(out, keyed_store)
    (half_written := out / ".checkpoint.safetensors.0badf00d.partial").write_text("half")
    assert contents(barstore.train_model(keyed_store, out, resume=True)) == expected
    assert not half_written.exists()


@pytest.mark.parametrize(
    ("limit", "settings"),
    [
        *(({"max_steps": steps}, {}) for steps in (3, 4, 6)),
        ({"epochs": 1}, {}),
        ({"max_steps": 2}, {"precision": "fp16", "epochs": 2}),
        ({"max_steps": 2}, {"loss": "ic", "accumulate": 20, "epochs": 1}),
        pytest.param({"epochs": 1}, {"loss": "ic"}, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_a_finished_run_can_be_taken_further(train, uninterrupted, keyed_store, limit, settings):
    settings = RANDOMISED | settings
    short = train(**settings | limit)
    assert short["stopped_by"] in limit
    assert short["history"][-1]["step"] == limit.get("max_steps", short["history"][0]["step"])
    longer = barstore.train_model(keyed_store, short, resume=True, epochs=settings["epochs"])
    assert contents(longer) == uninterrupted(**settings)


def test_a_signal_saves_a_checkpoint_and_training_continues_if_its_handler_returns(
    train, uninterrupted, tmp_path, monkeypatch
):
    expected, original, saved_steps = uninterrupted(), TrainStep.step, []

    def handler(*_):
        saved_steps.append(Checkpoint.read(tmp_path / "run").progress.step)

    fail_at(monkeypatch, 9, lambda *args: signal.raise_signal(signal.SIGINT) or original(*args))
    previous = signal.signal(signal.SIGINT, handler)
    try:
        assert contents(train(out=tmp_path / "run")) == expected
    finally:
        signal.signal(signal.SIGINT, previous)
    assert saved_steps == [9]


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize(
    "name",
    [
        "SIGTERM",
        *(pytest.param(name, marks=pytest.mark.exhaustive) for name in ("SIGINT", "SIGKILL")),
    ],
)
def test_a_signal_in_the_middle_of_a_step_loses_nothing(uninterrupted, keyed_store, tmp_path, name):
    program = f"""
import os, signal, torch
from barstore.cli.app import main
from barstore.staging import staging_folder
from barstore.train.training import loop, run_folder
loop.STEPS_PER_RECORD = {loop.STEPS_PER_RECORD}
signal.signal(signal.SIGINT, signal.default_int_handler)
step, steps = torch.optim.Adam.step, iter(range(1, 999))
def interrupted(self):
    step(self)
    if next(steps) == 10:
        os.kill(os.getpid(), signal.{name})
torch.optim.Adam.step = interrupted
main()
"""
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in SMALL.items()]
    words = ["train", keyed_store.path, "--out", tmp_path / "cut", "--dropout=0.1", *flags]
    done = subprocess.run([sys.executable, "-c", program, *words], capture_output=True, text=True)
    if name != "SIGKILL":
        assert (done.returncode, done.stderr.count("\n")) == (128 + getattr(signal, name), 1)
        assert "--resume" in done.stderr
    assert Checkpoint.read(tmp_path / "cut").progress.step == (7 if name == "SIGKILL" else 10)
    resumed = barstore.train_model(keyed_store, tmp_path / "cut", resume=True)
    assert contents(resumed) == uninterrupted(dropout=0.1)


def make_weights_nan(trainer, *_):
    for weights in trainer.network.module.parameters():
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
            "loss is not finite at step 10; lower --learning-rate",
        ),
        (make_weights_nan, "weights are not finite at step 10"),
    ],
)
def test_a_failure_ends_with_advice_and_the_last_checkpoint_intact(
    train, uninterrupted, keyed_store, tmp_path, monkeypatch, failure, message
):
    expected = uninterrupted()
    fail_at(monkeypatch, 10, failure)
    with pytest.raises(BarstoreError, match=f"{message}.*checkpoint of step 9 .* is intact"):
        train(out=tmp_path / "cut", checkpoint_seconds=0)
    assert contents(barstore.train_model(keyed_store, tmp_path / "cut", resume=True)) == expected


@pytest.mark.parametrize("steps", [5, 7])
def test_a_run_that_is_cut_off_in_its_last_validation_still_ends_at_max_steps(
    train, keyed_store, tmp_path, monkeypatch, steps
):
    expected = contents(train(max_steps=steps, schedule="cosine"))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TrainingData, "validate", raising(KeyboardInterrupt))
        train(out=tmp_path / "cut", max_steps=steps, schedule="cosine")
    assert contents(barstore.train_model(keyed_store, tmp_path / "cut", resume=True)) == expected


def test_a_failed_overwrite_changes_nothing(train):
    run = Path(train())
    before = {path: path.read_bytes() for path in run.iterdir()}
    with pytest.raises(BarstoreError, match="not finite"):
        train(out=run, overwrite=True, learning_rate=1e30)
    assert {path: path.read_bytes() for path in run.iterdir()} == before


def test_an_overwritten_run_scores_as_before_until_the_new_one_is_complete(
    train, uninterrupted, keyed_store, monkeypatch
):
    before = barstore.predict(run := train(), keyed_store)
    with pytest.raises(BarstoreError, match="already exists"):
        train(out=run)
    fail_at(monkeypatch, 10, raising(KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        train(out=run, seed=1, overwrite=True)
    assert barstore.predict(run, keyed_store).equals(before)
    assert contents(barstore.train_model(keyed_store, run, resume=True)) == contents(train(seed=1))
    assert contents(train(out=run, overwrite=True)) == uninterrupted()
    assert Checkpoint.read(Path(run)).settings["seed"] == 0
    assert not Path(run, "pending").exists()


def test_resuming_without_a_checkpoint_starts_from_the_beginning(train, uninterrupted):
    with pytest.warns(BarstoreWarning, match="starts from the beginning"):
        assert contents(train(resume=True)) == uninterrupted()


def test_what_cannot_be_resumed_raises(train, keyed_store, tmp_path):
    run = Path(train(max_steps=2))
    (tmp_path / "other").mkdir()
    (tmp_path / "other/metrics.jsonl").write_text("{}")
    old = shutil.copytree(ROOT / "tests/fixtures/run-1", tmp_path / "old")
    for store, out, settings, message in (
        (keyed_store, run, {"seed": 1}, "the checkpoint has --seed 0, and now it is 1"),
        (ROOT / "tests/fixtures/store-1", run, {}, f"fingerprint {keyed_store.fingerprint}, and"),
        (keyed_store, tmp_path / "other", {}, "exists and is not a run"),
        (keyed_store, old, {}, "has no checkpoint.safetensors"),
    ):
        with pytest.raises(BarstoreError, match=message):
            barstore.train_model(store, out, resume=True, **settings)
    (run / "manifest.json").unlink()
    with pytest.raises(BarstoreError, match="unfinished run; add --resume"):
        train(out=run)
    intact = (file := run / "checkpoint.safetensors").read_bytes()
    for damaged in (intact[:-9], intact[:-1] + bytes([intact[-1] ^ 1])):
        file.write_bytes(damaged)
        with pytest.raises(BarstoreError, match=r"checkpoint\.safetensors is damaged"):
            barstore.train_model(keyed_store, run, resume=True)


def test_a_checkpoint_of_format_2_resumes(tmp_path):
    run = shutil.copytree(ROOT / "tests/fixtures/run-2", tmp_path / "run")
    resumed = barstore.train_model(ROOT / "tests/fixtures/store-1", run, resume=True, epochs=3)
    assert [epoch["step"] for epoch in resumed["history"]] == [1, 2, 3]


def test_resuming_within_an_epoch_needs_the_same_number_of_ranks(train):
    run = Path(train(max_steps=2))
    checkpoint = Checkpoint.read(run)
    replace(checkpoint, progress=replace(checkpoint.progress, ranks=2)).write(run)
    with pytest.raises(BarstoreError, match=r"2 ranks saved .* not 1"):
        train(out=run, resume=True)


@pytest.mark.parametrize("parent_is_writable", [True, False])
def test_a_run_has_one_writer(train, tmp_path, monkeypatch, parent_is_writable):
    def try_others(_):
        for flags in ({}, {"resume": True}, {"overwrite": True}):
            with pytest.raises(BarstoreError, match="another process is writing"):
                train(tmp_path / "link", **flags)
        if parent_is_writable:
            with pytest.raises(BarstoreError, match="another process"), staging_folder(out):
                pass  # as `pull` does

    (out := tmp_path / "run").mkdir()
    (tmp_path / "link").symlink_to(out)
    monkeypatch.setattr(os, "access", lambda *_: parent_is_writable)
    train(out, epochs=1, overwrite=True, on_epoch=try_others)
    assert not [*tmp_path.rglob(".*")]


def test_the_lock_leaves_other_errors_as_they_are(train, tmp_path):
    with pytest.raises(FileNotFoundError):
        train(tmp_path / "run", epochs=1, on_epoch=lambda _: (tmp_path / "absent").read_text())
    assert not [*tmp_path.rglob(".*")]


def test_overwriting_syncs_the_metrics_and_then_the_folder(train, tmp_path, monkeypatch):
    train(out := tmp_path / "run", max_steps=1)
    synced = []
    monkeypatch.setattr(
        run_folder, "sync", lambda p: synced.append((p, (out / "pending").exists()))
    )
    train(out, max_steps=1, overwrite=True)
    assert synced == [(out / "pending/metrics.jsonl", True), (out, False)]
