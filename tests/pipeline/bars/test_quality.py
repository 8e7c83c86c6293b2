import json
import re

import pandas as pd
import pytest

from markets import run_barstore, trading

DATES = pd.bdate_range("2024-03-04", periods=8).date


def market():
    bars = trading(DATES, "09:31-10:30", names="ABC")
    return bars.assign(high=bars["close"] + 1, low=bars["close"] - 1)


def flawed():
    bars = market()
    name, day, minute = bars["instrument"], bars["date"].dt.day, bars["date"].dt.minute
    bars.loc[(name == "B") & (day == 5) & (minute.isin([40, 41])), "high"] = 1
    bars.loc[(name == "C") & (day == 7), "close"] = 1280
    gone = (day == 6) | ((name == "A") & (day == 8)) | ((name == "B") & (day == 11) & (minute == 0))
    bars = bars[~gone & ~((name == "C") & (day == 12) & (minute % 5 > 0))]
    return pd.concat([bars, bars[bars["high"] == 1]])


def findings(store):
    return {
        kind: (own["count"], own["example"])
        for kind, own in store.manifest.report["quality"].items()
        if own["count"]
    }


def test_clean_bars_have_no_finding(build):
    assert findings(build(market(), lookback=1)) == {}


@pytest.mark.parametrize("sizes", [{}, {"chunk_rows": 16, "run_rows": 16}])
def test_each_flaw_is_counted_with_an_example(build, shrink, sizes):
    shrink(**sizes)
    assert findings(build(flawed(), lookback=1)) == {
        "missing_days": (1, "2024-03-06"),
        "absent_days": (1, "A on 2024-03-08"),
        "short_days": (2, "B on 2024-03-11, with 59 bars of 60"),
        "high_below_low": (2, "B at 2024-03-05 09:40:00"),
        "frozen_days": (1, "C on 2024-03-07"),
        "mixed_bar_lengths": (1, "C on 2024-03-12, with bars of 5 min"),
    }
    assert set(findings(build(flawed(), lookback=1, start="2024-03-11"))) == {
        "short_days",
        "mixed_bar_lengths",
    }


def test_inspect_prints_the_findings_and_draws_a_page(build, tmp_path):
    name = "<script>$x_$</script>"
    bars = flawed().rename(columns={"low": name}).replace({"instrument": {"A": name}})
    store = build(bars, lookback=5, valid_from="2024-03-11")
    done = run_barstore("inspect", store.path, "--report", page := tmp_path / "store.html")
    assert "quality      2 short days, such as B on 2024-03-11" in done.stdout
    assert not done.stderr
    html = page.read_text()
    assert html.count("<img") == 2 + 3 + 4
    assert "<script" not in html
    assert not re.search(r'(src|href)="(?!data:)', html)
    facts = json.loads(run_barstore("inspect", store.path, "--report", page, "--json").stdout)
    assert (facts["report"], facts["quality"]["frozen_days"]["count"]) == (str(page), 1)
