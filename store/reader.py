"""Open a store and read its windows.

Opening maps the files and checks their sizes and columns. It does not read their content, so it is
quick for a store of any size.
"""

import datetime as dt
import math
import os
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike, NDArray

from barstore import options
from barstore.atomic_write import MANIFEST
from barstore.errors import BarstoreError, InputError, SettingsError, WindowIndexError
from barstore.formatting import listed
from barstore.options import StrPath
from barstore.store.base.flat_files import block_digest
from barstore.store.format import label_kinds
from barstore.store.format.index import Entries, map_index
from barstore.store.format.label_kinds import Horizon, horizon_size
from barstore.store.format.manifest import (
    DATA,
    INDEX,
    ROW_TYPE,
    STORE,
    Manifest,
    Stats,
    size_problem,
)
from barstore.store.format.schema import StoredSettings

if TYPE_CHECKING:
    import pandas as pd


class Store:
    """An open store: normalised windows, and an index with one entry per window.

    `rows` is the mapped data file, of shape (rows, features). `table` is the mapped index as an
    Arrow record batch, and `entries` the same as numpy arrays. `settings` has the build's options.
    A Store is pickled as its path and fingerprint, and unpickling maps the files again.
    """

    def __init__(self, path: StrPath) -> None:
        self.path: Path = path_of(path)
        for tries_left in (2, 1, 0):  # an append or a rebuild may replace it during this
            try:
                self._open()
                return
            except BarstoreError:
                if not tries_left:
                    raise

    def _open(self) -> None:
        self.manifest = manifest = Manifest.read(self.path)
        self.settings = StoredSettings.from_json(manifest.settings)
        self.fingerprint: str = manifest.fingerprint
        self.features: list[str] = list(self.settings.features)
        self.lookback: int = self.settings.lookback
        self.horizons: list[Horizon] = list(self.settings.layout.horizons)
        self.stats = Stats.of(manifest.stats)
        self._files = {name: str(self.path / name) for name in STORE.files}
        try:
            self.rows, self.table = self._map()
            self._file_states = {name: _file_state(file) for name, file in self._files.items()}
        finally:
            # A rebuild between the steps above would pair its files with the old manifest.
            _check_fingerprint(self.path, Manifest.read(self.path).fingerprint, self.fingerprint)
        self.entries = Entries.of(self.table)
        self._by_start = windows_by_start(self.rows, self.lookback)

    def _map(self) -> tuple[NDArray[np.float32], pa.RecordBatch]:
        for name in self.manifest.files:
            if problem := size_problem(self.path, self.manifest, name):
                raise STORE.damaged(self.path, problem)
        name = INDEX
        try:
            table, _ = map_index(self.path / name, self.settings.layout)
            name = DATA
            shape = (self.manifest.rows, len(self.features))
            rows = np.memmap(self.path / name, ROW_TYPE, "r", shape=shape)
        except (OSError, ValueError, pa.ArrowException) as error:
            raise STORE.damaged(self.path, f"{name} is unreadable ({error})") from None
        if len(table) != len(self):
            raise STORE.damaged(self.path, f"{INDEX} has {len(table):,} of {len(self):,} windows")
        return np.asarray(rows), table

    def __len__(self) -> int:
        return self.manifest.windows

    def __repr__(self) -> str:
        shape = f"{len(self):,} windows of {self.lookback} bars x {len(self.features)} features"
        return f"<Store {self.path}: {shape}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.path, self.fingerprint)

    def check_not_replaced(self, *, or_appended: bool = False) -> None:
        """Raise InputError if the path now holds another store. This object still reads the old.

        The same store after an append counts as another only with `or_appended`.
        """
        self.check_not_overwritten()
        changed = any(
            _file_state(self._files[name]) != old for name, old in self._file_states.items()
        )
        if changed and (self.path / MANIFEST).exists():
            now = Manifest.read(self.path)
            if or_appended or self.fingerprint not in now.report.get("appended_to", ()):
                _check_fingerprint(self.path, now.fingerprint, self.fingerprint)

    def check_not_overwritten(self) -> None:
        """Raise InputError if a mapped file was changed in place, as by copying over it.

        A new modification time is not enough, because users touch files to keep them on a scratch
        disk. So the checksums decide. An append extends the data file over a long time, so only the
        first and last block of a grown file are compared.
        """
        for name, old in self._file_states.items():
            new = _file_state(self._files[name])
            if new != old and new.inode == old.inode:
                entry = self.manifest.files[name]
                blocks = range(len(entry["xxh3_64"]))
                grown = name == DATA and new.size > entry["bytes"]
                resized = new.size != entry["bytes"] and not grown
                if resized or self.bad_blocks(name, {0, blocks[-1]} if grown else blocks):
                    raise InputError(
                        f"{name} of the store {self.path} was overwritten while in use; open it "
                        "again, and replace stores by renaming, as `build --overwrite` does"
                    )
                self._file_states[name] = new

    def bad_blocks(self, name: str, blocks: Iterable[int]) -> list[int]:
        """Return the numbers among `blocks` at which the file `name` differs from its checksum."""
        file, entry = self.path / name, self.manifest.files[name]
        return [n for n in blocks if block_digest(file, n, entry) != entry["xxh3_64"][n]]

    def check_checksums(self, name: str, first_block: int = 0) -> None:
        """Raise DamageError unless a file matches its checksums, from `first_block` on.

        Call this before deriving a new file from it, whose new checksums would hide the damage.
        """
        if self.bad_blocks(name, range(len(self.manifest.files[name]["xxh3_64"]))[first_block:]):
            raise STORE.damaged(self.path, f"{name} does not match its checksums")

    def check_entries(self) -> None:
        """Raise DamageError if a value in the index is out of range.

        This reads the index, so opening a store does not do it.
        """
        if self._entries_problem:
            raise STORE.damaged(self.path, f"{INDEX} {self._entries_problem}")

    @cached_property
    def _entries_problem(self) -> str | None:
        return self.entries.problem(len(self.instruments), self.lookback)

    @cached_property
    def instruments(self) -> list[str]:
        """The sorted names of the instruments that have a window. Ids are indices into this."""
        names: list[str] = self.table["instrument"].dictionary.to_pylist()
        return names

    @cached_property
    def index(self) -> "pd.DataFrame":
        """A DataFrame with one row per window: date, time, instrument, label and split.

        A store with several horizons adds `label_N` for each, and a padded store adds `bars`.
        """
        self.check_entries()
        columns = {
            "date": self.table["date"].cast(pa.timestamp("us")),
            "time": self.table["time"],
            "instrument": self.table["instrument"].cast(pa.large_string()),
            "label": self.table["label"],
            "split": self.table["split"].cast(pa.large_string()),
        }
        if len(self.horizons) > 1:
            for horizon, name in zip(self.horizons, self.entries.labels, strict=True):
                columns[f"label_{horizon}"] = self.table[name]
        if self.settings.layout.padded:
            columns["bars"] = self.table["bars"]
        frame: pd.DataFrame = pa.table(columns).to_pandas()
        return frame

    def windows(self, indices: ArrayLike | slice) -> NDArray[np.float32]:
        """Return a copy of the windows at `indices`, of shape (n, lookback, features)."""
        starts = self.starts(window_numbers(indices, len(self)))
        return np.ascontiguousarray(self._by_start[starts])

    def starts(self, numbers: NDArray[np.intp]) -> NDArray[np.int64]:
        """Return the first row of each of these windows, and check that they can be read."""
        self.check_not_overwritten()
        starts = np.asarray(self.entries.start[numbers])
        if starts.view(np.uint64).max(initial=0) >= len(self._by_start):
            raise STORE.damaged(self.path, f"{INDEX} points outside {DATA}")
        return starts

    def labels(self, horizon: Horizon | None = None) -> NDArray[np.float64]:
        """Return a read-only array of every window's label at `horizon`, by default the first."""
        with suppress(ValueError):  # "60m" is stored as "1h"
            horizon = label_kinds.horizon(horizon) if isinstance(horizon, str) else horizon
        if horizon is not None and horizon not in self.horizons:
            raise SettingsError(
                f"{self.path} has no labels at horizon {horizon!r}, only at "
                f"{listed(self.horizons)}; choose one, or build it with --horizon {horizon}"
            )
        return list(self.entries.labels.values())[self.horizons.index(horizon) if horizon else 0]

    def overlap(self, horizon: Horizon, per_day: float) -> float:
        """Return how many decisions fall within one label's holding period. It is at least 1.

        `per_day` is the number of decisions that an instrument has on a trading day.
        """
        settings, report = self.settings, self.manifest.report
        if isinstance(horizon, int) and not settings.horizon_in_bars:
            return max(horizon * per_day, 1)
        bar: float = report.get("bar_seconds") or 1

        def seconds(length: Horizon) -> float:
            return horizon_size(length) * (bar if isinstance(length, int) else 1)

        if settings.every:
            return max(seconds(horizon) / seconds(settings.every), 1)
        days = seconds(horizon) / seconds((report.get("usual_day") or {"bars": 1})["bars"] or 1)
        times = sorted(dt.datetime.fromisoformat(f"2000-01-01 {at}") for at in settings.at or ())
        closest = min(((b - a).total_seconds() for a, b in pairwise(times)), default=0) or math.inf
        return max(days * per_day, min(seconds(horizon) / closest, per_day), 1)

    def between(self, start: dt.date | None, end: dt.date | None) -> range:
        """Return the window numbers of the trading days from `start` to `end`, both included."""
        days = self.entries.date
        bounds = np.array([start or dt.date.min, end or dt.date.max], "M8[D]").astype(days.dtype)
        return range(np.searchsorted(days, bounds[0]), np.searchsorted(days, bounds[1], "right"))

    @property
    def day_span(self) -> str:
        """A phrase for error messages that gives the first and last trading day."""
        first, last = self.entries.date[[0, -1]].astype("M8[D]")
        return f"its days run from {first} to {last}"

    @property
    def daily(self) -> bool:
        """Whether an instrument has at most one decision per trading day."""
        return self.settings.is_daily

    def score_dates(self, numbers: NDArray[np.intp]) -> NDArray[np.datetime64]:
        """Return the `date` of these windows' scores: the day if daily, else the decision time."""
        if self.daily:
            return self.entries.date[numbers].astype("M8[D]").astype("M8[us]")
        return self.entries.time[numbers]


