"""Moving a gathered batch to its device. Only this differs between the CPU and CUDA."""

from collections.abc import Callable

import torch

from barstore.train.dataset.collate import Fields


class Transfer:
    def __init__(self, device: torch.device) -> None:
        self.device = device

    def send(self, gather: Callable[[], Fields]) -> Fields:
        """On a prefetch thread."""
        fields = gather()
        if self.device.type == "cpu":
            return fields
        return {name: values.to(self.device) for name, values in fields.items()}

    def receive(self, fields: Fields) -> None:
        """On the caller's thread."""


class CudaTransfer(Transfer):
    """Copies on a side stream, so that they overlap with the model's kernels."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        # A cache of the rows may still be filling, on the caller's stream.
        self._stream.wait_stream(torch.cuda.current_stream(device))

    def send(self, gather: Callable[[], Fields]) -> Fields:
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            fields = gather()
            sent = {name: own.to(self.device, non_blocking=True) for name, own in fields.items()}
            copied = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
            copied.record(self._stream)
        # `fields` holds its pinned buffer until here, so the ring cannot lend it out too early.
        copied.synchronize()
        return sent

    def receive(self, fields: Fields) -> None:
        stream = torch.cuda.current_stream(self.device)
        for values in fields.values():
            values.record_stream(stream)  # or the side stream could reuse it under the model


def transfer_to(device: torch.device) -> Transfer:
    return CudaTransfer(device) if device.type == "cuda" else Transfer(device)
