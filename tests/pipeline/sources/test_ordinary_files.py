"""Workbooks, JSON, zone names, prefixed columns and dates in names give the clean file's store."""

import datetime as dt
import gzip
import json
import re
import shlex
import zipfile

import openpyxl
import pandas as pd
import pytest

import barstore
from barstore import BarstoreError
from barstore.pipeline.sources.formats import documents
from barstore.pipeline.sources.parsing import column_names
from barstore.pipeline.sources.parsing.path_dates import DateRemover, date_in
from markets import ROOT, contents, decided, notes, raw, trading

pytestmark = pytest.mark.filterwarnings("ignore::barstore.BarstoreWarning")
EACH_BAR = {"lookback": 1, "every": 1}
SMALL = ROOT.parent / "shared/data/small"
CLOSES = trading(["2024-03-14", "2024-03-15"], "09:31-09:33", names=["AAPL"])
NAMED = CLOSES[["date", "instrument"]].assign(
    open=CLOSES["close"] - 0.125,
    high=CLOSES["close"] + 0.5,
    low=CLOSES["close"] - 0.5,
    close=CLOSES["close"],
    volume=range(100, 106),
)
BARS = NAMED.drop(columns="instrument")
INDEXED = BARS.set_index("date")
RECORDS = json.loads(BARS.to_json(orient="records", date_format="iso"))
ROWS = [list(record.values()) for record in RECORDS]
EPOCHS = BARS["date"].astype("M8[ms]").astype("int64")


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return contents(barstore.build(NAMED, tmp_path_factory.mktemp("clean") / "s", **EACH_BAR))


JSON_FORMS = {
    **{
        f"{orient}, {name}": frame.to_json(orient=orient, date_format="iso")
        for orient in ("columns", "index", "split", "table")
        for name, frame in (("times in a column", BARS), ("times in the index", INDEXED))
    },
    "epoch column": BARS.assign(date=EPOCHS).to_json(),
    "epoch index": INDEXED.set_axis(EPOCHS).to_json(),
    "records": json.dumps(RECORDS, indent=4),
    "lines": "\r\n".join(map(json.dumps, RECORDS)) + "\r\n\r\n",
    "numbers as text": json.dumps([{k: str(v) for k, v in r.items()} for r in RECORDS]),
    "keys in any order": json.dumps([RECORDS[0], *(dict(sorted(r.items())) for r in RECORDS[1:])]),
    "lists": json.dumps({"status": "ok", **BARS.assign(date=EPOCHS).to_dict("list")}),
    "a reply": json.dumps({"count": 6, "results": RECORDS, "page": {"next": None}}),
    "replies on lines": "\n".join(json.dumps({"data": RECORDS[n : n + 3]}) for n in (0, 3)),
    "fields and items": json.dumps({"code": 0, "data": {"fields": [*BARS], "items": ROWS}}),
    "times beside the columns": json.dumps(
        {"result": [{"timestamp": [*EPOCHS], "indicators": {"quote": [INDEXED.to_dict("list")]}}]}
    ),
    "header row": json.dumps([[*BARS], *ROWS]),
    "rows by time": json.dumps(
        {"Meta Data": {"1. Info": "x"}, "Series (1min)": INDEXED.rename(str).to_dict("index")}
    ),
    "byte order mark": json.dumps(RECORDS).encode("utf-8-sig"),
    "utf-16": json.dumps(RECORDS).encode("utf-16"),
}


@pytest.mark.parametrize("form", JSON_FORMS)
def test_each_layout_of_json_gives_the_same_store(build, saved, expected, form):
    assert contents(build(saved(JSON_FORMS[form], "AAPL.json").parent, **EACH_BAR)) == expected


def test_json_is_found_by_its_content_compressed_and_in_a_zip_file(build, saved, expected):
    text = JSON_FORMS["lines"]
    with zipfile.ZipFile(archive := saved("", "bars.zip"), "w") as members:
        members.writestr("AAPL.json", text)
    for path in (saved(text, "AAPL.txt"), saved(gzip.compress(text.encode()), "AAPL.jsonl.gz")):
        assert contents(build(path, **EACH_BAR)) == expected
    assert contents(build(archive, **EACH_BAR)) == expected