def open(path: StrPath) -> Store:
    """Open the store in the folder `path`."""
    return Store(path)


def unmap(store: Store) -> None:
    """Let go of a store's mapped files. Only its manifest and settings can be used afterwards."""
    for name in ("rows", "table", "entries", "_by_start", "index"):
        vars(store).pop(name, None)


def as_store(store: Store | StrPath) -> Store:
    """Return `store` itself if it is open, and otherwise open that path."""
    return store if isinstance(store, Store) else Store(store)


def path_of(store: Store | StrPath) -> Path:
    """Return the absolute path of an open store, or of a path as the user gave it."""
    if isinstance(store, Store):
        return store.path
    path: Path = options.parsed("a store", store, options.path)
    return path.absolute()


def windows_by_start(rows: NDArray[np.float32], lookback: int) -> NDArray[np.float32]:
    """Return a view of `rows` in which item i is the window that starts at row i."""
    return sliding_window_view(rows, lookback, axis=0).swapaxes(1, 2)


def is_store(path: object) -> bool:
    """Return whether `path` is a folder with a store's files, even if it is damaged."""
    if not isinstance(path, str | os.PathLike):
        return False
    return any(os.path.lexists(Path(path, name).expanduser()) for name in STORE.files)


def window_numbers(indices: ArrayLike | slice, count: int) -> NDArray[np.intp]:
    """Return integers, a slice or a boolean mask as an array of window numbers.

    Negative numbers count from the end. Raise WindowIndexError for any outside `count` windows.
    """
    if isinstance(indices, slice):
        return np.arange(*indices.indices(count))
    numbers = np.asarray(indices)
    if numbers.dtype == np.bool_ and numbers.shape == (count,):
        return np.flatnonzero(numbers)
    if numbers.size and numbers.dtype.kind not in "iu":
        raise WindowIndexError(f"windows are chosen by integers, not by {numbers.dtype}")
    for number in (int(numbers.min()), int(numbers.max())) if numbers.size else ():
        if not -count <= number < count:
            raise WindowIndexError(f"there is no window {number}; they run from 0 to {count - 1}")
    return numbers.astype(np.intp, copy=False)


class _FileState(NamedTuple):
    """What `stat` says about a file. The defaults stand for a missing file."""

    inode: int | None = None
    size: int = 0
    modified_ns: int = 0


def _file_state(file: str) -> _FileState:
    try:
        status = os.stat(file)  # noqa: PTH116 (runs per batch; Path.stat is twice as slow)
    except OSError:
        return _FileState()
    return _FileState(status.st_ino, status.st_size, status.st_mtime_ns)


def _reopen(path: Path, fingerprint: str) -> Store:
    """Unpickle a Store. Existing pickles refer to this function by its name."""
    store = Store(path)
    _check_fingerprint(path, store.fingerprint, fingerprint)
    return store


def _check_fingerprint(path: Path, found: str, wanted: str) -> None:
    if found != wanted:
        raise InputError(
            f"the store {path} was replaced while in use (its fingerprint was {wanted} and is "
            f"now {found}); open it again"
        )
