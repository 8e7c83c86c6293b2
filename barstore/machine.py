"""Ask the operating system about this process: its cores, its memory and its rank."""

import ctypes
import os
import sys
from contextlib import suppress


def cores() -> int:
    """Return the number of CPU cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def release_free_memory() -> None:
    """Return freed memory to the operating system.

    glibc otherwise keeps the memory that one thread has freed, and other threads cannot use it.
    """
    if sys.platform == "linux":
        with suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)


def pages_read_from_disk() -> int:
    """Return this process's major page faults so far, or 0 where they are not counted."""
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_majflt


def launched_rank() -> tuple[int, int]:
    """Return this process's rank and the number of ranks under torchrun, or (0, 1) without it."""
    if not {"RANK", "WORLD_SIZE", "MASTER_ADDR", "TORCHELASTIC_RUN_ID"} <= os.environ.keys():
        return 0, 1
    return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
