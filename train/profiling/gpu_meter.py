"""Reading a GPU's use and memory through NVML, where there is one."""

import time
from collections.abc import Mapping, ValuesView

import torch

_SECONDS_BETWEEN_READINGS = 0.2  # NVML itself averages over 1/6 s or more


class GpuMeter:
    def __init__(self) -> None:
        self._busy: list[int] = []
        self._memory_bytes = 0
        self._due = time.monotonic() + _SECONDS_BETWEEN_READINGS
        self.problem: str | None = None  # why a GPU in use cannot be read

    def read(self, batch: object) -> None:
        """Of the batch's GPU, or else the current one. Cheap enough to call for every batch."""
        if self.problem or time.monotonic() < self._due:
            return
        self._due = time.monotonic() + _SECONDS_BETWEEN_READINGS
        if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            return
        parts = batch.values() if isinstance(batch, Mapping) else batch
        tensors = parts if isinstance(parts, tuple | list | ValuesView) else [parts]
        device = next(
            (own.device for own in tensors if isinstance(own, torch.Tensor) and own.is_cuda), None
        )
        try:
            self._memory_bytes = max(self._memory_bytes, torch.cuda.device_memory_used(device))
            self._busy.append(torch.cuda.utilization(device))
        except ImportError:
            self.problem = "install barstore's gpu extra (nvidia-ml-py)"
        except Exception as error:  # NVML's own classes; no reading is worth ending a run for
            self.problem = f"NVML says: {error}"

    def facts(self) -> dict[str, float | None]:
        return {
            "gpu_use": sum(self._busy) / len(self._busy) / 100 if self._busy else None,
            "gpu_memory_bytes": self._memory_bytes or None,
        }
