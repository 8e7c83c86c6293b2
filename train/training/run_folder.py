"""Check that training may start or resume in a folder, and publish the finished run there."""

import shutil
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from barstore.atomic_write import MANIFEST, remove_partial_files, staged_file, sync, writing
from barstore.errors import BarstoreWarning, InputError, SettingsError
from barstore.store.reader import Store
from barstore.train.artifacts.saved_run import (
    CHECKPOINT,
    METRICS,
    PENDING,
    RUN,
    TENSORBOARD,
    TEXT_MODEL,
    member_folders,
)
from barstore.train.artifacts.write_run import write_ensemble, write_run
from barstore.train.training.checkpoint import Checkpoint


@dataclass
class RunFolder:
    """The folder that --out names, while a model trains.

    The checkpoint and the metrics go to `working`. That is `out` itself, unless an earlier run is
    being replaced. Then it is a subfolder, so the earlier run is usable until training ends.
    `checkpoint` is the checkpoint to resume from. With several seeds, it is the first seed's.
    """

    out: Path
    working: Path
    checkpoint: Checkpoint | None = None
    is_member: bool = False
    """Whether this is one seed's subfolder, which the user's flags do not name."""
    _is_new: bool = field(init=False)

    def __post_init__(self) -> None:
        self._is_new = not self.working.exists()

    @classmethod
    def open(cls, out: Path, store: Store, *, resume: bool, overwrite: bool) -> Self:
        """Check that training on `store` may start or resume in `out`, which must be locked."""
        if resume and overwrite:
            raise SettingsError("--resume continues a run, --overwrite replaces it; give only one")
        has_run, has_pending = (out / MANIFEST).exists(), _first_run(out / PENDING)
        working = out / PENDING if has_pending or (overwrite and has_run) else out
        checkpoint = None
        if resume and (first := _first_run(working)):
            checkpoint = Checkpoint.read(first)
            if first == working:  # one seed's folder can be resumed on its own
                checkpoint.settings["seeds"] = 1
            if (fingerprint := checkpoint.fingerprint) != store.fingerprint:
                raise InputError(
                    f"{out} was training on a store with the fingerprint {fingerprint}, and "
                    f"{store.path} has {store.fingerprint}; give that store, or use --overwrite"
                )
        elif _first_run(out) and not has_run and not overwrite:
            raise SettingsError(f"{out} holds an unfinished run; add --resume, or --overwrite")
        else:
            with writing(out):
                RUN.check_destination(out, overwrite=overwrite or resume)
            if resume and has_run:
                raise InputError(f"{out} has no {CHECKPOINT} to resume from; use --overwrite")
            if resume:  # only a warning, so that a job that may be restarted can always pass it
                message = f"{out} has no checkpoint, so training starts from the beginning"
                warnings.warn(message, BarstoreWarning, stacklevel=3)
        return cls(out, working, checkpoint)

    def finished_at(self, step: int) -> bool:
        """Return whether training ended normally at `step`, and was not interrupted there."""
        if self.working != self.out or not (self.out / MANIFEST).exists():
            return False
        manifest = RUN.read_manifest(_first_run(self.out) or self.out)
        return bool(manifest["training"]["history"][-1].get("step") == step)

    def clear(self) -> None:
        """Remove what an unfinished training left, unless it is being resumed."""
        if self.checkpoint is None:
            with writing(self.out):
                for name in (METRICS, CHECKPOINT):
                    (self.working / name).unlink(missing_ok=True)
                for member in reversed(_by_seed(self.working)):
                    shutil.rmtree(member)

    def mark_unfinished(self) -> None:
        """Remove the manifest of a run of several seeds, whose weights are about to change."""
        with writing(self.out):
            (self.working / MANIFEST).unlink(missing_ok=True)

    def discard_if_new(self) -> bool:
        """Delete the working folder if this training created it. Return whether it did."""
        if self._is_new:
            shutil.rmtree(self.working, ignore_errors=True)
        return self._is_new

    def publish(self, manifest: dict[str, Any], weights: dict[str, bytes], text: bytes) -> None:
        """Write the finished run to `out`, and move the checkpoint and the metrics there.

        `text` is LightGBM's text model, or empty.
        """
        with writing(self.out):
            sync(self.working / METRICS)
            (self.out / TEXT_MODEL).unlink(missing_ok=True)
            if text:
                with staged_file(self.out / TEXT_MODEL) as staged:
                    staged.write_bytes(text)
            write_run(self.out, manifest, weights)
            if self.working != self.out:
                shutil.rmtree(self.out / TENSORBOARD, ignore_errors=True)
                for name in (CHECKPOINT, METRICS, TENSORBOARD):
                    if (self.working / name).exists():
                        (self.working / name).replace(self.out / name)
            self._tidy()

    @classmethod
    def publish_weights(
        cls, out: Path, manifest: dict[str, Any], weights: bytes, overwrite: bool
    ) -> None:
        """Write a run that has only one set of `weights` to `out`, which must be locked."""
        with writing(out):
            RUN.check_destination(out, overwrite=overwrite)
            write_run(out, manifest, {"best": weights})
            for name in (CHECKPOINT, METRICS, TEXT_MODEL, "last.safetensors"):
                (out / name).unlink(missing_ok=True)
            shutil.rmtree(out / TENSORBOARD, ignore_errors=True)
            cls(out, out)._tidy()

    def publish_seeds(self, names: list[str]) -> None:
        """Make `out` the run that averages the finished runs in these subfolders of `working`."""
        with writing(self.out):
            # The first seed's checkpoint holds the settings to resume with, so it moves last.
            for name in reversed(names) if self.working != self.out else ():
                shutil.rmtree(self.out / name, ignore_errors=True)
                (self.working / name).replace(self.out / name)
            write_ensemble(self.out, names)
            shutil.rmtree(self.out / TENSORBOARD, ignore_errors=True)
            self._tidy()

    def _tidy(self) -> None:
        shutil.rmtree(self.out / PENDING, ignore_errors=True)
        remove_partial_files(self.out)
        sync(self.out)


def _by_seed(folder: Path) -> list[Path]:
    return sorted(member_folders(folder), key=lambda member: (len(member.name), member.name))


def _first_run(folder: Path) -> Path | None:
    """Return `folder` if it has a checkpoint, or else its first seed's folder if that has one."""
    candidates = [folder, *_by_seed(folder)[:1]]
    return next((each for each in candidates if (each / CHECKPOINT).exists()), None)
