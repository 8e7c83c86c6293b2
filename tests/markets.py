"""Small markets to build stores from, and helpers that read and compare the stores."""

import datetime as dt
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.testing import assert_allclose, assert_array_equal

ROOT = Path(__file__).parents[1]
PANELS = ROOT.parent / "shared"


def minutes(**closes):
    """Return bars for consecutive minutes of one day, with these closes for each instrument."""
    return _bars(closes, "2024-03-01 09:31", "min")


def days(**closes):
    """Return one bar for each weekday from Monday 4 March 2024. None means a day without a bar."""
    bars = _bars(closes, "2024-03-04 15:00", "B")
    return bars[[close is not None for prices in closes.values() for close in prices]]


def _bars(closes, first, step):
    frames = [
        pd.DataFrame(
            {
                "date": pd.date_range(first, periods=len(prices), freq=step, unit="us"),
                "instrument": name,
                "close": np.array(prices, "float64"),
            }
        )
        for name, prices in closes.items()
    ]
    return pd.concat(frames, ignore_index=True)


def ragged(rng, *, missing=0.03):
    """Return a random market with irregular data.

    It has late listings, suspensions, short days, placeholder rows, negative prices, and the
    fraction `missing` of missing values.
    """
    calendar = pd.bdate_range("2024-01-01", periods=60, unit="us")[rng.random(60) < 0.6]
    clock = pd.to_timedelta(np.arange(570, 900, 30), "min")
    rows = []
    for name in rng.permutation(["A", "B", "b", "C1", "C10", "C2", "Ä"])[: rng.integers(2, 8)]:
        dates = calendar[rng.integers(15) * rng.integers(2) :]
        dates = dates[rng.random(len(dates)) < rng.choice([0.3, 0.9, 1])]
        rows += [(day + time, name) for day in dates for time in clock if rng.random() < 0.7]
    bars = pd.DataFrame(rows, columns=["date", "instrument"])
    count = len(bars)
    bars["close"] = rng.lognormal(3, 0.3, count).round(2) * rng.choice([1] * 60 + [0, -1], count)
    bars["volume"] = (rng.lognormal(6, 3, count) * rng.choice([1, 1, 0, -1], count)).round(1)
    bars["signal"] = rng.normal(size=count).round(rng.choice([0, 3, 12]))
    for name in ("close", "volume", "signal"):
        gaps = rng.random(count) < missing
        bars.loc[gaps, name] = rng.choice([np.nan, np.inf, -np.inf], gaps.sum())
    return bars


def random_settings(rng):
    """Return random build settings for a `ragged` market."""

    def maybe(value, probability=0.4):
        return value if rng.random() < probability else None

    def day(low, high):
        return dt.date(2024, 1, 1) + dt.timedelta(int(rng.integers(low, high)))

    settings = {
        "features": list(rng.permutation(["close", "volume", "signal"])[: rng.integers(1, 4)]),
        "lookback": int(rng.choice([1, 2, 5, 12, 30])),
        "horizon": int(rng.integers(1, 4)),
        "missing": str(rng.choice(["ffill", "ffill", "drop", "mean"])),
        "start": maybe(day(5, 35)),
        "end": maybe(day(65, 90)),
        "valid_from": maybe(day(50, 58), 0.7),
        "test_from": maybe(day(58, 70)),
        "max_gap": maybe(dt.timedelta(days=5), 0.2),
    }
    settings["log1p"] = [name for name in settings["features"] if rng.random() < 0.5]
    if settings["valid_from"] or settings["test_from"]:
        settings["embargo"] = int(rng.integers(3))
    settings["min_lookback"] = maybe(int(rng.integers(1, settings["lookback"] + 1)))
    at = [[dt.time(10, 30)], [dt.time(9, 45), dt.time(10), dt.time(14)]][rng.integers(2)]
    return settings | [{}, {"at": at}, {"every": int(rng.choice([1, 3, 40]))}][rng.integers(3)]


def keyed():
    """Return 7 instruments over 60 days, with three bars a day and three features.

    Some instruments are listed late or suspended. No two values are equal, so a value identifies
    its bar.
    """
    rng = np.random.default_rng(0)
    calendar = pd.bdate_range("2024-03-04", periods=60, unit="us")
    rows = [
        (day + pd.Timedelta(hours=hour), f"{number:06}")
        for number in range(7)
        for day in calendar[3 * number :]
        if rng.random() < 0.9
        for hour in (10, 12, 15)
    ]
    bars = pd.DataFrame(rows, columns=["date", "instrument"])
    return bars.assign(**{name: rng.lognormal(size=len(bars)) for name in ("close", "a", "b")})


def numbers(batches):
    """Return the window numbers in each batch. The batches must be dicts."""
    return [batch["index"].tolist() for batch in batches]


def flat(batches):
    """Return the items of all batches in one list."""
    return [item for batch in batches for item in batch]


def assert_is_from(store, batch):
    """Assert that a dict batch holds the store's windows, labels and keys at its indices."""
    rows = store.index.iloc[batch["index"].cpu().numpy()]
    assert_array_equal(batch["x"].cpu(), store.windows(rows.index))
    assert_array_equal(batch["labels"].cpu(), rows["label"].astype("float32"))
    assert_array_equal(batch["day"].cpu().numpy().astype("M8[D]"), rows["date"])
    assert [store.instruments[n] for n in batch["instrument"]] == rows["instrument"].tolist()


def write(bars, path, **options):
    """Write a frame or an Arrow table to a Parquet file, and return the path."""
    table = pa.Table.from_pandas(bars, preserve_index=False) if hasattr(bars, "iloc") else bars
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, **options)
    return path


def raw(store, feature=0):
    """Return one feature of every window, with the normalisation undone."""
    values = store.windows(slice(None))[..., feature].astype("float64")
    return (values * store.stats.std[feature] + store.stats.mean[feature]).round(3).tolist()


def contents(store):
    """Return the fingerprint, and the bytes of the data file and of the index."""
    files = [(store.path / name).read_bytes() for name in ("windows.f32", "index.arrow")]
    return store.fingerprint, *files


def assert_same_windows(store, other, tolerance=0):
    """Assert that two stores have equal indexes, and windows equal within `tolerance`."""
    pd.testing.assert_frame_equal(store.index, other.index, check_exact=True)
    assert_array_equal(store.entries.exit_time, other.entries.exit_time)
    assert_allclose(store.windows(slice(None)), other.windows(slice(None)), tolerance, tolerance)


def run_barstore(*words, **options):
    """Run the command line in a subprocess, and return the completed process."""
    command = [sys.executable, "-m", "barstore", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def trading(dates, *sessions, step="1min", names="A"):
    """Return bars within these sessions, such as "09:31-11:30", with a slowly rising close."""
    times = [
        time
        for date in dates
        for first, last in (session.split("-") for session in sessions)
        for time in pd.date_range(f"{date} {first}", f"{date} {last}", freq=step, unit="us")
    ]
    bars = pd.DataFrame(
        [(time, name) for name in names for time in sorted(times)], columns=["date", "instrument"]
    )
    return bars.assign(close=1000 + np.arange(len(bars)) / 4)


def decided(store, column="time"):
    """Return the decision time of each window as text, or its trading day for `column="date"`."""
    return store.index[column].dt.strftime("%m-%d" if column == "date" else "%m-%d %H:%M").tolist()


def notes(store):
    """Return the notes of the build report as one string."""
    return "\n".join(store.manifest.report["notes"])
