"""What every stage works with: threads, scratch files and the budget that sizes them."""

import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray
from tqdm import tqdm

from barstore.pipeline.budget import Budget
from barstore.store.files import ArrayFile

Task = TypeVar("Task")
Result = TypeVar("Result")


class Scratch:
    """An array on disk. Its file has no name, so not even a kill leaves it behind."""

    def __init__(self, file: ArrayFile, dtype: DTypeLike) -> None:
        self.dtype = np.dtype(dtype)
        self.count = 0
        self._file = file
        self._lock = threading.Lock()

    def append(self, array: NDArray[Any]) -> int:
        """Returns the place of the first item."""
        with self._lock:
            first = self.count
            self.count += len(array)
        self.put(first, array)
        return first

    def reserve(self, count: int) -> None:
        self._file.reserve(count * self.dtype.itemsize)
        self.count = count

    def put(self, first: int, array: NDArray[Any]) -> None:
        self._file.write(first * self.dtype.itemsize, array.astype(self.dtype, copy=False))

    def discard(self) -> None:
        """Give the space back early. Windows refuses while the file is mapped."""
        if self.count:
            self.count = 0
            with suppress(PermissionError):
                self._file.file.truncate(0)

    def mapped(self, *, writable: bool = False) -> NDArray[Any]:
        if not self.count:
            return np.empty(0, self.dtype)
        mode: Any = "r+" if writable else "r"
        return np.asarray(np.memmap(self._file.file, self.dtype, mode, shape=self.count))


class Workspace:
    def __init__(self, folder: Path, budget: Budget, pool: ThreadPoolExecutor) -> None:
        self.folder, self.budget, self.pool = folder, budget, pool
        self.open_files = ExitStack()

    def scratch(self, dtype: DTypeLike) -> Scratch:
        file = self.open_files.enter_context(tempfile.TemporaryFile(dir=self.folder))  # noqa: SIM115
        return Scratch(ArrayFile(file), dtype)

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
