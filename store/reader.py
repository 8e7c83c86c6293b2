"""An opened store. Opening maps the files and checks their shape, without reading them."""

import datetime as dt
import os
from collections.abc import Iterable
from functools import cached_property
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
from barstore.store.format.index import Entries, map_index
from barstore.store.format.index_layout import is_daily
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
    """Normalised windows with their index. It pickles as its path, and maps again."""

    def __init__(self, path: StrPath) -> None:
        self.path: Path = path_of(path)
        for tries_left in (2, 1, 0):  # an append or a rebuild may land while it is opened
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
        self.features: list[str] = list(manifest.settings["features"])
        self.lookback: int = manifest.settings["lookback"]
        self.horizons: list[int] = list(manifest.layout.horizons)
        self.stats = Stats.of(manifest.stats)
        self._files = {name: str(self.path / name) for name in STORE.files}
        try:
            self.rows, self.table = self._map()
            self._stamps = {name: _stamp(file) for name, file in self._files.items()}
        finally:
            # A rebuild that lands between the steps above would pair its files with this manifest.
            _expect(self.path, Manifest.read(self.path).fingerprint, self.fingerprint)
        self.entries = Entries.of(self.table)
        self._by_start = windows_by_start(self.rows, self.lookback)

    def _map(self) -> tuple[NDArray[np.float32], pa.RecordBatch]:
        for name in self.manifest.files:
            if problem := size_problem(self.path, self.manifest, name):
                raise STORE.damaged(self.path, problem)
        name = INDEX
        try:
            table, _ = map_index(self.path / name, self.manifest.layout)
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
        """Raise if the path now holds another store. The maps would still show this one."""
        self.check_not_overwritten()
        moved = any(_stamp(self._files[name]) != old for name, old in self._stamps.items())
        if moved and (self.path / MANIFEST).exists():
            now = Manifest.read(self.path)
            if or_appended or self.fingerprint not in now.report.get("appended_to", ()):
                _expect(self.path, now.fingerprint, self.fingerprint)

    def check_not_overwritten(self) -> None:
        """Raise if the mapped files were written to, as by copying another store over them."""
        for name, old in self._stamps.items():
            new = _stamp(self._files[name])
            if new != old and new.inode == old.inode:
                # It may only have been touched, to keep a scratch disk from purging it. One that
                # an append extends is written to for long, so only its two ends are compared.
                entry = self.manifest.files[name]
                blocks = range(len(entry["xxh3_64"]))
                grown = name == DATA and new.size > entry["bytes"]
                if (new.size != entry["bytes"] and not grown) or self.bad_blocks(
                    name, {0, blocks[-1]} if grown else blocks
                ):
                    raise InputError(
                        f"{name} of the store {self.path} was overwritten while in use; open it "
                        "again, and replace stores by renaming, as `build --overwrite` does"
                    )
                self._stamps[name] = new

    def bad_blocks(self, name: str, blocks: Iterable[int]) -> list[int]:
        entry = self.manifest.files[name]
        return [
            n for n in blocks if block_digest(self.path / name, n, entry) != entry["xxh3_64"][n]
        ]

    def check_whole(self, name: str, first_block: int = 0) -> None:
        """Before a file is made into another, whose fresh checksums would hide its damage."""
        if self.bad_blocks(name, range(len(self.manifest.files[name]["xxh3_64"]))[first_block:]):
            raise STORE.damaged(self.path, f"{name} does not match its checksums")

    def check_entries(self) -> None:
        """That the index's numbers are in range. That reads it, so opening does not."""
        if self._entries_problem:
            raise STORE.damaged(self.path, f"{INDEX} {self._entries_problem}")

    @cached_property
    def _entries_problem(self) -> str | None:
        return self.entries.problem(len(self.instruments), self.lookback)

    @cached_property
    def instruments(self) -> list[str]:
        """Those with a window, sorted. An instrument's id is its place here."""
        names: list[str] = self.table["instrument"].dictionary.to_pylist()
        return names

    @cached_property
    def index(self) -> "pd.DataFrame":
        """One row per window: date, time, instrument, label, split; and what its settings add."""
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
        if self.manifest.layout.padded:
            columns["bars"] = self.table["bars"]
        frame: pd.DataFrame = pa.table(columns).to_pandas()
        return frame

    def windows(self, indices: ArrayLike | slice) -> NDArray[np.float32]:
        """A fresh array of these windows, (n, lookback, features), made by one gather."""
        starts = self.starts(window_numbers(indices, len(self)))
        return np.ascontiguousarray(self._by_start[starts])

    def starts(self, numbers: NDArray[np.intp]) -> NDArray[np.int64]:
        """The first row of each of these windows, once it is safe to read them."""
        self.check_not_overwritten()
        starts = np.asarray(self.entries.start[numbers])
        if starts.view(np.uint64).max(initial=0) >= len(self._by_start):
            raise STORE.damaged(self.path, f"{INDEX} points outside {DATA}")
        return starts

    def labels(self, horizon: int | None = None) -> NDArray[np.float64]:
        """Every window's label at this horizon, or at the first. Mapped, and read only."""
        if horizon is not None and horizon not in self.horizons:
            raise SettingsError(
                f"{self.path} has no labels at horizon {horizon!r}, only at "
                f"{listed(self.horizons)}; choose one, or build it with --horizon {horizon}"
            )
        return list(self.entries.labels.values())[self.horizons.index(horizon) if horizon else 0]

    def between(self, start: dt.date | None, end: dt.date | None) -> range:
        """The windows of these trading days, both included."""
        days = self.entries.date
        bounds = np.array([start or dt.date.min, end or dt.date.max], "M8[D]").astype(days.dtype)
        return range(np.searchsorted(days, bounds[0]), np.searchsorted(days, bounds[1], "right"))

    @property
    def day_span(self) -> str:
        first, last = self.entries.date[[0, -1]].astype("M8[D]")
        return f"its days run from {first} to {last}"

    @property
    def daily(self) -> bool:
        return is_daily(self.manifest.settings)

    def score_dates(self, numbers: NDArray[np.intp]) -> NDArray[np.datetime64]:
        """The `date` of these windows' scores: the trading day if daily, else the decision time."""
        if self.daily:
            return self.entries.date[numbers].astype("M8[D]").astype("M8[us]")
        return self.entries.time[numbers]


