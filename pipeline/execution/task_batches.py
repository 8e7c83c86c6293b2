"""Quick tasks go to a cluster several at a time: Dask spends milliseconds on each that it gets."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

_MOST_TASKS = 8
_SECONDS = 0.5  # of work in a bundle, so that no worker is left alone for long at a stage's end
_BYTES = 1 << 20  # of its results, which wait in memory

DeferredWrite = tuple[str, int, bytes]
"""A file, an offset and the bytes that the client is to write there."""


@dataclass
class TaskOutcome:
    """Of one task."""

    result: bytes | Exception
    seams: list[DeferredWrite] = field(default_factory=list)
    seconds: float = 0.0


@dataclass
class _Bundle:
    tasks: list[bytes] = field(default_factory=list)
    wait: Callable[[], list[TaskOutcome]] | None = None  # once it is sent
    outcomes: list[TaskOutcome] | None = None


class TaskBatcher:
    """The first `trials` tasks go singly, and show how many fit in a bundle."""

    def __init__(
        self, send: Callable[[list[bytes]], Callable[[], list[TaskOutcome]]], trials: int
    ) -> None:
        self.size = 1
        self._send, self._trials, self._open = send, trials, _Bundle()
        self._done, self._seconds, self._largest = 0, 1e-9, 1
        self._is_fed = False  # with a task, since the last result

    def start(self, task: bytes) -> Callable[[], TaskOutcome]:
        (bundle := self._open).tasks.append(task)
        self._is_fed = True
        if len(bundle.tasks) >= self.size:
            self._flush()
        return partial(self._finish, bundle, len(bundle.tasks) - 1)

    def _flush(self) -> None:
        if (bundle := self._open).tasks:
            bundle.wait, self._open = self._send(bundle.tasks), _Bundle()

    def _finish(self, bundle: _Bundle, place: int) -> TaskOutcome:
        if bundle is self._open or not self._is_fed:  # the stage has no more tasks
            self._flush()
        self._is_fed = False
        if bundle.outcomes is None:
            assert bundle.wait
            bundle.outcomes = bundle.wait()
        outcome = bundle.outcomes[place]
        self._done, self._seconds = self._done + 1, self._seconds + outcome.seconds
        if isinstance(outcome.result, bytes):
            self._largest = max(self._largest, len(outcome.result))
        if self._done >= self._trials:
            fit = min(_SECONDS * self._done / self._seconds, _BYTES / self._largest, _MOST_TASKS)
            self.size = max(int(fit), 1)
        return outcome
