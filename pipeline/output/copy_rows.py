"""Make the files of a rebuilt store from runs of an old store's rows and of new ones."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from barstore.pipeline.output.write_hashes import DAY_RECORD, HASH_TYPE
from barstore.store.base.sorted_arrays import offsets_of
from barstore.store.base.units import Ints
from barstore.store.format.manifest import HASH_DAYS, HASHES

_COPY_BYTES = 1 << 20


class Runs(NamedTuple):
    """Ranges of rows, in the order in which they are to be written."""

    file: Ints  # the number of the file that holds each
    first: Ints
    size: Ints


def copy_runs(target: Path, files: Sequence[Path], runs: Runs, row_bytes: int) -> None:
    """Write the runs of `files` one after another. Adjacent runs are copied together."""
    goes_on = (np.diff(runs.file) == 0) & (np.diff(runs.first) == runs.size[:-1])
    starts = np.flatnonzero(np.append(True, ~goes_on))
    sizes = np.add.reduceat(runs.size, starts) * row_bytes
    joined = runs.file[starts], runs.first[starts] * row_bytes, sizes
    buffer = memoryview(bytearray(_COPY_BYTES))
    with ExitStack() as stack:
        sources = [stack.enter_context(path.open("rb", buffering=0)) for path in files]
        out = stack.enter_context(target.open("wb", buffering=_COPY_BYTES // 4))
        for number, first, left in zip(*(array.tolist() for array in joined), strict=True):
            sources[number].seek(first)
            while left:
                if not (count := sources[number].readinto(buffer[:left])):
                    raise OSError(f"{files[number]} became shorter while it was copied")
                left -= out.write(buffer[:count])


def splice_hashes(
    folder: Path, old: Path, kept: NDArray[np.void], new: Path, ids: tuple[Ints, Ints]
) -> Ints:
    """Write the hashes of the day records `kept` of the folder `old`, and all those in `new`.

    `ids` gives the new number of each instrument of the two. Return each one's count of bars.
    """
    added = np.fromfile(new / HASH_DAYS, DAY_RECORD)
    records = np.concatenate([kept, added])
    records["instrument"] = np.append(ids[0][kept["instrument"]], ids[1][added["instrument"]])
    order = np.lexsort((records["first"], records["day"], records["instrument"]))
    records = records[order]
    counts = records["count"].astype(np.int64)
    runs = Runs((order >= len(kept)).astype(np.int64), records["first"], counts)
    copy_runs(folder / HASHES, [old / HASHES, new / HASHES], runs, HASH_TYPE.itemsize)
    records["first"] = offsets_of(counts)[:-1]
    records.tofile(folder / HASH_DAYS)
    return np.bincount(records["instrument"], counts).astype(np.int64)
