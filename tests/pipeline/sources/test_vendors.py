"""Vendors' file layouts: a few invented rows in each, and the real exports where available."""

import struct

import pytest

from barstore import BarstoreError
from markets import ROOT, decided, notes, raw

EACH_BAR = {"lookback": 1, "every": 1, "log1p": "none"}
OHLCV = ["open", "high", "low", "close", "volume"]
VENDORS = ROOT.parent / "shared/data/vendors"


def tdx(*bars):
    """Return a TDX minute file of 2024. Each bar is (month * 100 + day, minute of day, close)."""
    return b"".join(
        struct.pack("<HHfffffII", 20 * 2048 + day, minute, 1, 2, 0.5, close, 7, 8, 0)
        for day, minute, close in bars
    )


EXPORTS = {
    "sh.600000_5.csv": (
        "date,time,code,close,adjustflag\n2024-03-01,20240301093100000,sh.600000,1.50,3\n"
        "2024-03-01,20240301093200000,sh.600000,2.50,3\n",
        "sh.600000",
        ["close"],
    ),
    "eastmoney.csv": (
        "股票名称,股票代码,日期,收盘,涨跌幅\n甲,000002,2024-03-01 09:31,1.5,0\n"
        "甲,000002,2024-03-01 09:32,2.5,1\n",
        "000002",
        ["close", "涨跌幅"],
    ),
    "SZ#000002#1min.txt": (
        "000002 万科 1分钟线 不复权\r\n      日期\t    时间\t    收盘\t    成交额\r\n"
        "2024/03/01,0931,1.50,7\r\n2024/03/01,0932,2.50,8\r\n数据来源:通达信\r\n".encode("gbk"),
        "SZ#000002",
        ["close", "amount"],
    ),
    "000002.xls": (
        "   万科 (000002)\r\r\n   时间\t  收盘\t MA.MA1 \t MA.MA2 \t\r\r\n"
        " 2024/03/01-09:31\t  1.5\t  1\t    \t\r\n 2024/03/01-09:32\t  2.5\t   \t    \t\r\n"
        "数据来源:通达信\r\n".encode("gbk"),
        "000002",
        ["close", "MA.MA1"],
    ),
    "sz000002.lc1": (
        tdx((301, 571, 1.5), (301, 572, 2.5)),
        "sz000002",
        [*OHLCV[:4], "amount", "volume"],
    ),
    "ETHBTC-1m-2024-03-01.csv": (
        "1709285460000000,1,2,1,1.5,3,1709285519999999,4,5,6,7,0\n"
        "1709285520000000,2,3,2,2.5,4,1709285579999999,5,6,7,8,0\n",
        "ETHBTC",
        [*OHLCV, "quote_volume", "count", "taker_buy_volume", "taker_buy_quote_volume"],
    ),
    "download.csv": (
        "Price,Close\nTicker,7203\nDatetime,\n2024-03-01 09:31:00+00:00,1.5\n"
        "2024-03-01 09:32:00+00:00,2.5\n",
        "7203",
        ["close"],
    ),
    "EURUSD_M1_202403010931_202403010932.csv": (
        "<DATE>\t<TIME>\t<CLOSE>\t<SPREAD>\n2024.03.01\t09:31:00\t1.5\t1\n2024.03.01\t09:32:00\t2.5\t2\n",
        "EURUSD",
        ["close", "SPREAD"],
    ),
    "SPY_1min.csv": (
        "v,o,c,h,l,t\n1,1,1.5,2,1,1709285460000\n2,2,2.5,3,2,1709285520000\n",
        "SPY",
        ["volume", "open", "close", "high", "low"],
    ),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_needs_no_flags(build, saved, name):
    content, instrument, features = EXPORTS[name]
    store = build(saved(content, name), **EACH_BAR)
    assert (store.instruments, store.features) == ([instrument], features)
    assert decided(store) == ["03-01 09:31", "03-01 09:32"]
    assert raw(store, features.index("close")) == [[1.5], [2.5]]


@pytest.mark.parametrize(
    ("paths", "instruments"),
    [
        (
            ["2024/03/01/000001.SZ-20240301.csv", "2024/03/01/000001.IDX-20240301.csv"],
            ["000001.IDX", "000001.SZ"],
        ),
        (
            ["AAPL/2024-03-01.csv", "MSFT/1m/2024/03/01.csv", "IBM/data.csv"],
            ["AAPL", "IBM", "MSFT"],
        ),
        (
            ["AAPL/2024.csv", "MSFT_202403.csv", "DAT_ASCII_EURUSD_M1_2024.csv"],
            ["AAPL", "EURUSD", "MSFT"],
        ),
        (
            ["2330.csv", "2024.csv", "200012.SZ.csv", "rb2401.csv"],
            ["200012.SZ", "2024", "2330", "rb2401"],
        ),
        (
            ["3M.csv", "BRK.B_1h.csv.txt", "M1.csv", "BTC_USDT-5m-futures.csv"],
            ["3M", "BRK.B", "BTC_USDT-futures", "M1"],
        ),
        (["symbol=A%2FB/part-0.csv", "x/Code=001/day=2024-03-01/0.csv"], ["001", "A/B"]),
    ],
)
def test_the_instrument_comes_from_the_path(build, saved, tmp_path, paths, instruments):
    for path in paths:
        saved("time,close\n2024-03-01 09:31,1\n", path)
    assert build(tmp_path / "saved", **EACH_BAR).instruments == instruments


def test_a_pattern_takes_the_instrument_from_any_path(build, saved):
    for name in ("x-AB-v2.csv", "y-CD-v3.csv"):
        source = saved("time,code,close\n2024-03-01 09:31,Z,1\n", name).parent
    store = build(source, instrument_pattern="-([A-Z]+)-v", **EACH_BAR)
    assert store.instruments == ["AB", "CD"]
    assert "x-AB-v2.csv is AB" in notes(store)
    with pytest.raises(BarstoreError, match=r"finds nothing in .*y-CD"):
        build(source, instrument_pattern=r"x-(\w+)-v2", **EACH_BAR)


def test_tdx_binary_prices_equal_those_of_its_text_files(build, saved):
    binary = saved(tdx((301, 571, 10.59), (301, 572, 10.601)), "a.lc1")
    text = saved("time,close\n2024-03-01 09:31,10.59\n2024-03-01 09:32,10.601\n", "a.csv")
    stores = [build(source, features="close", **EACH_BAR) for source in (binary, text)]
    assert stores[0].stats.mean.tolist() == stores[1].stats.mean.tolist()


def test_tdx_files_are_checked(build, saved):
    for content, message in (
        (tdx((301, 571, 1))[:-1], "truncated"),
        (tdx((301, 571, 1), (230, 571, 1)), "record 2"),
    ):
        with pytest.raises(BarstoreError, match=message):
            build(saved(content, "a.lc1"), **EACH_BAR)
    saved(tdx((301, 571, 1)), "a.lc1")
    with pytest.raises(BarstoreError, match="mixes bar lengths for a"):
        build(saved(tdx((304, 575, 1)), "a.lc5").parent, **EACH_BAR)


NIGHTS = {"day_start": "21:00"}


@pytest.mark.skipif(not VENDORS.exists(), reason="needs the vendors' real exports")
@pytest.mark.parametrize(
    ("source", "settings", "count", "first", "last"),
    [
        ("ashare-csv-per-day", {}, 6266, "2024-03-01 09:30 10.59", "2024-03-15 15:00 7.09"),
        ("baostock", {}, 2404, "2023-01-03 10:30 25.68", "2025-06-30 15:00 18.44"),
        ("eastmoney-chinese-headers", {}, 112, "2025-05-21 10:30 0.74", "2025-06-30 15:00 0.737"),
        ("joinquant-tsv/hljh_1m.csv", {}, 2400, "2022-03-01 09:31 9.13", "2022-03-14 15:00 9.56"),
        ("qmt-parquet/002864*", {"tz": "Asia/Shanghai"}, 2169, "2026-07-14 09:30 28.74", ""),
        ("tdx-text", {}, 15984, "2022-03-03 09:35 7.25", "2023-07-14 15:00 5.59"),
        ("tdx-chart-export", {}, 7980, "2022-11-22 14:05 0.951", "2023-07-28 15:00 0.941"),
        ("tdx-binary/*.lc1", {}, 2880, "", ""),
        ("tdx-binary/*.lc5", {}, 144, "", ""),
        ("tdx-text-futures", NIGHTS, 17017, "2025-09-15 21:45 3108", "2026-07-25 01:00 2717"),
        (
            "futures-night-descending",
            NIGHTS,
            1835,
            "2023-09-25 09:01 3779",
            "2023-10-10 15:00 3610",
        ),
        ("binance-header", {}, 15161, "2026-02-01 00:00 59.45", "2026-02-11 12:40 52.15"),
        ("binance-headerless", {}, 21, "2021-11-27 00:00 2.854e-05", ""),
        ("yfinance", {}, 1940, "2025-05-09 13:44 198.63", "2025-05-16 13:42 211.31"),
        ("polygon-dst", {}, 19869, "2024-02-20 04:00 498.39", "2024-03-26 08:55 521.16"),
        (
            "histdata",
            {"columns": ["time", *OHLCV]},
            32660,
            "2017-03-01 00:00 1.0553",
            "2017-03-31 16:58 1.0653",
        ),
        (
            "ashare-headerless/*raw*",
            {"columns": ["date", "time", *OHLCV, "amount"]},
            240,
            "2015-07-01 09:31 16.71",
            "2015-07-01 15:00 16.32",
        ),
        (
            "ashare-headerless/*min_sample.csv",
            {"time_format": "%m/%d/%Y %H:%M"},
            240,
            "2015-07-01 09:31 136.78",
            "",
        ),
        ("mt5-export", {}, 4845, "2020-11-11 01:00 1877.6", "2021-04-13 06:00 1733.2"),
        ("mt5-python", {}, 500, "2021-11-15 01:39 1.1443", "2021-11-15 09:58 1.1446"),
        ("nse-hive-parquet/*/symbol=UBL", {}, 25, "2026-01-29 09:15 1425", ""),
        ("null-column-parquet/A.parquet", {}, 1570, "2026-01-14 09:31 147.24", ""),
        ("freqtrade-feather/ADA*", {}, 5720, "2018-01-10 04:55 5.29e-05", ""),
    ],
)
def test_the_real_exports_match_their_files(build, source, settings, count, first, last):
    store = build(VENDORS / source, features="close", **EACH_BAR, **settings)
    closes = store.windows([0, -1]).ravel() * store.stats.std + store.stats.mean
    assert len(store) == count
    for expected, time, close in zip(
        (first, last), store.index["time"].iloc[[0, -1]], closes, strict=True
    ):
        if expected:
            assert f"{time:%Y-%m-%d %H:%M}" == expected[:16]
            assert close == pytest.approx(float(expected[17:]), rel=1e-4)
