import re
import shlex
import subprocess
import sys
import tomllib
from dataclasses import fields

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader
from typer.testing import CliRunner

import barstore
from barstore.cli.app import COMMANDS, _app
from barstore.options import flag
from barstore.pipeline.settings.build_options import GROUPS, AuditSpec
from barstore.synthetic import write_market
from barstore.train.settings import training_options
from barstore.train.settings.run_options import (
    EvaluateSpec,
    LoaderSpec,
    PredictSpec,
    SamplerSpec,
    TuneSpec,
)
from markets import ROOT, days, trading, write


def imported_by(program, *words):
    report = "import atexit, sys; atexit.register(lambda: print('\\n', *sys.modules))\n"
    command = [sys.executable, "-c", report + program, *words]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return set(done.stdout.splitlines()[-1].split())


def import_all(folder):
    paths = [path.relative_to(ROOT) for path in (ROOT / folder).rglob("[a-z]*.py")]
    return "\n".join(f"import barstore.{'.'.join(path.with_suffix('').parts)}" for path in paths)


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("store", {"duckdb", "torch", "barstore.pipeline", "barstore.train"}),
        ("pipeline", {"torch", "barstore.train"}),
        ("train", {"duckdb", "barstore.pipeline"}),
    ],
)
def test_each_layer_imports_only_what_it_may(folder, forbidden):
    modules = imported_by(import_all(folder))
    assert f"barstore.{folder}" in modules
    assert not modules & forbidden


def test_build_imports_neither_torch_nor_pandas_and_help_not_even_numpy(tmp_path):
    main = "from barstore.cli.app import main; main()"
    source = write(days(A=[1, 2, 0]), tmp_path / "bars.parquet")
    modules = imported_by(main, "build", source, "--out", tmp_path / "s", "--lookback", "1")
    assert "duckdb" in modules
    assert not modules & {"torch", "pandas"}
    days(A=[1, 2, 0]).to_csv(text := tmp_path / "bars.csv")
    modules = imported_by(main, "build", text, "--out", tmp_path / "t", "--lookback", "1")
    assert not modules & {"torch", "pandas"}
    assert "numpy" not in imported_by(main, "build", "--help")


def test_every_source_folder_is_in_the_wheel():
    packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"][
        "packages"
    ]
    folders = {
        ".".join(path.parent.relative_to(ROOT).parts)
        for top in ("barstore", "store", "pipeline", "train")
        for path in (ROOT / top).rglob("*.py")
    }
    assert {f"barstore.{own}".replace("barstore.barstore", "barstore") for own in folders} == {
        *packages
    }


def test_the_reference_lists_the_whole_public_surface():
    page = (ROOT / "docs/reference.md").read_text()
    groups = (*GROUPS, *training_options.GROUPS, PredictSpec, EvaluateSpec, TuneSpec, AuditSpec)
    wanted = [f"`{flag(entry.name)}" for group in groups for entry in fields(group)]
    groups = (LoaderSpec, SamplerSpec, barstore.Augment)
    wanted += [f"`{entry.name}" for group in groups for entry in fields(group)]
    wanted += [f"barstore.{name}" for name in barstore.__all__ if getattr(barstore, name)]
    assert [name for name in wanted if name not in page] == []


@pytest.mark.filterwarnings("ignore:the valid split has no windows")
def test_the_readmes_python_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_market(tmp_path / "bars", instruments=3, days=140, seed=0)
    [program] = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    exec(program, names := {})
    assert names["x"].shape[1:] == (64, 6)


def run_here(*words):
    done = CliRunner().invoke(_app(words[0]), words, catch_exceptions=False)
    assert done.exit_code == 0, (words, done.output)


@pytest.mark.filterwarnings("ignore::barstore.BarstoreWarning")
def test_the_readmes_commands_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_market(tmp_path / "bars", instruments=5, days=140, seed=0)
    commands = (ROOT / "README.md").read_text().partition("## Commands")[2]
    lines = re.findall(r"^barstore (.*)", commands, re.M)
    assert len(lines) > 10
    for line in lines:
        brief = ["--seconds", "1"] if line.startswith("tune") else []
        run_here(*shlex.split(line, comments=True), *brief)


