"""Decide whether the checkpoints of an earlier attempt still apply."""

import json
from importlib import import_module
from pathlib import Path
from typing import Any

import psutil
import xxhash

from barstore import __version__

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def resume_key(*facts: Any) -> str:
    """Return a key that changes with `facts`, with barstore's code and with each reboot."""
    boot = _BOOT_ID.read_text() if _BOOT_ID.exists() else round(psutil.boot_time())
    # An editable install keeps pipeline/ and store/ beside barstore/, and not inside it.
    code = [
        (str(path.relative_to(root)), path.stat().st_mtime_ns)
        for name in ("barstore", "barstore.store", "barstore.pipeline")
        for root in map(Path, import_module(name).__path__)
        for path in sorted(root.rglob("*"))
        if path.suffix in (".py", ".so", ".pyd")
    ]
    return xxhash.xxh3_128_hexdigest(
        json.dumps([__version__, code, boot, facts], default=repr).encode()
    )
