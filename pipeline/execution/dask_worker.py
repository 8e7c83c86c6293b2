"""Run a build's tasks on a Dask worker. `dask_client` sends them.

Dask may run a task twice, and the second time may be late. So a task writes in only two ways. It
appends to files of its own process, where the client reads only what a result refers to. Or it
writes to a shared file, with the same bytes at the same offset each time it runs.
"""

import mmap
import os
import pickle
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import psutil
from numpy.typing import NDArray

from barstore import __version__
from barstore.errors import BarstoreError, RemoteError
from barstore.pipeline.execution.memory_budget import Budget
from barstore.pipeline.execution.scratch_pickle import ScratchPickler
from barstore.pipeline.execution.task_batches import TaskOutcome
from barstore.pipeline.execution.workspace import Workspace, avoid_page_faults
from barstore.store.base.flat_files import ArrayFile

# One for the process, never one per stage: Python 3.11 can deadlock if it collects a
# threading.local as garbage while Dask's profiler is sampling the threads.
_current_task = threading.local()


@dataclass(frozen=True)
class WorkerContext:
    """What a worker needs for every stage of one command."""

    budget: Budget
    shared: Sequence[object]
    """The objects that pickles refer to by position; see `ScratchPickler`."""
    page_bytes: int
    """The largest memory page size of any host in the cluster."""


class _WorkerStage:
    """A stage's function and open files, which all its tasks in this process share.

    The files close when the last task lets go of it, so it must not be part of a reference cycle.
    """

    def __init__(self, context: WorkerContext, path: Path) -> None:
        self.path, self.context, self.open_files = path, context, ExitStack()
        self.slots = threading.Semaphore(context.budget.threads)
        workspace = Workspace(path.parent, context.budget)

        def file_type(file: IO[bytes]) -> ArrayFile:
            is_shared = os.fstat(file.fileno()).st_size > 0  # the client reserves its files first
            return _SharedFile(file, context.page_bytes, path) if is_shared else _WorkerFile(file)

        workspace.is_dask_worker = True
        workspace.pickler = self.pickler = ScratchPickler(
            path.parent, [workspace, *context.shared], self.open_files, file_type
        )
        self.work: Callable[[Any], Any] = self.pickler.loads(path.read_bytes())
        path.stat()  # raises if the stage has ended: the files just opened may be a later build's
        avoid_page_faults(context.budget)

    def __del__(self) -> None:
        self.open_files.close()

    def run(self, task: bytes) -> TaskOutcome:
        """Run one task. Over budget, release mapped pages, which Dask counts as used memory."""
        _current_task.deferred_writes = []
        with self.slots:
            started = time.monotonic()
            result = self.work(self.pickler.loads(task))
            seconds = time.monotonic() - started
        if psutil.Process().memory_info().rss > self.context.budget.peak_bytes:
            for array in list(self.pickler.maps.values()):
                with suppress(AttributeError):
                    array.base.madvise(mmap.MADV_DONTNEED)  # type: ignore[union-attr]
        return TaskOutcome(self.pickler.dumps(result)[0], _current_task.deferred_writes, seconds)


class _WorkerFile(ArrayFile):
    """A file whose writes are visible to other hosts as soon as they return."""

    def write(self, offset: int, array: NDArray[Any]) -> None:
        """Write, then close a duplicate descriptor, which makes a network filesystem flush."""
        super().write(offset, array)
        os.close(os.dup(self.file.fileno()))


class _SharedFile(_WorkerFile):
    """A file that several workers write to. No two of them may write to the same page."""

    def __init__(self, file: IO[bytes], page_bytes: int, stage_path: Path) -> None:
        super().__init__(file)
        self._page_bytes, self._stage_path = page_bytes, stage_path

    def write(self, offset: int, array: NDArray[Any]) -> None:
        """Write the complete pages, and leave the partial page at each end to the client."""
        data, name = array.reshape(-1).view(np.uint8), str(self.file.name)
        first = min(-offset % self._page_bytes, len(data))
        stop = len(data) - (len(data) - first) % self._page_bytes
        _current_task.deferred_writes.append((name, offset, data[:first].tobytes()))
        _current_task.deferred_writes.append((name, offset + stop, data[stop:].tobytes()))
        self._stage_path.stat()  # raises if the stage has ended
        super().write(offset + first, data[first:stop])


_lock = threading.Lock()
_stages: dict[Path, _WorkerStage] = {}
"""The latest stage of each running command, by the path of its pickled `WorkerContext`."""


def run_batch(
    version: str, context_path: Path, stage_path: Path, tasks: Sequence[bytes]
) -> list[TaskOutcome]:
    """Run a batch of pickled tasks, and return the outcome of each.

    Errors that the client will report are returned, not raised, so that Dask does not log them too.
    """
    outcomes = []
    for task in tasks:
        try:
            check_version("that joined later", __version__, version)
            outcomes.append(_load_stage(context_path, stage_path).run(task))
        except (BarstoreError, OSError) as error:
            outcomes.append(TaskOutcome(error))
    return outcomes


def _load_stage(context_path: Path, stage_path: Path) -> _WorkerStage:
    """Return the stage, loading it on first use. Raise OSError if its command has ended."""
    with _lock:
        for ended in [path for path in _stages if not path.exists()]:
            del _stages[ended]
        if (stage := _stages.get(context_path)) is None or stage.path != stage_path:
            context = stage.context if stage else pickle.loads(context_path.read_bytes())
            _stages[context_path] = stage = _WorkerStage(context, stage_path)
        return stage


def forget(context_path: Path) -> None:
    """Release the files and memory that this worker holds for a command that has ended."""
    _stages.pop(context_path, None)


def check_version(worker: str, worker_version: str | None, client_version: str) -> None:
    """Raise RemoteError unless the worker has the same version of barstore as the client."""
    if worker_version != client_version:
        installed = f"barstore {worker_version}" if worker_version else "no barstore"
        raise RemoteError(
            f"the worker {worker} has {installed}, and this is {client_version}; install "
            f"barstore {client_version} on every worker"
        )


def first_unusable_path(context_path: Path, sources: Sequence[Path]) -> Path | None:
    """Return the scratch folder if this worker cannot write there, or a source it cannot read."""
    try:
        context_path.stat()
        tempfile.TemporaryFile(dir=context_path.parent).close()
    except OSError:
        return context_path.parent
    return next((path for path in sources if not os.access(path, os.R_OK)), None)
