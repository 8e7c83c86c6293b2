"""What every stage works with: threads, scratch files and the budget that sizes them."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TypeVar, cast

import numpy as np
from numpy.typing import DTypeLike
from tqdm import tqdm

from barstore.pipeline.budget import Budget
from barstore.pipeline.journal import Journal
from barstore.store.files import Scratch, unnamed_scratch

Task = TypeVar("Task")
Result = TypeVar("Result")
State = TypeVar("State")

SECONDS_BETWEEN_SAVES = 0.1
_SAVING_SHARE = 0.01  # of a stage's time, at most


class Workspace:
    def __init__(self, folder: Path, budget: Budget, pool: ThreadPoolExecutor) -> None:
        self.folder, self.budget, self.pool = folder, budget, pool
        self.open_files = ExitStack()
        self.journal: Journal | None = None
        # Checkpoints are named by their place in the run, which is the same in every attempt.
        self._place = [0]
        self._releases: list[Callable[[], None]] = []

    def scratch(self, dtype: DTypeLike) -> Scratch:
        if self.journal:
            return self.journal.scratch(dtype)
        return unnamed_scratch(self.folder, dtype, self.open_files)

    def require(self, *paths: Path) -> None:
        if self.journal:
            self.journal.require(*paths)

    def release(self, free: Callable[[], None]) -> None:
        """Frees scratch as soon as no checkpoint needs it: when the step that used it is saved."""
        if not self.journal:
            free()
        elif len(self._place) > 1:
            self._releases.append(free)

    def step(self, compute: Callable[[], Result]) -> Result:
        """Its result, from an earlier attempt if that got so far."""
        name = self._next_name()
        if self.journal and (saved := self.journal.load(name)):
            return cast(Result, saved[0])
        self._place.append(0)
        result = compute()
        self._place.pop()
        if self.journal:
            self.journal.save(name, [result])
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
        if self.journal and (saved := self.journal.load(name)):
            done, state = saved
        due, rest = time.monotonic() + SECONDS_BETWEEN_SAVES, tasks[done:]
        results = self.run(stage, partial(work, state), rest, rows, stays)
        for number, (task, result) in enumerate(zip(rest, results, strict=True), done + 1):
            absorb(state, task, result)
            if self.journal:
                if (now := time.monotonic()) < due and number < len(tasks):
                    continue
                self.journal.save(name, (number, state))
                due = now + max(SECONDS_BETWEEN_SAVES, (time.monotonic() - now) / _SAVING_SHARE)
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
    ) -> Iterator[Result]:
        """Results in the order of `tasks`, with only a few waiting in memory at a time.

        A task that `stays` is run in the caller's thread.
        """
        pending: deque[tuple[Task, Callable[[], Result]]] = deque()

        def oldest() -> Result:
            task, finish = pending.popleft()
            result = finish()
            bar.update(rows(task))
            return result

        total = sum(map(rows, tasks))
        with tqdm(
            desc=stage, total=total, unit=" rows", unit_scale=True, disable=None, leave=False
        ) as bar:
            for task in tasks:
                finish = partial(work, task) if stays(task) else self.pool.submit(work, task).result
                pending.append((task, finish))
                if len(pending) >= 2 * self.budget.threads:
                    yield oldest()
            while pending:
                yield oldest()


@contextmanager
def workspace(folder: Path, budget: Budget) -> Iterator[Workspace]:
    # glibc returns freed blocks to the kernel unless it has seen a larger one freed. This block
    # is never touched, and spares every later array its page faults.
    np.empty(min(30 << 20, budget.run_rows * 128), np.uint8)
    space = Workspace(folder, budget, ThreadPoolExecutor(budget.threads, "barstore"))
    with space.open_files:
        try:
            yield space
        finally:
            space.pool.shutdown(cancel_futures=True)
