"""Bad input exits with 2 and one message, and leaves nothing behind."""

import errno
from pathlib import Path

import pytest

import barstore
from barstore.store.base.flat_files import ArrayFile
from markets import days, raw, write

GOOD = days(A=[1, 2, 3], B=[4, 5, 6])


@pytest.fixture
def refused(cli, tmp_path, monkeypatch):
    """Run a command that must fail without changing any file, and return its error message."""
    monkeypatch.chdir(tmp_path)
    write(GOOD, Path("in/a.parquet"))

    def files():
        return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}

    def refused(command):
        before = files()
        result = cli(*command.split(), exit_code=2)
        assert (result.stdout, result.stderr.count("\n")) == ("", 1)
        assert files() == before
        return result.stderr

    return refused


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("nowhere", "nowhere does not exist"),
        ("in/*.csv", "no file matches in/*.csv"),
        ("--features close,nope", "a.parquet has no value column 'nope'"),
        ("--features close,Close", "names close twice"),
        ("--log1p volume", "--log1p names volume, but the features are close"),
        ("--time-column ts", "has no column 'ts'"),
        ("--time-column close", "has type double, not a time"),
        ("--instrument-column sid", "has no column 'sid'"),
        ("--lookback 0", "--lookback must be a whole number of at least 1, not '0'"),
        ("--lookback 4", "the longest instrument has 3"),
        ("--lookback 2 --min-lookback 3", "--min-lookback 3 is above --lookback 2"),
        ("--lookback 5 --min-lookback 4", "the 4 bars that --min-lookback asks for"),
        ("--horizon 1.5", "--horizon must be a whole number"),
        ("--at 25:00", "--at must be times of day"),
        ("--at 10:00 --every 2", "give only one"),
        ("--at 10:00", "no bar is a decision"),
        ("--start 03/04/2024", "--start must be a whole day"),
        ("--start 2024-03-06 --end 2024-03-05", "is after --end"),
        ("--start 2030-01-01", "no bar in"),
        ("--instruments Z", "matches --instruments Z"),
        ("--instruments @nowhere", "readable UTF-8 file"),
        ("--valid-from 2024-03-06 --test-from 2024-03-05", "must be before --test-from"),
        ("--valid-from 2024-03-01", "nothing to fit"),
        ("--valid-from 2024-03-05 --test-from 2024-03-05", "must be before --test-from"),
        ("--start 2024-03-05 --valid-from 2024-03-05", "is not after --start"),
        ("--embargo 1", "needs a boundary"),
        ("--lookback 2 --max-gap 1h", "a gap longer than --max-gap"),
        ("--memory lots", "a size such as 512MB"),
        ("--memory 10MB", "give at least --memory"),
        ("--missing zero", "one of ffill, drop, mean, error"),
        ("--tz Mars/Olympus", "not a known zone"),
        ("--stats-from in", "is not a store"),
        ("--config nowhere.toml", "cannot read --config"),
        ("--out in", "exists and is not a store"),
        ("--out in --overwrite", "exists and is not a store"),
        ("--out in/a.parquet --overwrite", "exists and is not a store"),
        ("--out in/a.parquet/store", "cannot write"),
    ],
)
def test_an_invalid_setting_is_explained(refused, flags, message):
    assert message in refused(f"build in --out new/store --lookback 1 {flags}")


@pytest.mark.parametrize(
    ("bars", "message"),
    [
        (GOOD.drop(columns="date"), "has no time column"),
        (GOOD.drop(columns="instrument"), "has no instrument column"),
        (GOOD.drop(columns="close"), "has no value column 'close'"),
        (GOOD.assign(close=[*"123", "x", *"56"]), "row 4: column 'close' holds 'x'"),
        (GOOD.assign(close=b"1"), "'close' has type binary, which is not numeric"),
        (GOOD.assign(instrument=1.0), "instruments are text"),
        (GOOD.assign(time=GOOD["date"], timestamp=GOOD["date"]), "could each be the bar's time"),
        (GOOD.assign(date=240304), "holds '240304' and has type int64, not a time"),
        (GOOD.assign(date="04/03/2024"), "'04/03/2024'"),
        (GOOD.assign(date=GOOD["date"].where(GOOD.index != 4)), "row 5: column 'date' is empty"),
        (GOOD.assign(instrument=[*"CCCD", None, "D"]), "row 5: column 'instrument' is empty"),
        (GOOD.assign(instrument=[*"CC", "", *"DDD"]), "row 3: column 'instrument' is empty"),
        (GOOD.assign(close=9.0), "conflicting duplicates"),
    ],
)
def test_a_file_with_the_wrong_content_is_named(refused, bars, message):
    write(bars, Path("in/part-1.parquet"))
    error = refused("build in --out store --lookback 1 --end 2024-12-31")
    assert message in error
    assert "part-1.parquet" in error


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data[: len(data) // 2], "is truncated"),
        (lambda data: b"date,close\n", "is not a Parquet file"),
        (lambda data: data[:4] + b"\xff" * 60 + data[64:], "is damaged"),
    ],
)
def test_a_broken_file_is_named(refused, damage, message):
    Path("in/b.parquet").write_bytes(damage(Path("in/a.parquet").read_bytes()))
    assert f"b.parquet {message}" in refused("build in --out store --lookback 1")


def test_sources_without_bars_are_rejected(refused):
    Path("none").mkdir()
    assert "has no Parquet files" in refused("build none --out store")
    write(GOOD[:0], Path("none/a.parquet"))
    assert "it has no rows" in refused("build none --out store")
    write(GOOD.assign(close=0.0), Path("none/a.parquet"))
    assert "every close" in refused("build none --out store")


def test_a_misspelt_setting_gets_a_suggestion(refused):
    Path("build.toml").write_text("look-back = 3")
    assert "did you mean 'lookback'" in refused("build in --out store --config build.toml")


def test_overwrite_replaces_only_a_store_and_only_with_a_whole_one(refused, monkeypatch):
    barstore.build("in", "store", lookback=1)
    assert "--overwrite" in refused("build in --out store --lookback 2")
    assert "no window" in refused("build in --out store --overwrite")
    Path("store/notes.txt").write_text("mine")
    assert "notes.txt" in refused("build in --out store --lookback 2 --overwrite")
    Path("store/notes.txt").unlink()

    def disk_is_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(ArrayFile, "write", disk_is_full)
        assert "No space left" in refused("build in --out store --lookback 2 --overwrite")
    assert raw(barstore.build("in", "store", lookback=2, overwrite=True))[0] == [1, 2]
    assert sorted(path.name for path in Path().iterdir()) == ["in", "store"]