@pytest.mark.parametrize(
    ("content", "instruments"),
    [
        ({"ticker": "X", "results": RECORDS}, ["X"]),
        ({"bars": {"X": RECORDS, "000001": RECORDS}}, ["000001", "X"]),
        ([{"symbol": name, "bars": RECORDS} for name in "XY"], ["X", "Y"]),
        ({"meta": {"symbol": "X"}, "values": RECORDS}, ["X"]),
        ({"Meta Data": {"2. Symbol": "X"}, "Series": INDEXED.rename(str).to_dict("index")}, ["X"]),
        ({"code": "600000", "data": RECORDS}, ["600000"]),
        *(({"code": status, "data": RECORDS}, ["a"]) for status in ("0", "00000", "200000")),
    ],
)
def test_json_may_name_the_instrument_around_its_rows(build, saved, content, instruments):
    store = build(saved(json.dumps(content), "a.json"), **EACH_BAR)
    assert (store.instruments, len(store)) == (instruments, 6 * len(instruments))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (json.dumps(RECORDS)[:-9], "is not valid JSON"),
        (json.dumps({"bid": RECORDS, "ask": RECORDS}), "does not hold one table"),
        (json.dumps([*RECORDS, RECORDS[0] | {"close": "x"}]), "record 7: column 'close' holds 'x'"),
        ("[" * 100_000, "is not valid JSON"),
    ],
    ids=range(4),
)
def test_bad_json_is_named(build, saved, content, message):
    with pytest.raises(BarstoreError, match=message):
        build(saved(content, "a.json"), **EACH_BAR)


def test_a_document_past_the_limit_is_refused(build, saved, monkeypatch):
    monkeypatch.setattr(documents, "MAX_BYTES", 99)
    with pytest.raises(BarstoreError, match="convert it to Parquet"):
        build(saved(json.dumps(RECORDS), "a.json"), **EACH_BAR)


def workbook(path, **sheets):
    (book := openpyxl.Workbook()).remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(list(row))
    book.save(path)
    return path


CELLS = [[*BARS], *BARS.itertuples(index=False)]
EARLY = dt.timedelta(milliseconds=3)
SHEETS = {
    "plain": CELLS,
    "title and total": [[], ["Prices, 2024"], [], *CELLS, [], ["Total", None, None, None, None, 9]],
    "margin": [[None, *row] for row in CELLS],
    "text": [map(str, row) for row in CELLS],
    "two columns": [["Date", "Time", *INDEXED], *([t.date(), t.time(), *v] for t, *v in CELLS[1:])],
    "inexact times": [CELLS[0], *([time - EARLY, *values] for time, *values in CELLS[1:])],
    "one cell a row": [[line] for line in BARS.to_csv(index=False, sep=";").splitlines()],
}


@pytest.mark.parametrize("form", SHEETS)
def test_each_layout_of_a_sheet_gives_the_same_store(build, saved, expected, form):
    others = {"Notes": [["author", "created"], ["me", 2024]], "Empty": []}
    path = workbook(saved("", "AAPL.xlsx"), **others, Data=SHEETS[form])
    saved(b"\x05owner", "~$AAPL.xlsx")
    assert contents(build(path.parent, **EACH_BAR)) == expected


def test_sheets_are_instruments_unless_they_are_periods(build, saved, expected):
    path = workbook(saved("", "AAPL.xlsx"), X=CELLS, Y=CELLS)
    assert build(path, **EACH_BAR).instruments == ["X", "Y"]
    assert contents(build(path, table="Y", **EACH_BAR)) == expected
    for names in (("Sheet1", "Sheet2"), ("2024-03-14", "2024-03-15")):
        workbook(path, **dict(zip(names, (CELLS[:4], CELLS[:1] + CELLS[4:]), strict=True)))
        assert contents(build(path, **EACH_BAR)) == expected


def test_a_bad_cell_is_named_by_the_row_of_its_sheet(build, saved):
    path = workbook(saved("", "a.xlsx"), S=[[], ["Title"], *CELLS, [CELLS[1][0], 1, 1, 1, "x", 1]])
    with pytest.raises(BarstoreError, match="row 10: column 'close' holds 'x'"):
        build(path, **EACH_BAR)


