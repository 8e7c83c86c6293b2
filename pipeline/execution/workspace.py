"""What every stage works with: an executor, scratch files and the budget that sizes them."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Protocol, TypeVar, cast

import numpy as np
from numpy.typing import DTypeLike
from tqdm import tqdm

from barstore.pipeline.execution.checkpoints import Checkpoints
from barstore.pipeline.execution.memory_budget import Budget
from barstore.pipeline.execution.scratch_pickle import ScratchPickler
from barstore.store.base.flat_files import Scratch, unnamed_scratch

Task = TypeVar("Task")
Result = TypeVar("Result")
State = TypeVar("State")

SECONDS_BETWEEN_SAVES = 0.1
_SAVING_SHARE = 0.01  # of a stage's time, at most


Start = Callable[[Task], Callable[[], Result]]
"""Starts a task, and returns a function that waits for its result."""


class Executor(Protocol):
    @property
    def depth(self) -> int:
        """Tasks to keep under way."""

    def stage(
        self, work: Callable[[Task], Result]
    ) -> AbstractContextManager[Start[Task, Result]]: ...


class Threads:
    def __init__(self, count: int) -> None:
        self.depth, self._pool = 2 * count, ThreadPoolExecutor(count, "barstore")

    @contextmanager
    def stage(self, work: Callable[[Task], Result]) -> Iterator[Start[Task, Result]]:
        yield lambda task: self._pool.submit(work, task).result

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


class Workspace:
    def __init__(self, folder: Path, budget: Budget) -> None:
        self.folder, self.budget = folder, budget
        self.threads = Threads(budget.threads)
        self.executor: Executor = self.threads
        self.is_dask_worker = False  # as on a worker
        self.pickler: ScratchPickler | None = None
        self.open_files = ExitStack()
        self.checkpoints: Checkpoints | None = None
        # Checkpoints are named by their place in the run, which is the same in every attempt.
        self._place = [0]
        self._releases: list[Callable[[], None]] = []

    def scratch(self, dtype: DTypeLike) -> Scratch:
        if self.pickler:
            return self.pickler.scratch(dtype)
        return unnamed_scratch(self.folder, dtype, self.open_files)

    def use_named_scratch(self, shared: Sequence[object]) -> ScratchPickler:
        """From now on, so that others can find it. The folder must be this workspace's own."""
        self.pickler = self.pickler or ScratchPickler(self.folder, [self, *shared], self.open_files)
        return self.pickler

    def require(self, *paths: Path) -> None:
        if self.checkpoints:
            self.checkpoints.require(*paths)

    def release(self, free: Callable[[], None]) -> None:
        """Frees scratch as soon as no checkpoint needs it: when the step that used it is saved."""
        if self.executor is not self.threads:
            return  # a late duplicate of a task may still read it
        if not self.checkpoints:
            free()
        elif len(self._place) > 1:
            self._releases.append(free)

    def step(self, compute: Callable[[], Result]) -> Result:
        """Its result, from an earlier attempt if that got so far."""
        name = self._next_name()
        if self.checkpoints and (saved := self.checkpoints.load(name)):
            return cast(Result, saved[0])
        self._place.append(0)
        result = compute()
        self._place.pop()
        if self.checkpoints:
            self.checkpoints.save(name, [result])
        while self._releases and len(self._place) == 1:
            self._releases.pop()()
        return result

    def fold(
        self,
        stage: str,
        work: Callable[[State, Task], Result],
        tasks: Sequence[Task],
        rows: Callable[[Task], int],
        state: State,
        absorb: Callable[[State, Task, Result], None],
        *,
        stays: Callable[[Task], bool] = lambda _: False,
        settled: Callable[[Task], None] = lambda _: None,
    ) -> State:
        """Absorbs each result in turn, from where an earlier attempt left its state.

        `settled` is told of a task that no attempt will do again, nor any before it.
        """
        name, done = self._next_name(), 0
        if self.checkpoints and (saved := self.checkpoints.load(name)):
            done, state = saved
        due, rest = time.monotonic() + SECONDS_BETWEEN_SAVES, tasks[done:]
        results = self.run(stage, partial(work, state), rest, rows, stays)
        for number, (task, result) in enumerate(zip(rest, results, strict=True), done + 1):
            absorb(state, task, result)
            if self.checkpoints:
                if (now := time.monotonic()) < due and number < len(tasks):
                    continue
                self.checkpoints.save(name, (number, state))
                due = now + max(SECONDS_BETWEEN_SAVES, (time.monotonic() - now) / _SAVING_SHARE)
            if self.executor is self.threads:
                settled(task)
        return state

    def _next_name(self) -> str:
        self._place[-1] += 1
        return "-".join(map(str, self._place))

    def run(
        self,
        stage: str,
        work: Callable[[Task], Result],
        tasks: Sequence[Task],
        rows: Callable[[Task], int],
        stays: Callable[[Task], bool] = lambda _: False,
        *,
        local: bool = False,
    ) -> Iterator[Result]:
        """Results in the order of `tasks`, with only a few waiting in memory at a time.

        A task that `stays` is run in the caller's thread. A `local` stage keeps to this process.
        """
        pending: deque[tuple[Task, Callable[[], Result]]] = deque()

        def oldest() -> Result:
            task, finish = pending.popleft()
            result = finish()
            bar.update(rows(task))
            return result

        total, executor = sum(map(rows, tasks)), self.threads if local else self.executor
        with (
            tqdm(
                desc=stage, total=total, unit=" rows", unit_scale=True, disable=None, leave=False
            ) as bar,
            executor.stage(work) as start,
        ):
            for task in tasks:
                pending.append((task, partial(work, task) if stays(task) else start(task)))
                while len(pending) >= executor.depth:
                    yield oldest()
            while pending:
                yield oldest()


def avoid_page_faults(budget: Budget) -> None:
    """glibc returns freed blocks to the kernel, unless it has seen a larger one freed."""
    np.empty(min(30 << 20, budget.run_rows * 128), np.uint8)


@contextmanager
def workspace(folder: Path, budget: Budget) -> Iterator[Workspace]:
    avoid_page_faults(budget)
    space = Workspace(folder, budget)
    with space.open_files:
        try:
            yield space
        finally:
            space.threads.close()
