"""`append --on-change`: corrected and late bars, and revised tables."""

import numpy as np
import pandas as pd
import pytest

import barstore
from barstore.errors import BarstoreWarning, InputError, NoWindowError
from barstore.pipeline.append.append import append_bars
from barstore.pipeline.sources.scan.scanner import Scanner
from barstore.staging import StagingFolder
from grids import seeds
from markets import assert_same_windows, contents, ragged, random_settings, trading, write

pytestmark = pytest.mark.filterwarnings("ignore::barstore.errors.BarstoreWarning")
DAYS = pd.bdate_range("2024-03-04", periods=20).strftime("%Y-%m-%d").tolist()
LOOKBACK = {"lookback": 3, "log1p": "none"}


def deliver(bars, folder):
    """Write a file for each day, and leave alone those that would not change."""
    wanted = {f"{day}.parquet": rows for day, rows in bars.groupby(bars["date"].dt.date)}
    for path in folder.glob("*.parquet"):
        if path.name not in wanted:
            path.unlink()
    for name, rows in wanted.items():
        path, rows = folder / name, rows.reset_index(drop=True)
        if not path.exists() or not pd.read_parquet(path).equals(rows):
            write(rows, path)
    return folder


def at(bars, name, time):
    return (bars["instrument"] == name) & (bars["date"] == time)


def update(store, source, on_change, **options):
    return append_bars(store.path, source, {"on_change": on_change, **options})


@pytest.fixture
def bars():
    return trading(DAYS, "09:31-09:34", names="AB")


@pytest.fixture
def store(bars, tmp_path):
    """A store of all days but the last."""
    source = deliver(bars[bars["date"] < DAYS[-1]], tmp_path / "bars")
    return barstore.build(source, tmp_path / "store", **LOOKBACK)


def revised(rng, bars, unseen):
    """Return the bars after a vendor's corrections, and some of the `unseen` ones with them."""
    days = np.unique(bars["date"].dt.normalize())
    recent = bars["date"] >= days[-rng.choice([1, 2, 4, 4, len(days)])]
    bars = bars.copy()
    bars.loc[recent & (rng.random(len(bars)) < rng.choice([0, 0.05])), "close"] += 1
    bars.loc[recent & (rng.random(len(bars)) < rng.choice([0, 0.05])), "signal"] = np.nan
    bars = bars[
        ~recent
        | (rng.random(len(bars)) > rng.choice([0, 0.05]))
        | ~bars["date"].dt.date.duplicated()
    ]
    arrives = unseen["date"].between(days[-4], days[-1] + pd.Timedelta(days=rng.integers(5)))
    return pd.concat([bars, unseen[arrives]]).sort_index(), unseen[~arrives]


def side_options(rng, bars, folder):
    """Write a universe, labels and a side table, and return options that use some of them."""
    keys = bars.assign(date=bars["date"].dt.normalize())[["date", "instrument"]].drop_duplicates()
    members = keys[(rng.random(len(keys)) < 0.8) | ~keys["date"].duplicated()]
    values = keys.assign(value=rng.normal(size=len(keys)))
    tables = {"universe": members, "labels": values, "join": values.rename(columns={"value": "pe"})}
    chances = {"universe": 0.3, "labels": 0.2, "join": 0.1}
    return {
        name: write(table, folder / f"{name}.parquet")
        for name, table in tables.items()
        if rng.random() < chances[name]
    }


