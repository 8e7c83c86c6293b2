import json
import shutil

import numpy as np
import pytest

import barstore
from barstore import BarstoreError
from barstore.store.base import flat_files
from markets import ROOT, days, keyed, run_barstore


@pytest.mark.parametrize("trials", [90, pytest.param(600, marks=pytest.mark.exhaustive)])
def test_every_seeded_damage_is_caught(build, monkeypatch, trials):
    monkeypatch.setattr(flat_files, "BLOCK_BYTES", 1000)
    store, rng = build(keyed(), lookback=4).path, np.random.default_rng(0)
    paths = sorted(store.iterdir())
    for number in range(trials):
        data = (path := paths[number % len(paths)]).read_bytes()
        at, kind = rng.integers(len(data)), rng.choice(["byte"] * 7 + ["cut", "grow", "delete"])
        changed = bytes([data[at] ^ rng.choice([1, 4, 32, 42, rng.integers(1, 256)])])
        path.unlink()
        if kind != "delete":
            ends = {"byte": changed + data[at + 1 :], "cut": b"", "grow": data[at:] + b"\n"}
            path.write_bytes(data[:at] + ends[kind])
        with pytest.raises(BarstoreError) as error:
            barstore.verify(store)
        assert error.value.exit_code == 1
        assert {finding["file"] for finding in error.value.facts["damage"]} == {path.name}
        path.write_bytes(data)
    assert barstore.verify(store)["ok"]


def test_a_damaged_block_is_named_with_its_instruments_and_days(build, monkeypatch):
    monkeypatch.setattr(flat_files, "BLOCK_BYTES", 8)
    store = build(days(A=[1, 2, 3, 4], B=[5, 6, 7, 8]), lookback=2).path
    assert barstore.verify(store)["ok"]
    with (store / "windows.f32").open("r+b") as file:
        file.seek(4 * 4)
        file.write(b"!")
    done = run_barstore("verify", store, "--json")
    assert (done.returncode, json.loads(done.stdout)["damage"][0]["instruments"]) == (1, ["B"])
    assert "block 2 (2 windows of B, from 2024-03-05 to 2024-03-06)" in done.stderr


@pytest.mark.parametrize("name", ["store-1", "store-2", "store-2-horizons", "store-3", "store-4"])
def test_a_store_of_each_format_verifies(name, tmp_path):
    assert barstore.verify(shutil.copytree(ROOT / "tests/fixtures" / name, tmp_path / name))["ok"]
