"""Results are synced before they take their names, and only one process writes a store."""

import errno
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import barstore
from barstore import BarstoreError, BarstoreWarning, staging
from barstore.atomic_write import staged_file, staging_path
from barstore.store.format.manifest import STORE
from markets import days
from sync_log import SyncLog

BARS = days(A=[1, 2, 4, 3, 5, 6], B=[10, 20, 10, 15, 12, 11])
EARLY_BARS = BARS[BARS["date"] < "2024-03-08"]


@pytest.mark.parametrize("can_exchange", [True, False])
@pytest.mark.parametrize("command", ["build", "rebuild", "append", "refit"])
def test_a_store_is_synced_before_it_takes_its_name(tmp_path, monkeypatch, command, can_exchange):
    out = tmp_path / "store"
    if command != "build":
        barstore.build(EARLY_BARS, out, lookback=2)
    if not can_exchange:
        monkeypatch.setattr(staging, "exchange", lambda *_: False)
    log = SyncLog(monkeypatch)
    if command == "append":
        barstore.append(out, BARS)
    elif command == "refit":
        barstore.refit(out, out, valid_from="2024-03-07", overwrite=True)
    else:
        barstore.build(BARS, out, lookback=2, overwrite=True)
    log.assert_published_safely(out)


def test_a_file_is_synced_before_it_takes_its_name(tmp_path, monkeypatch):
    log = SyncLog(monkeypatch)
    with staged_file(tmp_path / "scores.csv") as partial:
        partial.write_text("complete")
    log.assert_published_safely(tmp_path / "scores.csv")


def test_a_run_is_synced_before_its_manifest_appears(train, keyed_store, monkeypatch):
    log = SyncLog(monkeypatch)
    run = Path(train(keyed_store, model="linear", epochs=1))
    for name in ("checkpoint", "weights", "last"):
        log.assert_published_safely(run / f"{name}.safetensors", before=run / "manifest.json")
    log.assert_published_safely(run / "manifest.json")


def test_a_failed_write_keeps_the_old_file_and_leaves_nothing_else(tmp_path):
    (old := tmp_path / "old.csv").write_text("old")
    for out in (old, tmp_path / "new" / "folder" / "new.csv"):
        with pytest.raises(BarstoreError, match="No space left"), staged_file(out) as partial:
            partial.write_text("half")
            raise OSError(errno.ENOSPC, "No space left")
    assert list(tmp_path.iterdir()) == [old]
    assert old.read_text() == "old"


def test_overwrite_replaces_a_damaged_store_but_never_other_files(tmp_path):
    store = barstore.build(BARS, tmp_path / "store", lookback=2).path
    (store / "manifest.json").write_text("damaged")
    (store / ".DS_Store").touch()
    STORE.check_destination(store, overwrite=True)
    (store / "notes.txt").touch()
    with pytest.raises(BarstoreError, match=r"holds more than a store \(notes.txt\)"):
        STORE.check_destination(store, overwrite=True)
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "manifest.json").write_text("{}")
    for out in (tmp_path / "other", store / "notes.txt"):
        with pytest.raises(BarstoreError, match="is not a store"):
            STORE.check_destination(out, overwrite=True)


def take_lock(out):
    with staging.staging_folder(out):
        pass


HOLD_LOCK = """
import pathlib, sys
from barstore.staging import staging_folder
with staging_folder(pathlib.Path(sys.argv[1])):
    print("locked", flush=True)
    sys.stdin.read()
"""


def test_a_lock_blocks_other_processes_until_its_holder_is_killed(tmp_path):
    command = [sys.executable, "-c", HOLD_LOCK, out := tmp_path / "store"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline().strip() == b"locked"
        with pytest.raises(BarstoreError, match="another process is writing"):
            take_lock(out)
        holder.kill()
    assert (staging_path(out) / "lock").exists()
    take_lock(out)
    assert list(tmp_path.iterdir()) == []


def test_a_lock_on_a_file_that_another_writer_has_deleted_does_not_count(tmp_path, monkeypatch):
    def delete_and_lock(descriptor, blocking):
        (staging_path(tmp_path / "store") / "lock").unlink()
        return True

    monkeypatch.setattr(staging, "lock_descriptor", delete_and_lock)
    with pytest.raises(BarstoreError, match="another process is writing"):
        take_lock(tmp_path / "store")


def test_a_filesystem_without_locks_gives_a_warning(tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", no_locks)
    with pytest.warns(BarstoreWarning, match="has no locks"):
        take_lock(tmp_path / "store")


@pytest.mark.parametrize("reason", ["owner", "link"])
def test_a_staging_folder_that_another_user_may_control_is_refused(tmp_path, monkeypatch, reason):
    if reason == "owner":
        user = tmp_path.stat().st_uid + 1  # this process's own files get this owner
        monkeypatch.setattr(os, "geteuid", lambda: user)
        monkeypatch.setattr(os, "fstat", lambda _: SimpleNamespace(st_uid=user))
    else:
        (tmp_path / "elsewhere").mkdir()
        staging_path(tmp_path / "store").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(BarstoreError, match="another user's"):
        take_lock(tmp_path / "store")
    monkeypatch.undo()  # pytest needs os.fstat


def test_a_disk_that_gives_files_another_owner_is_written_but_not_resumed(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: tmp_path.stat().st_uid + 1)
    assert len(barstore.build(BARS, tmp_path / "store", lookback=2))
    staging_path(out := tmp_path / "other").mkdir()
    (staging_path(out) / "key").write_text("planted")
    with staging.staging_folder(out) as folder:
        folder.start("planted")
        assert not folder.resumed


def test_files_that_nfs_keeps_for_a_reader_stop_no_writer(tmp_path, monkeypatch):
    """NFS renames a file that is deleted while it is open, and then refuses to delete it."""
    unlink, is_read = os.unlink, True

    def unlink_on_nfs(path, *, dir_fd=None):
        if is_read and path == ".nfs01":
            raise OSError(errno.EBUSY, "Device or resource busy")
        if is_read and path == "manifest.json":
            return os.rename(path, ".nfs01", src_dir_fd=dir_fd, dst_dir_fd=dir_fd)
        return unlink(path, dir_fd=dir_fd)

    monkeypatch.setattr(os, "unlink", unlink_on_nfs)
    store = barstore.build(days(A=[1, 2, 3]), tmp_path / "store", lookback=2)
    for count in (4, 5):
        store = barstore.append(store, days(A=[1, 2, 3, 2, 1][:count]))
        assert len(store) == count - 1
    assert len([*tmp_path.rglob(".nfs01")]) == 2
    is_read = False
    take_lock(store.path)
    assert [*tmp_path.iterdir()] == [store.path]