@pytest.mark.parametrize("seed", seeds(60, default=4))
def test_a_rebuild_has_the_fingerprint_of_a_fresh_build(seed, tmp_path):
    rng = np.random.default_rng(seed)
    market, options = ragged(rng, missing=rng.choice([0, 0.03])), random_settings(rng)
    days = np.unique(market["date"].dt.normalize())
    market = market[(market["instrument"] != "B") | ~market["date"].between(days[-16], days[-6])]
    tables = side_options(rng, market, tmp_path)
    options |= tables | {"end": None, "threads": 1, "chunk_size": rng.choice([1, 100])}
    if seed % 4:  # then most of the store can be kept
        options |= {"start": None, "every": None, "tz": [None, "Asia/Tokyo"][seed % 5 == 0]}
    elif seed % 8:
        options |= {"resample": "1h", "stamp": "end", "sessions": "09:00-15:00"}
    if seed % 8 == 0 or "join" in tables:
        rank = (
            "cs_rank(ema(close, 4) - lag(pe, 1))" if "join" in tables else "cs_rank(ema(close, 4))"
        )
        options |= {"derive": {"d": rank}, "features": ["d", *options["features"]]}
    is_seen = (market["date"] < days[-7]) & (rng.random(len(market)) > 0.03)
    bars, unseen, folder = market[is_seen], market[~is_seen], tmp_path / "bars"
    try:
        store = barstore.build(deliver(bars, folder), tmp_path / "store", **options)
    except NoWindowError:
        pytest.skip("these settings leave no window")
    for evening in range(3):
        bars, unseen = revised(rng, bars, unseen)
        if rng.random() < 0.4:
            store = barstore.append(store.path, deliver(bars, folder), on_change="keep")
            bars, unseen = revised(rng, bars, unseen)
        for path in tables.values():
            table = pd.read_parquet(path)
            day = table["date"] == days[rng.choice([-8, -9, 5])]
            write(table[~(day & table["date"].duplicated() & (rng.random(len(table)) < 0.3))], path)
        fresh = barstore.build(
            deliver(bars, folder), tmp_path / f"fresh{evening}", **options, stats_from=store.path
        )
        store = barstore.append(store.path, folder, on_change="rebuild", threads=1)
        assert contents(store) == contents(fresh)
    barstore.verify(store)
    later = pd.concat([bars, unseen[unseen["date"] > bars["date"].max()]])
    fresh = barstore.build(later, tmp_path / "last", **options, stats_from=store.path)
    assert_same_windows(barstore.append(store.path, deliver(later, folder)), fresh)


@pytest.mark.parametrize("appended", [False, True])
def test_a_recent_correction_reads_only_recent_files(store, bars, tmp_path, monkeypatch, appended):
    if appended:
        store = barstore.append(store, deliver(bars, tmp_path / "bars"))
    bars.loc[at(bars, "B", f"{DAYS[-3]} 09:33"), "close"] = 7
    fresh = barstore.build(bars, tmp_path / "fresh", stats_from=store.path, **LOOKBACK)
    scanned, batches = set(), Scanner.batches

    def noting(self, task, counts):
        scanned.update(mapped.table.file.path.stem for mapped in task.tables)
        return batches(self, task, counts)

    monkeypatch.setattr(Scanner, "batches", noting)
    store, added = update(store, deliver(bars, tmp_path / "bars"), "rebuild")
    assert contents(store) == contents(fresh)
    assert (added["rebuilt_since"], sorted(scanned)) == (DAYS[-6], DAYS[-8:])
    for key in ("source_rows", "days", "last_day", "labelled", "splits", "files"):
        found, wanted = store.manifest.report[key], fresh.manifest.report[key]
        assert key == "files" or found == wanted or wanted.items() <= found.items()
    scanned.clear()
    assert "rebuilt_since" not in update(store, tmp_path / "bars", "rebuild")[1]
    assert not scanned