def test_notes_and_copies_beside_the_bars_are_not_read(build, saved, expected):
    source = saved(BARS.to_csv(index=False)).parent
    saved(json.dumps({"source": "x", "files": ["AAPL.csv"]}), "meta.json")
    saved(json.dumps([{"symbol": "AAPL", "lot": 1, "tick": 2}]), "symbols.json")
    workbook(saved("", "AAPL.xlsx"), S=[row[:3] for row in CELLS])
    assert contents(build(source, **EACH_BAR)) == expected


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_documents_with_prices_are_read_beside_other_bars_only_if_asked(
    build, saved, tmp_path, expected, kind
):
    source = saved(getattr(BARS, f"to_{kind}")(index=False), f"AAPL.{kind}").parent
    saved("{damaged", "a.json")
    saved(json.dumps([{"symbol": "AAPL", "close": 3}]), "quotes.json")
    workbook(saved("", "MSFT.xlsx"), S=CELLS)
    with pytest.warns(barstore.BarstoreWarning, match=r"MSFT\.xlsx was skipped") as caught:
        assert contents(build(source, **EACH_BAR)) == expected
    [added] = shlex.split(re.search("add (.*) as a source", str(caught[0].message))[1])
    assert barstore.build([source, added], tmp_path / "both", **EACH_BAR).instruments == [
        "AAPL",
        "MSFT",
    ]


def test_a_list_of_names_does_not_hide_the_workbooks_beside_it(build, saved, expected):
    saved("symbol,lot,tick\nAAPL,1,2\n", "symbols.csv")
    source = workbook(saved("", "AAPL.xlsx"), S=CELLS).parent
    assert contents(build(source, **EACH_BAR)) == expected


def test_the_members_of_a_zip_file_name_their_instruments(build, saved):
    with zipfile.ZipFile(path := saved("", "us.zip"), "w") as archive:
        for name in ("X.csv", "Y/2024.csv"):
            archive.writestr(name, BARS.to_csv(index=False))
    assert build(path, **EACH_BAR).instruments == ["X", "Y"]


@pytest.mark.parametrize(
    "pattern",
    [
        "%Y%m%d %H:%M:%S US/Eastern",
        "%Y%m%d  %H:%M:%S America/New_York",
        "%m/%d/%Y %I:%M %p US/Eastern",
        "%Y-%m-%d %H:%M:%S EDT",
        "%Y-%m-%d %H:%M:%S -0400 EDT",
        "%Y-%m-%dT%H:%M-04:00[America/New_York]",
        "%Y-%m-%d %H:%M GMT-4",
    ],
)
def test_the_zone_is_taken_from_the_text(build, saved, pattern):
    source = saved(BARS.to_csv(index=False, date_format=pattern))
    assert decided(build(source, **EACH_BAR))[0] == "03-14 09:31"
    assert decided(build(source, tz="UTC", **EACH_BAR))[0] == "03-14 13:31"


def test_a_named_zone_follows_summer_time_and_appends(build, saved):
    def bars(day, zone="US/Eastern"):
        return f"date,close\n202403{day} 09:31:00 US/Eastern,1\n202403{day} 09:32:00 {zone},2\n"

    for tz, times in ((None, ["09:31", "09:31"]), ("UTC", ["14:31", "13:31"])):
        store = build(saved(bars("08")), tz=tz, **EACH_BAR)
        barstore.append(store.path, saved(bars("11")))
        assert [time[6:] for time in decided(barstore.Store(store.path))[::2]] == times
    with pytest.raises(BarstoreError, match=r"line 3: .* is not in US/Eastern"):
        build(saved(bars("11", "US/Central")), **EACH_BAR)
    with pytest.raises(BarstoreError, match="'Mars/Base' is not a known time zone"):
        build(saved(bars("11").replace("US/Eastern", "Mars/Base")), **EACH_BAR)


