"""Missing and extreme values, the statistics, log1p, and how the spill packs values."""

import numpy as np
import pyarrow as pa
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

from barstore import BarstoreError, BarstoreWarning
from barstore.pipeline.bars.spill.packing import PackedRun, Packing
from barstore.pipeline.bars.spill.reader import _PLACE, SpillRows
from barstore.pipeline.features.log1p import signed_log1p
from markets import contents, days, minutes, ragged, raw

X = {"features": ["x"], "lookback": 1, "every": 1}


def with_x(values, kind=None):
    """Return daily bars of one instrument, with these values in the column x."""
    bars = pa.Table.from_pandas(days(A=[1] * len(values)))
    return bars.append_column("x", pa.array(values, kind))


def stored_values(store):
    return store.windows(slice(None)).ravel()


def test_null_nan_and_infinities_take_the_previous_value_and_are_counted(build):
    store = build(with_x([1, None, nan, inf, -inf, 3]), **X)
    assert raw(store) == [[1], [1], [1], [1], [1], [3]]
    assert store.manifest.report["missing_cells"] == {"x": 4}
    assert_allclose([store.stats.mean[0], store.stats.std[0]], [8 / 6, np.std([1] * 5 + [3])])


def test_a_value_is_never_filled_from_later_or_from_another_instrument(build):
    store = build(minutes(A=[1, 2], B=[nan, 5, 6]), lookback=1, every=1)
    assert raw(store) == [[1], [2], [5], [6]]
    assert store.manifest.report["left_out"]["missing_cell"] == 1


def test_the_other_policies_for_missing_values(build):
    bars = with_x([1, None, 3, 8, 4])
    assert raw(build(bars, **X | {"lookback": 2}, missing="drop")) == [[3, 8], [8, 4]]
    assert raw(build(bars, **X, missing="mean")) == [[1], [4], [3], [8], [4]]
    with pytest.raises(BarstoreError, match="A has no x at 2024-03-05 15:00:00"):
        build(bars, **X, missing="error")


def test_a_constant_feature_gets_a_deviation_of_one(build):
    bars = with_x([0.1] * 1000 + [0.2])
    with pytest.warns(BarstoreWarning, match="x is constant"):
        store = build(bars, **X, valid_from=bars["date"][-1].as_py().date())
    assert_array_equal(stored_values(store), np.float32([0] * 1000 + [0.1]))


def test_a_level_that_dwarfs_the_spread_loses_nothing(build):
    store = build(with_x([1e9, 1e9 + 1, 1e9 + 2]), **X)
    assert_allclose(stored_values(store), [-1.2247449, 0, 1.2247449], rtol=1e-6)


def test_large_values_neither_wrap_nor_overflow(build):
    assert build(with_x([4 * 10**9, 0], pa.int64()), **X).stats.mean == [2e9]
    assert_allclose(stored_values(build(with_x([1e20, 3e20], pa.float32()), **X)), [-1, 1])
    with pytest.warns(BarstoreWarning, match="2 values beyond float32"):
        store = build(with_x([1, 3, 1e300, -1e300]), **X, valid_from="2024-03-06")
    largest = np.finfo("float32").max
    assert_array_equal(stored_values(store), [-1, 1, largest, -largest])


def test_training_values_too_large_for_a_deviation_are_refused(build):
    with pytest.raises(BarstoreError, match=r"\bx .*1e150"):
        build(with_x([1, 1e300]), **X)


def test_a_bar_in_three_windows_counts_three_times(build):
    store = build(minutes(A=[1, 2, 10, 4, 5]), lookback=3, every=1)
    stacked = np.array([[1, 2, 10], [2, 10, 4], [10, 4, 5]])
    assert_allclose([store.stats.mean[0], store.stats.std[0]], [stacked.mean(), stacked.std()])


@pytest.mark.filterwarnings("ignore:prices jump")
def test_bars_after_the_split_do_not_touch_statistics_or_training_windows(build):
    bars = ragged(np.random.default_rng(0))
    changed = bars.copy()
    changed.loc[bars["date"] >= "2024-02-20", ["close", "volume", "signal"]] *= np.pi * 1e7
    changed.loc[bars["date"] >= "2024-03-10", "instrument"] += " renamed"
    one, other = (build(market, lookback=9, valid_from="2024-02-20") for market in (bars, changed))
    assert one.manifest.stats == other.manifest.stats
    before = np.flatnonzero(one.index["date"] < "2024-02-20")
    assert one.windows(before).tobytes() == other.windows(before).tobytes()
    assert one.fingerprint != other.fingerprint


def test_stats_from_takes_features_and_statistics_from_another_store(build):
    bars = ragged(np.random.default_rng(1))
    first = build(bars, features="signal,volume", log1p="signal", lookback=5)
    assert contents(build(bars, lookback=5, stats_from=first.path)) == contents(first)
    later = build(bars, lookback=5, stats_from=first.path, start="2024-03-01")
    assert later.manifest.stats == first.manifest.stats
    assert_array_equal(later.windows(slice(None)), first.windows(slice(-len(later), None)))
    with pytest.raises(BarstoreError, match=r"--log1p .*volume.*signal"):
        build(bars, lookback=5, stats_from=first.path, log1p="volume")


def test_log1p_keeps_the_sign_and_tiny_values():
    values = np.array([0, 1e-20, -1e-9, 0.5, 1, -3, 4e9, 1e300, nan])
    signed_log1p(found := values.copy())
    assert_allclose(found, np.sign(values) * np.log1p(np.abs(values)), rtol=1e-15)


def test_looking_up_log1p_gives_the_same_bits_as_computing_it():
    values = [*range(0, 2**20, 97), 2**20 - 1, 2**20, -1, 0.5, nan]
    signed_log1p(looked_up := np.array(values))
    signed_log1p(computed := np.array([1.5] * 256 + values))
    assert looked_up.tobytes() == computed[256:].tobytes()


def test_log1p_of_a_value_does_not_depend_on_its_neighbours():
    values = np.array([*range(0, 2**20, 9973), -1, 0.5, -1e-9, -7.25, nan] * 3)
    alone = values.copy()
    for n in range(len(alone)):
        signed_log1p(alone[n : n + 1])
    signed_log1p(values)
    assert values.tobytes() == alone.tobytes()


@pytest.mark.parametrize(
    ("values", "width"),
    [
        ([0, 65535], 2),
        ([10.01, 655.35], 2),
        ([-1, 65536], 4),
        ([1.07123, 655.36], 4),
        ([0.5, nan], 4),
        ([0.1, nan], 8),
        ([2**31 + 1, 0], 8),
        ([0.1 + 0.2, 1e300], 8),
    ],
)
def test_packing_is_narrow_and_lossless(values, width):
    times, values = np.array([-1, 60_000_000]), np.array(values, "float64")
    packing, wider = None, Packing.narrowest(1)
    while wider != packing:
        run = PackedRun(packing := wider, 2)
        wider, _ = run.append(times, [values])
    assert run.column(0).itemsize == width
    place = np.array([(0, 0, run.stride, 0)], _PLACE)
    rows = SpillRows([run.data], packing.fields[None], np.array([0, 2]), place, np.arange(2))
    assert_array_equal(rows.column(0), values)
    assert_array_equal(rows.times(), times)
    assert_array_equal(run.times(), times)
