"""The nightly job in examples/daily, over a repeated night and a vendor's correction."""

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
from grids import exhaustive
from markets import ROOT, contents, trading, write

JOB = ROOT / "examples/daily"
DAYS = pd.bdate_range("2024-01-02", "2024-03-01").strftime("%Y-%m-%d").tolist()
FIRST = "2024-02-12"


def in_a_shell(bars, out):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run([JOB / "run", bars, out, FIRST], check=True, env=os.environ | {"PATH": path})


def in_this_process(bars, out):
    """Run the script's commands without starting Python for each."""
    text = (JOB / "run").read_text().replace("\\\n", "").replace("${ON_CHANGE:-rebuild}", "rebuild")
    variables = {"bars": bars, "out": out, "first": FIRST, "settings": JOB / "store.toml"}
    for line in re.findall(r"^ *barstore (.*)", text, re.M)[(out / "store").exists() :]:
        words = shlex.split(re.sub(r"\$(\w+)", lambda name: str(variables[name[1]]), line))
        done = CliRunner().invoke(_app(words[0]), words, catch_exceptions=False)
        assert done.exit_code == 0, (words, done.output)


@pytest.mark.skipif(os.name != "posix", reason="the job is a shell script")
@pytest.mark.filterwarnings("ignore::barstore.errors.BarstoreWarning")
@pytest.mark.parametrize("night", [in_this_process, exhaustive(in_a_shell)])
def test_past_scores_stand_after_a_repeated_night_and_a_correction(night, tmp_path):
    bars = trading(DAYS, "09:31-09:40", names="ABCDEFGHIJKL")
    noise = np.random.default_rng(0).lognormal(0, 0.01, (5, len(bars)))
    close = 20 * noise[0]
    bars = bars.assign(open=20 * noise[1], high=21 * noise[2], low=19 * noise[3], close=close)
    bars = bars.assign(volume=(1e4 * noise[4]).round())
    files = dict(iter(bars.groupby(bars["date"].dt.strftime("%Y-%m-%d"))))
    folder, out = tmp_path / "bars", tmp_path / "out"

    def run(*days):
        for day in days:
            write(files[day], folder / f"{day}.parquet")
        night(folder, out)
        scores = pd.read_parquet(out / "runs/scores.parquet")
        return contents(barstore.open(out / "store")), scores, pd.read_csv(out / "latest.csv")

    store, scores, latest = run(*DAYS[:-1])
    again = run()
    assert again[0] == store
    assert again[1].equals(scores)
    assert again[2].equals(latest)

    files[DAYS[-3]] = files[DAYS[-3]].assign(close=lambda day: day["close"] + 0.5)
    store, later, latest = run(DAYS[-3], DAYS[-1])
    options = {"config": JOB / "store.toml", "valid_from": FIRST, "stats_from": out / "store"}
    assert store == contents(barstore.build(folder, tmp_path / "fresh", **options))
    assert later[: len(scores)].equals(scores)
    assert set(latest["date"]) == {DAYS[-1]}
    np.testing.assert_allclose(later["score"][len(scores) :], latest["score"], atol=1e-6)
    assert (out / "runs" / DAYS[-1]).is_dir()
    rescored = barstore.predict(out / "runs", out / "store")
    assert not np.allclose(rescored["score"][: len(scores)], scores["score"])
