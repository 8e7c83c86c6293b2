from collections import deque

import pytest

from barstore.pipeline.execution.task_batches import TaskBatcher, TaskOutcome


def bundles(tasks, *, seconds, result_bytes):
    """The sizes of the bundles of a stage, and how many results were read before the last went."""
    sent, results, pending = [], [], deque()

    def send(own):
        sent.append((len(own), len(results)))
        return lambda: [TaskOutcome(task.ljust(result_bytes), seconds=seconds) for task in own]

    bundler = TaskBatcher(send, trials=2)
    for number in range(tasks):
        pending.append(bundler.start(b"%d" % number))
        while len(pending) >= 4 * bundler.size:
            results.append(int(pending.popleft()().result))
    while pending:
        results.append(int(pending.popleft()().result))
    assert results == list(range(tasks))
    return [size for size, _ in sent], sent[-1][1]


def test_quick_tasks_go_together_and_the_last_do_not_wait_for_the_others():
    sizes, read = bundles(104, seconds=0.001, result_bytes=10)
    assert sizes == [1] * 5 + [8] * 12 + [3]
    assert read < 80


@pytest.mark.parametrize(("seconds", "result_bytes"), [(1, 10), (0.001, 1 << 20)])
def test_slow_tasks_and_large_results_go_singly(seconds, result_bytes):
    assert bundles(30, seconds=seconds, result_bytes=result_bytes)[0] == [1] * 30
