"""A table saved as text in any form gives the same store, or an error that names the cause."""

import bz2
import gzip
import io
import lzma
import re
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import barstore
from barstore import BarstoreError, BarstoreWarning
from barstore.pipeline.bars import market_data
from barstore.pipeline.sources.formats import csv_file, text_decoding
from markets import contents, decided, notes, raw, trading

EACH_BAR = {"lookback": 1, "every": 1}
BARS = trading(["2024-03-01", "2024-03-15"], "09:31-09:33", "13:01-13:02", names=["000001", "NA"])
BARS = BARS.assign(volume=np.arange(len(BARS)) * 1_234_567)
CSV = BARS.to_csv(index=False)
HEADER, *ROWS = CSV.splitlines()


def dated(pattern):
    return BARS.to_csv(index=False, date_format=pattern)


def in_two_columns(date, clock):
    times = BARS["date"].dt
    return BARS.assign(date=times.strftime(date), time=times.strftime(clock)).to_csv(index=False)


def with_thousands(separator, point):
    def write(number):
        return f"{number:,.2f}".translate({ord(","): separator, ord("."): point})

    return BARS.assign(close=BARS["close"].map(write), volume=BARS["volume"].map(write))


def inserted(line, at=3):
    return "\n".join([HEADER, *ROWS[:at], line, *ROWS[at:]]) + "\n"


def zipped(**members):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return data.getvalue()


