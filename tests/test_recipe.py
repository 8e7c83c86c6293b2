"""The recipe in examples/csi300, on markets of noise and with a planted signal."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import barstore
from barstore.cli.app import _app
from markets import ROOT

RECIPE = ROOT / "examples/csi300"
FIRST = "2024-06-03"


def market(strength, seed=0):
    """Return 40 instruments over 180 days, with 8 bars a day.

    Each day's return from open to close includes `strength` times that of the day before.
    """
    rng = np.random.default_rng(seed)
    days = pd.bdate_range("2024-01-02", periods=180, unit="us").to_numpy()
    times = days[:, None] + np.r_[600:691:30, 810:901:30].astype("m8[m]")
    steps = rng.normal(0, 0.005, (180, 8, 40))
    for day in range(1, 180):
        steps[day] += strength * steps[day - 1].mean(0)
    steps = steps.reshape(-1, 40)
    close = 20 * np.cumprod(1 + steps, 0)
    open_ = close / (1 + steps)
    columns = {
        "open": open_,
        "high": np.maximum(open_, close) * (1 + rng.exponential(1e-3, close.shape)),
        "low": np.minimum(open_, close) / (1 + rng.exponential(1e-3, close.shape)),
        "close": close,
        "volume": rng.lognormal(10, 1, close.shape).round(),
    }
    keys = {"date": times.repeat(40), "instrument": np.tile([f"S{n}" for n in range(40)], 180 * 8)}
    return pd.DataFrame(keys | {name: values.ravel() for name, values in columns.items()})


def run_commands(text, **variables):
    """Run the `barstore` lines of some shell text in this process, with `variables` filled in."""
    for line in re.findall(r"^barstore (.*)", text.replace("\\\n", ""), re.M):
        line = line.replace('$(dirname "$0")', str(RECIPE))
        words = shlex.split(re.sub(r"\$(\w+)", lambda name: str(variables[name[1]]), line), True)
        done = CliRunner().invoke(_app(words[0]), words, catch_exceptions=False)
        assert done.exit_code == 0, (words, done.output)


def recipe_scores(bars, folder):
    folder.mkdir(exist_ok=True)
    bars.to_parquet(source := folder / "bars.parquet")
    run_commands((RECIPE / "run").read_text(), bars=source, out=folder, first=FIRST)
    return pd.read_parquet(folder / "runs/scores.parquet")


def t_statistic(scores, bars):
    """Return the mean rank IC over its standard error, for the return between the next opens."""
    opens = bars.groupby([bars["date"].dt.normalize(), "instrument"])["open"].first().unstack()
    labels = (opens.shift(-2) / opens.shift(-1)).rank(axis=1)
    ranks = scores.pivot(index="date", columns="instrument", values="score").rank(axis=1)
    rank_ics = ranks.corrwith(labels, axis=1).dropna()
    assert len(rank_ics) == 69
    return rank_ics.mean() / rank_ics.sem()


def test_the_recipe_finds_nothing_in_noise(tmp_path):
    assert abs(t_statistic(recipe_scores(bars := market(0), tmp_path), bars)) < 2


@pytest.mark.parametrize("strength", [-0.15, 0.15], ids=["reversal", "against its prior"])
def test_the_recipe_finds_a_planted_signal(tmp_path, strength):
    assert t_statistic(recipe_scores(bars := market(strength), tmp_path), bars) > 4


@pytest.mark.filterwarnings("ignore:prices jump")
def test_later_bars_change_no_score_of_the_recipe(tmp_path):
    bars, until = market(-0.15), "2024-07-02 15:00"
    changed = bars.mask(bars["date"] > until, market(0.5, seed=1))
    before, after = recipe_scores(bars, tmp_path / "a"), recipe_scores(changed, tmp_path / "b")
    is_early = before["date"] <= until
    assert before[is_early].equals(after[is_early])
    assert (before["score"] != after["score"])[~is_early].all()


@pytest.mark.exhaustive
def test_the_script_writes_the_scores(tmp_path):
    expected = recipe_scores(market(-0.15), tmp_path)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = [RECIPE / "run", tmp_path / "bars.parquet", tmp_path / "new folder", FIRST]
    subprocess.run(command, check=True, env=os.environ | {"PATH": path}, cwd=tmp_path)
    assert pd.read_parquet(tmp_path / "new folder/scores.parquet").equals(expected)


@pytest.mark.filterwarnings("ignore::barstore.BarstoreWarning")
def test_the_tutorials_commands_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bars = market(-0.15).assign(date=lambda bars: bars["date"] + pd.Timedelta(days=70))
    for name, part in bars.groupby(np.where(bars["date"] < "2024-11-11", "bars", "new_bars")):
        Path(name).mkdir()
        part.to_parquet(f"{name}/bars.parquet")
    Path("examples").symlink_to(ROOT / "examples")
    run_commands((ROOT / "docs/tutorial.md").read_text().replace("--top 50", "--top 5"))
    assert barstore.evaluate("runs", "store")["rank_ic"] > 0.05
    assert pd.read_parquet("runs/scores.parquet")["date"].max() == bars["date"].max().normalize()
    assert Path("book.html").exists()
