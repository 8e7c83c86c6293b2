"""What the commands print, and their exit codes."""

import os
import re
import signal
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import typer

import barstore
from barstore import synthetic
from barstore.cli.app import COMMANDS, _app
from barstore.cli.summary import quality_lines
from markets import days, ragged, run_barstore, write

pytestmark = pytest.mark.filterwarnings("ignore:prices jump overnight")


@pytest.fixture
def source(tmp_path):
    """Irregular bars with missing values, placeholders and 7 duplicate rows."""
    bars = ragged(np.random.default_rng(3))
    return write(pd.concat([bars, bars.query("close > 0")[:7]]), tmp_path / "bars.parquet")


def help_of_flags(cli, command):
    """Return the text that a command's --help gives for each flag."""
    options = cli(command, "--help").stdout.partition("\nOptions:\n")[2]
    entries = [" ".join(entry.split()) for entry in re.split(r"^  (?=-)", options, flags=re.M)[1:]]
    return {entry.split()[0]: entry for entry in entries}


@pytest.mark.parametrize("command", COMMANDS)
def test_help_explains_every_flag_and_gives_its_default(cli, command):
    switches = {"--json", "--overwrite", "--dry-run", "--resume", "-h,"}
    flags = help_of_flags(cli, command)
    assert "--json" in flags
    for flag, text in flags.items():
        assert re.search(r" [A-Z]\w* .+ .+\.", text.partition(" Default: ")[0]), text
        assert flag in switches or "[required]" in text or text.count(" Default: ") == 1, text
        assert "Default: None" not in text


def test_help_gives_the_default_that_the_command_uses(cli):
    build, append, predict, train = (
        help_of_flags(cli, command) for command in ("build", "append", "predict", "train")
    )
    assert build["--lookback"].endswith("Default: 64.")
    assert "vwap: the return from" in build["--label"]
    assert build["--separator"].endswith("Default: detected.")
    assert append["--separator"].endswith("Default: the store's setting.")
    assert predict["--duplicates"].endswith("Default: the run's setting.")
    assert predict["--memory"].endswith("Default: 1GB.")
    assert train["--compile"].endswith("Default: off.")


def test_the_summary_accounts_for_every_row_and_decision(cli, source, tmp_path):
    flags = ["--lookback", 9, "--missing", "drop", "--end", "2024-03-15", "--json"]
    facts = cli("build", source, "--out", tmp_path / "s", *flags).facts
    rows = pd.read_parquet(source)
    selected = rows[rows["date"] < "2024-03-16"]
    bars = selected[selected["close"] != 0].drop_duplicates()
    assert facts["source_rows"] == {
        "total": len(rows),
        "not_selected": len(rows) - len(selected),
        "placeholders": (selected["close"] == 0).sum(),
        "equal_duplicates": 7,
        "overruled_duplicates": 0,
        "outside_hours": 0,
        "merged": 0,
        "bars": len(bars),
    }
    decisions = bars.groupby(["instrument", bars["date"].dt.date]).ngroups
    assert facts["windows"] + sum(facts["left_out"].values()) == facts["decisions"] == decisions
    del facts["seconds"], facts["compiled_kernels"]
    assert cli("inspect", tmp_path / "s", "--json").facts == facts
    summary = cli("inspect", tmp_path / "s").rows
    assert "7 equal duplicates" in summary["rows"]
    assert f"{facts['left_out']['missing_cell']} with a missing value" in summary["decisions"]
    assert summary["missing"].endswith("were left out")


def test_the_summary_describes_the_settings(cli, source, tmp_path):
    flags = ["--lookback", 9, "--min-lookback", 4, "--every", 3, "--horizon", "2,5", "--clip", 4]
    summary = cli("build", source, "--out", tmp_path / "s", *flags).rows
    assert summary["window"] == "9 bars, with a decision every 3 bars"
    assert summary["normalise"] == "zscore; clipped at 4.0"
    assert "of 4 bars or more" in summary["padded"]
    assert re.search(r"the return over 2 bars; .* --horizon 5$", summary["labels"])


def test_missing_days_suggest_a_calendar_only_if_there_is_none(cli, build):
    bars = days(A=[1, 2, 3]).drop(index=1)
    assert "add --calendar" in cli("inspect", build(bars, lookback=1).path).stdout
    findings = {"missing_days": {"count": 1, "example": "2024-03-05"}}
    settings = SimpleNamespace(calendar="XSHG")
    assert list(quality_lines(findings, settings)) == [
        ("quality", "1 missing day without any bar: 2024-03-05")
    ]


def test_a_dry_run_predicts_the_build_and_leaves_nothing(cli, tmp_path):
    source = write(ragged(np.random.default_rng(3), missing=0), tmp_path / "bars.parquet")
    command = ["build", source, "--out", tmp_path / "new" / "s", "--lookback", 9, "--dry-run"]
    estimate = cli(*command, "--json").facts
    assert "bars of 30 min" in cli(*command).rows["market"]
    assert list(tmp_path.iterdir()) == [source]
    store = barstore.build(source, tmp_path / "s", lookback=9)
    assert (estimate["windows"], estimate["rows"]) == (len(store), store.manifest.rows)
    written = sum(file["bytes"] for file in store.manifest.files.values())
    assert estimate["store_bytes"] == pytest.approx(written, abs=3000)