FORMS = {
    "plain": CSV,
    "crlf": CSV.replace("\n", "\r\n"),
    "cr": CSV.replace("\n", "\r"),
    "cr cr lf": CSV.replace("\n", "\r\r\n"),
    "no last newline": CSV.rstrip(),
    "blank rows": inserted("  \n\n,,,") + "\n,,,\n\x1a",
    "tabs": CSV.replace(",", "\t"),
    "pipes": CSV.replace(",", "|"),
    "padded": CSV.replace(",", " , "),
    "trailing separator": CSV.replace("\n", ",\n"),
    "trailing separator in rows": "\n".join([HEADER, *(row + "," for row in ROWS)]),
    "quoted": BARS.to_csv(index=False, quoting=1),
    "quoted after spaces": BARS.to_csv(index=False, quoting=1).replace(",", ", "),
    "spreadsheet text": CSV.replace(",000001,", ',="000001",'),
    "index": BARS.to_csv(),
    "time index": BARS.set_index("date").rename_axis(None).to_csv(),
    "header case": CSV.replace(HEADER, " Date ,SYMBOL,<CLOSE>,Volume (lots)"),
    "chinese": CSV.replace(HEADER, "时间,股票代码,收盘价,成交量"),
    "commented header": "# " + CSV,
    "title": "Prices, 2024\nExported,2024-03-16,,\n\n" + CSV,
    "sep line": "sep=;\n" + CSV.replace(",", ";"),
    "units": inserted(",,CNY,lots", 0),
    "footer": CSV + "Total,,20047.5,1\n\nSource: exported 2024-03-16\n(20 rows)\n",
    "files joined": inserted(HEADER),
    "decimal comma": BARS.to_csv(index=False, sep=";", decimal=","),
    "thousands commas": with_thousands(",", ".").to_csv(index=False),
    "thousands points": with_thousands(".", ",").to_csv(index=False, sep=";"),
    "thousands spaces": with_thousands("\xa0", ",").to_csv(index=False, sep=";"),
    "exponents": BARS.to_csv(index=False, float_format="%.8E"),
    "full width": CSV.replace("1000.0", "\uff11000.0"),
    "iso": dated("%Y-%m-%dT%H:%M:%S.%f"),
    "slashes": dated("%Y/%m/%d-%H:%M"),
    "day first": dated("%d.%m.%Y %H:%M"),
    "month first": re.sub(r"\b0(\d[/:])", r"\1", dated("%m/%d/%Y %I:%M %p")),
    "month name": dated("%d %b %Y %H:%M"),
    "month name first": dated("%B %d, %Y %H:%M:%S"),
    "chinese date": dated("%Y年%m月%d日 %H:%M"),
    "digits": dated("%Y%m%d%H%M"),
    "digits apart": dated("%Y%m%d %H%M%S"),
    "17 digits": in_two_columns("%Y-%m-%d", "%Y%m%d%H%M%S000"),
    "two columns": in_two_columns("%Y.%m.%d", "%H:%M:%S"),
    "two columns of digits": in_two_columns("%Y%m%d", "%H%M").replace(",09", ",9"),
    "two columns with seconds": in_two_columns("%d/%m/%Y", "%H%M%S").replace(",09", ",9"),
    "unpadded": re.sub(r"(?<=[- :])0(\d)", r"\1", CSV),
    "unpadded in two columns": re.sub(
        r"(?<=[/:])0(\d)", r"\1", in_two_columns("%Y/%m/%d", "%H:%M")
    ),
    "ambiguous zone": dated("%Y-%m-%d %H:%M:%S CST"),
    "other time name": CSV.replace("date", "Uhrzeit"),
    "other names of two": in_two_columns("%d.%m.%Y", "%H:%M")
    .replace("date", "Tag")
    .replace("time", "Uhr"),
    "date and other name": in_two_columns("%Y%m%d", "%H:%M").replace("time", "Uhr"),
    "date and other timestamp": in_two_columns("%Y-%m-%d", "%Y-%m-%d %H:%M").replace(
        "time", "when"
    ),
    "other name of digits": dated("%Y%m%d%H%M%S").replace("date", "BarTimestamp"),
    "short header": dated("%Y-%m-%d,%H:%M"),
    "short header over digits": dated("%Y%m%d,%H%M%S").replace("date", "DateTime"),
    "short header and spaces": CSV.replace(",", " "),
    "header without row names": CSV.removeprefix("date,"),
    "numbered header": CSV.replace("close,volume", "4. close,5. volume"),
    "epoch": BARS.assign(date=BARS["date"].dt.as_unit("ms").astype("int64")).to_csv(index=False),
    "epoch floats": BARS.assign(date=BARS["date"].astype("int64") / 1e6).to_csv(index=False),
    "byte order mark": CSV.encode("utf-8-sig"),
    "utf-16": CSV.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "utf-16 unmarked": CSV.encode("utf-16-be"),
    "gbk": CSV.replace(HEADER, "日期,代码,收盘,成交量").encode("gbk"),
    "utf-16 little-endian unmarked": CSV.encode("utf-16-le"),
    "utf-32": CSV.encode("utf-32"),
    "lz4": pa.compress(CSV.encode(), "lz4", asbytes=True),
    "gzip": gzip.compress(CSV[:99].encode()) + gzip.compress(CSV[99:].encode()),
    "zstd": pa.compress(CSV.encode(), "zstd", asbytes=True),
    "bzip2": bz2.compress(CSV.encode()),
    "xz": lzma.compress(CSV.encode()),
    "zip": zipped(
        **{"a.csv": "\n".join([HEADER, *ROWS[:7]]), "b/c.TXT": "\n".join([HEADER, *ROWS[7:]])},
        **{"README.txt": "Minute bars.", "__MACOSX/._a.csv": "\0"},
    ),
}


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return contents(barstore.build(BARS, tmp_path_factory.mktemp("text") / "s", **EACH_BAR))


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_store(build, saved, expected, form):
    store = build(saved(FORMS[form]), **EACH_BAR)
    assert contents(store) == expected
    assert store.manifest.report["source_rows"]["total"] == len(BARS)


@pytest.mark.parametrize(
    ("form", "note"),
    [
        ("gbk", "the text is GBK"),
        ("gbk", "'收盘' as close"),
        ("tabs", "separated by tabs"),
        ("decimal comma", "decimal comma"),
        ("title", "lines above the table"),
        ("footer", "3 lines, such as 'Total,,20047.5,1'"),
        ("day first", "day first"),
        ("epoch", "epoch ms"),
    ],
)
def test_a_dry_run_notes_each_assumption(build, saved, form, note):
    assert note in "\n".join(build(saved(FORMS[form]), dry_run=True, **EACH_BAR)["notes"])


