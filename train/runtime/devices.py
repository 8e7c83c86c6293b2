"""Choose the device for batches and models, and handle its threads, precision and errors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from barstore.errors import SettingsError
from barstore.machine import cores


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
def within_cpu_quota() -> Iterator[None]:
    """Limit torch's threads to the cores that this process may use, within the block.

    torch starts a thread for each core of the machine, also in a container that may use only two.
    """
    before, allowed = torch.get_num_threads(), cores()
    if before <= allowed:
        yield
        return
    torch.set_num_threads(allowed)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def start_reading(values: torch.Tensor) -> Callable[[], list[float]]:
    """Start copying `values` to the CPU, and return a function that gives them.

    The function waits only for the work that was queued before this call. `values.tolist()` would
    wait for all later work too, and so leave the GPU with nothing to do.
    """
    if not values.is_cuda:
        return values.tolist
    copy = values.to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(values.device).record_event()

    def result() -> list[float]:
        copied.synchronize()
        return copy.tolist()

    return result


@contextmanager
def without_tf32() -> Iterator[None]:
    """Compute in full float32 within the block.

    By default cuDNN rounds float32 to 10 bits (TF32), and users often allow that in matrix products
    too. torch has an older and a newer interface for this, and raises an error when it reads a
    setting on which they disagree. So both are set, the older first, since it overwrites the newer.
    """
    torch_backends: Any = torch.backends
    cudnn = torch_backends.cudnn
    newer = [cudnn, cudnn.conv, cudnn.rnn, torch_backends.cuda.matmul, torch_backends.mkldnn.matmul]

    def choose(cudnn_tf32: bool, matmul: str, precisions: list[str]) -> None:
        cudnn.allow_tf32 = cudnn_tf32
        torch.set_float32_matmul_precision(matmul)
        for backend, precision in zip(newer, precisions, strict=True):
            backend.fp32_precision = precision

    cudnn_tf32, matmul = True, "highest"  # the defaults, if the user has set only the newer one
    with suppress(RuntimeError):
        cudnn_tf32 = cudnn.allow_tf32
    with suppress(RuntimeError):
        matmul = torch.get_float32_matmul_precision()
    precisions = [backend.fp32_precision for backend in newer]
    try:
        choose(False, "highest", ["ieee"] * len(newer))
        yield
    finally:
        choose(cudnn_tf32, matmul, precisions)


@contextmanager
def explain_out_of_memory(advice: str) -> Iterator[None]:
    """Turn an out-of-memory error within the block into a SettingsError that gives `advice`."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise SettingsError(f"the device ran out of memory; {advice}") from None
