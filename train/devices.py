"""The device that batches and models go to."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from barstore.errors import SettingsError


def choose_device(name: str | int | torch.device) -> torch.device:
    """With its index, so that it means the same in every thread."""
    name = f"cuda:{name}" if isinstance(name, int) else str(name)
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        probe = torch.zeros(1, device=torch.device(name))
        probe.cpu()
    except (RuntimeError, AssertionError, ImportError) as error:  # torch raises each for this
        reason = str(error).splitlines()[0][:200]
        raise SettingsError(f"device {name!r} cannot be used ({reason}); use cpu or auto") from None
    return probe.device


@contextmanager
def memory_advice(advice: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # The CPU's allocator has no class of its own for this.
        if not isinstance(error, torch.OutOfMemoryError) and "can't allocate" not in str(error):
            raise
        raise SettingsError(f"the device ran out of memory; {advice}") from None
