"""Choose the device for batches and models, and handle its precision and memory errors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from barstore.errors import SettingsError


def choose_device(name: str | int | torch.device) -> torch.device:
    """Return the device of this name, or of this GPU number. Raise if it cannot be used.

    A GPU is returned with its index, so that it means the same GPU in every thread.
    """
    name = f"cuda:{name}" if isinstance(name, int) else str(name)
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        probe = torch.zeros(1, device=torch.device(name))
        probe.cpu()
    except (RuntimeError, AssertionError, ImportError) as error:  # torch may raise any of these
        reason = str(error).splitlines()[0][:200]
        raise SettingsError(f"device {name!r} cannot be used ({reason}); use cpu or auto") from None
    return probe.device


def is_out_of_memory(error: Exception) -> bool:
    """Return whether torch ran out of memory. On the CPU, only the message tells."""
    return isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)


@contextmanager
def without_tf32() -> Iterator[None]:
    """Compute in full float32 within the block.

    By default cuDNN rounds float32 to 10 bits (TF32) in convolutions and recurrent layers.
    """
    backends: list[Any] = [getattr(torch.backends.cudnn, name) for name in ("conv", "rnn")]
    before = [backend.fp32_precision for backend in backends]
    try:
        for backend in backends:
            backend.fp32_precision = "ieee"
        yield
    finally:
        for backend, precision in zip(backends, before, strict=True):
            backend.fp32_precision = precision


@contextmanager
def explain_out_of_memory(advice: str) -> Iterator[None]:
    """Turn an out-of-memory error within the block into a SettingsError that gives `advice`."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise SettingsError(f"the device ran out of memory; {advice}") from None
