from collections import deque

import pytest

from barstore.pipeline.execution.task_batches import TaskBatcher, TaskOutcome


def run_stage(tasks, *, seconds, result_bytes):
    """Return the batch sizes, and how many results had been read when the last batch was sent."""
    sent, waits, results, pending = [], [], [], deque()

    def send(batch):
        def wait():
            waits.append(batch)
            return [TaskOutcome(task.ljust(result_bytes), seconds=seconds) for task in batch]

        sent.append((len(batch), len(results)))
        return wait

    batcher = TaskBatcher(send, trials=2)
    for number in range(tasks):
        pending.append(batcher.start(b"%d" % number))
        while len(pending) >= 4 * batcher.size:
            results.append(int(pending.popleft()().result))
    while pending:
        results.append(int(pending.popleft()().result))
    assert results == list(range(tasks))
    assert len(waits) == len(sent)
    return [size for size, _ in sent], sent[-1][1]


def test_quick_tasks_are_batched_and_the_last_partial_batch_is_sent_early():
    sizes, results_read = run_stage(104, seconds=0.001, result_bytes=10)
    assert sizes == [1] * 5 + [8] * 12 + [3]
    assert results_read < 80


@pytest.mark.parametrize(("seconds", "result_bytes"), [(1, 10), (0.001, 1 << 20)])
def test_slow_tasks_and_large_results_are_sent_one_by_one(seconds, result_bytes):
    assert run_stage(30, seconds=seconds, result_bytes=result_bytes)[0] == [1] * 30
