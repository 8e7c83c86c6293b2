"""Manifests with a correct checksum but wrong content, and the typed settings."""

import math
import re
import shutil
from functools import reduce
from operator import getitem

import msgspec
import pytest

import barstore
from barstore import BarstoreError
from barstore.store.format.index_layout import VERSION_4_OPTIONS
from barstore.store.format.manifest import STORE
from barstore.store.format.schema import StoredSettings
from markets import ROOT, days

ABSENT = object()


@pytest.fixture
def store(tmp_path):
    """A copy of a store with one feature, 8 rows and a lookback of 2."""
    return shutil.copytree(ROOT / "tests/fixtures/store-3", tmp_path / "store")


def set_key(store, path, value):
    """Change the manifest at a path such as `settings/horizon`, and update its checksum."""
    body = STORE.read_manifest(store)
    *parents, key = (int(step) if step.isdigit() else step for step in path.split("/"))
    if value is ABSENT:
        del reduce(getitem, parents, body)[key]
    else:
        reduce(getitem, parents, body)[key] = value
    STORE.write_manifest(store / "manifest.json", body)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("settings/horizon", 0, "invalid `settings.horizon`: 0"),
        ("settings/horizon", [1, 2**31], "invalid `settings.horizon[1]`: 2147483648"),
        ("settings/lookback", 1_000_001, "invalid `settings.lookback`: 1000001"),
        ("settings/lookback", 9, "a lookback of 9 for 8 rows"),
        ("settings/every", True, "invalid `settings.every`: True"),
        ("settings/label", "high", "invalid `settings.label`: 'high'"),
        ("settings/features", [], "invalid `settings.features`: []"),
        ("settings/embargo", ABSENT, "lacks the key `settings.embargo`"),
        ("fingerprint", ABSENT, "lacks the key `fingerprint`"),
        ("windows", 0, "invalid `windows`: 0"),
        ("windows", 5, "index.arrow has 6 of 5 windows"),
        ("rows", 9, "not its rows times its features"),
        ("stats/std", [0], "invalid `stats.std[0]`: 0"),
        ("stats/mean", [math.nan], "invalid `stats.mean[0]`: nan"),
        ("stats/clip", [1, 2], "2 values in `stats.clip`"),
        ("report/days", "4", "invalid `report.days`: '4'"),
        ("report/splits/test", None, "invalid `report.splits`"),
        ("report/source_rows/bars", ABSENT, "lacks the key `report.source_rows.bars`"),
        ("sources/0/path", 1, "invalid `sources[0].path`: 1"),
        ("files/tail.arrow/block_bytes", 0, "invalid `files.tail.arrow.block_bytes`: 0"),
        ("files/tail.arrow/xxh3_64", [], "one checksum for each block of tail.arrow"),
        ("files/tail.arrow", ABSENT, "lists other files"),
    ],
)
def test_an_invalid_key_is_named_with_its_value(store, path, value, message):
    set_key(store, path, value)
    with pytest.raises(BarstoreError, match=f"is damaged: .*{re.escape(message)}"):
        barstore.open(store)


def test_verify_notices_statistics_that_do_not_match_the_fingerprint(store):
    set_key(store, "stats/mean", [0.5])
    with pytest.raises(BarstoreError, match="is not as it was written"):
        barstore.verify(store)


@pytest.mark.filterwarnings("ignore::barstore.BarstoreWarning")
def test_unknown_keys_survive_an_append(store):
    set_key(store, "report/added_later", {"a": [1]})
    set_key(store, "sources/0/added_later", "b")
    appended = barstore.append(store, days(B=[None, None, None, None, 12]))
    assert len(appended) == 7
    assert appended.manifest.report["added_later"] == {"a": [1]}
    assert appended.manifest.sources[0]["added_later"] == "b"


def test_the_typed_settings_are_exactly_those_that_a_build_records(keyed_store):
    unset = dict.fromkeys(VERSION_4_OPTIONS)  # which older releases do not know
    assert msgspec.to_builtins(keyed_store.settings) == keyed_store.manifest.settings | unset


@pytest.mark.parametrize(
    ("changes", "is_daily", "label"),
    [
        ({}, True, "the return over 2 trading days"),
        ({"at": ["10:00:00"]}, True, "the return over 2 trading days"),
        ({"at": ["10:00:00", "14:00:00"]}, False, "the return over 2 trading days"),
        ({"every": 5}, False, "the return over 2 bars"),
        ({"every": 5, "label": "vwap"}, False, "over 2 trading days from the next day's VWAP"),
        ({"every": 5, "labels": "mine.csv"}, False, "with an exit after 2 trading days"),
    ],
)
def test_the_settings_say_when_decisions_are_and_what_labels_mean(changes, is_daily, label):
    oldest = barstore.open(ROOT / "tests/fixtures/store-1").manifest.settings
    settings = StoredSettings.from_json(oldest | changes)
    assert settings.is_daily == is_daily
    assert settings.describe_label(2).endswith(label)
