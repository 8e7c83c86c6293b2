"""Each writing command, stopped at every step that touches the disk."""

import errno
import io
import itertools
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

import barstore
from barstore import BarstoreError, staging
from barstore.pipeline.execution import checkpoints, workspace
from barstore.pipeline.execution.scratch_pickle import ScratchPickler
from barstore.pipeline.sources.scan.scanner import Scanner
from barstore.store.base.flat_files import ArrayFile, Scratch
from markets import days, keyed, raw, run_barstore

pytestmark = pytest.mark.filterwarnings("ignore::barstore.BarstoreWarning")

COMMANDS = {
    "build": "build early.feather --out new --lookback 3",
    "rebuild": "build early.feather --out store --lookback 3 --overwrite",
    "append": "append store late.feather",
    "refit": "refit store --out store --valid-from 2024-03-18 --overwrite",
}
CALLS = {
    "build": lambda: barstore.build("early.feather", "new", lookback=3),
    "rebuild": lambda: barstore.build("early.feather", "store", lookback=3, overwrite=True),
    "append": lambda: barstore.append("store", "late.feather"),
    "refit": lambda: barstore.refit("store", "store", valid_from="2024-03-18", overwrite=True),
}
_EVENTS = {"os.rename", "os.link", "os.truncate", "os.remove", "os.mkdir", "os.rmdir"}
_watchers = []


def _audit(event, arguments):
    if _watchers and (event in _EVENTS or (event == "open" and arguments[2] & os.O_ACCMODE)):
        _watchers[0]()


sys.addaudithook(_audit)


@contextmanager
def watching(before_step):
    """Calls it before each write, sync, rename, link, truncation and removal, in any thread."""
    lock, inside = threading.RLock(), []

    def step():
        with lock:
            if not inside:
                inside.append(True)
                try:
                    before_step()
                finally:
                    inside.clear()

    def announced(function):
        return lambda *arguments: (step(), function(*arguments))[1]

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in ((os, "fsync"), (ArrayFile, "write"), (staging, "exchange")):
            patch.setattr(owner, name, announced(getattr(owner, name)))
        _watchers.append(step)
        try:
            yield
        finally:
            _watchers.clear()


class Scene:
    def __init__(self, folder, name):
        self.folder, self.call, self.words = folder, CALLS[name], COMMANDS[name].split()
        self.out = Path("new" if name == "build" else "store")
        bars = keyed().query("instrument < '000002' and date < '2024-04-01'")
        for part, own in bars.groupby(bars["date"] > "2024-03-25 11:00"):
            own.reset_index(drop=True).to_feather("late.feather" if part else "early.feather")
        self.old = barstore.build("early.feather", "store", lookback=2).fingerprint
        self.start = self.snapshot()
        self.new = self.call().fingerprint
        self.names = set(Path().iterdir())
        self.restore(self.start)

    def snapshot(self):
        """Folders as None, and files by inode, so that hard links stay what they are."""
        found = {}
        for path in Path().rglob("*"):
            with suppress(FileNotFoundError):
                if path.suffix != ".feather":
                    found[path] = None if path.is_dir() else (path.stat().st_ino, path.read_bytes())
        return found

    def restore(self, snapshot):
        for path in filter(Path.is_dir, Path().iterdir()):
            shutil.rmtree(path)
        made = {}
        for path, file in sorted(snapshot.items()):
            if file is None:
                path.mkdir()
            elif made.setdefault(file[0], path) != path:
                os.link(made[file[0]], path)
            else:
                path.write_bytes(file[1])

    def check_and_rerun(self, may_be_absent=False):
        found = None
        if self.out.exists():
            found = barstore.verify(self.out)["fingerprint"]
            assert found in (self.old, self.new)
        else:
            assert may_be_absent or self.out.name == "new"
            with pytest.raises(BarstoreError, match=r"run the same command again|makes one"):
                barstore.open(self.out)
        try:
            self.call()
        except BarstoreError as error:  # only its tidying up was cut off
            assert found == self.new
            assert "already exists" in str(error)
        assert barstore.verify(self.out)["fingerprint"] == self.new
        assert set(Path().iterdir()) == self.names
        assert len(list(self.out.iterdir())) == 6


