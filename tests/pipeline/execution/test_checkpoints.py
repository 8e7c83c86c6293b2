from contextlib import ExitStack

import numpy as np
import pytest

from barstore.pipeline.execution.checkpoints import Checkpoints, checkpoints_are_intact
from barstore.pipeline.execution.scratch_pickle import ScratchPickler


@pytest.fixture
def new_pickler(tmp_path):
    with ExitStack() as open_files:
        yield lambda *shared: ScratchPickler(tmp_path, shared, open_files)


def test_a_checkpoint_refers_to_scratch_and_shared_objects_without_copying(new_pickler, tmp_path):
    old_table, new_table = object(), object()
    scratch = (pickler := new_pickler(old_table)).scratch(np.int64)
    scratch.append(np.arange(10_000))
    Checkpoints(pickler).save("scan", (old_table, scratch, scratch.mapped(), scratch.mapped()[5:7]))
    assert (tmp_path / "scan.checkpoint").stat().st_size < 1000

    resumed = Checkpoints(new_pickler(new_table))
    table, scratch, mapped, part = resumed.load("scan")
    assert table is new_table
    assert scratch.mapped().tolist() == mapped.tolist() == list(range(10_000))
    assert part.tolist() == [5, 6]
    assert resumed.load("another") is None


@pytest.mark.parametrize("name", ["scan.checkpoint", "scratch", "required"])
def test_a_shortened_or_missing_file_invalidates_the_checkpoints(new_pickler, tmp_path, name):
    (tmp_path / "scratch").touch()
    (tmp_path / "required").write_bytes(b"rows")
    scratch = (pickler := new_pickler()).scratch(np.int64, "scratch")
    scratch.append(np.arange(3))
    (checkpoints := Checkpoints(pickler)).require(tmp_path / "required")
    checkpoints.save("scan", scratch)
    scratch.append(np.arange(3))  # work after the checkpoint is harmless
    assert checkpoints_are_intact(tmp_path)
    path = tmp_path / name
    path.write_bytes(path.read_bytes()[: 16 if name == "scratch" else -1])
    assert not checkpoints_are_intact(tmp_path)
    path.unlink()
    assert checkpoints_are_intact(tmp_path) == (name == "scan.checkpoint")
