"""The declarations of the options: their parsers, their roles and their typed keywords."""

import ast
import datetime as dt
import typing
from dataclasses import dataclass, fields

import numpy as np
import pytest

from barstore.errors import SettingsError
from barstore.options import Role, Settings, integer, option
from barstore.pipeline.settings import build_options
from barstore.pipeline.settings import keywords as store_keywords
from barstore.pipeline.settings.build_options import BuildSettings, options_with_role
from barstore.pipeline.settings.format_options import FormatSpec
from barstore.store.format.index_layout import VERSION_4_OPTIONS
from barstore.store.format.schema import StoredSettings
from barstore.train.settings import evaluation_options, run_options, training_options
from barstore.train.settings import keywords as model_keywords
from barstore.train.settings.training_options import TrainSettings
from markets import ROOT

READING_GROUPS = (
    build_options.ReadSpec,
    FormatSpec,
    build_options.MarketSpec,
    build_options.Resources,
    build_options.ClusterSpec,
)


def option_names(*groups):
    return {entry.name for group in groups for entry in fields(group)}


@pytest.mark.parametrize(
    ("keywords", "groups"),
    [
        (store_keywords.BuildOptions, build_options.GROUPS),
        (store_keywords.AppendOptions, build_options.APPEND_GROUPS),
        (store_keywords.RefitOptions, build_options.REFIT_GROUPS),
        (store_keywords.AuditOptions, build_options.AUDIT_GROUPS),
        (model_keywords.TrainOptions, training_options.GROUPS),
        (model_keywords.PredictOptions, [run_options.PredictSpec, *READING_GROUPS]),
        (evaluation_options.EvaluateOptions, [evaluation_options.EvaluateSpec]),
        (model_keywords.TuneOptions, [run_options.TuneSpec]),
        (model_keywords.LoaderOptions, [run_options.LoaderSpec]),
        (model_keywords.SamplerOptions, [run_options.SamplerSpec]),
    ],
)
def test_the_typed_keywords_are_exactly_the_options(keywords, groups):
    hints = typing.get_type_hints(keywords)
    assert hints.keys() == option_names(*groups) - {"model"}  # a parameter of its own
    assert not keywords.__required_keys__
    assert all(hint is typing.Any or type(None) in typing.get_args(hint) for hint in hints.values())


def test_no_public_function_takes_untyped_keywords():
    folders = ("barstore", "store", "pipeline", "train")
    paths = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    keywords = {
        f"{path.relative_to(ROOT)}:{node.lineno} {node.name}": ast.unparse(node.args.kwarg)
        for path in paths
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.FunctionDef) and node.args.kwarg
        if not node.name.startswith("_") or node.name.endswith("__")
    }
    assert len(keywords) > 10
    assert [place for place, text in keywords.items() if text.endswith((": Any", ": object"))] == []


def test_every_build_option_has_a_role():
    assert set(options_with_role(*typing.get_args(Role))) == option_names(*build_options.GROUPS)


def test_a_build_option_without_a_role_is_an_error(monkeypatch):
    @dataclass(frozen=True, kw_only=True)
    class NewSpec(Settings):
        stride: int = option(1, integer(1))

    monkeypatch.setattr(build_options, "GROUPS", (*build_options.GROUPS, NewSpec))
    with pytest.raises(TypeError, match="stride has no role"):
        options_with_role("window")


def test_the_roles_name_everything_that_decides_a_models_input():
    assert options_with_role("feature") == ("features", "derive", "log1p", "normalise", "clip")
    assert set(options_with_role("window")) == {
        *("lookback", "window_of", "min_lookback", "at", "every", "missing", "max_gap"),
        *("where", "instruments", "duplicates"),
        *option_names(FormatSpec, build_options.MarketSpec),
    }


def test_a_store_records_every_option_but_the_resources():
    recorded = BuildSettings.of({}, None).to_json().keys()
    declared = option_names(*build_options.GROUPS) - set(options_with_role("resource"))
    assert declared == set(StoredSettings.__struct_fields__)
    assert recorded == declared - set(VERSION_4_OPTIONS)  # which older releases do not know