def open(path: StrPath) -> Store:
    """Open the store in the folder `path`."""
    return Store(path)


def as_store(store: Store | StrPath) -> Store:
    return store if isinstance(store, Store) else Store(store)


def path_of(store: Store | StrPath) -> Path:
    if isinstance(store, Store):
        return store.path
    path: Path = options.parsed("a store", store, options.path)
    return path.absolute()


def windows_by_start(rows: NDArray[np.float32], lookback: int) -> NDArray[np.float32]:
    """A view whose item i is the window that starts at row i."""
    return sliding_window_view(rows, lookback, axis=0).swapaxes(1, 2)


def is_store(path: object) -> bool:
    """Whether it is meant as one, whole or not."""
    if not isinstance(path, str | os.PathLike):
        return False
    return any(os.path.lexists(Path(path, name).expanduser()) for name in STORE.files)


def window_numbers(indices: ArrayLike | slice, count: int) -> NDArray[np.intp]:
    """Checked places among `count` windows. Negative ones count from the end."""
    if isinstance(indices, slice):
        return np.arange(*indices.indices(count))
    numbers = np.asarray(indices)
    if numbers.dtype == np.bool_ and numbers.shape == (count,):
        return np.flatnonzero(numbers)
    if numbers.size and numbers.dtype.kind not in "iu":
        raise WindowIndexError(f"windows are chosen by whole numbers, not by {numbers.dtype}")
    for number in (int(numbers.min()), int(numbers.max())) if numbers.size else ():
        if not -count <= number < count:
            raise WindowIndexError(f"there is no window {number}; they run from 0 to {count - 1}")
    return numbers.astype(np.intp, copy=False)


class _Stamp(NamedTuple):
    inode: int | None = None
    size: int = 0
    modified_ns: int = 0


def _stamp(file: str) -> _Stamp:
    try:
        status = os.stat(file)  # noqa: PTH116 (for every batch, and Path's takes twice as long)
    except OSError:
        return _Stamp()
    return _Stamp(status.st_ino, status.st_size, status.st_mtime_ns)


def _reopen(path: Path, fingerprint: str) -> Store:
    store = Store(path)
    _expect(path, store.fingerprint, fingerprint)
    return store


def _expect(path: Path, found: str, wanted: str) -> None:
    if found != wanted:
        raise InputError(
            f"the store {path} was replaced while in use (its fingerprint was {wanted} and is "
            f"now {found}); open it again"
        )
