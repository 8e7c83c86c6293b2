"""What this process may use of the machine."""

import os
import sys


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def pages_read_from_disk() -> int:
    """Major page faults so far, or 0 where they are not counted."""
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_majflt
