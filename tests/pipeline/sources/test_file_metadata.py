"""What files say about themselves: page checksums, INT96 times and the logs of tables."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

import barstore
from barstore import BarstoreError, BarstoreWarning
from barstore.pipeline.sources.find_files import local_file
from barstore.pipeline.sources.formats.parquet import ParquetTable
from barstore.store.base import s3
from markets import contents, days, raw, write

BARS = days(A=[1.5, 2.5, 3.5])
NEW_YORK = "America/New_York"
PLAIN = {"compression": "none", "use_dictionary": False, "write_statistics": False}


def flip_a_bit(path, value):
    data = bytearray(path.read_bytes())
    data[data.index(np.float64(value).tobytes()) + 6] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("route", ["folder", "sql", "join", "labels", "dataset", "datasets"])
def test_a_page_that_fails_its_checksum_is_refused(build, tmp_path, route):
    folder = write(days(B=[5, 6, 7]), tmp_path / "in" / "a.parquet", **PLAIN).parent
    bars = BARS.rename(columns={"close": "value"}) if route == "labels" else BARS
    path = write(bars, folder / "b.parquet", write_page_checksum=True, **PLAIN)
    if route == "labels":
        (folder / "a.parquet").unlink()

    def built():
        source, settings = {
            "folder": (folder, {}),
            "sql": (folder, {"sql": "FROM bars"}),
            "join": (BARS, {"sql": f"FROM read_parquet(['{folder}/*.parquet'])"}),
            "labels": (BARS, {"labels": path}),
            "dataset": (ds.dataset(folder).filter(ds.field("instrument") != "C"), {}),
            "datasets": (ds.dataset([ds.dataset(folder)]), {}),
        }[route]
        return build(source, as_is=True, lookback=1, **settings)

    assert [2.5] in raw(built())
    flip_a_bit(path, 2.5)
    with pytest.raises(BarstoreError, match=r"b\.parquet.*checksum"):
        built()


@pytest.mark.parametrize("checksums", [False, True])
@pytest.mark.parametrize("options", [PLAIN, {}, {"data_page_version": "2.0"}])
def test_only_files_with_checksums_are_read_twice(tmp_path, checksums, options):
    bars = days(A=range(1, 3000))
    path = write(bars, tmp_path / "a", write_page_checksum=checksums, **options)
    assert ParquetTable(local_file(path)).may_have_checksums == checksums


def int96_file(path, bars, zone=None, *, by_arrow=False):
    """Write the bars' times, which are New York's, as instants in `zone` or else as they are."""
    times = bars["date"].dt.tz_localize(NEW_YORK).dt.tz_convert(zone) if zone else bars["date"]
    path.parent.mkdir(exist_ok=True)
    table = pa.Table.from_pandas(bars.assign(date=times), preserve_index=False)
    pq.write_table(table, path, use_deprecated_int96_timestamps=True, store_schema=by_arrow)
    return path


@pytest.mark.parametrize("route", ["file", "sql", "dataset"])
@pytest.mark.parametrize(
    ("zone", "by_arrow", "settings"),
    [
        ("UTC", False, {"tz": NEW_YORK}),
        (None, False, {"tz": NEW_YORK, "int96": "local"}),
        (None, True, {"tz": NEW_YORK}),
        (NEW_YORK, True, {}),
    ],
)
def test_int96_is_utc_unless_the_file_or_the_user_says_otherwise(
    build, tmp_path, route, zone, by_arrow, settings
):
    path = int96_file(tmp_path / "a.parquet", BARS, zone, by_arrow=by_arrow)
    source = ds.dataset(path) if route == "dataset" else path
    sql = "FROM bars" if route == "sql" else None
    store = build(source, as_is=True, lookback=1, end="2024-03-05", sql=sql, **settings)
    assert contents(store) == contents(build(BARS[:2], lookback=1))
    assert any("INT96" in note for note in store.manifest.report["notes"]) == (zone == "UTC")


def test_int96_beside_local_times_needs_a_zone(build, tmp_path):
    folder = int96_file(tmp_path / "in" / "a.parquet", BARS, "UTC").parent
    assert build(folder, lookback=1).index["time"][0] == BARS["date"][0] + pd.Timedelta(hours=5)
    write(other := days(B=[4, 5, 6]), folder / "b.parquet")
    with pytest.raises(BarstoreError, match=r"is in UTC and .* in local time"):
        build(folder, lookback=1)
    with pytest.raises(BarstoreError, match="only some files"):
        build(ds.dataset(folder), as_is=True, lookback=1)
    expected = build([BARS, other], lookback=1)
    assert contents(build(folder, lookback=1, tz=NEW_YORK)) == contents(expected)


LOGS = {
    "Delta": "_delta_log/00000000000000000000.json",
    "Iceberg": "metadata/00001-8c1e5a0e.metadata.json",
    "Hudi": ".hoodie/hoodie.properties",
}
ENTRIES = ["lake", "lake/t", "lake/t/data", "lake/*/data/*.parquet", "lake/t/**/*.parquet"]


def lake(root, log):
    path = write(BARS, root / "lake" / "t" / "data" / "a.parquet")
    (log := root / "lake" / "t" / log).parent.mkdir()
    log.write_text("{}")
    return path


@pytest.mark.parametrize("kind", LOGS)
def test_a_table_with_a_log_is_not_searched_for_files(build, tmp_path, kind):
    path = lake(tmp_path, LOGS[kind])
    (tmp_path / "link").symlink_to(path.parent)
    for entry in [*ENTRIES, "link"]:
        with pytest.raises(BarstoreError, match=f"lake/t is an? {kind} table.*live rows"):
            build(tmp_path / entry, lookback=1)
    with pytest.warns(BarstoreWarning, match="its log is not read"):
        assert len(build(path, lookback=1)) == 3
    beside = write(BARS, tmp_path / "lake" / "t2" / "a.parquet").parent
    assert len(build(beside, lookback=1)) == 3


@pytest.mark.parametrize("entry", ENTRIES)
def test_a_table_with_a_log_is_recognised_on_s3(tmp_path, monkeypatch, entry):
    urls = [f"s3://lab/lake/t/{key}" for key in ("data/a.parquet", LOGS["Iceberg"])]

    def list_folder(folder):
        return [s3.S3Object(url, 1, 0) for url in urls if url.startswith(f"{folder}/")]

    monkeypatch.setattr(s3, "list_folder", list_folder)
    monkeypatch.setattr(s3, "list_matching", lambda _: [s3.S3Object(urls[0], 1, 0)])
    with pytest.raises(BarstoreError, match="s3://lab/lake/t is an Iceberg table"):
        barstore.build(f"s3://lab/{entry}", tmp_path / "store")


def test_an_ordinary_folder_called_metadata_is_read(build, tmp_path):
    lake(tmp_path, "metadata/600000.metadata.json")
    write(days(B=[4, 5, 6]), tmp_path / "lake" / "t" / "metadata" / "b.parquet")
    assert build(tmp_path / "lake", lookback=1).instruments == ["A", "B"]


def test_a_dataset_of_files_in_memory_is_read(build, tmp_path):
    form = ds.ParquetFileFormat()
    fragment = form.make_fragment(pa.py_buffer(write(BARS, tmp_path / "a.parquet").read_bytes()))
    dataset = ds.FileSystemDataset([fragment], fragment.physical_schema, form)
    assert len(build(dataset, as_is=True, lookback=1)) == 3
