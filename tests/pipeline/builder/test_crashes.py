"""Stop each command that writes a store at the steps that change the disk.

By default the steps are those around a change to the store itself, and a seeded sample of the
others. The exhaustive cases try every step.
"""

import errno
import io
import itertools
import os
import random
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
from barstore.store.base.flat_files import ArrayFile, ScratchArray
from grids import exhaustive
from markets import days, keyed, raw, run_barstore

pytestmark = pytest.mark.filterwarnings("ignore::barstore.BarstoreWarning")

COMMANDS = {
    "build": "build early.feather --out new --lookback 3",
    "rebuild": "build early.feather --out store --lookback 3 --overwrite",
    "append": "append store late.feather",
    "derived": "append store late.feather",
    "on-change": "append store early.feather late.feather --on-change rebuild",
    "refit": "refit store --out store --valid-from 2024-03-18 --overwrite",
}
CALLS = {
    "build": lambda: barstore.build("early.feather", "new", lookback=3),
    "rebuild": lambda: barstore.build("early.feather", "store", lookback=3, overwrite=True),
    "append": lambda: barstore.append("store", "late.feather"),
    "derived": lambda: barstore.append("store", "late.feather"),
    "on-change": lambda: barstore.append("store", "*.feather", on_change="rebuild"),
    "refit": lambda: barstore.refit("store", "store", valid_from="2024-03-18", overwrite=True),
}
SAMPLED_STEPS = 4
_DISK_EVENTS = {"os.rename", "os.link", "os.truncate", "os.remove", "os.mkdir", "os.rmdir"}
_watchers = []


def _audit_hook(event, arguments):
    if _watchers and (event in _DISK_EVENTS or (event == "open" and arguments[2] & os.O_ACCMODE)):
        _watchers[0]()


sys.addaudithook(_audit_hook)


@contextmanager
def before_each_step(callback):
    """Call `callback` before each write, sync, rename, link, truncation or removal of a file."""
    lock, in_callback = threading.RLock(), []

    def step():
        with lock:
            if not in_callback:
                in_callback.append(True)
                try:
                    callback()
                finally:
                    in_callback.clear()

    def watched(function):
        return lambda *arguments: (step(), function(*arguments))[1]

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in ((os, "fsync"), (ArrayFile, "write"), (staging, "exchange")):
            patch.setattr(owner, name, watched(getattr(owner, name)))
        _watchers.append(step)
        try:
            yield
        finally:
            _watchers.clear()


