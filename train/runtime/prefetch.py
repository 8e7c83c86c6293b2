"""Run a function ahead of its caller, on threads that end when the caller's loop ends."""

import atexit
import ctypes
import threading
from collections import deque
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from queue import SimpleQueue
from typing import Generic, TypeVar

import torch

Task = TypeVar("Task")
Result = TypeVar("Result")


def prefetched(
    work: Callable[[Task], Result], tasks: Generator[Task, None, None], threads: int, depth: int
) -> Generator[Result, None, None]:
    """Yield `work(task)` for each task in order, computing up to `depth` results ahead.

    An exception is raised when its result is due. With 0 `threads`, the caller does the work.
    """
    if not threads:
        with closing(tasks):
            yield from map(work, tasks)
        return
    with closing(_PrefetchThreads(work, tasks, threads)) as pool:
        pending = deque([pool.request()])  # only one at first, because the caller waits for it
        while True:
            result = pending.popleft().get()
            if isinstance(result, StopIteration):
                return
            if isinstance(result, BaseException):
                raise result
            while len(pending) < depth:
                pending.append(pool.request())
            yield result


class _PrefetchThreads(Generic[Task, Result]):
    """Threads that take the next task from a generator and compute its result.

    With a ThreadPoolExecutor the caller would run the generator, and so would shuffle and wait for
    the index. Plain queues also give 13% more batches than futures do, at lookback 64.
    """

    def __init__(
        self, work: Callable[[Task], Result], tasks: Generator[Task, None, None], threads: int
    ) -> None:
        self._work, self._tasks = work, tasks
        self._wake_ups: SimpleQueue[None] = SimpleQueue()
        self._replies: deque[SimpleQueue[Result | BaseException]] = deque()
        self._tasks_lock, self._closed = threading.Lock(), False
        self._threads = [
            threading.Thread(target=self._serve, name="barstore-gather", daemon=True)
            for _ in range(threads)
        ]
        for thread in self._threads:
            thread.start()
        atexit.register(self.close)  # Python would abort at exit if a thread were inside torch

    def request(self) -> SimpleQueue[Result | BaseException]:
        """Ask for the next result, and return the queue in which it will arrive."""
        reply: SimpleQueue[Result | BaseException] = SimpleQueue()
        self._replies.append(reply)
        self._wake_ups.put(None)
        return reply

    def close(self) -> None:
        """Stop the threads, and wait for them where that cannot deadlock."""
        atexit.unregister(self.close)
        self._closed = True
        for _ in self._threads:
            self._wake_ups.put(None)
        if can_join_threads():
            for thread in self._threads:
                thread.join()
            self._tasks.close()

    def _serve(self) -> None:
        """Answer requests until closed.

        The end of the tasks is reported with a new StopIteration. One that was raised has a
        traceback, which would keep the loader's cache alive.
        """
        _use_one_core()
        while self._wake_ups.get() is None and not self._closed:
            try:
                with self._tasks_lock:
                    reply = self._replies.popleft()
                    task = next(self._tasks, None)
                reply.put(StopIteration() if task is None else self._work(task))
            except BaseException as error:
                reply.put(error)


def can_join_threads() -> bool:
    """Return whether the current thread can wait for barstore's threads without a deadlock.

    The garbage collector can close a loop on any thread, also on one that the others wait for.
    """
    return not threading.current_thread().name.startswith("barstore-")


def _use_one_core() -> None:
    """Keep torch from starting OpenMP threads for this thread, which would slow the model down.

    OpenMP's setting is per thread. `torch.set_num_threads` would also affect the user's threads.
    """
    torch.get_num_threads()  # torch applies its own setting at a thread's first call
    with suppress(OSError, AttributeError):
        ctypes.CDLL(torch._C.__file__).omp_set_num_threads(1)
