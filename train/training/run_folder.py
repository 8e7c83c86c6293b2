"""Where a run is kept while it trains, and whether training may start or go on there."""

import shutil
import warnings
from pathlib import Path
from typing import Any

from barstore.atomic_write import MANIFEST, remove_partial_files, writing
from barstore.errors import BarstoreWarning, InputError, SettingsError
from barstore.store.reader import Store
from barstore.train.artifacts.saved_run import (
    CHECKPOINT,
    METRICS,
    PENDING,
    RUN,
    TENSORBOARD,
    write_run,
)
from barstore.train.training.checkpoint import Checkpoint


class RunFolder:
    """`working` holds the checkpoint and metrics: the run itself, or a folder inside the one that
    it will replace, which stays whole until then.
    """

    def __init__(self, out: Path, store: Store, *, resume: bool, overwrite: bool) -> None:
        if resume and overwrite:
            raise SettingsError("--resume goes on and --overwrite starts again; give only one")
        self.out, self.checkpoint = out, None
        has_run, pending = (out / MANIFEST).exists(), (out / PENDING / CHECKPOINT).exists()
        self.working = out / PENDING if pending or (overwrite and has_run) else out
        if resume and (self.working / CHECKPOINT).exists():
            self.checkpoint = Checkpoint.read(self.working)
            if (theirs := self.checkpoint.fingerprint) != store.fingerprint:
                raise InputError(
                    f"{out} was training on a store with the fingerprint {theirs}, and "
                    f"{store.path} has {store.fingerprint}; give that store, or use --overwrite"
                )
        elif (out / CHECKPOINT).exists() and not has_run and not overwrite:
            raise SettingsError(f"{out} holds an unfinished run; add --resume, or --overwrite")
        else:
            with writing(out):
                RUN.check_destination(out, overwrite=overwrite or resume)
            if resume and has_run:
                raise InputError(f"{out} has no {CHECKPOINT} to go on from; use --overwrite")
            if resume:  # so that a job that gets restarted can always say --resume
                message = f"{out} has no checkpoint, so training starts from the beginning"
                warnings.warn(message, BarstoreWarning, stacklevel=3)
        self._is_new = not self.working.exists()

    def was_published(self, checkpoint: Checkpoint) -> bool:
        """Whether training ended at this checkpoint, and was not cut off there."""
        if self.working != self.out or not (self.out / MANIFEST).exists():
            return False
        last = RUN.read_manifest(self.out)["training"]["history"][-1]
        return bool(last.get("step") == checkpoint.progress.step)

    def discard_if_new(self) -> bool:
        if self._is_new:
            shutil.rmtree(self.working, ignore_errors=True)
        return self._is_new

    def publish(self, body: dict[str, Any], weights: dict[str, bytes]) -> None:
        write_run(self.out, body, weights)
        if self.working != self.out:
            with writing(self.out):
                shutil.rmtree(self.out / TENSORBOARD, ignore_errors=True)
                for name in (CHECKPOINT, METRICS, TENSORBOARD):
                    if (self.working / name).exists():
                        (self.working / name).replace(self.out / name)
        shutil.rmtree(self.out / PENDING, ignore_errors=True)
        remove_partial_files(self.out)
