"""Decide whether the checkpoints of an earlier attempt still apply."""

import json
import os
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

import psutil
import xxhash

from barstore import __version__

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def resume_key(*inputs: object) -> str:
    """Return a key that changes with `inputs`, with barstore's code and with each reboot."""
    boot = _BOOT_ID.read_text() if _BOOT_ID.exists() else round(psutil.boot_time())
    described = [__version__, sorted(_code_files()), boot, inputs]
    return xxhash.xxh3_128_hexdigest(json.dumps(described, default=repr).encode())


def _code_files() -> Iterator[tuple[str, int]]:
    """Yield the name and modification time of each module and kernel that a build may run.

    Inside barstore/, the subpackages store, pipeline and train are folders in a wheel, links in a
    checkout, and absent where links are not supported. So they are always skipped there, and the
    two that a build runs are found by importing them.
    """
    for package in ("barstore", "barstore.store", "barstore.pipeline"):
        for folder, subfolders, names in os.walk(root := import_module(package).__path__[0]):
            prefix = package + folder.removeprefix(root)
            skipped = {"store", "pipeline", "train"} if prefix == "barstore" else set()
            subfolders[:] = set(subfolders) - skipped - {"__pycache__"}
            for name in names:
                if name.endswith((".py", ".so", ".pyd")):
                    status = os.stat(f"{folder}/{name}")  # noqa: PTH116 (Path is 4 times slower)
                    yield f"{prefix}/{name}", status.st_mtime_ns
