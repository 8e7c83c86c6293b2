"""Run the tasks of a stage, with scratch files, a memory budget and checkpoints.

A stage is a list of independent tasks. Its function must be picklable and safe to run twice.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeVar, cast

import numpy as np
from numpy.typing import DTypeLike
from tqdm import tqdm

from barstore.pipeline.execution.checkpoints import Checkpoints
from barstore.pipeline.execution.diagnostics import Diagnostics
from barstore.pipeline.execution.memory_budget import Budget
from barstore.pipeline.execution.scratch_pickle import ScratchPickler
from barstore.store.base.flat_files import ScratchArray, unnamed_scratch

Task = TypeVar("Task")
Result = TypeVar("Result")
State = TypeVar("State")

SECONDS_BETWEEN_SAVES = 0.1
_MAX_SAVING_FRACTION = 0.01  # of a stage's time

Start = Callable[[Task], Callable[[], Result]]
"""Starts a task, and returns a function that waits for its result."""


class Executor(Protocol):
    """Runs tasks: a pool of threads, or a Dask cluster."""

    @property
    def depth(self) -> int:
        """The number of tasks to keep in flight."""

    def stage(self, work: Callable[[Task], Result]) -> AbstractContextManager[Start[Task, Result]]:
        """Prepare to run `work`, and give the function that starts one task."""


class Threads:
    """The executor that runs tasks on threads of this process."""

    def __init__(self, count: int) -> None:
        self.depth, self.pool = 2 * count, ThreadPoolExecutor(count, "barstore")

    @contextmanager
    def stage(self, work: Callable[[Task], Result]) -> Iterator[Start[Task, Result]]:
        """Give the function that submits one task to the pool."""
        yield lambda task: self.pool.submit(work, task).result


class Workspace:
    """The executor, scratch folder, memory budget and checkpoints that all stages share."""

    def __init__(self, folder: Path, budget: Budget, diagnostics: Diagnostics | None = None):
        self.folder, self.budget = folder, budget
        self.diagnostics = diagnostics or Diagnostics()
        self.threads = Threads(budget.threads)
        self.executor: Executor = self.threads
        self.is_dask_worker = False
        self.pickler: ScratchPickler | None = None
        self.open_files = ExitStack()
        self.checkpoints: Checkpoints | None = None
        self._used_names: set[str] = set()
        self._releases: list[Callable[[], None]] | None = None  # a list while a step runs

    @property
    def is_local(self) -> bool:
        """Whether tasks run in this process, and not on a cluster."""
        return self.executor is self.threads

    def scratch(self, dtype: DTypeLike) -> ScratchArray:
        """Return a new, empty array on disk."""
        if self.pickler:
            return self.pickler.scratch(dtype)
        return unnamed_scratch(self.folder, dtype, self.open_files)

    def use_named_scratch(self, shared: Sequence[object]) -> ScratchPickler:
        """Give scratch files names from now on, so that other processes can open them.

        Nothing else may use the folder. `shared` are objects that every process already has.
        """
        self.pickler = self.pickler or ScratchPickler(self.folder, [self, *shared], self.open_files)
        return self.pickler

    def require(self, *paths: Path) -> None:
        """Make later checkpoints valid only while these files exist and have not shrunk."""
        if self.checkpoints:
            self.checkpoints.require(*paths)

    def release(self, free: Callable[[], None]) -> None:
        """Call `free` to delete scratch data, as soon as no checkpoint needs it.

        On a cluster the data stays, because a late duplicate of a task may still read it.
        """
        if self.is_local and not self.checkpoints:
            free()
        elif self.is_local and self._releases is not None:
            self._releases.append(free)

    def step(self, name: str, compute: Callable[[], Result]) -> Result:
        """Return `compute()`, or its checkpointed result when resuming. Steps do not nest.

        The notes and warnings so far are saved and restored with the result.
        """
        if saved := self._load(name):
            self.diagnostics.notes[:], self.diagnostics.warnings[:] = saved[1:]
            return cast(Result, saved[0])
        self._releases = []
        result = compute()
        if self.checkpoints:
            self.checkpoints.save(name, (result, self.diagnostics.notes, self.diagnostics.warnings))
        releases, self._releases = self._releases, None
        for free in releases:
            free()
        return result

    def fold(
        self,
        stage: str,
        work: Callable[[Task], Result],
        tasks: Sequence[Task],
        rows: Callable[[Task], int],
        state: State,
        add: Callable[[State, Task, Result], None],
        *,
        in_caller: Callable[[Task], bool] = lambda _: False,
        on_saved: Callable[[Task], None] = lambda _: None,
    ) -> State:
        """Run the tasks as `run` does, `add` each result to `state`, and return the state.

        The state is checkpointed under the stage's name, and a resumed attempt continues from it.
        `on_saved` is called with a task once neither it nor any earlier one can run again.
        """
        done, state = self._load(stage) or (0, state)
        due, rest = time.monotonic() + SECONDS_BETWEEN_SAVES, tasks[done:]
        results = self.run(stage, work, rest, rows, in_caller)
        for number, (task, result) in enumerate(zip(rest, results, strict=True), done + 1):
            add(state, task, result)
            if self.checkpoints:
                if (now := time.monotonic()) < due and number < len(tasks):
                    continue
                self.checkpoints.save(stage, (number, state))
                pause = (time.monotonic() - now) / _MAX_SAVING_FRACTION
                due = now + max(SECONDS_BETWEEN_SAVES, pause)
            if self.is_local:
                on_saved(task)
        return state

    def _load(self, name: str) -> Any:
        if name in self._used_names:
            raise RuntimeError(f"two steps or stages have the checkpoint name {name!r}")
        self._used_names.add(name)
        return self.checkpoints and self.checkpoints.load(name)

    def run(
        self,
        stage: str,
        work: Callable[[Task], Result],
        tasks: Sequence[Task],
        rows: Callable[[Task], int],
        in_caller: Callable[[Task], bool] = lambda _: False,
        *,
        local: bool = False,
    ) -> Iterator[Result]:
        """Yield `work(task)` for each task, in order, with only a few results in memory.

        `rows` gives a task's size for the progress bar. A task for which `in_caller` is true
        runs in the caller's thread. A `local` stage never goes to a cluster.
        """
        pending: deque[tuple[Task, Callable[[], Result]]] = deque()

        def oldest() -> Result:
            task, wait = pending.popleft()
            result = wait()
            progress.update(rows(task))
            return result

        total, executor = sum(map(rows, tasks)), self.threads if local else self.executor
        progress = tqdm(None, stage, total, False, unit=" rows", unit_scale=True, disable=None)
        with progress, executor.stage(work) as start:
            for task in tasks:
                pending.append((task, partial(work, task) if in_caller(task) else start(task)))
                while len(pending) >= executor.depth:
                    yield oldest()
            while pending:
                yield oldest()


def avoid_page_faults(budget: Budget) -> None:
    """Allocate and free one large block, after which glibc reuses smaller freed blocks."""
    np.empty(min(30 << 20, budget.run_rows * 128), np.uint8)


@contextmanager
def open_workspace(folder: Path, budget: Budget, diagnostics: Diagnostics) -> Iterator[Workspace]:
    """Give a workspace, and stop its threads and close its files at the end."""
    avoid_page_faults(budget)
    workspace = Workspace(folder, budget, diagnostics)
    with workspace.open_files:
        try:
            yield workspace
        finally:
            workspace.threads.pool.shutdown(cancel_futures=True)