@pytest.mark.parametrize(
    ("pattern", "file"),
    [
        ("AAPL.{}", "download"),
        ("AAPL_{}", "download"),
        ("{} AAPL", "download"),
        ("('{}', 'AAPL')", "download"),
        ("adj_{}", "AAPL"),
        ("S_DQ_{}", "AAPL"),
    ],
)
def test_an_affix_on_every_column_is_removed(build, saved, expected, pattern, file):
    source = saved(INDEXED.rename(columns=pattern.format).to_csv(), f"{file}.csv")
    assert contents(build(source, **EACH_BAR)) == expected
    assert build(source, features=[pattern.format("low")], **EACH_BAR).features == ["low"]


def test_columns_computed_from_prices_and_several_sets_keep_their_names(build, saved):
    returns = INDEXED.add_suffix("_ret")
    assert build(saved(returns.to_csv()), **EACH_BAR).features == [*returns]
    store = build(
        saved(INDEXED.add_prefix("X.").join(INDEXED.add_prefix("Y.")).to_csv()), **EACH_BAR
    )
    assert len(store.features) == 10
    assert "--rename X.close=close" in notes(store)


MIDNIGHT_MS = EPOCHS % 86_400_000
CLOCKS = {
    "milliseconds": MIDNIGHT_MS,
    "seconds": MIDNIGHT_MS // 1000,
    "colons": BARS["date"].dt.strftime("%H:%M"),
    "digits": BARS["date"].dt.strftime("%H%M").astype(int),
    "nine digits": BARS["date"].dt.strftime("%H%M%S000").astype(int),
}


@pytest.mark.parametrize(
    ("clock", "settings"),
    [*((name, {}) for name in CLOCKS), ("milliseconds", {"time_format": "ms"})],
)
def test_a_time_of_day_takes_its_date_from_the_path(build, saved, expected, clock, settings):
    bars = BARS.assign(date=CLOCKS[clock]).rename(columns={"date": "time"})
    saved(bars[:3].to_csv(index=False), "20240314_AAPL_minute_trade.csv")
    source = saved(bars[3:].to_csv(index=False), "2024/03/15/AAPL.csv").parents[3]
    assert contents(build(source, **EACH_BAR, **settings)) == expected


def test_an_append_reads_a_time_since_midnight_in_the_unit_of_the_store(build, saved):
    store = build(saved("time,close\n34260000,1\n34320000,2\n", "20240314_A.csv"), **EACH_BAR)
    barstore.append(store.path, saved("time,close\n34200000,3\n", "20240315_A.csv"))  # or 03:42
    assert decided(barstore.Store(store.path))[-1] == "03-15 09:30"


def test_a_time_of_day_without_one_clear_date_is_refused(build, saved):
    for name in ("A.csv", "A_20240314_20240315.csv", "A_03042024.csv"):
        with pytest.raises(BarstoreError, match="put a date such as 20240301 in the file's name"):
            build(saved("time,close\n34260000,1\n34320000,2\n", name), **EACH_BAR)
    assert date_in("dump_20240601/A_14-03-2024.csv") == dt.date(2024, 3, 14)


DATES = """
    %Y%m%d %m%d%Y %d%m%Y %Y-%-m-%-d %Y.%-m.%-d %-m-%-d-%Y %d_%m_%Y %m.%d.%Y %y%m%d %m%d%y %d%m%y
    %y-%m-%d %d-%m-%y %m%d %m-%d %Y-%-m %Y_%-m %m-%Y %-m_%Y %m%Y %Y%m %b%Y %B_%Y %Y-%b %Y%b %b%y
    %b-%y %B %d%b%Y %d-%b-%y %b-%d-%Y %Y-%b-%d %d%b %Y年%-m月 %Y年%m月%d日 %YQ1 %Y_q1 Q1-%Y %YH1
    %Y-W%V %s %s000 %Y-%m-%dT09-30-00 %Y-%m-%d_09_30 %Y%m%d_0930 %Y/%-m/%-d %Y/%B/%d %Y/%-m
    %Y/%m%d
    %Y-%m/%d %-m-%-d-%y %Y%m%d09 1Q%Y %YM%m week%V_%Y
"""


