"""The compiled kernels give the same results as the portable ones, bit for bit."""

import subprocess
import sys

import numpy as np
import pytest

import barstore
from barstore.kernels import portable
from barstore.pipeline.bars.spill.packing import HASH, TIME, PackedRun, Packing
from markets import minutes, ragged, write

compiled = pytest.importorskip("barstore.kernels.compiled")

EDGES = [
    0.0, -0.0, -1, 0.5, 655.35, 655.36, 65535, 65536, 2**31 - 1, 2**31, -(2**31), -(2**31) - 1,
    2**32, 2**32 + 5, 2**51, 2**53, 21474.83647, 1e-45, 1e-320, 3.5e38, 1e308, 0.1 + 0.2,
    np.nan, -np.nan, np.inf, -np.inf,
]  # fmt: skip
PLACE = np.dtype([(name, "i8") for name in ("segment", "base", "stride", "first")])
SIZES = [1, 2, 7, 8, 9, 10, 128, 129, 130, 255, 256, 257, 1000, 8192]


def run_both(name, *arguments):
    """Run a kernel in both modules and compare. Return its result and its arguments afterwards."""
    outcomes = []
    for module in (compiled, portable):
        copies = [value.copy() if isinstance(value, np.ndarray) else value for value in arguments]
        with np.errstate(all="ignore"):
            outcomes.append([getattr(module, name)(*copies), *copies])
    for actual, expected in zip(*outcomes, strict=True):
        if isinstance(actual, np.ndarray):
            np.testing.assert_array_equal(actual, expected)
        elif not isinstance(actual, list):
            assert actual == expected
    return outcomes[0]


def random_values(rng, *shape, edges=0.02):
    """Return rounded random values, of which the fraction `edges` are edge cases."""
    values = np.round(rng.lognormal(3, 3, shape), rng.integers(4))
    return np.where(rng.random(shape) < edges, rng.choice(EDGES, shape), values)


@pytest.mark.parametrize("codec", range(9))
def test_a_codec_takes_the_same_values_and_gives_them_back(codec):
    packing, accepted = Packing(0, (codec,)), 0
    for value in [*EDGES, *random_values(np.random.default_rng(codec), 100)]:
        values, results = np.array([1] * 300 + [value], float), []
        for module in (compiled, portable):
            run, missing = PackedRun(packing, 304), np.zeros(1, np.int64)
            module.pack([values], packing.fields[:TIME], run.data, 304, 2, missing)
            results.append((missing[0], missing[0] < 0 or run.column(0)[2:303].tobytes()))
        assert results[0] == results[1], value
        if missing[0] >= 0:
            where = np.array([(0, 0, 304, 2)], PLACE), np.array([[0, 0, 301]])
            fields, out = packing.fields[None, :TIME], np.zeros((1, 301))
            out = run_both("unpack", [run.data], fields, *where, out)[-1]
            np.testing.assert_array_equal(out[0], np.where(np.isfinite(values), values, np.nan))
            accepted += 1
    assert accepted > 3


@pytest.mark.parametrize("seed", range(5))
def test_unpacking_across_segments(seed):
    rng = np.random.default_rng(seed)
    packings = [Packing(n % 2, tuple(rng.integers(9, size=5)), True) for n in range(4)]
    segments = [np.frombuffer(rng.bytes(600 * p.row_bytes), np.uint8) for p in packings]
    fields, places = np.array([p.fields for p in packings]), []
    for segment, packing in enumerate(packings):  # two runs, each with two fragments
        places += [(segment, 0, 200, first) for first in (0, 150)]
        places += [(segment, 200 * packing.row_bytes, 400, first) for first in (0, 1)]
    order = rng.permutation(16)
    places, sizes = np.array(places, PLACE)[order], np.tile([150, 50, 1, 399], 4)[order]
    starts = np.append(0, np.cumsum(sizes))
    most = np.flatnonzero(rng.random(2400) < 0.97)
    for rows in (np.arange(2400), rng.integers(2400, size=999), np.arange(610, 620), most):
        count, *_, pieces = run_both("locate", starts, rows, np.zeros((len(rows), 3), np.int64))
        where = places, pieces[:count]
        found = [np.arange(count) + starts[fragment] + first for fragment, first, count in where[1]]
        np.testing.assert_array_equal(np.concatenate(found), rows)
        run_both("unpack", segments, fields.take([4, 0, 2], 1), *where, np.zeros((3, len(rows))))
        for field in (TIME, HASH):
            run_both("unpack_whole", segments, fields[:, [field]], *where, rows * 0)


@pytest.mark.parametrize("size", SIZES)
def test_hashes_logarithms_sums_and_rows(size):
    rng = np.random.default_rng(size)
    words = rng.integers(2**64, size=3 + size, dtype=np.uint64)
    times, out = words[3:].view(np.int64), np.zeros(size, np.uint32)
    run_both("hash_rows", times, list(random_values(rng, 3, size)), words[:3], out)
    run_both(
        "look_up", random_values(rng, size, edges=0.2), rng.random(65536), np.zeros(size, np.int64)
    )
    for starts in ([0], np.unique([0, *rng.integers(size, size=3)])):
        weights, outs = rng.integers(240, size=size) * 1.0, np.zeros((2, len(starts)))
        run_both("deviations", rng.lognormal(3, 3, size), weights, np.array(starts), *outs)
    for edges, limit in ((0, np.inf), (0.1, np.inf), (0.1, 0.1), (0, 3.0)):
        values, out = random_values(rng, size, edges=edges), np.zeros(size, np.float32)
        run_both("normalise", values, rng.normal(), rng.lognormal(), limit, out)
    for width in (1, 4, 11):
        columns = rng.random((width, size + 5), np.float32)
        run_both("transpose", columns, np.zeros((size, width), np.float32))