@pytest.mark.parametrize(("day", "old"), [(DAYS[-2], 1018.5), (DAYS[2], 1002.5)])
def test_each_choice_gives_an_account_of_a_corrected_bar(store, bars, tmp_path, day, old):
    bars.loc[at(bars, "A", f"{day} 09:33"), "close"] = 7
    source, before = deliver(bars, tmp_path / "bars"), contents(store)
    with pytest.raises(
        InputError, match=f"for A on {day}. A at {day} 09:33:00 went from close {old} to 7"
    ):
        barstore.append(store.path, source)
    assert contents(barstore.open(store.path)) == before
    with pytest.warns(BarstoreWarning, match="1 bar changed or came late for A.*ignored"):
        kept, added = update(store, source, "keep")
    assert (added["bars"], added["ignored"]) == (8, 1)
    original = trading(DAYS, "09:31-09:34", names="AB")
    assert_same_windows(
        kept, barstore.build(original, tmp_path / "a", stats_from=store.path, **LOOKBACK)
    )
    assert update(store, source, "keep")[1]["ignored"] == 1
    [change] = update(store, source, "rebuild")[1]["changes"]
    assert (change["count"], change["instruments"], change["days"]) == (1, ["A"], [day])
    [example] = change["examples"]
    assert (example["old"], example["new"]) == ({"close": old}, {"close": 7})
    assert update(store, source, "refuse")[1]["changes"] == []


def test_late_bars_are_ignored_or_taken_in_and_removed_ones_are_named(store, bars, tmp_path):
    listing = trading(DAYS[-4:], "09:31-09:34", names="C")
    source = deliver(
        pd.concat([bars[~at(bars, "B", f"{DAYS[3]} 09:31")], listing]), tmp_path / "bars"
    )
    with pytest.raises(InputError, match=f"the bar of C at {DAYS[-4]} 09:31:00 came late"):
        barstore.append(store.path, source)
    _, added = update(store, source, "keep")
    assert (added["bars"], added["ignored"], added["instruments"]) == (16, 8, ["C"])
    found = [
        (c["what"], c["count"], c["instruments"], c["days"])
        for c in update(store, source, "rebuild")[1]["changes"]
    ]
    assert found == [("bars", 8, ["C"], DAYS[-4:-2]), ("removed bars", 1, ["B"], [DAYS[3]])]


def test_restated_factors_are_named(bars, tmp_path):
    bars["factor"] = 1.0
    old = bars["date"] < DAYS[-1]
    store = barstore.build(bars[old], tmp_path / "store", adjust="factor", **LOOKBACK)
    bars.loc[old & (bars["instrument"] == "B"), "factor"] = 0.5
    with pytest.raises(InputError, match=r"factors of B were restated.*factor 1 to 0\.5"):
        barstore.append(store.path, bars)
    fresh = barstore.build(
        bars, tmp_path / "fresh", adjust="factor", stats_from=store.path, **LOOKBACK
    )
    with pytest.warns(BarstoreWarning, match="restated prices jump"):
        barstore.append(store.path, bars, on_change="keep")
    assert contents(barstore.append(store.path, bars, on_change="rebuild")) == contents(fresh)


@pytest.mark.parametrize("option", ["universe", "join", "labels"])
def test_a_revised_table_is_noticed_at_any_age(bars, tmp_path, option):
    table = pd.DataFrame(
        [(day, name) for day in DAYS for name in "AB"], columns=["date", "instrument"]
    )
    table = table.assign(value=1.0, group="x")[
        {"universe": ["date", "instrument"], "labels": ["date", "instrument", "value"]}.get(
            option, slice(None)
        )
    ]
    path, source = tmp_path / "table.csv", deliver(bars[bars["date"] < DAYS[-2]], tmp_path / "bars")
    table[:-4].to_csv(path, index=False)
    options = {option: path, **LOOKBACK}
    store = barstore.build(source, tmp_path / "store", **options)
    table[:-2].sample(frac=1, random_state=0).to_csv(path, index=False)
    assert (
        update(store, deliver(bars[bars["date"] < DAYS[-1]], source), "refuse")[1]["changes"] == []
    )
    row = (table["date"] == DAYS[2]) & (table["instrument"] == "B")
    table = table[~row] if option == "universe" else table.assign(value=1.0 + row)
    table.to_csv(path, index=False)
    for on_change in ("refuse",) if option == "labels" else ("refuse", "keep", "rebuild"):
        [change] = update(store, deliver(bars, source), on_change)[1]["changes"]
        assert (change["what"], change["instruments"], change["days"]) == (option, ["B"], [DAYS[2]])
    store, added = update(store, source, "rebuild")
    assert added["changes"] == []
    fresh = barstore.build(bars, tmp_path / "fresh", stats_from=store.path, **options)
    assert contents(store) == contents(fresh)
    table[table["date"] >= DAYS[-3]].to_csv(path, index=False)
    assert update(store, source, "refuse")[1]["changes"] == []
    with pytest.raises(InputError, match=r"days that would be lost in a rebuild from .*table\.csv"):
        update(store, source, "rebuild")


