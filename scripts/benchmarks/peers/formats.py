"""Write and read windows in the file format of each peer that has one."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

from benchmarks.peers.feed_methods import CELLS, SHAPE, LoadSettings, batched, read_plain

_WINDOWS_AT_ONCE = 4096


def write_tensordict(plain: Path, out: Path) -> None:
    from tensordict import TensorDict

    x, y = map(torch.from_numpy, read_plain(plain))
    TensorDict(x=x, y=y, batch_size=[len(x)]).memmap(str(out))


def read_tensordict(settings: LoadSettings) -> Iterable:
    """Index the mapped tensors directly, which saves making a TensorDict for each batch."""
    from tensordict import TensorDict

    mapped = TensorDict.load_memmap(settings.path)
    x, y = mapped["x"], mapped["y"]

    def fetch(items: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        index = torch.from_numpy(items)
        return x[index], y[index]

    return batched(lambda: fetch, len(x), settings)


def write_hdf5(plain: Path, out: Path) -> None:
    import h5py

    windows, labels = read_plain(plain)
    with h5py.File(out / "windows.h5", "w", libver="latest") as file:
        file.create_dataset("x", data=windows, chunks=(1, *SHAPE))
        file.create_dataset("y", data=labels)


def read_hdf5(settings: LoadSettings) -> Iterable:
    """Read each window's chunk directly into the batch, bypassing selections and the cache."""
    import h5py

    with h5py.File(settings.path / "windows.h5") as file:
        labels = file["y"][:]

    def opener() -> Callable:
        x = h5py.File(settings.path / "windows.h5", rdcc_nbytes=0)["x"]

        def fetch(items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            batch, read = np.empty((len(items), CELLS), np.float32), x.id.read_direct_chunk
            for row, item in zip(batch.view(np.uint8), items.tolist(), strict=True):
                read((item, 0, 0), out=row)
            return batch, labels[items]

        return fetch

    return batched(opener, len(labels), settings)


def write_lmdb(plain: Path, out: Path) -> None:
    import lmdb

    windows, labels = read_plain(plain)
    np.save(out / "labels.npy", labels)
    with lmdb.open(str(out), map_size=2 * windows.nbytes + 2**24) as database:
        for first in range(0, len(windows), _WINDOWS_AT_ONCE):
            with database.begin(write=True) as transaction:
                for item, window in enumerate(windows[first : first + _WINDOWS_AT_ONCE], first):
                    transaction.put(item.to_bytes(4, "big"), window.tobytes(), append=True)


def read_lmdb(settings: LoadSettings) -> Iterable:
    """Copy raw bytes once from the map into the batch, without locks or pickles."""
    import lmdb

    labels = np.load(settings.path / "labels.npy")

    def opener() -> Callable:
        get = lmdb.open(str(settings.path), readonly=True, lock=False).begin(buffers=True).get

        def fetch(items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            joined = bytearray().join([get(item.to_bytes(4, "big")) for item in items.tolist()])
            return np.frombuffer(joined, np.float32).reshape(-1, CELLS), labels[items]

        return fetch

    return batched(opener, len(labels), settings)


def write_datasets(plain: Path, out: Path) -> None:
    from datasets import Dataset

    windows, labels = read_plain(plain)
    x = pa.FixedSizeListArray.from_arrays(windows.reshape(-1), CELLS)
    Dataset(pa.table({"x": x, "y": labels}), fingerprint="windows").save_to_disk(str(out))


def read_datasets(settings: LoadSettings) -> Iterable:
    """Read fixed-size lists as Arrow, which needs no conversion row by row."""
    from datasets import load_from_disk

    dataset = load_from_disk(str(settings.path), keep_in_memory=False).with_format("arrow")

    def fetch(items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        table = dataset[items.tolist()]
        x = table["x"].combine_chunks().flatten().to_numpy()
        return x.reshape(-1, CELLS), table["y"].to_numpy()

    return batched(lambda: fetch, len(dataset), settings)


def _samples(plain: Path, first: int) -> Iterator[tuple[np.ndarray, float]]:
    windows, labels = (array[first : first + _WINDOWS_AT_ONCE] for array in read_plain(plain))
    yield from zip(windows.reshape(-1, CELLS), labels.tolist(), strict=True)


def write_litdata(plain: Path, out: Path) -> None:
    """Write flat arrays, which litdata stores without a header each."""
    from litdata import optimize

    firsts = list(range(0, len(read_plain(plain)[1]), _WINDOWS_AT_ONCE))
    optimize(partial(_samples, plain), firsts, str(out), chunk_bytes="64MB", num_workers=1)


def read_litdata(settings: LoadSettings) -> Iterable:
    """Shuffle chunks, and windows within each. That is less shuffling than the other peers do."""
    from litdata import StreamingDataLoader, StreamingDataset

    # With workers, its default of decoding windows in groups was up to five times slower.
    decode = 0 if settings.workers else "auto"
    dataset = StreamingDataset(str(settings.path), shuffle=True, batch_decode=decode)
    return StreamingDataLoader(dataset, batch_size=settings.batch_size, **settings.keywords)