def spelled(day, pattern):
    """Write a date. Windows has neither %-m nor %s."""
    seconds = (day - dt.date(1970, 1, 1)).days * 86_400
    for code, value in (("%-m", day.month), ("%-d", day.day), ("%s", seconds)):
        pattern = pattern.replace(code, str(value))
    return day.strftime(pattern)


def words_left(path, first):
    stem = path.rpartition("/")[2]
    return re.findall(r"[^-_/ ]+", DateRemover([stem]).without_dates(path, lambda: first)[0])


@pytest.mark.parametrize("pattern", DATES.split())
def test_a_date_or_a_range_in_any_spelling_leaves_the_instrument(pattern):
    for first in (dt.date(2024, 1, 2), dt.date(2023, 3, 14), dt.date(2013, 11, 30)):
        date, end = spelled(first, pattern), spelled(first + dt.timedelta(31), pattern)
        paths = [f"AB_{date}", f"{date}-AB", f"AB/{date}", f"{date}/AB"]
        if "/" not in pattern:
            paths += [f"AB_{date}{to}{end}" for to in ("_", "-", "_to_", " - ", "~")]
            paths += [f"AB_from_{date}_to_{end}"]
        assert {path: left for path in paths if (left := words_left(path, first)) != ["AB"]} == {}


@pytest.mark.parametrize(
    ("path", "left"),
    [
        ("AB_2019-2024", "AB"),
        ("AB_2024_1_min", "AB 1 min"),
        ("sh.600000_5_2024-01-02", "sh.600000 5"),
        ("BTCUSD_240329", "BTCUSD 240329"),
        ("BTCUSD_240102-2024-01-02", "BTCUSD 240102"),
        ("BTC-29MAR24", "BTC 29MAR24"),
        ("BTC-2JAN24-45000-C", "BTC 2JAN24 45000 C"),
        ("ES_Mar2024", "ES Mar2024"),
        ("2024-01-02/ES_Jan2024", "ES Jan2024"),
        ("ES 03-24", "ES 03 24"),
        ("rb_2401", "rb 2401"),
        ("AB_2024-01-01_to_31", "AB"),
        ("AB_2024_Jan-Mar", "AB"),
        ("JAN_2024", "JAN"),
        ("2024/JAN", "JAN"),
        ("2002_2024", "2002"),
        ("20240102_600000", "600000"),
        ("NYSE_JAN", "NYSE JAN"),
        ("10012019", "10012019"),
        ("2024.HK", "2024.HK"),
        ("002024.SZ", "002024.SZ"),
    ],
)
def test_a_code_or_an_expiry_is_not_taken_for_a_date(path, left):
    assert words_left(path, dt.date(2024, 1, 2)) == left.split()


def test_digits_are_a_code_if_those_of_other_files_are(build, saved):
    for name in ("300124", "300750"):
        source = saved("time,close\n2024-01-30 09:31,1\n", f"{name}.SZ.csv").parent
    assert build(source, **EACH_BAR).instruments == ["300124.SZ", "300750.SZ"]


@pytest.mark.parametrize(
    "names",
    [("CL_Apr2024", "CL_Mar2024"), ("BTC-15MAR24", "BTC-29MAR24"), ("X-240315", "X-240322")],
)
def test_a_contract_that_starts_near_its_expiry_keeps_it_as_the_others_do(build, saved, names):
    for name in names:
        source = saved(BARS.to_csv(index=False), f"{name}.csv").parent
    assert build(source, **EACH_BAR).instruments == [*names]


@pytest.mark.parametrize("names", [("A", "A (1)"), ("NYSE_A, 1_3fa9c", "NYSE_A, 1_b07d1")])
def test_two_downloads_of_one_name_get_a_note_with_a_pattern_that_joins_them(build, saved, names):
    for name, part in zip(names, (BARS[:3], BARS[3:]), strict=True):
        source = saved(part.to_csv(index=False), f"{name}.csv").parent
    pattern = re.search("--instrument-pattern '(.*?)'", notes(build(source, **EACH_BAR)))[1]
    assert len(build(source, instrument_pattern=pattern, **EACH_BAR).instruments) == 1


