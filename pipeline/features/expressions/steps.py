"""Put a program's operations into steps, and run them on several threads."""

import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from barstore.pipeline.features.expressions.graph import SpanUnit
from barstore.pipeline.features.expressions.program import Program

_STEPS_AHEAD = 6  # for each thread; a step that runs early holds its array for longer


@dataclass(frozen=True, slots=True)
class EngineStep:
    """Evaluate a node, or with `remember` write its last values into its ring of that unit."""

    node: int
    reads: tuple[int, ...]  # nodes
    needs: frozenset[int]  # earlier steps
    remember: SpanUnit | None = None


def plan_steps(program: Program) -> list[EngineStep]:
    """Return the steps. A ring is written after all operators have read its earlier values."""
    readers: dict[tuple[int, SpanUnit], list[int]] = {}
    for number, node in program.nodes.items():
        for operand in node.inputs:
            if node.unit:
                readers.setdefault((operand, node.unit), []).append(number)
    steps: list[EngineStep] = []
    step_of: dict[int, int] = {}
    for number, node in program.nodes.items():
        step_of[number] = len(steps)
        steps.append(
            EngineStep(number, node.inputs, frozenset(map(step_of.__getitem__, node.inputs)))
        )
        for operand in dict.fromkeys(node.inputs):
            if node.unit and (earlier := readers[operand, node.unit])[-1] == number:
                needs = frozenset(map(step_of.__getitem__, earlier))
                steps.append(EngineStep(operand, (operand,), needs, node.unit))
    return steps


def count_reads(steps: list[EngineStep]) -> Counter[int]:
    """Return how often each node is read."""
    return Counter(number for step in steps for number in step.reads)


def most_arrays(steps: list[EngineStep], threads: int) -> int:
    """Return the most nodes whose values are held at one time."""
    unread, held, most = count_reads(steps), set[int](), 0
    for step in steps:
        held.add(step.node)
        most = max(most, len(held))
        unread.subtract(step.reads)
        held -= {number for number in (step.node, *step.reads) if not unread[number]}
    return min(most + _STEPS_AHEAD * threads * (threads > 1), len(steps))


def run_steps(run: Callable[[EngineStep], None], steps: list[EngineStep], threads: int) -> None:
    """Run each step after those that it needs."""
    if threads == 1:
        for step in steps:
            run(step)
        return
    waiting, done = list(range(len(steps))), set[int]()
    errors: list[BaseException] = []
    changed, ahead = threading.Condition(), _STEPS_AHEAD * threads

    def take() -> int | None:
        with changed:
            while waiting and not errors:
                for index in waiting[:ahead]:
                    if index < waiting[0] + ahead and steps[index].needs <= done:
                        waiting.remove(index)
                        return index
                changed.wait()
        return None

    def work() -> None:
        try:
            while (index := take()) is not None:
                run(steps[index])
                with changed:
                    done.add(index)
                    changed.notify_all()
        except BaseException as error:
            with changed:
                errors.append(error)
                changed.notify_all()

    with ThreadPoolExecutor(threads) as pool:
        for _ in range(threads - 1):
            pool.submit(work)
        work()
    if errors:
        raise errors[0]
