import os
from pathlib import Path

import pytest

import barstore
import barstore.pipeline
import barstore.store
from barstore.pipeline.execution import resume_key as module
from barstore.pipeline.execution.resume_key import resume_key

BUILD_CODE = [
    "barstore/errors.py",
    "barstore/cli/store/nested.py",
    "barstore/kernels/compiled.abi3.so",
    "pipeline/refit.py",
    "pipeline/sources/formats/parquet.py",
    "store/format/index.py",
]
OTHER_FILES = ["train/models/builtin.py", "store/__pycache__/stray.py", "pipeline/notes.txt"]


def install(root, monkeypatch, layout):
    """Write a stand-in for barstore's code, and return a function that finds a file in it."""

    def path_of(name):
        inside = layout == "wheel" and not name.startswith("barstore")
        return root / "barstore" / name if inside else root / name

    for name in BUILD_CODE + OTHER_FILES:
        path_of(name).parent.mkdir(parents=True, exist_ok=True)
        path_of(name).touch()
        os.utime(path_of(name), (1, 1))
    for name in ("pipeline", "store", "train") if layout == "links" else ():
        (root / "barstore" / name).symlink_to(f"../{name}")
    for package in (barstore, barstore.store, barstore.pipeline):
        folder = path_of(package.__name__.removeprefix("barstore."))
        monkeypatch.setattr(package, "__path__", [str(folder)])
    return path_of


@pytest.mark.parametrize("layout", ["wheel", "links", "no links"])
def test_the_key_changes_with_any_code_that_a_build_runs(tmp_path, monkeypatch, layout):
    path_of = install(tmp_path, monkeypatch, layout)
    assert len(list(module._code_files())) == len(BUILD_CODE)
    for name in BUILD_CODE + OTHER_FILES:
        before = resume_key()
        os.utime(path_of(name), (2, 2))
        assert (resume_key() != before) == (name in BUILD_CODE), name


def test_the_key_does_not_depend_on_how_barstore_is_installed(tmp_path, monkeypatch):
    keys = set()
    for layout in ("wheel", "links", "no links"):
        install(tmp_path / layout, monkeypatch, layout)
        keys.add(resume_key())
    assert len(keys) == 1


def test_the_real_code_is_listed_once_and_no_cache_folder_is_read(monkeypatch):
    folders, scandir = [], os.scandir
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", lambda path: folders.append(path) or scandir(path))
        names = [Path(name) for name, _ in module._code_files()]
    assert Path("barstore.pipeline/execution/resume_key.py") in names
    assert len(folders) == len({Path(folder).resolve() for folder in folders}) > 10
    assert not [folder for folder in folders if "__pycache__" in folder]


def test_the_key_changes_with_its_inputs_and_with_a_reboot(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "_BOOT_ID", boot_id := tmp_path / "boot_id")
    boot_id.write_text("first")
    key = resume_key({"lookback": 3})
    assert resume_key({"lookback": 3}) == key != resume_key({"lookback": 4})
    boot_id.write_text("second")
    assert resume_key({"lookback": 3}) != key
