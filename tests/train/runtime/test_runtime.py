"""Deferred signals, memory errors, TF32, torch's threads and the prefetch threads."""

import signal
import threading

import pytest
import torch

from barstore import BarstoreError
from barstore.train.runtime import devices
from barstore.train.runtime.devices import explain_out_of_memory, without_tf32
from barstore.train.runtime.prefetch import prefetched
from barstore.train.runtime.signals import deferred_signals


@pytest.fixture
def received():
    """The signals that reach the program's own SIGTERM handler."""
    received = []
    before = signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    yield received
    signal.signal(signal.SIGTERM, before)


def test_a_signal_waits_for_the_end_of_the_block(received):
    with deferred_signals() as caught:
        signal.raise_signal(signal.SIGTERM)
        assert (caught, received) == ([signal.SIGTERM], [])
    assert received == [signal.SIGTERM]


def test_a_second_signal_takes_effect_at_once(received):
    with deferred_signals():
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
        assert received == [signal.SIGTERM]


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), RuntimeError("can't allocate memory")])
def test_running_out_of_memory_gets_advice(error):
    with (
        pytest.raises(BarstoreError, match="out of memory; use less"),
        explain_out_of_memory("use less"),
    ):
        raise error


def test_other_errors_get_no_advice_on_memory():
    with pytest.raises(RuntimeError, match="wrong shape"), explain_out_of_memory("use less"):
        raise RuntimeError("wrong shape")


def tf32_settings():
    """Return what both of torch's interfaces say. A setting on which they disagree is None."""
    backends, found = torch.backends, []
    for read in (lambda: backends.cudnn.allow_tf32, torch.get_float32_matmul_precision):
        try:
            found.append(read())
        except RuntimeError:
            found.append(None)
    newer = (backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul)
    return [*found, *(backend.fp32_precision for backend in newer)]


@pytest.mark.parametrize(
    "choose",
    [
        lambda: None,
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
        lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
        lambda: setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee"),
        lambda: setattr(torch.backends.cudnn, "fp32_precision", "tf32"),
    ],
)
def test_tf32_is_off_for_a_while_whichever_interface_the_user_has_set(choose):
    defaults = tf32_settings()
    with without_tf32():  # this one undoes the user's choice after the test
        torch.backends.cudnn.allow_tf32 = True
        choose()
        before = tf32_settings()
        with without_tf32():
            assert tf32_settings() == [False, "highest", "ieee", "ieee", "ieee"]
            with torch.backends.cudnn.flags(enabled=True):
                pass
            assert tf32_settings() == [False, "highest", "ieee", "ieee", "ieee"]
        assert tf32_settings() == before
    assert tf32_settings() == defaults


def test_training_keeps_torchs_threads_within_the_cpu_quota(train, monkeypatch):
    before, seen = torch.get_num_threads(), []
    monkeypatch.setattr(devices, "cores", lambda: 2)
    try:
        for threads in (3, 1):
            torch.set_num_threads(threads)
            train(
                model="ridge", epochs=None, on_epoch=lambda _: seen.append(torch.get_num_threads())
            )
            assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)
    assert seen == [2, 1]


def test_results_keep_their_order_when_a_later_task_finishes_first():
    third_is_done = threading.Event()

    def work(task):
        if task == 2:
            assert third_is_done.wait(30)
        if task == 3:
            third_is_done.set()
        return task

    tasks = (task for task in range(1, 9))
    assert list(prefetched(work, tasks, threads=2, depth=2)) == list(range(1, 9))
