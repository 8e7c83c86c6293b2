"""What training says as it goes: metrics.jsonl, and TensorBoard on request."""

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


def tensorboard_writer() -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise SettingsError(
            "--tensorboard needs it installed; add barstore's tensorboard extra"
        ) from None
    return SummaryWriter


class MetricsLog:
    """Lines written after the checkpoint are dropped, since resuming does those steps again."""

    def __init__(self, folder: Path | None, progress: Progress, *, tensorboard: bool) -> None:
        """Without a folder, as on all ranks but one, nothing is kept."""
        self._board: Any = None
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
            self._board = tensorboard_writer()(folder / TENSORBOARD, purge_step=progress.step + 1)

    @property
    def size(self) -> int:
        return self._file.seek(0, os.SEEK_END)

    def write(self, kind: str, record: dict[str, Any]) -> None:
        with writing(self._folder):
            self._file.write(json.dumps({"kind": kind, **record}).encode() + b"\n")
        if self._board is not None:
            for name, value in record.items():
                if name not in ("epoch", "step") and value is not None:
                    self._board.add_scalar(f"{kind}/{name}", value, record["step"])

    def close(self) -> None:
        self._file.close()
        if self._board is not None:
            self._board.close()
