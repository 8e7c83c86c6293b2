"""A task on a Dask worker.

It may run twice, and late. So it either adds to files of its own process, of which the client
reads only what a result refers to; or it writes what any other run of it would, to the same place.
"""

import mmap
import os
import pickle
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Sequence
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
from barstore.pipeline.execution.task_batches import DeferredWrite, TaskOutcome
from barstore.pipeline.execution.workspace import Workspace, avoid_page_faults
from barstore.store.base.flat_files import ArrayFile


@dataclass(frozen=True)
class WorkerContext:
    budget: Budget
    shared: Sequence[object]
    page_bytes: int


class _Stage:
    """What this process keeps of a stage, for all its tasks."""

    def __init__(self, job: WorkerContext, path: Path) -> None:
        self.path, self.job, self.running = path, job, threading.local()
        self.slots = threading.Semaphore(job.budget.threads)
        self.open_files = ExitStack()
        space = Workspace(path.parent, job.budget)

        def file_type(file: IO[bytes]) -> ArrayFile:
            is_ours = not os.fstat(file.fileno()).st_size  # the client reserves its files first
            return _OwnFile(file) if is_ours else _SharedFile(file, self)

        space.is_dask_worker = True
        space.pickler = self.pickler = ScratchPickler(
            path.parent, [space, *job.shared], self.open_files, file_type
        )
        self.work: Callable[[Any], Any] = self.pickler.loads(path.read_bytes())
        path.stat()  # so the files that are now open are still this attempt's
        avoid_page_faults(job.budget)

    def __del__(self) -> None:
        self.open_files.close()

    def perform(self, task: bytes) -> TaskOutcome:
        self.running.seams = []
        with self.slots:
            started = time.monotonic()
            result = self.work(self.pickler.loads(task))
            seconds = time.monotonic() - started
        if psutil.Process().memory_info().rss > self.job.budget.peak_bytes:
            for own in list(self.pickler.maps.values()):  # Dask counts these pages as its memory
                with suppress(AttributeError):
                    own.base.madvise(mmap.MADV_DONTNEED)  # type: ignore[union-attr]
        return TaskOutcome(self.pickler.dumps(result)[0], self.running.seams, seconds)


class _OwnFile(ArrayFile):
    def write(self, offset: int, array: NDArray[Any]) -> None:
        super().write(offset, array)
        os.close(os.dup(self.file.fileno()))  # at which a network filesystem sends what it holds


class _SharedFile(_OwnFile):
    """Writes whole pages only. Those that two tasks share are left to the client."""

    def __init__(self, file: IO[bytes], stage: _Stage) -> None:
        super().__init__(file)
        self._page, self._running, self._orders = stage.job.page_bytes, stage.running, stage.path

    def write(self, offset: int, array: NDArray[Any]) -> None:
        data, name = array.reshape(-1).view(np.uint8), str(self.file.name)
        first = min(-offset % self._page, len(data))
        stop = first + (len(data) - first) // self._page * self._page
        self._running.seams += [
            (name, offset, data[:first].tobytes()),
            (name, offset + stop, data[stop:].tobytes()),
        ]
        self._orders.stat()
        super().write(offset + first, data[first:stop])


_lock = threading.Lock()
_jobs: dict[Path, tuple[WorkerContext, _Stage | None]] = {}


def perform(version: str, job: Path, stage: Path, tasks: Sequence[bytes]) -> list[TaskOutcome]:
    return [_perform(version, job, stage, task) for task in tasks]


def _perform(version: str, job: Path, stage: Path, task: bytes) -> TaskOutcome:
    """Errors that the client will explain are returned, so that Dask does not log them too."""
    try:
        check_version("that joined", __version__, version)
        with _lock:
            for ended in [own for own in _jobs if not own.exists()]:
                del _jobs[ended]
            known, current = _jobs.get(job) or (pickle.loads(job.read_bytes()), None)
            if current is None or current.path != stage:
                _jobs[job] = known, (current := _Stage(known, stage))
        return current.perform(task)
    except (BarstoreError, OSError) as error:
        return TaskOutcome(error)


def forget(job: Path) -> None:
    _jobs.pop(job, None)


def write_pieces(pieces: Iterable[DeferredWrite]) -> None:
    for name, offset, data in pieces:
        with Path(name).open("r+b") as file:
            file.seek(offset)
            file.write(data)


def check_version(worker: str, theirs: str | None, ours: str) -> None:
    if theirs != ours:
        has = f"barstore {theirs}" if theirs else "no barstore"
        raise RemoteError(
            f"the worker {worker} has {has}, and this is {ours}; install that on every worker"
        )


def unreachable(job: Path, sources: Sequence[Path]) -> Path | None:
    """The first that this worker cannot read, or the job's folder if it cannot write there."""
    try:
        job.stat()
        tempfile.TemporaryFile(dir=job.parent).close()
    except OSError:
        return job.parent
    return next((own for own in sources if not os.access(own, os.R_OK)), None)
