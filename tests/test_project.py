"""The structure of the source, and the commands, code and links in the manual."""

import ast
import re
import runpy
import shlex
import subprocess
import sys
import tomllib
from collections import Counter
from dataclasses import fields, is_dataclass

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader
from typer.testing import CliRunner

import barstore
from barstore.cli.app import COMMANDS, _app
from barstore.options import KeywordSettings, Settings, flag
from barstore.synthetic import write_market
from markets import ROOT, days, trading, write

SOURCE_FOLDERS = ("barstore", "store", "pipeline", "train")


def source_files():
    """Return the path of each source module, relative to the project's root."""
    paths = [path for folder in SOURCE_FOLDERS for path in (ROOT / folder).rglob("*.py")]
    # barstore/ holds links to the other folders, through which a file may be found again.
    return sorted({path.resolve().relative_to(ROOT.resolve()) for path in paths})


def python_blocks(page):
    """Return the Python code blocks of a page of the manual."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)
    assert blocks
    return blocks


def imported_by(program, *words):
    """Run `program` in a new interpreter, and return the names of the modules that it imported."""
    report = "import atexit, sys; atexit.register(lambda: print('\\n', *sys.modules))\n"
    command = [sys.executable, "-c", report + program, *words]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return set(done.stdout.splitlines()[-1].split())


def import_all(folder):
    """Return a program that imports every module in a source folder."""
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
    assert not modules & {"torch", "pandas", "pydantic", "barstore.pipeline.features.derive_rows"}
    days(A=[1, 2, 0]).to_csv(text := tmp_path / "bars.csv")
    modules = imported_by(main, "build", text, "--out", tmp_path / "t", "--lookback", "1")
    assert not modules & {"torch", "pandas"}
    assert "numpy" not in imported_by(main, "build", "--help")


def test_every_source_folder_is_in_the_wheel():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    folders = {".".join(path.parent.parts) for path in source_files()}
    packages = {name if name.startswith("barstore") else f"barstore.{name}" for name in folders}
    assert packages == set(project["tool"]["setuptools"]["packages"])


def test_no_source_folder_holds_more_than_12_modules():
    modules = Counter(path.parent for path in source_files() if not path.name.startswith("__"))
    assert len(modules) > 30
    assert {folder: count for folder, count in modules.items() if count > 12} == {}


def test_no_two_classes_share_a_name():
    names = Counter(
        node.name
        for path in source_files()
        for node in ast.walk(ast.parse((ROOT / path).read_text()))
        if isinstance(node, ast.ClassDef)
    )
    assert "Store" in names
    assert [name for name, count in names.items() if count > 1] == []


def test_each_package_below_the_top_holds_only_a_docstring():
    # An import in an __init__.py would load torch or DuckDB for every module of that package.
    folders = {path.parent.as_posix() for path in source_files()}
    for folder in folders - {"barstore", "barstore/kernels"}:
        module = ast.parse((ROOT / folder / "__init__.py").read_text())
        assert ast.get_docstring(module) and len(module.body) == 1, folder


def test_the_reference_lists_the_whole_public_surface():
    page = (ROOT / "docs/reference.md").read_text()
    exec(import_all("pipeline") + "\n" + import_all("train"))
    groups = [Settings]
    for group in groups:
        groups += [
            each for each in group.__subclasses__() if each.__module__.startswith("barstore")
        ]
    wanted = [
        f"`{entry.name if issubclass(group, KeywordSettings) else flag(entry.name)}"
        for group in filter(is_dataclass, groups)
        for entry in fields(group)
    ]
    assert len(wanted) > 100
    wanted += [f"barstore.{name}" for name in barstore.__all__ if getattr(barstore, name)]
    assert [name for name in wanted if name not in page] == []


@pytest.mark.filterwarnings("ignore:the valid split has no windows")
def test_the_readmes_python_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_market(tmp_path / "bars", instruments=3, days=140, seed=0)
    [program] = python_blocks("README.md")
    exec(program, names := {})
    assert names["x"].shape[1:] == (64, 6)


def run_in_process(*words):
    """Run a command of the command line in this process, and assert that it succeeds."""
    done = CliRunner().invoke(_app(words[0]), words, catch_exceptions=False)
    assert done.exit_code == 0, (words, done.output)


@pytest.mark.filterwarnings("ignore::barstore.BarstoreWarning")
def test_the_readmes_commands_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_market(tmp_path / "bars", instruments=5, days=140, seed=0)
    commands = (ROOT / "README.md").read_text().partition("## Commands")[2].replace("\\\n", "")
    lines = re.findall(r"^barstore (.*)", commands, re.M)
    assert len(lines) > 10
    for line in lines:
        quickly = ["--seconds", "1"] if line.startswith("tune") else []
        run_in_process(*shlex.split(line, comments=True), *quickly)


@pytest.mark.filterwarnings("ignore::barstore.BarstoreWarning")
def test_moving_from_pandas_gives_the_same_windows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_market(tmp_path / "bars", instruments=1, days=20, seed=0)
    programs = python_blocks("docs/moving.md")
    names = {"barstore": barstore, "np": np, "pd": pd, "torch": torch, "DataLoader": DataLoader}
    exec("\n".join(programs), names)
    np.testing.assert_allclose(names["store"].windows(slice(None)), names["x"], atol=1e-5)


def test_the_feeding_pages_python_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_market(tmp_path / "bars", instruments=3, days=140, seed=0)
    barstore.build("bars", "store")
    programs = python_blocks("docs/feeding.md") + python_blocks("docs/updating.md")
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
                    re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles
                ]


def test_each_commands_help_has_an_example():
    for name in COMMANDS:
        assert f"  barstore {name}" in CliRunner().invoke(_app(name), [name, "--help"]).output


def test_the_examples_run(tmp_path, monkeypatch, capsys):
    def example(name, *words):
        monkeypatch.setattr(sys, "argv", [name, *words])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    dates = write_market(tmp_path / "bars", instruments=40, days=60, seed=0)
    barstore.build(tmp_path / "bars", tmp_path / "store", lookback=16, valid_from=dates[-15])
    for words in (("plain_loop.py", "store"), ("custom_model.py", "store", "custom")):
        assert float(example(*words).split()[-1]) > 0.3  # the rank IC
    barstore.train_model(tmp_path / "store", tmp_path / "run", model="linear", epochs=1)
    example("daily_scores.py", "run", "bars", dates[-1], "scores")
    assert len((tmp_path / "scores" / f"{dates[-1]}.csv").read_text().splitlines()) == 1 + 40
    assert len(list((ROOT / "examples").glob("*.py"))) == 4  # one more, which needs Lightning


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
        run_in_process(*shlex.split(recipe_line), "--overwrite")
