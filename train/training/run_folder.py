"""Check that training may start or resume in a folder, and publish the finished run there."""

import shutil
import warnings
from pathlib import Path
from typing import Any

from barstore.atomic_write import MANIFEST, remove_partial_files, sync, writing
from barstore.errors import BarstoreWarning, InputError, SettingsError
from barstore.store.reader import Store
from barstore.train.artifacts import saved_run
from barstore.train.artifacts.saved_run import CHECKPOINT, METRICS, PENDING, RUN, TENSORBOARD
from barstore.train.training.checkpoint import Checkpoint


class RunFolder:
    """The folder that --out names, while a model trains.

    The checkpoint and the metrics go to `working`. That is `out` itself, unless an earlier run is
    being replaced. Then it is a subfolder, so the earlier run is usable until training ends.
    `checkpoint` is the checkpoint to resume from, or None. Lock `out` before creating this.
    """

    def __init__(self, out: Path, store: Store, *, resume: bool, overwrite: bool) -> None:
        if resume and overwrite:
            raise SettingsError("--resume continues a run, --overwrite replaces it; give only one")
        self.out, self.checkpoint = out, None
        has_run, has_pending = (out / MANIFEST).exists(), (out / PENDING / CHECKPOINT).exists()
        self.working = out / PENDING if has_pending or (overwrite and has_run) else out
        if resume and (self.working / CHECKPOINT).exists():
            self.checkpoint = Checkpoint.read(self.working)
            if (fingerprint := self.checkpoint.fingerprint) != store.fingerprint:
                raise InputError(
                    f"{out} was training on a store with the fingerprint {fingerprint}, and "
                    f"{store.path} has {store.fingerprint}; give that store, or use --overwrite"
                )
        elif (out / CHECKPOINT).exists() and not has_run and not overwrite:
            raise SettingsError(f"{out} holds an unfinished run; add --resume, or --overwrite")
        else:
            with writing(out):
                RUN.check_destination(out, overwrite=overwrite or resume)
            if resume and has_run:
                raise InputError(f"{out} has no {CHECKPOINT} to resume from; use --overwrite")
            if resume:  # only a warning, so that a job that may be restarted can always pass it
                message = f"{out} has no checkpoint, so training starts from the beginning"
                warnings.warn(message, BarstoreWarning, stacklevel=3)
        self._is_new = not self.working.exists()

    def finished_at(self, step: int) -> bool:
        """Return whether training ended normally at `step`, and was not interrupted there."""
        if self.working != self.out or not (self.out / MANIFEST).exists():
            return False
        return bool(RUN.read_manifest(self.out)["training"]["history"][-1].get("step") == step)

    def discard_if_new(self) -> bool:
        """Delete the working folder if this training created it. Return whether it did."""
        if self._is_new:
            shutil.rmtree(self.working, ignore_errors=True)
        return self._is_new

    def publish(self, manifest: dict[str, Any], weights: dict[str, bytes]) -> None:
        """Write the finished run to `out`, and move the checkpoint and the metrics there."""
        with writing(self.out):
            sync(self.working / METRICS)
            saved_run.write_run(self.out, manifest, weights)
            if self.working != self.out:
                shutil.rmtree(self.out / TENSORBOARD, ignore_errors=True)
                for name in (CHECKPOINT, METRICS, TENSORBOARD):
                    if (self.working / name).exists():
                        (self.working / name).replace(self.out / name)
            shutil.rmtree(self.out / PENDING, ignore_errors=True)
            remove_partial_files(self.out)
            sync(self.out)
