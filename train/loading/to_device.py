"""Move a gathered batch to its device. This is the only step that differs between CPU and CUDA."""

from collections.abc import Callable

import torch

from barstore.train.dataset.batch import Batch


class Transfer:
    """Moves batches to a device other than a CUDA GPU, with ordinary blocking copies."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._is_cpu = device, device.type == "cpu"

    def send(self, gather: Callable[[], Batch]) -> Batch:
        """Call `gather` and return its batch on the device. This runs on a prefetch thread."""
        batch = gather()
        return batch if self._is_cpu else batch.to(self.device)

    def receive(self, batch: Batch) -> None:
        """Make a batch from `send` safe to use. This runs on the thread of the training loop."""


class CudaTransfer(Transfer):
    """Copies batches on a separate CUDA stream, so that copying overlaps with the model's work."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        # The caller's stream may still be filling a cache of the store's rows.
        self._stream.wait_stream(torch.cuda.current_stream(device))

    def send(self, gather: Callable[[], Batch]) -> Batch:
        """Gather and copy on the separate stream, and wait until the copy has finished."""
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            batch = gather()
            sent = batch.to(self.device, non_blocking=True)
            copied = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
            copied.record(self._stream)
        # `batch` holds its pinned buffer until here, so the buffer cannot be reused too early.
        copied.synchronize()
        return sent

    def receive(self, batch: Batch) -> None:
        """Stop the copying stream from reusing the batch's memory while the model reads it."""
        stream = torch.cuda.current_stream(self.device)
        for values in batch.tensors():
            values.record_stream(stream)


def transfer_to(device: torch.device) -> Transfer:
    """Return the kind of Transfer that suits `device`."""
    return CudaTransfer(device) if device.type == "cuda" else Transfer(device)
