"""Check that /dev/shm has room for the batches of a DataLoader's workers.

Workers send their batches through it, and die of a bus error if it fills up.
"""

import math
import shutil
import warnings
from functools import cache
from pathlib import Path

from torch.utils.data import get_worker_info

from barstore.errors import BarstoreWarning
from barstore.formatting import size


@cache
def _shared_memory_bytes() -> float:
    return shutil.disk_usage("/dev/shm").total if Path("/dev/shm").is_dir() else math.inf


def shared_memory_problem(batch_bytes: int, in_flight: int) -> str | None:
    """Return a message if `in_flight` queued batches and two in use do not fit, or else None."""
    needed, total = batch_bytes * (in_flight + 2), _shared_memory_bytes()
    if total < needed:
        return f"the workers' batches need {size(needed)} of /dev/shm, which has {size(total)}"
    return None


def warn_if_workers_lack_room(batch_bytes: int) -> None:
    """In a DataLoader's first worker, warn if two batches per worker (the default) do not fit."""
    worker = get_worker_info()
    if worker is None or worker.id:
        return
    if problem := shared_memory_problem(batch_bytes, 2 * worker.num_workers):
        advice = "use barstore.loader, fewer workers, or a larger --shm-size in Docker"
        warnings.warn(f"{problem}; {advice}", BarstoreWarning, stacklevel=2)
