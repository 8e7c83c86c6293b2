"""Send quick tasks to a cluster in batches, because Dask spends milliseconds on each submission."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial

_MAX_TASKS = 8
_MAX_SECONDS = 0.5  # of work per batch, so that workers finish a stage at about the same time
_MAX_BYTES = 1 << 20  # of results per batch, because they wait in the client's memory

DeferredWrite = tuple[str, int, bytes]
"""A file name, a byte offset, and the bytes that a worker leaves for the client to write there."""


@dataclass
class TaskOutcome:
    """What a worker returns for one task: its pickled result or its error, and its duration."""

    result: bytes | Exception
    deferred_writes: list[DeferredWrite] = field(default_factory=list)
    seconds: float = 0.0


WaitForBatch = Callable[[], list[TaskOutcome]]
"""A function that waits for a batch that was sent, and returns the outcome of each task in it."""


@dataclass
class _TaskBatch:
    tasks: list[bytes] = field(default_factory=list)
    wait: WaitForBatch | None = None  # None until the batch is sent


class TaskBatcher:
    """Collects pickled tasks into batches of `size`, and passes each batch to `send`.

    Tasks are sent one by one until `trials` of them have finished. From then on, `size` follows
    the mean duration and the largest result so far.
    """

    def __init__(self, send: Callable[[list[bytes]], WaitForBatch], trials: int) -> None:
        self.size = 1
        self._send, self._trials, self._unsent = send, trials, _TaskBatch()
        self._finished, self._seconds, self._largest_bytes = 0, 1e-9, 1
        self._task_added = False  # since the last outcome was read

    def start(self, task: bytes) -> Callable[[], TaskOutcome]:
        """Add a task to the next batch, and return a function that waits for its outcome."""
        (batch := self._unsent).tasks.append(task)
        self._task_added = True
        if len(batch.tasks) >= self.size:
            self._flush()
        return partial(self._finish, batch, len(batch.tasks) - 1)

    def _flush(self) -> None:
        if (batch := self._unsent).tasks:
            batch.wait, self._unsent = cache(self._send(batch.tasks)), _TaskBatch()

    def _finish(self, batch: _TaskBatch, position: int) -> TaskOutcome:
        """Wait for one outcome. Two reads in a row mean that the stage has no more tasks to add."""
        if batch is self._unsent or not self._task_added:
            self._flush()
        self._task_added = False
        assert batch.wait
        outcome = batch.wait()[position]
        self._finished, self._seconds = self._finished + 1, self._seconds + outcome.seconds
        if isinstance(outcome.result, bytes):
            self._largest_bytes = max(self._largest_bytes, len(outcome.result))
        if self._finished >= self._trials:
            by_time = _MAX_SECONDS * self._finished / self._seconds
            self.size = max(int(min(by_time, _MAX_BYTES / self._largest_bytes, _MAX_TASKS)), 1)
        return outcome
