"""Read a GPU's utilisation and memory through NVML, NVIDIA's management library."""

import time
from collections.abc import Mapping

import torch

_SECONDS_BETWEEN_READINGS = 0.2  # NVML itself averages over 1/6 s or more


class GpuMeter:
    """Collects readings of a GPU during a loop. It does nothing while no GPU is in use."""

    def __init__(self) -> None:
        self._busy_percents: list[int] = []
        self._memory_bytes = 0
        self._next_reading = time.monotonic() + _SECONDS_BETWEEN_READINGS
        self.problem: str | None = None  # why a GPU that is in use cannot be read

    def read(self, batch: object) -> None:
        """Read the batch's GPU, or else the current one, if a reading is due. Cheap to call."""
        if self.problem or time.monotonic() < self._next_reading:
            return
        self._next_reading = time.monotonic() + _SECONDS_BETWEEN_READINGS
        if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            return
        batch = list(batch.values()) if isinstance(batch, Mapping) else batch
        parts = batch if isinstance(batch, tuple | list) else [batch]
        devices = (part.device for part in parts if isinstance(part, torch.Tensor) and part.is_cuda)
        device = next(devices, None)
        try:
            self._memory_bytes = max(self._memory_bytes, torch.cuda.device_memory_used(device))
            self._busy_percents.append(torch.cuda.utilization(device))
        except ImportError:
            self.problem = "install barstore's gpu extra (nvidia-ml-py)"
        except Exception as error:  # NVML has its own classes, and none should stop the training
            self.problem = f"NVML says: {error}"

    def facts(self) -> dict[str, float | None]:
        """Return the mean utilisation (0 to 1) and the peak memory, or None without a reading."""
        percents = self._busy_percents
        gpu_use = sum(percents) / len(percents) / 100 if percents else None
        return {"gpu_use": gpu_use, "gpu_memory_bytes": self._memory_bytes or None}
