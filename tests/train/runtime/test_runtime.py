"""Deferred signals, out-of-memory errors and the prefetch threads, each on its own."""

import signal
import threading

import pytest
import torch

from barstore import BarstoreError
from barstore.train.runtime.devices import explain_out_of_memory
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
