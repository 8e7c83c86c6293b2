import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_array_equal
from torch.utils.data import DataLoader, default_collate

import barstore
from barstore import BarstoreError, BarstoreWarning, WindowDataset
from barstore.store.format.manifest import Stats
from barstore.train.dataset import contexts
from markets import days, keyed, minutes, trading

pytestmark = pytest.mark.filterwarnings("ignore:.*is constant", "ignore:no window has an exit")


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(contexts, "_WINDOWS_AT_ONCE", 13)


def latest_by_pandas(store, context, age):
    """Return the context's window number for each window of the store that has one."""
    own, other = (each.index.reset_index() for each in (store, context))
    both = pd.merge_asof(own, other, on="time", by="instrument").dropna(subset="index_y")
    calendar = np.union1d(own["date"], other["date"])
    ages = calendar.searchsorted(both["date_x"]) - calendar.searchsorted(both["date_y"])
    return both[ages <= age].set_index("index_x")["index_y"].astype(int)


@pytest.mark.parametrize("seed", range(4))
def test_a_context_is_the_instruments_latest_window_and_never_a_later_one(build, seed):
    rng, dates = np.random.default_rng(seed), pd.bdate_range("2024-03-04", periods=12).astype(str)
    bars = trading(dates, "09:01-09:06", "21:01-21:03", names="ABCDE")
    bars["close"] = rng.lognormal(size=len(bars))

    def ragged(names):
        days = bars["instrument"] + bars["date"].astype(str).str[:10]
        suspended = days.isin(rng.choice(days.unique(), 20)) & (bars["instrument"] != "C")
        return bars[bars["instrument"].isin([*names]) & ~suspended & (rng.random(len(bars)) < 0.9)]

    kinds = [{"every": 1, "lookback": 1}, {"lookback": 3}][:: 1 if seed % 2 else -1]
    store, context = (
        build(ragged(names), day_start="21:00", **kind)
        for names, kind in zip(["ABCD", "BCDE"], kinds, strict=True)
    )
    options = {"labelled": False, "as_dict": True, "with_age": seed // 2}
    dataset = WindowDataset(store, context={"other": context}, **options)
    expected, batch = latest_by_pandas(store, context, seed // 2), dataset[:]
    assert batch["index"].tolist() == expected.index.tolist()
    assert_array_equal(batch["x"]["other"], context.windows(expected.to_numpy()))
    assert_array_equal(batch["x"]["main"], store.windows(expected.index))
    assert dataset.without_context == len(store) - len(expected) > 0


@pytest.fixture
def daily(build):
    return build(keyed(), lookback=4, min_lookback=2, features="a,b")


@pytest.mark.parametrize("as_dict", [False, True])
def test_every_way_of_loading_gives_the_same_samples(keyed_store, daily, device, as_dict):
    options = {"as_dict": as_dict, "window_norm": "a=zscore", "end": "2024-03-25"}
    dataset = WindowDataset(keyed_store, context={"daily": daily.path}, **options)
    state = pickle.dumps(dataset)
    assert len(state) < 10_000
    expected = default_collate([dataset[n] for n in range(len(dataset))])
    x, mask = (expected["x"], expected["mask"]) if as_dict else expected[::2]
    assert (x["main"].shape[1:], x["daily"].shape[1:], list(mask)) == ((6, 3), (4, 2), ["daily"])
    assert x["daily"][..., 0].sum(1).abs().max() < 1e-5
    for batches in (
        DataLoader(pickle.loads(state), 999),
        DataLoader(dataset, 999, num_workers=1),
        DataLoader(dataset, 999, collate_fn=lambda samples: default_collate(list(samples))),
        DataLoader(dataset + dataset, batch_sampler=[range(len(dataset))]),
        barstore.loader(dataset, 999, device=device, cache="device"),
    ):
        [batch] = batches
        torch.testing.assert_close(batch, expected, check_device=False)
    for sampler in (barstore.DaySampler(dataset), barstore.BlockSampler(dataset, 7)):
        batches = barstore.loader(dataset, sampler=sampler, augment=barstore.Augment(mixup=0.2))
        assert sum(len(batch["x" if as_dict else 0]["daily"]) for batch in batches) == len(dataset)


def test_a_contexts_statistics_change_in_one_dataset_only(keyed_store, daily):
    dataset = WindowDataset(keyed_store, context={"daily": daily})
    other = dataset.subset([-1])
    other.normalise_by(Stats(daily.stats.mean, daily.stats.std * 2), "daily")
    torch.testing.assert_close(other[0][0], dataset[-1][0] | {"daily": dataset[-1][0]["daily"] / 2})


def last_closes(store, context):
    x = WindowDataset(store, labelled=False, context={"other": context})[:][0]
    return x["main"][:, -1, 0].tolist(), x["other"][:, -1, 0].tolist()


def test_a_bar_with_only_a_date_is_known_when_its_day_has_ended(build):
    plain, bars = {"lookback": 1, "normalise": "none"}, days(A=[1, 2, 3])
    dated = build(bars.assign(date=bars["date"].dt.normalize()), **plain)
    assert last_closes(build(bars, **plain), dated) == ([2, 3], [1, 2])
    assert last_closes(dated, dated) == ([1, 2, 3], [1, 2, 3])


@pytest.mark.parametrize("text", [False, True])
def test_no_context_comes_from_the_second_pass_of_a_repeated_hour(build, text):
    times = pd.date_range("2024-11-03 00:00", periods=20, freq="15min", tz="America/New_York")
    bars = pd.DataFrame({"date": times.astype(str) if text else times, "close": range(1, 21)})
    plain = {"lookback": 1, "every": 1, "normalise": "none", "stamp": "end"}
    store, context = (build(part.assign(instrument="A"), **plain) for part in (bars, bars[::3]))
    own, other = last_closes(store, context)
    assert own == list(range(1, 21))
    assert other == [1, 1, 1, *[4] * 9, 13, 13, 13, 16, 16, 16, 19, 19]


@pytest.mark.parametrize(
    ("bars", "settings", "message"),
    [
        (minutes(a=[1, 2, 3]), {}, "it has the instruments 'a', and the store has 'A'"),
        (minutes(A=[1, 2, 3]), {"tz": "Asia/Tokyo"}, "in Asia/Tokyo, and the store's in UTC"),
        (minutes(A=[1, 2, 3]), {}, "may end later than they say; build it with --stamp"),
        (days(A=[1, 2]), {"stamp": "end"}, "none of the 1 chosen windows.*run from 2024-03-04"),
    ],
)
def test_stores_that_do_not_fit_are_refused(build, bars, settings, message):
    store = build(minutes(A=[1, 2, 3]), lookback=1, tz="UTC", stamp="start")
    with pytest.raises(BarstoreError, match=message):
        WindowDataset(store, labelled=False, context={"c": build(bars, lookback=1, **settings)})


def test_longer_bars_of_an_unknown_stamp_get_a_warning(build):
    bars = minutes(A=range(1, 30))
    store, context = (build(part, lookback=1, every=1) for part in (bars, bars[::5]))
    with pytest.warns(BarstoreWarning, match="its windows hold the future"):
        WindowDataset(store, context={"slow": context})
    for wrong, message in (({"main": store}, "name the context otherwise"), ([store], "must name")):
        with pytest.raises(BarstoreError, match=message):
            WindowDataset(store, context=wrong)
