"""Ask the operating system about this process: its cores, its memory and its rank."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


def cores() -> int:
    """Return the number of CPU cores that this process may use, within its container's quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = [*_limits("cpu", "cpu.max"), *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min([count or 1, *(-(-int(quota) // int(period)) for quota, period in quotas)])


def available_memory() -> int:
    """Return the bytes that this process can still allocate, within its container's limit.

    The container's cached files count as free, because the kernel drops them when it must.
    """
    import psutil

    free = [psutil.virtual_memory().available]
    versions = {
        "memory.max": ("anon", "shmem"),
        "memory.limit_in_bytes": ("total_rss", "total_shmem"),
    }
    for file, held in versions.items():
        for limit, *words in _limits("memory", file, "memory.stat"):
            usage = dict(zip(words[::2], words[1::2], strict=True))
            free.append(int(limit) - sum(int(usage.get(name, 0)) for name in held))
    return max(min(free), 0)


def _limits(controller: str, *files: str) -> Iterator[list[str]]:
    """Yield the words in these files for each control group above this process that has a limit.

    Version 1 of control groups has a folder for each controller. Version 2 has one for all.
    """
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(group.lstrip("/"))
            for folder in (_CGROUPS / controllers / part for part in (own, *own.parents)):
                with suppress(OSError):
                    words = " ".join((folder / name).read_text() for name in files).split()
                    if words[0].isdigit():  # no limit is written as "max" or as -1
                        yield words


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
