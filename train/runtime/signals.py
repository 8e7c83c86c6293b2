"""Delay Ctrl-C until a step has ended, when the weights and the optimiser are consistent."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Delay SIGINT and SIGTERM until the block ends, and yield the list of signals caught.

    A second signal takes effect at once. Outside the main thread, nothing is delayed.
    """
    caught: list[int] = []
    handlers: dict[int, Any] = {}

    def restore() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def defer(number: int, _: Any) -> None:
        caught.append(number)
        restore()

    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            if (handler := signal.getsignal(number)) not in (None, signal.SIG_IGN):
                handlers[number] = handler
                signal.signal(number, defer)
    try:
        yield caught
    finally:
        restore()
    if caught:
        signal.raise_signal(caught[0])