class Scenario:
    """One command, in a working directory that holds its sources and an older store."""

    def __init__(self, name):
        self.call, self.words = CALLS[name], COMMANDS[name].split()
        self.out = Path("new" if name == "build" else "store")
        bars = keyed().query("instrument < '000002' and date < '2024-04-01'")
        for is_late, part in bars.groupby(bars["date"] > "2024-03-25 11:00"):
            part.reset_index(drop=True).to_feather("late.feather" if is_late else "early.feather")
        # A rebuild replaces larger files, so a size check cannot tell them from finished work.
        settings = {"lookback": 9, "every": 1} if name == "rebuild" else {"lookback": 2}
        settings |= {"derive": "ranked = cs_rank(mean(close, 3))"} if name == "derived" else {}
        self.old_fingerprint = barstore.build("early.feather", "store", **settings).fingerprint
        self.start = self.snapshot()
        self.new_fingerprint = self.call().fingerprint
        assert self.new_fingerprint != self.old_fingerprint
        self.final_names = {Path("early.feather"), Path("late.feather"), Path("store"), self.out}
        self.restore(self.start)

    def snapshot(self):
        """Return None for each folder, and the inode and bytes of each file but the sources."""
        found = {}
        for path in Path().rglob("*"):
            with suppress(FileNotFoundError):
                if path.suffix != ".feather":
                    found[path] = None if path.is_dir() else (path.stat().st_ino, path.read_bytes())
        return found

    def restore(self, snapshot):
        """Put the disk back as it was in `snapshot`, with the same hard links."""
        for path in filter(Path.is_dir, Path().iterdir()):
            shutil.rmtree(path)
        path_by_inode = {}
        for path, file in sorted(snapshot.items()):
            if file is None:
                path.mkdir()
            elif path_by_inode.setdefault(file[0], path) != path:
                os.link(path_by_inode[file[0]], path)
            else:
                path.write_bytes(file[1])

    def record_steps(self):
        """Run the command, and return a snapshot from before each of its steps."""
        snapshots = []
        with before_each_step(lambda: snapshots.append(self.snapshot())):
            self.call()
        assert len(snapshots) > 40
        return snapshots

    def choose_steps(self, snapshots, every_step, seed):
        """Return the numbers of the steps at which to stop the command."""
        if every_step:
            return range(len(snapshots))
        stores = [
            {path: file for path, file in snapshot.items() if path.parent == self.out}
            for snapshot in snapshots
        ]
        changes = [step for step in range(1, len(stores)) if stores[step] != stores[step - 1]]
        assert changes
        sample = random.Random(f"{self.words} {seed}").sample(range(len(stores)), SAMPLED_STEPS)
        return sorted({*sample, *changes, *(step - 1 for step in changes)})

    def check_and_rerun(self, may_be_absent=False):
        """Check that the store is the old or the new one, and that a second run finishes it."""
        found = None
        if self.out.exists():
            found = barstore.verify(self.out)["fingerprint"]
            assert found in (self.old_fingerprint, self.new_fingerprint)
        else:
            assert may_be_absent or self.out.name == "new"
            with pytest.raises(BarstoreError, match=r"same command again|barstore build"):
                barstore.open(self.out)
        has_scratch = any(Path().glob(".*.partial/work"))
        try:
            self.call()
        except BarstoreError as error:  # the first run had finished, but for its last removals
            assert found == self.new_fingerprint and not has_scratch
            assert "--overwrite" in str(error)
        assert barstore.verify(self.out)["fingerprint"] == self.new_fingerprint
        assert set(Path().iterdir()) == self.final_names
        assert len(list(self.out.iterdir())) == 1 + len(barstore.open(self.out).manifest.files)


@pytest.fixture
def scenario(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(workspace, "SECONDS_BETWEEN_SAVES", 0)
    return Scenario(command)


each_command = pytest.mark.parametrize("command", COMMANDS)
sampled_or_every_step = pytest.mark.parametrize("every_step", [False, exhaustive(True)])


@each_command
@sampled_or_every_step
@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_kill_at_any_step_leaves_the_old_or_the_new(
    scenario, can_exchange, every_step, monkeypatch
):
    if not can_exchange:  # as on a filesystem that cannot swap two folders in one step
        monkeypatch.setattr(staging, "exchange", lambda *_: False)
    snapshots = [snapshot for snapshot, _ in itertools.groupby(scenario.record_steps())]
    for step in scenario.choose_steps(snapshots, every_step, seed=can_exchange):
        scenario.restore(snapshots[step])
        scenario.check_and_rerun(may_be_absent=not can_exchange)


@each_command
@sampled_or_every_step
@pytest.mark.parametrize(
    "error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")], ids=["ctrl-c", "full"]
)
def test_ctrl_c_or_a_full_disk_at_any_step(scenario, error, every_step, monkeypatch):
    interruptions = 0
    for failing_step in scenario.choose_steps(scenario.record_steps(), every_step, repr(error)):
        # The work so far is kept after an even step, and removed after an odd one.
        monkeypatch.setattr(staging, "WORTH_KEEPING_SECONDS", 1000 * (failing_step % 2))
        steps = itertools.count()

        def fail(steps=steps, failing_step=failing_step):
            if next(steps) == failing_step:
                raise error

        scenario.restore(scenario.start)
        try:
            with before_each_step(fail):
                scenario.call()
        except (KeyboardInterrupt, BarstoreError):
            interruptions += 1
        # Unlike a killed append, an interrupted one removes what it had added to the store.
        if (manifest := barstore.open("store").manifest).fingerprint == scenario.old_fingerprint:
            assert (
                Path("store/windows.f32").stat().st_size == manifest.files["windows.f32"]["bytes"]
            )
        scenario.check_and_rerun()
    assert interruptions >= 2


KILL_AT_A_RENAME = """
import os, signal, sys
from barstore.cli.app import main
renames_left = [int(sys.argv.pop(1))]
def count(event, _):
    renames_left[0] -= event == "os.rename"
    if not renames_left[0] and event == "os.rename":
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(count)
main()
"""