def test_an_append_keeps_the_name_that_the_store_has_for_a_contract(build, saved):
    for name in (names := ["CL_Apr2024", "CL_Mar2024"]):
        source = saved(BARS[:3].to_csv(index=False), f"{name}.csv").parent
    store = build(source, **EACH_BAR)
    barstore.append(store.path, saved(BARS.to_csv(index=False), "CL_Mar2024.csv"))
    assert ((after := barstore.Store(store.path)).instruments, len(after)) == (names, 9)


def test_a_store_that_kept_the_prefix_of_its_columns_appends(build, saved, monkeypatch):
    bars = INDEXED.add_prefix("X.")
    with monkeypatch.context() as patch:  # as in releases that knew no prefix
        patch.setattr(column_names, "affixes", lambda names: [])
        store = build(saved(bars[:3].to_csv(), "AAPL.csv"), **EACH_BAR)
    barstore.append(store.path, saved(bars.to_csv(), "AAPL.csv"))
    after = barstore.Store(store.path)
    assert (after.instruments, after.features, len(after)) == (["AAPL"], [*bars], 6)


def headerless(frame, pattern="%Y.%m.%d,%H:%M"):
    return frame.to_csv(index=False, header=False, date_format=pattern).replace('"', "")


@pytest.mark.parametrize(
    "content",
    [
        headerless(BARS),
        headerless(BARS, "%Y%m%d,%H%M%S"),
        headerless(BARS, "%Y%m%d %H%M%S").replace(",", ";").replace(".", ","),
        headerless(NAMED),
        headerless(NAMED[["instrument", *BARS]]),
        headerless(BARS.reset_index()),
        headerless(BARS[["date", "open", "close", "high", "low", "volume"]]),
        headerless(BARS.assign(date=EPOCHS)),
        headerless(BARS.assign(amount=BARS["close"] * BARS["volume"], spare=0)),
        headerless(BARS[[*BARS][:5]].assign(amount=BARS["close"] * 99, volume=BARS["volume"])),
        headerless(BARS.assign(trades=[1, 4, 2, 3, 1, 2])),
        json.dumps(ROWS),
        "date,open,high,low,close,volume\n" + headerless(BARS.assign(spare=0), "%Y-%m-%d %H:%M"),
        BARS.assign(end=BARS["date"]).rename(columns={"date": "bar start"}).to_csv(index=False),
    ],
    ids=range(14),
)
def test_the_flag_in_a_refusal_works_when_pasted(build, saved, expected, content):
    with pytest.raises(BarstoreError) as refusal:
        build(saved(content), **EACH_BAR)
    flag, value, *_ = shlex.split(re.search("--(columns|time-column) .*", str(refusal.value))[0])
    settings = {flag[2:].replace("-", "_"): value, "features": [*INDEXED]}
    assert contents(build(saved(content), **EACH_BAR, **settings)) == expected


def test_a_time_format_applies_to_the_one_column_that_is_named_like_a_time(build, saved):
    source = saved("bar_timestamp,close\n45365.5,1\n45365.75,2\n")
    assert decided(build(source, time_format="excel", **EACH_BAR)) == ["03-14 12:00", "03-14 18:00"]


def test_daily_bars_keep_their_date_beside_another_timestamp(build, saved):
    text = "date,code,close,updated\n" + "".join(
        f"2024-03-14,{code},1,2024-06-01 08:0{code}\n" for code in (1, 2)
    )
    assert decided(build(saved(text), **EACH_BAR)) == ["03-14 00:00"] * 2


@pytest.mark.skipif(not SMALL.exists(), reason="needs the shared files")
@pytest.mark.parametrize("path", sorted(SMALL.glob("*")), ids=lambda path: path.name)
def test_the_shared_small_files_have_their_known_closes(build, path):
    columns = {"metatrader4.csv": ["date", "time", *INDEXED], "20240314_trade.zip": [*BARS]}
    store = build(path, columns=columns.get(path.name), features="close", **EACH_BAR)
    closes = pd.Series([close for [close] in raw(store)])
    assert (len(store.instruments), store.manifest.report["first_day"][:4]) == (1, "2024")
    assert closes.mean() == pytest.approx(410_000 if path.suffix == ".zip" else 41.875)
