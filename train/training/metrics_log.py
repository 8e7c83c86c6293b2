"""Log training metrics to metrics.jsonl and, if asked, to TensorBoard."""

import io
import json
import os
import shutil
from pathlib import Path
from typing import IO, Any

from barstore.atomic_write import writing
from barstore.errors import SettingsError
from barstore.train.artifacts.saved_run import METRICS, TENSORBOARD
from barstore.train.training.checkpoint import Progress


def import_summary_writer() -> Any:
    """Return TensorBoard's writer class. Raise `SettingsError` if it is not installed."""
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise SettingsError(
            "--tensorboard needs the tensorboard package; install barstore's tensorboard extra"
        ) from None
    return SummaryWriter


class MetricsLog:
    """The open metrics files of a run."""

    def __init__(self, folder: Path | None, progress: Progress, *, tensorboard: bool) -> None:
        """Open the log in `folder`. With None, as on every rank but 0, nothing is saved.

        Lines that were written after `progress` are removed, because those steps run again.
        """
        self._tensorboard: Any = None
        self._file: IO[bytes] = io.BytesIO()
        self._folder = folder or Path()
        if folder is None:
            return
        with writing(folder):
            self._file = (folder / METRICS).open("ab", buffering=0)
        self._file.truncate(min(progress.metrics_bytes, self.size))
        if not progress.step:
            shutil.rmtree(folder / TENSORBOARD, ignore_errors=True)
        if tensorboard:
            writer_class = import_summary_writer()
            self._tensorboard = writer_class(folder / TENSORBOARD, purge_step=progress.step + 1)

    @property
    def size(self) -> int:
        """The length of metrics.jsonl in bytes."""
        return self._file.seek(0, os.SEEK_END)

    def write(self, kind: str, record: dict[str, Any]) -> None:
        """Append one record. `kind` is "step" or "epoch"."""
        with writing(self._folder):
            self._file.write(json.dumps({"kind": kind, **record}).encode() + b"\n")
        if self._tensorboard is not None:
            for name, value in record.items():
                if name not in ("epoch", "step") and value is not None:
                    self._tensorboard.add_scalar(f"{kind}/{name}", value, record["step"])

    def close(self) -> None:
        """Flush and close the files."""
        self._file.close()
        if self._tensorboard is not None:
            self._tensorboard.close()
