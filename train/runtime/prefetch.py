"""Running a function ahead of its caller, on threads that last no longer than the loop."""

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
    """`map(work, tasks)`, `depth` ahead. An exception arrives in its result's turn."""
    if not threads:
        with closing(tasks):
            yield from map(work, tasks)
        return
    with closing(_Crew(work, tasks, threads)) as crew:
        pending = deque([crew.order()])  # alone, since the caller is waiting for it
        while True:
            result = pending.popleft().get()
            if isinstance(result, StopIteration):
                return
            if isinstance(result, BaseException):
                raise result
            while len(pending) < depth:
                pending.append(crew.order())
            yield result


class _Crew(Generic[Task, Result]):
    """Unlike an executor's, these threads also draw the tasks, so the caller never shuffles or
    waits for the index. Plain queues in place of futures give 13% more batches at lookback 64.
    """

    def __init__(
        self, work: Callable[[Task], Result], tasks: Generator[Task, None, None], threads: int
    ) -> None:
        self._work, self._tasks = work, tasks
        self._tickets: SimpleQueue[None] = SimpleQueue()
        self._slots: deque[SimpleQueue[Result | BaseException]] = deque()
        self._turn, self._closed = threading.Lock(), False
        self._threads = [
            threading.Thread(target=self._serve, name="barstore-gather", daemon=True)
            for _ in range(threads)
        ]
        for thread in self._threads:
            thread.start()
        atexit.register(self.close)  # a thread caught inside torch would abort the exit

    def order(self) -> SimpleQueue[Result | BaseException]:
        """Ask for the next result, which will arrive in the queue returned."""
        slot: SimpleQueue[Result | BaseException] = SimpleQueue()
        self._slots.append(slot)
        self._tickets.put(None)
        return slot

    def close(self) -> None:
        atexit.unregister(self.close)
        self._closed = True
        for _ in self._threads:
            self._tickets.put(None)
        if may_join():
            for thread in self._threads:
                thread.join()
            self._tasks.close()

    def _serve(self) -> None:
        _use_one_core()
        while self._tickets.get() is None and not self._closed:
            try:
                with self._turn:
                    slot = self._slots.popleft()
                    task = next(self._tasks, None)
                # A new one: a raised one's traceback would keep the loader's cache alive.
                slot.put(StopIteration() if task is None else self._work(task))
            except BaseException as error:
                slot.put(error)


def may_join() -> bool:
    """The collector can close a loop on any thread, also one that the others are waiting for."""
    return not threading.current_thread().name.startswith("barstore-")


def _use_one_core() -> None:
    """Or each thread would start an OpenMP team of its own, and spin on the model's cores.

    OpenMP's setting is per thread. `torch.set_num_threads` would reach the user's later ones too.
    """
    torch.get_num_threads()  # torch sets its own number on a thread's first call
    with suppress(OSError, AttributeError):
        ctypes.CDLL(torch._C.__file__).omp_set_num_threads(1)
