"""Models, targets, losses, validation, and the errors of `barstore.train_model`."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import barstore
from barstore import BarstoreError, BarstoreWarning
from barstore.cli.model_commands.predict import score_to_file
from barstore.synthetic import write_market
from barstore.train.dataset.targets import Target
from barstore.train.models.builtin import MODELS
from barstore.train.settings.model_options import BUILT_IN
from barstore.train.settings.training_options import StepSpec
from barstore.train.training import data, loop
from barstore.train.training.step import learning_rate_at, negative_ic
from markets import days, keyed

BATCH_NORM = torch.nn.Sequential(
    torch.nn.Flatten(), torch.nn.BatchNorm1d(18), torch.nn.Linear(18, 1)
)
THREE_STEPS = {"width": 8, "layers": 1, "batch_size": 128, "max_steps": 3, "device": "cpu"}


def weights(run, name="weights"):
    return Path(run, f"{name}.safetensors").read_bytes()


@pytest.fixture(scope="module")
def default_weights(keyed_store, tmp_path_factory):
    out = tmp_path_factory.mktemp("default") / "run"
    return weights(barstore.train_model(keyed_store, out, **THREE_STEPS))


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """Return a store of synthetic bars in which a feature predicts the label."""
    folder = tmp_path_factory.mktemp("planted")
    calendar = write_market(folder / "bars", instruments=40, days=50, seed=0)
    return barstore.build(folder / "bars", folder / "store", lookback=16, valid_from=calendar[-12])


@pytest.mark.parametrize(
    "settings",
    [
        {"model": "transformer", "width": 16, "layers": 1, "schedule": "cosine", "warmup_steps": 5},
        {"model": "gru", "width": 16, "loss": "huber", "clip_grad": 1},
        {"loss": "ic"},
        {"model": "mlp", "target": "sign", "loss": "bce", "weight_decay": 0.1},
        {"target": "rank", "sampler": "balanced"},
        {"target": "zscore", "sampler": "recency", "precision": "bf16"},
        {"sampler": "blocks", "precision": "fp16", "clip_labels": "none"},
        {"sampler": "ordered", "mixup": 0.2, "jitter": 0.1},
    ],
    ids=str,
)
def test_the_planted_signal_is_learned(planted, tmp_path, settings, device):
    quick = {"model": "linear", "epochs": 3, "batch_size": 64, "learning_rate": 0.01}
    run = barstore.train_model(planted, tmp_path / "run", device=device, **quick | settings)
    assert run["rank_ic"] > 0.3
    result = barstore.evaluate(barstore.predict(run, planted), planted)
    assert (result["ic"], result["rank_ic"]) == pytest.approx((run["ic"], run["rank_ic"]), abs=1e-4)


def test_one_seed_gives_the_same_run_and_leaves_the_global_generator_alone(train):
    before = torch.get_rng_state()
    one, same, other = (train(seed=seed, dropout=0.1, max_steps=3) for seed in (0, 0, 1))
    assert weights(one) == weights(same) != weights(other)
    assert Path(one, "manifest.json").read_text() == Path(same, "manifest.json").read_text()
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    "setting",
    [
        {"loss": "huber"},
        {"schedule": "linear"},
        {"warmup_steps": 3},
        {"clip_grad": 1e-7},
        {"precision": "bf16"},
        {"dropout": 0.5},
        {"clip_labels": "10,90"},
        {"target": "rank"},
        {"time_mask": 1},
        *({"sampler": name} for name in ("ordered", "days", "recency", "balanced")),
    ],
    ids=str,
)
def test_each_setting_has_an_effect(keyed_store, default_weights, tmp_path, setting):
    run = barstore.train_model(keyed_store, tmp_path / "run", **THREE_STEPS | setting)
    assert weights(run) != default_weights


def test_every_built_in_model_has_its_options_listed():
    assert MODELS.keys() == BUILT_IN.keys()


def test_training_sees_nothing_after_the_split(train, build):
    bars, settings = keyed(), {"lookback": 6, "valid_from": "2024-05-13"}
    changed = bars.assign(close=bars["close"].where(bars["date"] < "2024-05-13", bars["a"] * 9))
    one, other = (
        train(store=build(source, **settings), model="linear") for source in (bars, changed)
    )
    assert weights(one, "last") == weights(other, "last")


def test_accumulating_equals_a_larger_batch(train):
    small, large = (
        train(model="linear", batch_size=16, accumulate=4),
        train(model="linear", batch_size=64),
    )
    assert small["history"][-1]["step"] == large["history"][-1]["step"]
    torch.testing.assert_close(
        *(load_file(Path(run, "last.safetensors")) for run in (small, large))
    )


def test_the_best_epoch_is_kept_beside_the_last_and_patience_stops(train, keyed_store, monkeypatch):
    def script_validation():
        values = iter([0.1, 0.3, None, 0.3, 0.9])
        monkeypatch.setattr(
            data.TrainingData,
            "validate",
            lambda *_: dict.fromkeys(["ic", "rank_ic"], next(values)) | {"valid_loss": 1},
        )

    script_validation()
    run = train(model="linear", epochs=9, patience=2)
    assert (run["best_epoch"], run["ic"]) == (2, 0.3)
    assert (len(run["history"]), run["stopped_by"]) == (4, "patience")
    script_validation()
    assert weights(run) == weights(train(model="linear", epochs=2), "last") != weights(run, "last")
    best, last = (
        barstore.predict(run, keyed_store, weights=which)["score"] for which in ("best", "last")
    )
    assert not np.allclose(best, last)


def test_with_one_instrument_the_rank_ic_over_time_decides(train, build):
    closes = np.random.default_rng(0).lognormal(size=80)
    store = build(days(A=closes), lookback=3, valid_from="2024-05-13")
    run = train(store=store, epochs=6, learning_rate=0.05)
    table = store.index.assign(score=barstore.predict(run, store)["score"])
    valid = table.query("split == 'valid'")[["score", "label"]]
    assert run["rank_ic"] == pytest.approx(valid.corr("spearman").iloc[0, 1])
    assert run["best_epoch"] == 1 + np.argmax([epoch["rank_ic"] for epoch in run["history"]])
    with pytest.raises(BarstoreError, match="--loss ic needs at least two instruments"):
        train(store=store, loss="ic")
    with pytest.raises(BarstoreError, match="--target rank needs at least two instruments"):
        train(store=store, target="rank")


def test_without_a_valid_split_the_last_epoch_is_kept_and_patience_is_an_error(train, build):
    store = build(days(A=range(1, 9)), lookback=3)
    assert train(store=store, model="linear")["best_epoch"] == 2
    with pytest.raises(BarstoreError, match="--patience needs labelled validation windows"):
        train(store=store, patience=1)


def test_the_validation_loss_compares_outputs_with_targets(train, keyed_store):
    run = train(model="linear", epochs=1)
    target = json.loads(Path(run, "manifest.json").read_text())["target"]
    table = keyed_store.index.assign(score=barstore.predict(run, keyed_store)["score"])
    valid = table.query("split == 'valid'").dropna(subset="label")
    errors = (valid["score"] - valid["label"].clip(target["low"], target["high"])) / target["std"]
    assert run["history"][0]["valid_loss"] == pytest.approx((errors**2).mean(), rel=1e-4)


def test_a_users_object_is_left_with_the_best_weights(train):
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(18, 1))
    run = train(model=model, epochs=3, learning_rate=0.1)
    torch.testing.assert_close(
        dict(model.state_dict()), load_file(Path(run, "weights.safetensors"))
    )


def test_the_horizon_chooses_the_labels_and_evaluate_follows_it(train, build, tmp_path):
    store = build(keyed(), lookback=6, horizon="1,3", valid_from="2024-05-13")
    run = train(store=store, horizon=3)
    score_to_file(run, store, tmp_path / "s.parquet", None, {})
    result = barstore.evaluate(tmp_path / "s.parquet", store)
    assert (result["horizon"], result["ic"]) == (3, pytest.approx(run["ic"], abs=1e-5))
    assert weights(run) != weights(train(store=store))


def test_evaluate_follows_a_default_horizon_too_or_says_that_it_cannot(train, build):
    def store(horizon):
        return build(keyed(), lookback=6, horizon=horizon, valid_from="2024-05-13")

    run = train(store=(trained_on := store("3,1")), max_steps=1)
    scores = barstore.predict(run, trained_on)
    assert barstore.evaluate(scores, store("1,3"), run=run)["horizon"] == 3
    with pytest.warns(BarstoreWarning, match="trained on --horizon 3"):
        assert barstore.evaluate(scores, store(2), run=run)["horizon"] == 2


def test_two_files_of_one_name_are_two_models(train, tmp_path):
    for width in (1, 2):
        (tmp_path / f"net{width}").mkdir()
        (tmp_path / f"net{width}/model.py").write_text(
            "import torch\n"
            "class Net(torch.nn.Linear):\n"
            f"    def __init__(self): super().__init__(3, {width})\n"
            "    def forward(self, x): return super().forward(x).mean((1, 2))\n"
        )
        run = train(model=f"{tmp_path}/net{width}/model.py:Net")
        assert load_file(Path(run, "weights.safetensors"))["bias"].shape == (width,)
    assert train(out=run, model=f"{tmp_path}/./net2/model.py:Net", resume=True)["best_epoch"]


def test_rare_labels_are_not_clipped_away():
    with pytest.warns(BarstoreWarning, match="would make every label 0"):
        target = Target.fit(labels := np.float64(np.arange(500) == 7), "raw", (1, 99))
    assert target.transform(labels, np.zeros(500)).sum() == 1


def test_metrics_go_to_a_file_and_to_tensorboard(train, monkeypatch):
    monkeypatch.setattr(loop, "STEPS_PER_RECORD", 10)
    run = train(tensorboard=True, schedule="linear")  # 13 steps an epoch
    lines = [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]
    assert [(line["kind"], line["step"]) for line in lines] == [
        ("step", 10),
        ("epoch", 13),
        ("step", 20),
        ("epoch", 26),
    ]
    assert lines[2]["learning_rate"] == pytest.approx(1e-3 * (1 - 19 / 26))
    assert lines[3].items() >= run["history"][1].items()
    assert all(line["windows_per_second"] > 0 and 0 < line["wait_share"] < 1 for line in lines)
    board = EventAccumulator(str(Path(run, "tensorboard"))).Reload().Scalars("epoch/rank_ic")
    assert_allclose(
        [event.value for event in board], [epoch["rank_ic"] for epoch in run["history"]], 1e-6
    )


def test_compiling_trains_the_same_module_under_the_same_names(train, monkeypatch):
    compile_, graphs = torch.compile, []
    monkeypatch.setattr(
        torch, "compile", lambda m: compile_(m, backend=lambda g, _: graphs.append(g) or g)
    )
    assert weights(train(model="linear", compile=True)) == weights(train(model="linear"))
    assert graphs
    monkeypatch.setattr(torch, "compile", lambda m: compile_(m, backend=lambda *_: 1 / 0))
    with pytest.raises(BarstoreError, match=r"torch\.compile failed .*--no-compile"):
        train(model="linear", compile=True)


def test_the_gpu_memory_fraction_is_set_or_warned_of(train, device):
    if device == "cpu":
        with pytest.warns(BarstoreWarning, match="does nothing on cpu"):
            train(gpu_memory_fraction=0.5, max_steps=1)
    else:
        train(gpu_memory_fraction=0.5, device=device)
        assert torch.cuda.get_per_process_memory_fraction() == pytest.approx(0.5)


def test_flags_overrule_the_config(train, tmp_path):
    config = tmp_path / "train.toml"
    config.write_text('learning-rate = 0.01\nseed = 4\nclip_labels = [5, 95]\nloss = "huber"')
    expected = train(learning_rate=0.01, seed=5, clip_labels="5,95", loss="huber", max_steps=3)
    assert weights(train(config=config, seed=5, max_steps=3)) == weights(expected)
    config.write_text("learning_rte = 0.01")
    with pytest.raises(BarstoreError, match=r"'learning_rte' in .*did you mean 'learning_rate'"):
        train(config=config)


def test_targets_equal_their_definitions():
    labels = np.random.default_rng(0).standard_t(2, 101).round(1)
    dates, clipped = np.arange(101) // 10, np.clip(labels, *np.percentile(labels, [5, 95]))

    def targets(method):
        return Target.fit(labels, method, (5, 95)).transform(labels, dates)

    assert_allclose(targets("raw"), clipped, rtol=1e-6)
    assert_allclose(targets("scale"), (clipped - clipped.mean()) / clipped.std(), atol=1e-6)
    by_day = clipped[:100].reshape(10, 10)
    by_day = (by_day - by_day.mean(1, keepdims=True)) / by_day.std(1, keepdims=True)
    assert_allclose(targets("zscore"), [*by_day.ravel(), 0], atol=1e-6)
    raw = labels[:100].reshape(10, 10)
    centred_ranks = np.sign(raw[:, :, None] - raw[:, None, :]).sum(2) / 2
    ranks = centred_ranks / 10 * 12**0.5
    assert_allclose(targets("rank"), [*ranks.ravel(), 0], atol=1e-6)


def test_the_ic_loss_is_minus_pearsons_and_harmless_on_one_window():
    scores, targets = torch.randn(2, 50, generator=torch.Generator().manual_seed(0))
    assert negative_ic(scores, targets) == pytest.approx(
        -np.corrcoef(scores.numpy(), targets.numpy())[0, 1], abs=1e-6
    )
    negative_ic(alone := torch.ones(1, requires_grad=True), torch.ones(1)).backward()
    assert alone.grad == 0


def test_the_schedule_rises_and_then_falls():
    spec = StepSpec(learning_rate=1, warmup_steps=2, schedule="cosine")
    rates = [learning_rate_at(spec, step, 5) for step in range(5)]
    assert rates == pytest.approx([0.5, 1, 1, 0.75, 0.25])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "lstm"}, "--model must be transformer, gru, .* or module:Class"),
        ({"model": "no_such_module:Net"}, "cannot import --model no_such_module:Net"),
        ({"model": "json:JSONDecoder"}, "is not a subclass of torch.nn.Module"),
        ({"model": "torch.nn:Linear"}, "missing a required argument: 'in_features'.*--model-args"),
        ({"model": "torch.nn:LazyLinear", "model_args": {"out_features": "2"}}, "fails"),
        (
            {"model": "torch.nn:Dropout", "model_args": {"p": "2"}},
            "fails to be made with .*TypeError",
        ),
        ({"model": "nowhere/model.py:Net"}, "cannot import .*No such file"),
        (
            {"model": BATCH_NORM, "batch_size": 400},
            r"fails on windows of \(1, 6, 3\).*more than 1 value",
        ),
        ({"model": print}, "must be a name or a torch.nn.Module"),
        ({"model": torch.nn.Linear(3, 1)}, r"returns \(2, 6, 1\) for 2 windows"),
        ({"model": torch.nn.Linear(5, 1)}, r"fails on windows of \(2, 6, 3\)"),
        ({"model": "gru", "heads": 2}, "--heads is no setting of gru"),
        ({"width": 10}, "--width 10 must be a multiple of --heads 4"),
        ({"loss": "ic", "sampler": "shuffled"}, "--loss ic needs whole days"),
        ({"clip_labels": "99,1"}, "two rising percentiles"),
        ({"horizon": 5}, "no labels at horizon 5"),
        ({"epoch": 5}, "did you mean 'epochs'"),
        ({"resume": True, "overwrite": True}, "give only one"),
        ({"learning_rate": 1e30}, "not finite at step [0-9]+; lower --learning-rate"),
    ],
)
def test_mistakes_are_explained_and_leave_nothing(train, tmp_path, settings, message):
    with pytest.raises(BarstoreError, match=message):
        train(**settings)
    assert not list(tmp_path.iterdir())