@pytest.fixture(params=list(COMMANDS))
def scene(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(workspace, "SECONDS_BETWEEN_SAVES", 0)
    return Scene(tmp_path, request.param)


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_kill_at_any_step_leaves_the_old_or_the_new(scene, can_exchange, monkeypatch):
    if not can_exchange:
        monkeypatch.setattr(staging, "exchange", lambda *_: False)
    left = []
    with watching(lambda: left.append(scene.snapshot())):
        scene.call()
    assert len(left) > 40
    for snapshot, _ in itertools.groupby(left if can_exchange else left[-45:]):
        scene.restore(snapshot)
        scene.check_and_rerun(may_be_absent=not can_exchange)


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")])
def test_ctrl_c_or_a_full_disk_at_any_step(scene, error, monkeypatch):
    for turn in itertools.count(step=1 if isinstance(error, OSError) else 3):
        monkeypatch.setattr(staging, "WORTH_KEEPING_SECONDS", 10 * (turn % 2))
        steps = itertools.count()

        def fail(steps=steps, turn=turn):
            if next(steps) == turn:
                raise error

        scene.restore(scene.start)
        with watching(fail), suppress(KeyboardInterrupt, BarstoreError):
            scene.call()
        if next(steps) <= turn:
            break
        scene.check_and_rerun()
    assert turn > 40


KILLED = """
import os, signal, sys
from barstore.cli.app import main
left = [int(sys.argv.pop(1))]
def count(event, _):
    left[0] -= event == "os.rename"
    if not left[0] and event == "os.rename":
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(count)
main()
"""


@pytest.mark.parametrize("renames", [1, 3])
def test_a_real_kill_leaves_no_lock_that_blocks(scene, renames):
    done = subprocess.run([sys.executable, "-c", KILLED, str(renames), *scene.words])
    assert done.returncode == -signal.SIGKILL
    scene.check_and_rerun()


def test_a_limit_on_file_size_is_one_clear_error(scene):
    limit = (2000, resource.RLIM_INFINITY)
    done = run_barstore(
        *scene.words, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    )
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "File too large" in done.stderr
    scene.check_and_rerun()


def test_no_moment_of_freeing_scratch_spoils_a_checkpoint(tmp_path):
    whole = []

    class Watched(io.FileIO):
        def truncate(self, size):
            super().truncate(size)
            whole.append(checkpoints.checkpoints_are_intact(tmp_path))

    (path := tmp_path / "spill").touch()
    with Watched(path, "r+") as file:
        (scratch := Scratch(ArrayFile(file), np.int64, path.name)).append(np.arange(100_000))
        checkpoints.Checkpoints(ScratchPickler(tmp_path, [], ExitStack())).save("1", scratch)
        scratch.discard()
    assert set(whole) == {True}
    assert (path.stat().st_size, path.stat().st_blocks) == (800_000, 0)


def test_a_second_writer_is_refused(scene):
    with staging.staging_folder(scene.out), pytest.raises(BarstoreError, match="another process"):
        scene.call()
    scene.check_and_rerun()


def test_room_is_checked_first(scene, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda path: psutil.disk_usage(path)._replace(free=99))
        with pytest.raises(BarstoreError, match="has 99 B free"):
            scene.call()
    assert scene.snapshot().keys() == scene.start.keys()


@pytest.mark.parametrize("change", [None, "source", "setting"])
def test_finished_work_is_reused_unless_something_changed(tmp_path, monkeypatch, change):
    monkeypatch.setattr(staging, "WORTH_KEEPING_SECONDS", 0)
    days(A=[1, 2, 3]).to_feather(source := tmp_path / "bars.feather")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            staging.StagingFolder, "publish", lambda *_: signal.default_int_handler(2, None)
        )
        barstore.build(source, tmp_path / "store", lookback=2)
    if change == "source":
        days(A=[1, 2, 4]).to_feather(source)
    scans, batches = [], Scanner.batches
    monkeypatch.setattr(Scanner, "batches", lambda *own: scans.append(1) or batches(*own))
    store = barstore.build(source, tmp_path / "store", lookback=2 + (change == "setting"))
    assert raw(store)[-1] == {None: [2, 3], "source": [2, 4], "setting": [1, 2, 3]}[change]
    assert bool(scans) == bool(change)


@pytest.mark.parametrize("changes", [False, True])
def test_a_source_that_changes_during_a_build_is_noticed(tmp_path, monkeypatch, changes):
    days(A=[1, 2, 3]).to_csv(source := tmp_path / "bars.csv", index=False)
    batches = Scanner.batches

    def meanwhile(*arguments):
        yield from batches(*arguments)
        if changes:
            time.sleep(0.02)
            source.write_text(source.read_text().replace("3.0", "4.0"))

    monkeypatch.setattr(Scanner, "batches", meanwhile)
    with pytest.raises(BarstoreError, match="changed while") if changes else nullcontext():
        barstore.build(source, tmp_path / "store", lookback=2)
    assert (tmp_path / "store").exists() != changes
