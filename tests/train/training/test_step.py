"""One optimiser step. What a GPU would do is checked on the meta device, which holds no values.

Reading a value from a meta tensor raises an error. So a step that runs there never waits for a GPU.
"""

from types import SimpleNamespace

import pytest
import torch

import barstore
from barstore import BarstoreError
from barstore.train.dataset.batch import Batch, Windows
from barstore.train.models.adapter import Network
from barstore.train.settings.model_options import ModelSpec
from barstore.train.settings.training_options import StepSpec
from barstore.train.training import loop, step
from barstore.train.training.step import TrainStep

SHAPE = SimpleNamespace(lookback=3, features="ab", layout=SimpleNamespace(padded=True))
CPU, CUDA = torch.device("cpu"), torch.device("cuda")


def network(model, device="cpu"):
    keywords = ModelSpec(model=model).to_manifest()["settings"] if isinstance(model, str) else {}
    torch.manual_seed(0)
    result = Network(model, keywords, SHAPE, {"other": SHAPE})
    result.prepare(torch.device(device), padded=True)
    return result


def batch(size, device="cpu"):
    x, other = torch.randn(2, size, 3, 2, device=device)
    mask = torch.arange(3, device=device) >= torch.arange(size, device=device)[:, None] % 3
    inputs = {"main": Windows(x, mask), "other": Windows(other, mask)}
    return Batch.of(inputs, x[:, -1, 0].sign())


@pytest.fixture
def _pretend_cuda(monkeypatch):
    """Let the optimiser and the gradient scaler take the meta device for a GPU."""
    monkeypatch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
    monkeypatch.setitem(torch.optim.Adam.__init__.__globals__, "_device_dtype_check_for_fused", id)
    monkeypatch.setattr(torch, "autocast", lambda *_: torch.enable_grad())


@pytest.mark.usefixtures("_pretend_cuda")
@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("transformer", {"loss": "ic"}),
        ("gru", {"clip_grad": 1, "weight_decay": 0.1}),
        ("mlp", {"precision": "fp16", "loss": "bce", "clip_grad": 1}),
    ],
    ids=str,
)
def test_on_a_gpu_a_step_reads_no_value_and_has_one_shape(model, settings):
    trainer = TrainStep(network(model, "meta"), StepSpec(**settings), CUDA, largest_batch=9)
    shapes = set()
    trainer.network.module.train().register_forward_pre_hook(
        lambda _, inputs: shapes.update(x.shape for x in inputs[0].values())
    )
    for size in (9, 4):
        loss = trainer.step([batch(size, "meta")], 0.1)
    assert shapes == {(9, 3, 2)}
    assert trainer._optimiser.defaults["fused"]
    with pytest.raises(RuntimeError, match="meta"):
        loss.item()


@pytest.mark.parametrize("model", ["transformer", "gru"])
def test_filling_a_batch_changes_neither_its_outputs_nor_their_gradients(model):
    net, windows, results = network(model), batch(5), []
    for each in (windows, step._filled(windows, 8)):
        outputs = net(each)[:5]
        results.append([outputs, torch.autograd.grad(outputs.sum(), [*net.module.parameters()])])
    torch.testing.assert_close(*results)


class Recurrent(torch.nn.LSTM):
    def __init__(self):
        super().__init__(2, 1, batch_first=True)

    def forward(self, x, mask):
        return super().forward(x["main"])[0][:, -1]


@pytest.mark.usefixtures("_pretend_cuda")
@pytest.mark.parametrize(
    ("model", "device", "scaled"),
    [("gru", CUDA, True), (Recurrent, CUDA, True), ("gru", CPU, False), ("mlp", CUDA, False)],
)
def test_bf16_scales_the_gradients_where_cudnn_computes_in_fp16(model, device, scaled):
    trainer = TrainStep(network(model), StepSpec(precision="bf16"), device)
    assert trainer._scaler.is_enabled() == scaled


@pytest.mark.usefixtures("_pretend_cuda")
@pytest.mark.parametrize(
    ("model", "device", "accumulate", "graphs"),
    [
        ("mlp", CUDA, 1, True),
        ("mlp", CUDA, 2, False),
        ("mlp", CPU, 1, False),
        (Recurrent, CUDA, 1, False),
    ],
)
def test_cuda_graphs_are_asked_for_only_where_they_are_safe(
    monkeypatch, model, device, accumulate, graphs
):
    modes = []
    monkeypatch.setattr(torch, "compile", lambda _, mode=None: modes.append(mode))
    TrainStep(
        network(model), StepSpec(accumulate=accumulate), device, compile=True, largest_batch=9
    )
    assert modes == ["reduce-overhead" if graphs else None]


def test_losses_are_awaited_only_once_a_later_step_is_queued(train, monkeypatch):
    """The exception is the checkpoint at the end of each epoch, here after steps 13 and 26."""
    steps, waits, original = [], [], TrainStep.step

    def start_reading(values):
        started_at = len(steps)
        return lambda: waits.append((started_at, len(steps))) or values.tolist()

    monkeypatch.setattr(TrainStep, "step", lambda *args: steps.append(1) or original(*args))
    monkeypatch.setattr(loop, "start_reading", start_reading)
    monkeypatch.setattr(loop, "_SECONDS_BETWEEN_LOSS_READS", 0)
    train(model="linear")
    assert len(waits) == 26
    assert [started for started, now in waits if started == now] == [13, 26]


def test_weight_decay_is_adamw():
    ours, theirs, windows = network("linear"), network("linear"), batch(8)
    trainer = TrainStep(ours, StepSpec(weight_decay=0.5), CPU)
    optimiser = torch.optim.AdamW(theirs.module.parameters(), 0.1, weight_decay=0.5)
    for _ in range(3):
        trainer.step([windows], 0.1)
        optimiser.zero_grad()
        (theirs(windows) - windows.target).square().mean().backward()
        optimiser.step()
    torch.testing.assert_close(ours.weights(), theirs.weights())


def test_bce_scores_are_log_odds_of_a_rise(train, keyed_store):
    run = train(model="linear", target="sign", loss="bce", epochs=1, learning_rate=0.05)
    table = keyed_store.index.assign(score=barstore.predict(run, keyed_store)["score"])
    valid = table.query("split == 'valid'").dropna(subset="label")
    scores, rose = torch.tensor(valid["score"].to_numpy()), torch.tensor(valid["label"].values > 0)
    likelihood = scores.sigmoid().where(rose, 1 - scores.sigmoid())
    assert run["history"][0]["valid_loss"] == pytest.approx(
        -likelihood.log().mean().item(), rel=1e-5
    )
    assert run["auc"] == pytest.approx((scores[rose, None] > scores[~rose]).numpy().mean())
    with pytest.raises(BarstoreError, match="add --target sign"):
        train(loss="bce")


def test_the_loss_may_be_any_function(train):
    ours, own = (train(model="linear", loss=loss) for loss in ("huber", torch.nn.HuberLoss()))
    assert own["history"] == [pytest.approx(epoch) for epoch in ours["history"]]
    assert own["settings"]["loss"] == "custom:HuberLoss"
    with pytest.raises(BarstoreError, match="your own loss function; pass it as loss="):
        train(out=own, model="linear", resume=True)
    longer = train(out=own, model="linear", resume=True, epochs=3, loss=torch.nn.HuberLoss())
    assert len(longer["history"]) == 3
    with pytest.raises(BarstoreError, match=r"the loss returns shape \(32,\)"):
        train(loss=torch.sub)
