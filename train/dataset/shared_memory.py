"""A DataLoader's workers send batches through /dev/shm, and die of a bus error if it fills."""

import math
import shutil
import warnings
from functools import cache
from pathlib import Path

from torch.utils.data import get_worker_info

from barstore.errors import BarstoreWarning
from barstore.formatting import size

SHARED_MEMORY = Path("/dev/shm")


@cache
def _shared_memory_bytes() -> float:
    return shutil.disk_usage(SHARED_MEMORY).total if SHARED_MEMORY.is_dir() else math.inf


def shared_memory_problem(batch_bytes: int, in_flight: int) -> str | None:
    needed = batch_bytes * (in_flight + 2)
    if (room := _shared_memory_bytes()) < needed:
        return (
            f"the workers' batches need {size(needed)} of {SHARED_MEMORY}, which has {size(room)}"
        )
    return None


def warn_if_workers_lack_room(batch_bytes: int) -> None:
    worker = get_worker_info()
    if worker is None or worker.id:
        return
    if problem := shared_memory_problem(batch_bytes, 2 * worker.num_workers):  # torch's default
        advice = "use barstore.loader, fewer workers, or a larger --shm-size in Docker"
        warnings.warn(f"{problem}; {advice}", BarstoreWarning, stacklevel=2)