@pytest.mark.skipif(not hasattr(compiled, "stream"), reason="x86 only")
@pytest.mark.parametrize(("lookback", "cache"), [(1, "none"), (17, "none"), (64, "ram")])
def test_streamed_batches_are_the_stores_windows(build, monkeypatch, lookback, cache):
    calls = []
    monkeypatch.setattr("barstore.train.dataset.gather._STREAM_BYTES", 0)
    monkeypatch.setattr(
        "barstore.train.dataset.gather._stream", lambda *args: calls.append(compiled.stream(*args))
    )
    store = build(minutes(A=range(1, 200)), lookback=lookback, every=1)
    dataset = barstore.WindowDataset(store, "all", labelled=False)
    batches = [x for x, _ in barstore.loader(dataset, 50, device="cpu", cache=cache)]
    assert len(calls) == len(batches)
    np.testing.assert_array_equal(np.concatenate(batches), store.windows(slice(None)))
    out = np.empty_like(store.rows[None, :lookback])
    for start in (-1, len(store.rows) - lookback + 1):
        with pytest.raises(IndexError):
            compiled.stream(store.rows, store.rows[0].nbytes, np.array([start]), out, np.array([0]))
    with pytest.raises(IndexError):
        compiled.stream(store.rows, store.rows[0].nbytes, np.array([0]), out, np.array([1]))


def test_arrays_that_do_not_match_are_refused():
    packing, zero, out = Packing(0, (8,)), np.zeros(1, np.int64), np.zeros(1)
    run, fields, piece = PackedRun(packing, 8).data, packing.fields[:1], np.array([0, 0, 1])
    place = np.array([(0, 0, 8, 7)], PLACE)
    compiled.unpack([run], fields, place, piece, out)
    for row in (-1, 4, 2**62):
        with pytest.raises(IndexError):
            compiled.locate(np.array([0, 4]), zero + row, piece * 0)
    for wrong in (
        lambda: compiled.unpack([run], fields + np.array([1, 0, 0]), place, piece, out),
        lambda: compiled.unpack([run], fields, place, np.array([0, 1, 1]), out),
        lambda: compiled.unpack([run], fields, place, np.array([1, 0, 1]), out),
        lambda: compiled.unpack([run], fields, np.array([(1, 0, 8, 0)], PLACE), piece, out),
        lambda: compiled.unpack([run], fields, np.array([(0, 8, 8, 0)], PLACE), piece, out),
        lambda: compiled.unpack([run], fields, place, piece, np.zeros(2)),
        lambda: compiled.pack([np.zeros(5)], fields, run, 8, 4, zero),
        lambda: compiled.pack([np.zeros(5)], fields, run, 16, 0, zero),
        lambda: compiled.pack([np.zeros(8)[::2]], fields, run, 8, 0, zero),
        lambda: compiled.pack([np.zeros(4, np.float32)], fields, run, 8, 0, zero),
        lambda: compiled.deviations(out, out, zero + 1, out, out),
        lambda: compiled.normalise(np.zeros(4), 0, 1, 1, np.zeros(3, np.float32)),
        lambda: compiled.transpose(np.zeros((2, 3), np.float32), np.zeros((4, 2), np.float32)),
    ):
        with pytest.raises(ValueError, match=r"do not match|contiguous"):
            wrong()


@pytest.mark.filterwarnings("ignore::barstore.BarstoreWarning")
def test_a_build_without_a_compiler_has_the_same_fingerprint(tmp_path):
    source = write(ragged(np.random.default_rng(0)), tmp_path / "bars.parquet")
    program = (
        "import sys; sys.modules['barstore.kernels.compiled'] = None; import barstore.kernels as k;"
        "import barstore; assert k.kernels is k.portable;"
        "print(barstore.build(*sys.argv[1:], lookback=3, every=2).fingerprint)"
    )
    command = [sys.executable, "-c", program, source, tmp_path / "portable"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    store = barstore.build(source, tmp_path / "compiled", lookback=3, every=2)
    assert printed.strip() == store.fingerprint
    hashes = [(tmp_path / name / "marks.u32").read_bytes() for name in ("portable", "compiled")]
    assert hashes[0] == hashes[1]


@pytest.mark.parametrize("distinct", [1, 5, 2**62])
@pytest.mark.parametrize("size", [0, 1, 7, 1000])
def test_ranges_are_merged_by_time_with_ties_in_order(size, distinct):
    rng = np.random.default_rng(size)
    records = rng.integers(-distinct, distinct, (4 * size, 3))
    starts, sizes = np.array([3, 0, 2]) * size, np.array([size, size // 2, 0])
    out = run_both("merge", records, starts, sizes, np.zeros((5, sizes.sum()), np.int64))[-1]
    rows = [*range(3 * size, 4 * size), *range(size // 2)]
    assert out[3].tolist() == sorted(rows, key=lambda row: records[row, 0])
    np.testing.assert_array_equal(out[:3].T, records[out[3]])
    with pytest.raises(ValueError, match="do not match"):
        compiled.merge(records, starts + 1, sizes, out)
