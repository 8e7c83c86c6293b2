"""`--seeds`: one run for each seed, and their mean."""

import json
from pathlib import Path

import pytest
import torch
from numpy.testing import assert_allclose

import barstore
from barstore import BarstoreError

SETTINGS = {"model": "mlp", "width": 4, "batch_size": 128, "seed": 9, "seeds": 2}


def members(run):
    return json.loads(Path(run, "manifest.json").read_text())["members"]


def interrupt_at(seed, epoch):
    def on_epoch(record):
        if (record["seed"], record["epoch"]) == (seed, epoch):
            raise KeyboardInterrupt

    return on_epoch


def test_a_score_is_the_mean_of_the_single_runs(train, keyed_store):
    run = train(**SETTINGS)
    singles = [train(**SETTINGS | {"seed": seed, "seeds": 1}) for seed in (9, 10)]
    one, other = (barstore.predict(single, keyed_store)["score"] for single in singles)
    scores = barstore.predict(run, keyed_store)
    assert_allclose(scores["score"], (one + other) / 2, atol=1e-6)
    assert run["rank_ic"] == pytest.approx(barstore.evaluate(scores, keyed_store)["rank_ic"])
    assert [each["history"] for each in run["seeds"]] == [each["history"] for each in singles]


@pytest.mark.parametrize("seed", [9, 10])
def test_seeds_resume_and_can_be_taken_further(train, keyed_store, tmp_path, seed):
    out = tmp_path / "cut"
    with pytest.raises(KeyboardInterrupt):
        train(out=out, on_epoch=interrupt_at(seed, 1), **SETTINGS)
    with pytest.raises(BarstoreError, match="unfinished run; add --resume"):
        train(out=out, **SETTINGS)
    with pytest.raises(BarstoreError, match="has --seeds 2, and now it is 3"):
        barstore.train_model(keyed_store, out, resume=True, seeds=3)
    assert members(barstore.train_model(keyed_store, out, resume=True)) == members(
        train(**SETTINGS)
    )
    with pytest.raises(KeyboardInterrupt):
        barstore.train_model(
            keyed_store, out, resume=True, epochs=4, on_epoch=interrupt_at(seed, 3)
        )
    with pytest.raises(BarstoreError, match="has not finished training"):
        barstore.predict(out, keyed_store)
    longer = barstore.train_model(keyed_store, out, resume=True)
    assert members(longer) == members(train(**SETTINGS, epochs=4))


@pytest.mark.parametrize("old_seeds", [1, 3])
def test_an_overwritten_run_scores_as_before_until_all_seeds_are_done(
    train, keyed_store, old_seeds
):
    run = train(**SETTINGS | {"seeds": old_seeds, "width": 2})
    before = barstore.predict(run, keyed_store)
    with pytest.raises(BarstoreError, match="not finite"):
        train(out=run, overwrite=True, learning_rate=1e30, **SETTINGS)
    with pytest.raises(KeyboardInterrupt):
        train(out=run, overwrite=True, on_epoch=interrupt_at(10, 1), **SETTINGS)
    assert barstore.predict(run, keyed_store).equals(before)
    assert members(barstore.train_model(keyed_store, run, resume=True)) == members(
        train(**SETTINGS)
    )
    assert {path.name for path in Path(run).iterdir()} == {"manifest.json", "seed-9", "seed-10"}
    assert not [*Path(train(out=run, overwrite=True, model="linear")).glob("seed-*")]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": torch.nn.Linear(3, 1)}, "give its class, not an instance"),
        ({"model": "linear", "learning_rate": 1e30}, "not finite"),
    ],
)
def test_a_failure_leaves_nothing(train, tmp_path, settings, message):
    with pytest.raises(BarstoreError, match=message):
        train(seeds=2, **settings)
    assert not list(tmp_path.iterdir())
