"""A calendar that ends or changes, and a machine without the rules of a time zone."""

import exchange_calendars
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import barstore
from barstore import BarstoreError, BarstoreWarning
from markets import assert_same_windows, trading

LAST_DAY = exchange_calendars.get_calendar("XSHG").bound_max()
DAYS = pd.bdate_range(LAST_DAY - pd.Timedelta(days=3), periods=8)
DAYS = DAYS[DAYS.day_of_year > 1]  # New Year's Day is a holiday that the calendar does not know
BARS = trading(DAYS.date, "11:26-11:35", "14:51-15:00")
SETTINGS = {"calendar": "XSHG", "lookback": 2, "valid_from": DAYS[1].date(), "stamp": "end"}


def test_bars_past_the_end_of_a_calendar_build_and_append_with_a_warning(build):
    appended = build(BARS[BARS["date"].dt.date <= LAST_DAY.date()], **SETTINGS).path
    with pytest.warns(BarstoreWarning, match=f"XSHG ends on {LAST_DAY.date()}"):
        whole = build(BARS, **SETTINGS)
    assert not whole.manifest.report["quality"]["missing_days"]["count"]
    with pytest.warns(BarstoreWarning, match="XSHG ends on"):
        barstore.append(appended, BARS)
    assert_same_windows(barstore.Store(appended), whole)
    assert whole.manifest.report["source_rows"]["outside_hours"] == 5 * len(DAYS)


@pytest.mark.filterwarnings("ignore:.*XSHG ends on")
def test_the_version_of_the_calendars_is_recorded_and_compared(build, monkeypatch):
    store = build(BARS[:40], **SETTINGS)
    assert store.manifest.report["calendar_version"] == exchange_calendars.__version__
    monkeypatch.setattr(exchange_calendars, "__version__", "99.0")
    with pytest.warns(BarstoreWarning, match="this is 99.0"):
        barstore.append(store.path, BARS[:60])


@pytest.mark.parametrize(
    ("lacking", "zone", "message"),
    [
        ("", "Asia/Shanghai", "this machine has no time zone database"),
        ("US/", "US/Eastern", "database lacks US/Eastern; .*tzdata-legacy"),
        ("US/", "US/Nowhere", "not a known zone"),
    ],
)
def test_a_missing_zone_database_is_named(build, monkeypatch, lacking, zone, message):
    def local_timestamp(times):
        if times.type.tz.startswith(lacking):
            raise pa.ArrowInvalid(f"Cannot locate or parse timezone '{times.type.tz}'")
        return original(times)

    original = pc.local_timestamp
    monkeypatch.setattr(pc, "local_timestamp", local_timestamp)
    bars = BARS.assign(date=BARS["date"].dt.tz_localize("UTC"))
    with pytest.raises(BarstoreError, match=message):
        build(bars, tz=zone, lookback=2)
    assert len(build(bars, lookback=2)) == len(DAYS)  # UTC needs no database
