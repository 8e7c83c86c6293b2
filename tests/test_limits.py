"""Whatever a file holds, reading it gives a result or a BarstoreError, and never another error."""

import gzip
import json
import shutil
import struct
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

import barstore
from barstore import BarstoreError
from barstore.cli.summary import store_facts, store_lines
from barstore.pipeline.settings.build_options import BuildSettings
from barstore.store.base.flat_files import checksums
from barstore.store.format.manifest import STORE, fingerprint
from grids import seeds
from markets import days, keyed

pytestmark = pytest.mark.filterwarnings("ignore::barstore.BarstoreWarning")
ODD_VALUES = [None, -1, 0, 2**62, 1e308, "", "../x", "@/dev/zero", [], [[]], {}, {"a": 1}, True]
USES = {
    "verify": lambda store: barstore.verify(store),
    "index": lambda store: barstore.open(store).index,
    "inspect": lambda store: list(store_lines(store_facts(barstore.open(store)))),
    "dataset": lambda store: barstore.WindowDataset(store, "all", as_dict=True)[:],
    "refit": lambda store: barstore.refit(
        store, store.with_name("refitted"), valid_from="2024-04-01", overwrite=True
    ),
}


def forge(store, change=lambda body: None):
    """Change the manifest as a forger would: so that its checksums are still correct."""
    body = STORE.read_manifest(store)
    body["files"] = {name: checksums(store / name) for name in body["files"]}
    body["fingerprint"] = fingerprint(body["settings"], body["stats"], body["files"])
    change(body)
    STORE.write_manifest(store / "manifest.json", body)


def mutated(data, rng):
    """Return `data` with a few bytes inserted, removed or replaced."""
    data = bytearray(data)
    for _ in range(rng.integers(1, 4)):
        at, size = rng.integers(len(data) + 1), rng.integers(3)
        data[at : at + rng.integers(3)] = rng.choice([*b'0919,;"\n\r:-./e \0\xff'], size).tolist()
    return bytes(data)


def is_accepted(function, *arguments, **keywords):
    """Return whether the call ends without a BarstoreError. Any other error fails the test."""
    try:
        function(*arguments, **keywords)
    except BarstoreError:
        return False
    return True


def accepted_uses(store):
    """Try every use of the store, and return the names of those that accept it."""
    return [name for name, use in USES.items() if is_accepted(use, store)]


@pytest.mark.parametrize("seed", seeds(5, default=1))
def test_a_forged_manifest(build, seed):
    store, rng = build(keyed(), lookback=3, min_lookback=2).path, np.random.default_rng(seed)
    original = (store / "manifest.json").read_bytes()
    forge(store)
    assert accepted_uses(store) == list(USES)

    def entries(node):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            if isinstance(node[key], dict | list):
                yield from entries(node[key])

    def change_one_entry(body):
        node, key = (found := list(entries(body)))[rng.integers(len(found))]
        node[key] = ODD_VALUES[rng.integers(len(ODD_VALUES))]

    accepted, trials = Counter(), 80
    for _ in range(trials):
        (store / "manifest.json").write_bytes(original)
        forge(store, change_one_entry)
        accepted.update(accepted_uses(store))
        (store / "manifest.json").write_bytes(text := mutated(original, rng))
        if is_accepted(barstore.open, store):
            assert json.loads(text) == json.loads(original)  # only white space has changed
    # Some changes are harmless. They show that forged values get past the checksums.
    assert all(0 < accepted[name] < trials for name in USES), accepted


@pytest.mark.parametrize("seed", seeds(5, default=1))
@pytest.mark.parametrize(("name", "reader"), [("index.arrow", "verify"), ("tail.arrow", "refit")])
def test_a_forged_arrow_file(build, name, reader, seed):
    store = build(days(A=[1, 2, 3]), lookback=2, min_lookback=1).path
    original, rng = (store / name).read_bytes(), np.random.default_rng(seed)
    forge(store)
    assert accepted_uses(store) == list(USES)
    accepted, trials = Counter(), 40
    for _ in range(trials):
        changed = bytearray(original)
        while changed == original:
            changed[rng.integers(len(original))] = rng.choice([0, 1, 127, 255])
        (store / name).unlink()  # the old file may still be mapped
        (store / name).write_bytes(changed)
        forge(store)
        accepted.update(accepted_uses(store))
    assert all(accepted[use] > 0 for use in USES), accepted
    assert accepted[reader] < trials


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
        ("FROM read_csv('{}')", "more than the sources"),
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
    repeats = gzip.compress(header + b"2024-03-04,1\n" * 3_000_000)
    for source, settings, message in [
        (bars, {"lookback": 1_000_001}, "--lookback .*1,000,000"),
        (bars, {"features": [f"f{n}" for n in range(4097)]}, "4,096"),
        (
            saved(header + b"1" * (3 << 20), "long.csv"),
            {},
            r"long\.csv.* line .*(1,048,576 bytes|1 MiB)",
        ),
        (saved(repeats, "A.csv.gz"), {}, "200 times"),
    ]:
        with pytest.raises(BarstoreError, match=message):
            build(source, **settings)
    store = build(bars, lookback=1).path
    with (store / "manifest.json").open("r+b") as file:
        file.truncate(100_000_001)
    with pytest.raises(BarstoreError, match="100 MB"):
        barstore.open(store)


@pytest.mark.parametrize("seed", seeds(5, default=1))
@pytest.mark.parametrize("name", ["A.csv", "sh600000.lc1"])
def test_fuzzed_bars(saved, tmp_path, name, seed):
    data = b'Title\ndate;time;close;"volume"\n' + b"".join(
        b"14/03/2024;09:3%d;10,5;1.200\n" % n for n in range(4)
    )
    if name.endswith("lc1"):
        day = (2024 - 2004) * 2048 + 314
        data = b"".join(struct.pack("<HHfffffII", day, 571 + n, *[9.5] * 5, 7, 0) for n in range(4))

    def is_read(content):
        source = saved(content, name)
        return is_accepted(barstore.build, source, tmp_path / "store", lookback=1, dry_run=True)

    rng = np.random.default_rng(seed)
    assert {is_read(mutated(data, rng)) for _ in range(80)} == {True, False}


@pytest.mark.parametrize(
    ("name", "valid"),
    [
        ("memory", b"1.5GB"),
        ("at", b"9:30,14:50"),
        ("max_gap", b"12h"),
        ("start", b"2024-03-01"),
        ("resample", b"5m"),
        ("day_start", b"21:00"),
        ("clip", b"a=5"),
        ("time_format", b"%d/%m/%Y"),
    ],
)
def test_fuzzed_sizes_and_times(name, valid):
    def parse(text):
        json.dumps(BuildSettings.of({name: text.decode("latin1")}, None).to_json())

    rng = np.random.default_rng(0)
    assert {is_accepted(parse, mutated(valid, rng)) for _ in range(300)} == {True, False}