SERIALS = BARS.assign(date=(BARS["date"] - pd.Timestamp("1899-12-30")) / pd.Timedelta(days=1))


@pytest.mark.parametrize(
    ("content", "flag", "settings"),
    [
        (CSV.partition("\n")[2], "--columns", {"columns": HEADER}),
        (dated("%d/%m/%y %H:%M"), "--time-format", {"time_format": "%d/%m/%y %H:%M"}),
        (dated("%Hh%M on %j of %Y"), "--time-format", {"time_format": "%Hh%M on %j of %Y"}),
        (SERIALS.to_csv(index=False), "--time-format excel", {"time_format": "excel"}),
        (("Börse\n" + CSV).encode("cp1252"), "--encoding", {"encoding": "cp1252"}),
        (CSV.replace(",", "~"), "--separator", {"separator": "~"}),
    ],
)
def test_what_is_ambiguous_is_refused_with_the_flag_that_settles_it(
    build, saved, expected, content, flag, settings
):
    with pytest.raises(BarstoreError, match=flag):
        build(saved(content), **EACH_BAR)
    assert contents(build(saved(content), **EACH_BAR, **settings)) == expected


def decoded(head, encoding=None):
    return text_decoding.TextDecoder.from_head(head, encoding, "a.csv")[1]


@pytest.mark.parametrize("encoding", ["utf-8", "gbk", "utf-16", "utf-16-le", "utf-16-be"])
def test_the_encoding_is_detected_wherever_the_sample_is_cut(encoding):
    """These names defeat a ranking by how much the text looks like prose."""
    for name in ("甲", "酒ETF", "贵州茅台", "昇兴股份", "创业板ETF", "上证一号"):
        start = f"time,close,code\n2024-03-01 09:31,1,{name}\n"
        content = f"{start}2024-03-01 09:32,2,{name}\n".encode(encoding)
        for length in range(len(start.encode(encoding)), len(content) + 1):
            assert decoded(content[:length]).startswith(start)


@pytest.mark.parametrize(
    ("name", "encoding"), [("Börse", "cp1252"), ("Nestlé", "cp1252"), ("任天堂", "shift_jis")]
)
def test_another_encoding_is_not_mistaken_for_gbk_or_utf16(name, encoding):
    text = CSV.replace("NA", name)
    with pytest.raises(BarstoreError, match="--encoding"):
        decoded(text.encode(encoding))
    assert decoded(text.encode(encoding), encoding) == text


def test_a_byte_order_mark_overrides_the_encoding_flag():
    assert decoded("代码\n".encode("utf-8-sig"), "cp1252") == "代码\n"


def test_a_table_in_an_unknown_encoding_is_not_skipped_like_a_readme(build, saved, expected):
    saved("Données à la minute\n", "README.txt", "cp1252")
    assert contents(build(saved(CSV).parent, **EACH_BAR)) == expected
    with pytest.raises(BarstoreError, match=r"B\.txt: .*--encoding"):
        build(saved(CSV.replace("NA", "Nestlé"), "B.txt", "cp1252").parent, **EACH_BAR)


def test_the_order_of_day_and_month_comes_from_any_file_or_the_flag(build, saved):
    source = saved("time,close\n7/1/2015 9:31,1\n7/2/2015 9:31,2\n", "A.csv").parent
    with pytest.raises(BarstoreError, match="--time-format '%d/%m/%Y %H:%M' or '%m/%d/%Y %H:%M'"):
        build(source, lookback=1)
    for pattern, months in (("%d/%m/%Y %H:%M", [1, 2]), ("%m/%d/%Y", [7, 7])):
        assert (
            build(source, lookback=1, time_format=pattern).index["date"].dt.month.tolist() == months
        )
    saved("time,close\n7/3/2015 9:31,1\n7/13/2015 9:31,2\n", "B.csv")
    assert set(build(source, lookback=1).index["date"].dt.month) == {7}