@pytest.mark.parametrize("lacking", [DAYS[:1], DAYS[-3:-2], DAYS[:-1]])
def test_a_rebuild_that_would_lose_days_changes_nothing(store, bars, tmp_path, lacking):
    before = contents(store), (store.path / "manifest.json").read_text()
    source = deliver(bars[~bars["date"].dt.strftime("%Y-%m-%d").isin(lacking)], tmp_path / "bars")
    with pytest.raises(
        InputError, match=f"would be lost in a rebuild from the sources: {lacking[0]}"
    ):
        barstore.append(store.path, source, on_change="rebuild")
    assert (
        contents(barstore.open(store.path)),
        (store.path / "manifest.json").read_text(),
    ) == before
    assert {path.name for path in tmp_path.iterdir()} == {"bars", "store"}


def test_readers_keep_the_old_store_and_an_interrupted_rebuild_leaves_it(
    store, bars, tmp_path, monkeypatch
):
    before, windows = contents(store), store.windows(slice(None))
    (store.path / "notes.txt").write_text("mine")
    loader = barstore.loader(barstore.WindowDataset(store), 100, shuffle=False)
    source = deliver(
        bars.assign(close=bars["close"] + (bars["date"] > DAYS[-3])), tmp_path / "bars"
    )
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(StagingFolder, "publish", lambda *_: 1 / 0)
        barstore.append(store.path, source, on_change="rebuild")
    assert contents(barstore.open(store.path)) == before
    new = barstore.append(store.path, source, on_change="rebuild")
    assert len(new) == len(store) + 2
    assert (new.path / "notes.txt").read_text() == "mine"
    np.testing.assert_array_equal(store.windows(slice(None)), windows)
    [(x, _)] = loader
    np.testing.assert_array_equal(x, windows[: len(x)])


def test_a_rebuild_does_not_copy_damage(store, bars, tmp_path):
    fresh = barstore.build(bars, tmp_path / "fresh", stats_from=store.path, **LOOKBACK)
    with (store.path / "windows.f32").open("r+b") as file:
        file.write(b"oops")
    new = barstore.append(store.path, deliver(bars, tmp_path / "bars"), on_change="rebuild")
    assert contents(new) == contents(fresh)


@pytest.mark.parametrize("as_files", [True, False])
def test_a_rebuild_warns_of_drift_in_new_days(store, bars, tmp_path, as_files):
    bars.loc[bars["date"] > DAYS[-1], "close"] += 1000
    source = deliver(bars, tmp_path / "bars") if as_files else bars
    with pytest.warns(BarstoreWarning, match="have drifted: close is"):
        barstore.append(store.path, source, on_change="rebuild")


def test_a_text_file_that_lost_an_old_bar_is_rebuilt_from_that_bar(bars, tmp_path):
    (folder := tmp_path / "bars").mkdir()
    stray = at(bars, "A", f"{DAYS[10]} 09:33")
    files = dict(iter(bars.groupby(bars["date"].dt.strftime("%Y-%m-%d").mask(stray, DAYS[-1]))))
    for day, rows in files.items():
        rows.to_csv(folder / f"{day}.csv", index=False)
    store = barstore.build(folder, tmp_path / "store", **LOOKBACK)
    files[DAYS[-1]][1:].to_csv(folder / f"{DAYS[-1]}.csv", index=False)
    fresh = barstore.build(bars[~stray], tmp_path / "fresh", stats_from=store.path, **LOOKBACK)
    store, added = update(store, folder, "rebuild")
    assert (contents(store), added["rebuilt_since"]) == (contents(fresh), DAYS[7])
