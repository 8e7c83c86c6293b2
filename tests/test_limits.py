"""Whatever a file holds, the outcome is a result or a BarstoreError."""

import gzip
import json
import shutil
import struct
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pytest

import barstore
from barstore import BarstoreError
from barstore.cli.summary import store_facts, store_lines
from barstore.pipeline.settings.build_options import BuildSettings
from barstore.store.base.flat_files import checksums
from barstore.store.format.manifest import STORE, fingerprint
from markets import days, keyed

pytestmark = pytest.mark.filterwarnings("ignore::barstore.BarstoreWarning")
ODD = [None, -1, 0, 2**62, 1e308, "", "../x", "@/dev/zero", [], [[]], {}, {"a": 1}, True]


def forge(store, change=lambda body: None):
    """Edits the manifest as its author could: with the right checksums."""
    body = STORE.read_manifest(store)
    body["files"] = {name: checksums(store / name) for name in body["files"]}
    body["fingerprint"] = fingerprint(body["settings"], body["stats"], body["files"])
    change(body)
    STORE.write_manifest(store / "manifest.json", body)


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.integers(1, 4)):
        at, size = rng.integers(len(data) + 1), rng.integers(3)
        data[at : at + rng.integers(3)] = rng.choice([*b'0919,;"\n\r:-./e \0\xff'], size).tolist()
    return bytes(data)


def use(store, tmp_path):
    for action in (
        lambda: barstore.verify(store),
        lambda: barstore.open(store).index,
        lambda: list(store_lines(store_facts(barstore.open(store)))),
        lambda: barstore.WindowDataset(store, "all", as_dict=True)[:],
        lambda: barstore.refit(store, tmp_path / "out", valid_from="2024-04-01", overwrite=True),
    ):
        with suppress(BarstoreError):
            action()


def test_a_forged_manifest(build, tmp_path):
    store, rng = build(keyed(), lookback=3, min_lookback=2).path, np.random.default_rng(0)
    text = (store / "manifest.json").read_bytes()

    def places(node):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            if isinstance(node[key], dict | list):
                yield from places(node[key])

    def change(body):
        node, key = (found := list(places(body)))[rng.integers(len(found))]
        node[key] = ODD[rng.integers(len(ODD))]

    for _ in range(200):
        (store / "manifest.json").write_bytes(text)
        forge(store, change)
        use(store, tmp_path)
        (store / "manifest.json").write_bytes(mutated(text, rng))
        with suppress(BarstoreError):
            barstore.open(store)


@pytest.mark.parametrize("name", ["index.arrow", "tail.arrow"])
def test_a_forged_arrow_file(build, tmp_path, name):
    store, rng = build(days(A=[1, 2, 3]), lookback=2, min_lookback=1).path, np.random.default_rng(0)
    data = (store / name).read_bytes()
    for _ in range(100):
        changed = bytearray(data)
        changed[rng.integers(len(data))] = rng.choice([0, 1, 127, 255])
        (store / name).unlink()
        (store / name).write_bytes(changed)
        forge(store)
        use(store, tmp_path)


def test_a_manifest_cannot_name_other_files_nor_an_index_be_a_bomb(build, tmp_path):
    store = build(days(A=[1, 2, 3]), lookback=2)
    other = shutil.copytree(store.path, tmp_path / "other")
    forge(other, lambda body: body["files"].update({"../x": body["files"]["tail.arrow"]}))
    with pytest.raises(BarstoreError, match="lists other files"):
        barstore.verify(other)
    options = pa.ipc.IpcWriteOptions(compression="zstd")
    with pa.ipc.new_file(tmp_path / "packed", store.table.schema, options=options) as writer:
        writer.write_batch(store.table)
    (tmp_path / "packed").replace(store.path / "index.arrow")
    forge(store.path)
    with pytest.raises(BarstoreError, match="compressed"):
        barstore.open(store.path)


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("FROM read_csv('{}')", "reads more than the sources"),
        ("COPY (SELECT 1) TO '{}'", "one SELECT"),
        ("@{}", "names a file"),
    ],
)
def test_a_stored_query_sees_only_the_sources(build, tmp_path, sql, message):
    bars = days(A=[1, 2, 3])
    bars.to_csv(private := tmp_path / "private.csv", index=False)
    store = build(bars[:2], lookback=2).path
    forge(store, lambda body: body["settings"].update(sql=sql.format(private)))
    for command in (barstore.append, barstore.audit):
        with pytest.raises(BarstoreError, match=message):
            command(store, bars)
    assert len(barstore.append(store, bars, sql=f"FROM read_csv('{private}')")) == 2


def test_each_stated_limit_is_refused(build, saved):
    header, bars = b"date,close\n2024-03-04,1\n", days(A=[1, 2])
    for source, settings, message in [
        (bars, {"lookback": 1_000_001}, "at most 1,000,000"),
        (bars, {"features": [f"f{n}" for n in range(4097)]}, "limit of 4,096"),
        (saved(header + b"1" * (3 << 20), "long.csv"), {}, "a line of over"),
        (saved(gzip.compress(header + b"2024-03-04,1\n" * 10**7), "A.csv.gz"), {}, "200 times"),
    ]:
        with pytest.raises(BarstoreError, match=message):
            build(source, **settings)
    store = build(bars, lookback=1).path
    with (store / "manifest.json").open("r+b") as file:
        file.truncate(100_000_001)
    with pytest.raises(BarstoreError, match="up to 100 MB"):
        barstore.open(store)


@pytest.mark.parametrize("name", ["A.csv", "sh600000.lc1"])
def test_fuzzed_bars(saved, tmp_path, name):
    rng = np.random.default_rng(0)
    data = b'Title\ndate;time;close;"volume"\n' + b"".join(
        b"14/03/2024;09:3%d;10,5;1.200\n" % n for n in range(4)
    )
    if name.endswith("lc1"):
        day = (2024 - 2004) * 2048 + 314
        data = b"".join(struct.pack("<HHfffffII", day, 571 + n, *[9.5] * 5, 7, 0) for n in range(4))
    outcomes = set()
    for _ in range(300):
        try:
            barstore.build(
                saved(mutated(data, rng), name), tmp_path / "s", lookback=1, dry_run=True
            )
            outcomes.add("read")
        except BarstoreError:
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}


def test_fuzzed_sizes_and_times():
    rng, parsed = np.random.default_rng(0), 0
    good = {"memory": b"1.5GB", "at": b"9:30,14:50", "max_gap": b"12h", "start": b"2024-03-01"}
    good |= {"resample": b"5m", "day_start": b"21:00", "clip": b"a=5", "time_format": b"%d/%m/%Y"}
    for name, text in list(good.items()) * 300:
        with suppress(BarstoreError):
            json.dumps(
                BuildSettings.of({name: mutated(text, rng).decode("latin1")}, None).to_json()
            )
            parsed += 1
    assert 100 < parsed < 2000
