"""The device that batches and models go to."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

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


def is_out_of_memory(error: Exception) -> bool:
    """The CPU's allocator has no class of its own for this."""
    return isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)


@contextmanager
def without_tf32() -> Iterator[None]:
    """By default cuDNN rounds float32 to 10 bits in convolutions and recurrent layers."""
    kinds: list[Any] = [getattr(torch.backends.cudnn, name) for name in ("conv", "rnn")]
    before = [kind.fp32_precision for kind in kinds]
    try:
        for kind in kinds:
            kind.fp32_precision = "ieee"
        yield
    finally:
        for kind, precision in zip(kinds, before, strict=True):
            kind.fp32_precision = precision


@contextmanager
def memory_advice(advice: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise SettingsError(f"the device ran out of memory; {advice}") from None