@pytest.mark.filterwarnings("ignore::barstore.BarstoreWarning")
def test_moving_from_pandas_gives_the_same_windows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_market(tmp_path / "bars", instruments=1, days=20, seed=0)
    programs = re.findall(r"```python\n(.*?)```", (ROOT / "docs/moving.md").read_text(), re.S)
    names = {"barstore": barstore, "np": np, "pd": pd, "torch": torch, "DataLoader": DataLoader}
    exec("\n".join(programs), names)
    np.testing.assert_allclose(names["store"].windows(slice(None)), names["x"], atol=1e-5)


def test_the_feeding_pages_python_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_market(tmp_path / "bars", instruments=3, days=140, seed=0)
    barstore.build("bars", "store")
    programs = re.findall(r"```python\n(.*?)```", (ROOT / "docs/feeding.md").read_text(), re.S)
    programs += re.findall(r"```python\n(.*?)```", (ROOT / "docs/updating.md").read_text(), re.S)
    exec("\n".join(programs), names := {})
    assert names["x"].shape[1:] == (64, 6)
    assert names["recent"][0]["x"].shape == (16, 2)


def test_every_promise_names_a_test_that_exists():
    named = set(re.findall(r"`(test_\w+)`", (ROOT / "docs/guarantees.md").read_text()))
    source = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    assert len(named) > 25
    assert named <= set(re.findall(r"def (test_\w+)", source))


def test_every_link_in_the_manual_leads_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            assert (page.parent / file).exists(), (page, file)
            if anchor:
                titles = re.findall(r"^#+ (.*)", (page.parent / (file or page)).read_text(), re.M)
                assert anchor in [
                    re.sub(r"[^\w -]", "", own).lower().replace(" ", "-") for own in titles
                ]


def test_each_commands_help_has_an_example():
    for name in COMMANDS:
        assert f"  barstore {name}" in CliRunner().invoke(_app(name), [name, "--help"]).output


def test_the_examples_run(tmp_path):
    def example(name, *words):
        command = [sys.executable, ROOT / "examples" / name, *words]
        return subprocess.run(
            command, cwd=tmp_path, capture_output=True, text=True, check=True
        ).stdout

    days = write_market(tmp_path / "bars", instruments=40, days=60, seed=0)
    barstore.build(tmp_path / "bars", tmp_path / "store", lookback=16, valid_from=days[-15])
    for printed in (example("plain_loop.py", "store"), example("custom_model.py", "store", "own")):
        assert float(printed.split()[-1]) > 0.3  # the rank IC
    barstore.train_model(tmp_path / "store", tmp_path / "run", model="linear", epochs=1)
    example("daily_scores.py", "run", "bars", days[-1], "scores")
    assert len((tmp_path / "scores" / f"{days[-1]}.csv").read_text().splitlines()) == 1 + 40
    assert len(list((ROOT / "examples").glob("*.py"))) == 3


@pytest.mark.filterwarnings("ignore::barstore.BarstoreWarning")
def test_the_recipes_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dates = ["2024-03-04", "2024-03-05", "2024-03-06", "2024-03-07", "2024-03-08"]
    bars = trading(dates, "09:00-15:59", "21:00-22:59").assign(open=1000.0, factor=1.0)
    for name in ("ashares", "futures", "us", "crypto"):
        (tmp_path / name).mkdir()
        bars.to_csv(tmp_path / name / "bars.csv", index=False)
    (tmp_path / "members.csv").write_text("code,start,end\nA,2024-01-01,\n")
    recipes = re.findall(r"^barstore (build .*)", (ROOT / "docs/inputs.md").read_text(), re.M)
    assert len(recipes) == 5
    for recipe_line in recipes:
        run_here(*shlex.split(recipe_line), "--overwrite")