def test_a_comma_before_three_digits_is_never_guessed(build, saved):
    source = saved("time;close\n2024-03-01 09:31;1,234\n2024-03-01 09:32;7\n")
    with pytest.raises(BarstoreError, match=r"line 2: column 'close' holds '1,234'.*--decimal"):
        build(source, **EACH_BAR)
    assert raw(build(source, decimal="comma", **EACH_BAR)) == [[1.234], [7]]
    assert raw(build(source, decimal="point", **EACH_BAR)) == [[1234], [7]]


def test_a_file_that_was_cut_short_is_refused_wherever_it_is_cut(build, saved):
    for length in range(1, ROWS[0].rindex(",") + 1):
        with pytest.raises(BarstoreError, match="line 22"):
            build(saved(CSV + ROWS[0][:length]), **EACH_BAR)


def test_blanks_and_na_values_are_missing_values(build, saved):
    cells = ["1", "", " ", "n/a", "--", "#DIV/0!", "-999.0", "inf", "2"]
    source = saved("t,close\n" + "".join(f"2024-03-01 09:3{n},{c}\n" for n, c in enumerate(cells)))
    store = build(source, na_values=["#DIV/0!", -999], **EACH_BAR)
    assert raw(store) == [[1]] * 8 + [[2]]
    assert store.manifest.report["missing_cells"] == {"close": 7}


@pytest.mark.parametrize("at", [0, 3, len(ROWS)])
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("2024-03-02 09:31:00,A,about 3,1", "column 'close' holds 'about 3'"),
        ("2024-03-02 09:31:00,A,3.5.1,1", "column 'close' holds '3.5.1'"),
        ("2024-03-02 09:31:00,A,3", "it has 3 cells, where a row has 4"),
        ("2024-03-02 09:31", "it has 1 cell"),
        ("2024-03-02 09:31:00,A,3,1,5", "it has 5 cells"),
        ('2024-03-02 09:31:00,A,3,"1', "a quote is opened"),
        ("2024-03-02 09:31:00,,3,1", "column 'instrument' is empty"),
        (",A,3,1", "column 'date' is empty"),
        ("2024-02-30 09:31:00,A,3,1", "column 'date' holds '2024-02-30 09:31:00'"),
        ("2024-03-02 09:61:00,A,3,1", "column 'date' holds"),
        ("yesterday,A,3,1", "column 'date' holds 'yesterday'"),
    ],
)
def test_an_unreadable_line_is_named_wherever_it_is(build, saved, line, message, at):
    source = saved("A title\n\n" + inserted(line, at))
    with pytest.raises(BarstoreError, match=rf"AAPL.csv, line {at + 4}: {re.escape(message)}"):
        build(source, **EACH_BAR)


@pytest.mark.parametrize("encoding", ["utf-8", "gbk", "utf-16"])
def test_a_file_cut_into_blocks_and_parts_loses_no_line(build, saved, monkeypatch, encoding):
    for module in (text_decoding, csv_file):
        monkeypatch.setattr(module, "BLOCK_BYTES", 1 << 15)
    monkeypatch.setattr(market_data, "_MAX_TASK_ROWS", 2_000)
    bars = trading(pd.bdate_range("2024-03-01", periods=20).date, "09:31-13:00", names="甲乙")
    rows = ["行情", *bars.to_csv(index=False).splitlines(), "数据来源"]
    store = build(saved("\n".join(rows), encoding=encoding), **EACH_BAR)
    assert contents(store) == contents(build(bars, **EACH_BAR))
    rows[7_000] += "x"
    with pytest.raises(BarstoreError, match="line 7,001: column 'close'"):
        build(saved("\n".join(rows), encoding=encoding), **EACH_BAR)


