"""Record the order of syncs and renames, to check that a result is on disk before it appears."""

import os
import stat
from pathlib import Path

from barstore import staging


def _state(status):
    """Identify a file and its content. A folder's time can change when it is itself renamed."""
    if stat.S_ISDIR(status.st_mode):
        return status.st_ino
    return status.st_ino, status.st_size, status.st_mtime_ns


class SyncLog:
    """Wraps os.fsync and every way of renaming, until the test ends."""

    def __init__(self, monkeypatch):
        self.synced = []  # the state of each file or folder that was synced, in order
        self.renames = {}  # by destination: what was not yet synced, and the count of syncs so far
        monkeypatch.setattr(os, "fsync", lambda fd: self.synced.append(_state(os.fstat(fd))))
        for owner, name in ((os, "rename"), (os, "replace"), (staging, "exchange")):
            monkeypatch.setattr(owner, name, self._recording(getattr(owner, name)))

    def _recording(self, rename):
        def record_and_rename(source, destination):
            paths = [Path(source), *(Path(source).iterdir() if Path(source).is_dir() else ())]
            unsynced = [path.name for path in paths if _state(path.stat()) not in self.synced]
            result = rename(source, destination)
            self.renames[Path(destination)] = unsynced, len(self.synced)
            return result

        return record_and_rename

    def assert_published_safely(self, path, before=None):
        """All of `path` was synced before its rename, and its parent folder afterwards.

        With `before`, the parent was synced before that other path was renamed into place.
        """
        unsynced, first = self.renames[path]
        assert unsynced == [], f"{path} took its name before these were synced"
        stop = self.renames[before][1] if before else None
        assert _state(path.parent.stat()) in self.synced[first:stop], "the parent was not synced"