@pytest.mark.parametrize(
    ("name", "as_flag", "in_python", "recorded"),
    [
        ("lookback", "8", np.int64(8), 8),
        ("features", "a, b", ("a", "b"), ["a", "b"]),
        ("log1p", "none", [], []),
        ("normalise", "a=Min-Max", {"a": "minmax"}, ["a=minmax"]),
        ("clip", "5,a=3", [5, "a=3"], ["5.0", "a=3.0"]),
        ("at", "14:50,9:30", [dt.time(14, 50), dt.time(9, 30)], ["09:30:00", "14:50:00"]),
        ("horizon", "5,1,5", [5, 1], [5, 1]),
        ("horizon", "2,2", [2], 2),
        ("max_gap", "1.5h", dt.timedelta(minutes=90), "5400s"),
        ("max_gap", "2", 2, "172800s"),
        ("end", "20240301", np.datetime64("2024-03-01"), "2024-03-01"),
        ("day_start", "24:00", dt.time(0), "00:00:00"),
        ("rename", "last=close", {"last": "close"}, ["last=close"]),
        ("na_values", "-999", -999, ["-999"]),
        ("separator", "tab", "\t", "\t"),
        ("time_format", "epoch_ms", "ms", "ms"),
    ],
)
def test_text_and_python_values_give_the_same_setting(name, as_flag, in_python, recorded):
    settings = BuildSettings.of({name: as_flag}, None)
    assert settings.to_json()[name] == recorded
    assert settings == BuildSettings.of({name: in_python}, None)
    assert settings == BuildSettings.of(settings.to_json(), None)


@pytest.mark.parametrize(
    ("size", "expected"), [("2GB", 2 * 10**9), ("1.5 MiB", 3 * 2**19), (4096, 4096)]
)
def test_sizes_are_decimal_or_binary(size, expected):
    assert build_options.Resources(memory=size).memory == expected


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("lookback", True),
        ("lookback", 1_000_001),
        ("clip", "nan"),
        ("horizon", range(1, 18)),
        ("horizon", []),
        ("at", "10:00,1030.5"),
        ("end", "2024-03-01 10:00"),
        ("resample", "5"),
        ("resample", "25h"),
        ("derive", {"two words": "close"}),
        ("window_of", "days"),
        ("memory", "0GB"),
        ("encoding", "base64"),
        ("separator", "x"),
        ("time_format", "%H:%M"),
        ("instrument_pattern", "(a)(b)"),
        ("scheduler", "local:0"),
    ],
)
def test_an_invalid_value_is_rejected_with_its_flag(name, value):
    with pytest.raises(SettingsError, match=f"^--{name.replace('_', '-')} must be "):
        BuildSettings.of({name: value}, None)


def test_a_range_may_be_a_single_day_and_a_minimum_may_equal_the_lookback():
    values = {"start": "2024-03-01", "end": "2024-03-01", "lookback": 8, "min_lookback": 8}
    assert not BuildSettings.of(values, None).window.padded


def test_files_that_a_later_command_reads_are_recorded_by_absolute_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recorded = BuildSettings.of({"universe": "u.csv", "labels": "l.csv"}, None).to_json()
    assert recorded["universe"] == str(tmp_path / "u.csv")
    assert recorded["labels"] == str(tmp_path / "l.csv")


def test_the_percentiles_for_clipping_labels_must_differ():
    assert training_options.DataSpec(clip_labels="none").clip_labels == ()
    with pytest.raises(SettingsError, match="two rising percentiles"):
        training_options.DataSpec(clip_labels=[5, 5])


def test_an_option_without_a_flag_is_named_by_its_keyword():
    with pytest.raises(SettingsError, match=r"^world_size must be "):
        run_options.SamplerSpec(world_size=0)


def test_only_the_loop_options_may_change_on_resuming():
    saved = TrainSettings.of({"epochs": 2, "learning_rate": 0.01}).to_json()
    resumed = TrainSettings.resumed(saved, {"epochs": "9"})
    assert (resumed.loop.epochs, resumed.step.learning_rate) == (9, 0.01)
    with pytest.raises(SettingsError, match="the checkpoint has --learning-rate"):
        TrainSettings.resumed(saved, {"learning_rate": 0.02})
