import json
import os
import pickle
import shutil
import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xxhash
from numpy.testing import assert_allclose, assert_array_equal

import barstore
from barstore import BarstoreError
from barstore.store.base import flat_files
from barstore.store.format.index import map_index
from markets import ROOT, days, minutes, raw, write

pytestmark = pytest.mark.filterwarnings("ignore:the train split has no windows")


@pytest.fixture
def store(build):
    return build(days(A=[1, 2, 4], B=[10, 20, 10]), lookback=2, valid_from="2024-03-06")


def test_the_index_has_the_documented_columns(store):
    assert store.index.columns.tolist() == ["date", "time", "instrument", "label", "split"]
    assert store.index.iloc[1].tolist() == [
        pd.Timestamp("2024-03-05"), pd.Timestamp("2024-03-05 15:00"), "B", -0.5, "purged"
    ]  # fmt: skip


def test_windows_are_copies(store):
    before = raw(store)
    for indices in ([0], np.array([3, 0]), 1, slice(0, 2)):
        store.windows(indices)[:] = 0
    assert raw(store) == before
    assert store.windows([]).shape == (0, 2, 1)
    assert_array_equal(store.windows([-1]), store.windows([3]))
    assert_array_equal(store.windows(store.index["split"] == "valid"), store.windows([2, 3]))


@pytest.mark.parametrize("indices", [[4], [-5], [0.5], ["a"], [True], np.uint64([2**64 - 1])])
def test_a_bad_index_is_refused(store, indices):
    with pytest.raises(BarstoreError) as error:
        store.windows(indices)
    assert isinstance(error.value, IndexError)


def test_opening_allocates_the_same_whatever_the_size(build, store):
    def allocated(path):
        tracemalloc.start()
        before = pa.total_allocated_bytes()
        opened = barstore.open(path)
        opened.windows([0])
        peak = tracemalloc.get_traced_memory()[1] + pa.total_allocated_bytes() - before
        tracemalloc.stop()
        return peak

    large = build(minutes(A=np.arange(1, 100_001)), lookback=2, every=1)
    assert allocated(large.path) < allocated(store.path) + 20_000


@pytest.mark.parametrize("name", ["windows.f32", "index.arrow", "manifest.json"])
@pytest.mark.parametrize("damage", ["truncate", "extend", "delete"])
def test_a_file_of_the_wrong_size_is_refused(store, tmp_path, name, damage):
    path = shutil.copytree(store.path, tmp_path / "copy") / name
    data = path.read_bytes()
    path.unlink()
    if damage != "delete":
        path.write_bytes(data[:-4] if damage == "truncate" else data + bytes(4))
    with pytest.raises(BarstoreError, match=f"is damaged: {name}"):
        barstore.open(path.parent)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 5}, "format version 5.*upgrade"),
        ({"format_version": 4}, "format version 4"),
        ({"format_version": 2}, "format version 2"),
        ({"rows": 5}, "does not match its checksum"),
    ],
)
def test_an_edited_or_newer_manifest_is_refused(store, change, message):
    path = store.path / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(BarstoreError, match=message):
        barstore.open(store.path)


def test_a_rebuilt_store_is_read_as_it_was_or_refused(store, tmp_path):
    before, pickled = raw(store), pickle.dumps(store)
    assert raw(pickle.loads(pickled)) == before
    source = write(days(A=[7, 8, 9]), tmp_path / "new.parquet")
    barstore.build(source, store.path, lookback=2, overwrite=True)
    assert raw(store) == before
    with pytest.raises(BarstoreError, match="was replaced while in use"):
        pickle.loads(pickled)


def test_a_store_that_is_replaced_while_it_is_opened_is_opened_again(build, store, monkeypatch):
    other = build(days(A=[7, 8, 9], B=[3, 2, 1]), lookback=2)
    expected = other.fingerprint, raw(other)

    def replace_then_map(*arguments):
        if other.path.exists():
            shutil.rmtree(store.path)
            other.path.rename(store.path)
        return map_index(*arguments)

    monkeypatch.setattr("barstore.store.reader.map_index", replace_then_map)
    opened = barstore.open(store.path)
    assert (opened.fingerprint, raw(opened)) == expected


def test_checksums_cover_every_block(build, monkeypatch):
    monkeypatch.setattr(flat_files, "BLOCK_BYTES", 100)
    store = build(minutes(A=range(1, 61)), lookback=2, every=1)
    for name, entry in store.manifest.files.items():
        data = (store.path / name).read_bytes()
        blocks = [data[first : first + 100] for first in range(0, len(data), 100)]
        assert entry["xxh3_64"] == [xxhash.xxh3_64_hexdigest(block) for block in blocks]


def test_a_file_that_is_changed_in_place_is_noticed_but_a_touched_one_is_not(store):
    before, data = raw(store), store.path / "windows.f32"
    os.utime(data, (0, 1))
    assert raw(store) == before
    with data.open("r+b") as file:
        file.write(b"!!!!")
    with pytest.raises(BarstoreError, match="overwritten while in use"):
        store.windows([0])


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("start", 5, "points outside"),
        ("start", -1, "points outside"),
        ("instrument", 2, "out of range in its column instrument"),
        ("split", -1, "out of range in its column split"),
    ],
)
def test_an_index_value_out_of_range_is_refused(store, column, value, message):
    batch, mapping = map_index(store.path / "index.arrow", store.settings.layout)
    with (store.path / "index.arrow").open("r+b") as file:
        file.seek(batch[column].buffers()[1].address - mapping.address)
        file.write(np.array(value, getattr(store.entries, column).dtype).tobytes())
    damaged = barstore.open(store.path)
    with pytest.raises(BarstoreError, match=message):
        damaged.windows(damaged.index.index)


def test_a_store_of_format_1_opens_with_all_its_windows():
    store = barstore.open(ROOT / "tests/fixtures/store-1")
    assert raw(store) == [[1, 2], [10, 20], [2, 4], [20, 10], [4, 5], [10, 15]]
    assert store.index["instrument"].tolist() == ["000001", "B"] * 3
    assert store.index["split"].tolist() == ["train"] * 2 + ["purged"] * 2 + ["valid"] * 2
    assert store.index["time"][5] == pd.Timestamp("2024-03-07 15:00")
    assert_allclose(store.index["label"], [1, -0.5, 0.25, 0.5, np.nan, np.nan])