def test_damage_and_other_kinds_of_file_are_named(build, saved):
    late_gbk = (CSV + "\n".join(ROWS * 60) + "\n").encode() + "2024-03-02,甲,1,1\n".encode("gbk")
    for content, message in (
        (FORMS["gzip"][:-20], "is truncated or damaged"),
        (FORMS["zip"][:-40], "is truncated or damaged"),
        (b"\xd0\xcf\x11\xe0" + bytes(99), "save its sheet as CSV"),
        (bytes(range(256)), "neither text nor"),
        (late_gbk, "line 1,222: column 'instrument' is not utf-8 text"),
        (HEADER, "has no rows"),
    ):
        with pytest.raises(BarstoreError, match=message):
            build(saved(content), **EACH_BAR)


def test_files_of_different_forms_can_be_mixed_in_a_folder(build, saved, expected):
    backwards = BARS[5:12].iloc[::-1, ::-1].rename(columns=str.upper)
    saved(backwards.to_csv(index=False, sep=";", decimal=",").encode("utf-16"), "b.txt")
    saved(gzip.compress(BARS[12:].to_csv(index=False).encode()), "deep/c.csv.gz")
    BARS[:5].to_parquet(source := saved("", "a.parquet"))
    saved("date,instrument,score\n2024-03-01,NA,0.5\n", "scores.csv")
    saved("Minute bars, as downloaded.\n", "README.txt")
    with pytest.warns(BarstoreWarning, match="scores.csv has no prices"):
        store = build(source.parent, **EACH_BAR)
    assert contents(store) == expected
    assert "README.txt" in notes(store)


def test_offsets_that_change_keep_the_clock_as_written(build, saved):
    times = pd.date_range("2024-11-03 03:30Z", periods=7, freq="30min").tz_convert("US/Eastern")
    bars = pd.DataFrame({"time": times, "instrument": "A", "close": range(1, 8)})
    for settings in (
        EACH_BAR,
        {"lookback": 1, "at": "01:15"},
        {"lookback": 1, "end": "2024-11-02"},
    ):
        store = build(saved(bars[::-1].to_csv(index=False)), **settings)
        assert contents(store) == contents(build(bars, **settings))
    saved("time,instrument,close\n2024-11-03 05:45+01:00,B,1\n", "B.csv")
    with pytest.raises(BarstoreError, match="--tz"):
        build(saved(bars.to_csv(index=False)).parent, **EACH_BAR)


def test_rename_can_take_a_name_from_another_column(build, saved):
    source = saved("time,close,adj\n2024-03-01 09:31,1,5\n2024-03-01 09:32,2,6\n")
    store = build(source, rename="adj=close", **EACH_BAR)
    assert (store.features, raw(store)) == (["close"], [[5], [6]])


def test_two_unclosed_quotes_do_not_join_their_lines(build, saved):
    source = saved(inserted('2024-03-02 09:31:00,"A,3,1\n2024-03-02 09:32:00,A",3,1'))
    with pytest.raises(BarstoreError, match="line 5: a quote is opened"):
        build(source, **EACH_BAR)


def test_a_column_of_digits_with_leading_zeros_is_not_a_feature(build, saved):
    source = saved("time,close,sector\n2024-03-01 09:31,1,007\n2024-03-01 09:32,2,110\n")
    assert build(source, **EACH_BAR).features == ["close"]


def test_twelve_am_is_midnight_and_twelve_pm_is_noon(build, saved):
    source = saved("time,close\n2024-03-01 12:05 AM,1\n2024-03-01 12:05 PM,2\n")
    assert decided(build(source, **EACH_BAR)) == ["03-01 00:05", "03-01 12:05"]


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ("2024-03-01 09:31", "2024-03-01 09:32+08:00", "not a time like the first row's"),
        ("2024-03-01 09:31+08:00", "2024-03-01 09:32", "not a time like the first row's"),
        ("1709285460000", "1709285520", "not epoch ms like the first row"),
        ("1709285460000", "1.70929E+12", "not a time like the first row's"),
    ],
)
def test_a_time_in_another_form_than_the_first_is_refused(build, saved, first, second, message):
    with pytest.raises(BarstoreError, match=f"line 3: .*{message}"):
        build(saved(f"time,close\n{first},1\n{second},2\n"), **EACH_BAR)