def test_flags_override_the_config(cli, source, tmp_path):
    config = tmp_path / "build.toml"
    config.write_text('lookback = 5\nhorizon = 2\nvalid-from = 2024-03-01\nfeatures = ["close"]')
    cli("build", source, "--out", tmp_path / "s", "--config", config, "--lookback", 7)
    settings = {"lookback": 7, "horizon": 2, "valid_from": "2024-03-01", "features": ["close"]}
    expected = barstore.build(source, tmp_path / "t", **settings)
    assert barstore.open(tmp_path / "s").fingerprint == expected.fingerprint


def test_append_and_refit_say_what_changed(cli, build, tmp_path):
    store = build(days(A=[1, 2, 3]), lookback=1).path
    more = write(days(A=[1, 2, 3, 4, 5]), tmp_path / "more.parquet")
    assert cli("append", store, more).rows["added"].startswith("2 bars, 2 windows, 2 labels;")
    assert cli("append", store, more).rows["added"].startswith("nothing")
    summary = cli("refit", store, "--out", tmp_path / "new", "--valid-from", "2024-03-07").rows
    assert summary["boundaries"] == "--valid-from 2024-03-07"
    assert summary["splits"] == "2 train, 2 valid, 1 purged"


def test_a_damaged_store_exits_with_1(cli, build):
    store = build(days(A=[1, 2]), lookback=1).path
    assert cli("verify", store).rows["whole"].startswith("no damage")
    (store / "index.arrow").unlink()
    assert cli("verify", store, "--json", exit_code=1).facts["ok"] is False
    result = cli("inspect", store, exit_code=1)
    assert (result.stdout, result.stderr.count("\n")) == ("", 1)


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_build_leaves_nothing(source, tmp_path, number):
    program = f"""
import os, signal, time
from barstore.cli.app import main
from barstore.pipeline.builder import build
signal.signal(signal.SIGINT, signal.default_int_handler)
build.write_rows = lambda *_: (os.kill(os.getpid(), {int(number)}), time.sleep(60))
main()
"""
    words = ["build", source, "--out", tmp_path / "s", "--lookback", "2"]
    done = subprocess.run([sys.executable, "-c", program, *words], capture_output=True, text=True)
    assert done.returncode == 128 + number
    assert "Traceback" not in done.stderr
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(
    "market_size",
    [{"instruments": 40, "days": 60}, pytest.param({}, marks=pytest.mark.exhaustive)],
    ids=["small", "full"],
)
def test_the_demo_learns_its_planted_signal_and_its_run_scores_again(
    cli, tmp_path, monkeypatch, market_size
):
    write_market = synthetic.write_market
    monkeypatch.setattr(
        synthetic, "write_market", lambda out, **size: write_market(out, **size | market_size)
    )
    demo = tmp_path / "demo"
    facts = cli("demo", "--out", demo, "--json").facts
    assert facts["synthetic"]
    assert facts["rank_ic"] > 0.3

    cli("predict", demo / "run", demo / "store", "--out", tmp_path / "again.parquet")
    assert (tmp_path / "again.parquet").read_bytes() == (demo / "scores.parquet").read_bytes()
    scored = barstore.open(demo / "store").index.merge(pd.read_parquet(demo / "scores.parquet"))
    by_day = scored.query("split == 'valid'").dropna().groupby("date")[["score", "label"]]
    for key, method in (("ic", "pearson"), ("rank_ic", "spearman")):
        expected = by_day.corr(method).xs("score", level=1)["label"].mean()
        assert facts[key] == pytest.approx(expected, abs=1e-4)
    assert "already exists" in cli("demo", "--out", demo, exit_code=2).stderr


def test_training_without_a_valid_split_says_so(cli, source, tmp_path):
    store = barstore.build(source, tmp_path / "s", lookback=4)
    flags = ["--model", "linear", "--batch-size", 4, "--max-steps", 2]
    summary = cli("train", store.path, "--out", tmp_path / "run", *flags).rows
    assert summary["epoch 1"].startswith("loss ")
    assert summary["stopped"] == "by --max-steps, at step 2"
    assert "no validation IC" in summary["note"]


def test_a_name_that_the_console_cannot_show_is_escaped(tmp_path):
    source = write(days(A=[1, 2, 3]).assign(价格=[3, 1, 2]), tmp_path / "bars.parquet")
    console = os.environ | {"PYTHONIOENCODING": "cp1252"}
    done = run_barstore("build", source, "--out", tmp_path / "s", "--lookback", 1, env=console)
    assert (done.returncode, r"\u4ef7\u683c" in done.stdout) == (0, True)


def test_every_value_of_a_command_is_text_or_a_switch_since_typer_converts_none():
    commands = typer.main.get_command(_app("")).commands.values()
    kinds = {each.type_descriptor.annotation for command in commands for each in command.params}
    assert kinds == {str, list[str], bool}