@pytest.mark.parametrize(
    ("command", "renames"),
    [
        case if case in [("rebuild", 1), ("append", 3)] else exhaustive(*case)
        for case in itertools.product(COMMANDS, [1, 3])
    ],
)
def test_a_real_kill_leaves_no_lock_that_blocks(scenario, renames):
    # -B, because Python also renames each bytecode file that it writes.
    program = [sys.executable, "-B", "-c", KILL_AT_A_RENAME, str(renames)]
    assert subprocess.run([*program, *scenario.words]).returncode == -signal.SIGKILL
    assert any(Path().glob(".*.partial"))
    scenario.check_and_rerun()


@pytest.mark.parametrize("command", ["build", exhaustive("rebuild"), "append", exhaustive("refit")])
def test_a_limit_on_file_size_is_one_clear_error(scenario, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # the limit would truncate bytecode files
    limit = (2000, resource.RLIM_INFINITY)
    done = run_barstore(
        *scenario.words, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    )
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "File too large" in done.stderr
    scenario.check_and_rerun()


def test_checkpoints_stay_intact_while_a_scratch_file_is_freed(tmp_path):
    intact = []

    class WatchedFile(io.FileIO):
        def truncate(self, size):
            super().truncate(size)
            intact.append(checkpoints.checkpoints_are_intact(tmp_path))

    (path := tmp_path / "spill").touch()
    with WatchedFile(path, "r+") as file:
        (scratch := ScratchArray(ArrayFile(file), np.int64, path.name)).append(np.arange(100_000))
        checkpoints.Checkpoints(ScratchPickler(tmp_path, [], ExitStack())).save("1", scratch)
        scratch.discard()
    assert set(intact) == {True}
    assert (path.stat().st_size, path.stat().st_blocks) == (800_000, 0)
    path.write_bytes(b"")
    assert not checkpoints.checkpoints_are_intact(tmp_path)


@each_command
def test_a_second_writer_is_refused(scenario):
    with (
        staging.staging_folder(scenario.out),
        pytest.raises(BarstoreError, match="another process"),
    ):
        scenario.call()
    scenario.check_and_rerun()


@each_command
def test_room_is_checked_first(scenario, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda path: psutil.disk_usage(path)._replace(free=99))
        with pytest.raises(BarstoreError, match="99 B free"):
            scenario.call()
    assert scenario.snapshot().keys() == scenario.start.keys()
    assert barstore.verify("store")["fingerprint"] == scenario.old_fingerprint


@pytest.mark.parametrize("change", [None, "source", "setting", "checkpoint"])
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
    elif change == "checkpoint":
        with min(tmp_path.rglob("*.checkpoint")).open("ab") as file:
            file.write(b"damage")
    scans, batches = [], Scanner.batches
    monkeypatch.setattr(
        Scanner, "batches", lambda *arguments: scans.append(1) or batches(*arguments)
    )
    store = barstore.build(source, tmp_path / "store", lookback=2 + (change == "setting"))
    assert raw(store)[-1] == {"source": [2, 4], "setting": [1, 2, 3]}.get(change, [2, 3])
    assert bool(scans) == bool(change)


@pytest.mark.parametrize("changes", [False, True])
@pytest.mark.parametrize("is_append", [False, True])
def test_a_source_that_changes_during_a_build_is_noticed(tmp_path, monkeypatch, changes, is_append):
    days(A=[1, 2, 3]).to_csv(source := tmp_path / "bars.csv", index=False)
    out, batches = tmp_path / "store", Scanner.batches
    if is_append:
        barstore.build(source, out, lookback=2, end="2024-03-05")

    def change_after_reading(*arguments):
        yield from batches(*arguments)
        if changes:
            time.sleep(0.02)  # so that the modification time differs
            source.write_text(source.read_text().replace("3.0", "4.0"))

    monkeypatch.setattr(Scanner, "batches", change_after_reading)
    with pytest.raises(BarstoreError, match=r"bars\.csv.* changed") if changes else nullcontext():
        barstore.append(out, source) if is_append else barstore.build(source, out, lookback=2)
    windows = len(barstore.open(out)) if out.exists() else 0
    assert windows == (is_append if changes else 2)
