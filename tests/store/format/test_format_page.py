"""docs/format.md agrees with the stores and runs that barstore writes."""

import json
import re
from dataclasses import fields
from pathlib import Path

import pytest
from numpy.testing import assert_array_equal

import barstore
from barstore.store.tail import AppendState
from markets import ROOT, days

PAGE = (ROOT / "docs/format.md").read_text()


def section(title):
    return re.split(r"^#+ ", PAGE.partition(f"# {title}\n")[2], flags=re.M)[0]


def rows_of(title):
    """Return the table under a heading: for each key in a first column, the names in its row."""
    rows = re.findall(r"^\| (`.*?) \| (.*) \|$", section(title), re.M)
    return {
        key: set(re.findall(r"`(\w+)`", text))
        for keys, text in rows
        for key in re.findall(r"`([\w.]+)`", keys)
    }


def inner_keys(value):
    """Return the keys of a JSON value at any depth. The reference lists the keys of settings."""
    if isinstance(value, list):
        return set().union(*map(inner_keys, value))
    if isinstance(value, dict):
        return set(value) | inner_keys([item for key, item in value.items() if key != "settings"])
    return set()


def assert_documents(title, body):
    """The table has a row for exactly the keys of `body`, and each row names the keys inside."""
    rows = rows_of(title)
    assert rows.keys() == body.keys()
    for key, value in body.items():
        assert inner_keys(value) - rows[key] == set(), key


@pytest.mark.filterwarnings("ignore::barstore.BarstoreWarning")
def test_every_key_of_a_store_is_on_the_page(tmp_path):
    bars = days(A=[1, 2, 4, 3, 5, 6]).assign(volume=range(6))
    barstore.build(bars[:4], tmp_path / "plain", lookback=2, normalise="robust")
    refitted = barstore.refit(tmp_path / "plain", tmp_path / "refitted", valid_from="2024-03-07")
    store = barstore.append(refitted, bars)
    clipped = barstore.build(bars, tmp_path / "clipped", lookback=2, clip=3)
    body = json.loads((store.path / "manifest.json").read_text())
    report, stats = body["report"], body["stats"] | clipped.manifest.stats
    files = list(body["files"].values())
    body |= {"settings": {}, "report": {}, "stats": stats, "files": files}
    assert_documents("manifest.json", body)
    assert_documents("The report", report | {"missing_cells": {}})  # its keys are the features
    assert [name for name in store.manifest.files if name not in PAGE] == []
    assert rows_of("The append state").keys() == {entry.name for entry in fields(AppendState)}


def test_every_key_of_a_run_is_on_the_page(train):
    run = Path(train(model="linear", epochs=1))
    body = json.loads((run / "manifest.json").read_text())
    assert_documents(
        "A run's manifest", body | {"store": dict.fromkeys(body["store"]), "inputs": {}}
    )
    files = rows_of("A run")
    assert files.keys() == {path.name for path in run.iterdir()}
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert inner_keys(lines) <= files["metrics.jsonl"]


def test_the_format_page_reads_a_store_without_barstore(build, monkeypatch):
    store = build(days(A=[1, 2, 4], B=[10, 20, 10]), lookback=2)
    [program] = re.findall(r"```python\n(.*?)```", PAGE, re.S)
    monkeypatch.chdir(store.path.parent)
    exec(program, names := {})
    assert_array_equal(names["window"], store.windows([0])[0])
    names["index"].validate(full=True)
    assert names["index"]["exit_time"].is_null().to_pylist() == [False, False, True, True]
