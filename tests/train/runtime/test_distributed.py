"""Real ranks of torchrun, on gloo."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import barstore
from markets import days, write

pytestmark = pytest.mark.filterwarnings("ignore::barstore.BarstoreWarning")

SEVERAL = """
import json, sys
from barstore import train_model
from barstore.cli.model_commands.predict import score_to_file
from barstore.train.runtime.distributed import joined
from pathlib import Path
with joined(True):
    for job in json.loads(sys.argv[1]):
        if "store" in job:
            train_model(**job, distributed=True)
        else:
            out = Path(job["out"])
            score_to_file(job["run"], job["source"], out, job["model"], {"batch_size": 1})
"""
COUNTING = """
import os, torch
class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.unused = (torch.nn.Parameter(torch.ones(())) for _ in range(2))
    def forward(self, x):
        if not self.training and x.any():
            with open("seen", "a") as file:
                file.write(os.environ.get("RANK", "") * len(x))
        return x[:, -1, 0] * self.weight
"""


def torchrun(ranks, *words, cwd):
    launch = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    quiet = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    quiet |= {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, *launch, *map(str, words)]
    return subprocess.run(command, cwd=cwd, env=quiet, capture_output=True, text=True, timeout=240)


def several(ranks, jobs, cwd):
    (cwd / "several.py").write_text(SEVERAL)
    done = torchrun(ranks, "several.py", json.dumps(jobs, default=str), cwd=cwd)
    assert done.returncode == 0, done.stderr


def last(run):
    return load_file(Path(run, "last.safetensors"))


def test_two_ranks_equal_one_at_twice_the_batch_size_and_resume(keyed_store, train, tmp_path):
    count = len(barstore.WindowDataset(keyed_store))
    odd = next(size for size in range(8, count) if count % (2 * size) == 1 or size == count - 1)
    base = {"store": keyed_store.path, "model": "gru", "width": 8, "epochs": 2, "device": "cpu"}
    cases = {
        "plain": ({"batch_size": 16}, {"batch_size": 32}),
        "odd": ({"batch_size": odd, "accumulate": 2}, {"batch_size": 2 * odd, "accumulate": 2}),
        "days": ({"loss": "ic"}, {"loss": "ic", "accumulate": 2}),
    }
    noisy = base | {"batch_size": 16, "dropout": 0.3, "jitter": 0.1}
    jobs = [base | ours | {"out": name} for name, (ours, _) in cases.items()]
    jobs += [noisy | {"out": "whole"}, noisy | {"out": "cut", "max_steps": 5}]
    several(2, [*jobs, {"store": keyed_store.path, "out": "cut", "resume": True}], tmp_path)
    for name, (_, theirs) in cases.items():
        alone = train(**base | theirs)
        history = json.loads((tmp_path / name / "manifest.json").read_text())["training"]["history"]
        pd.testing.assert_frame_equal(
            pd.DataFrame(history), pd.DataFrame(alone["history"]), atol=2e-3
        )
        ours, theirs = last(tmp_path / name), last(alone)
        if name == "days":  # IC does not depend on the last bias, so Adam follows mere rounding
            ours, theirs = ({k: v for k, v in own.items() if v.ndim > 1} for own in (ours, theirs))
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(last(tmp_path / "cut"), last(tmp_path / "whole"), atol=0, rtol=0)


def test_three_ranks_score_each_window_once_however_few(build, train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "counting.py").write_text(COUNTING)
    model, jobs, wanted = "counting.py:Counting", [], {}
    for count in (2, 10, 70):
        bars = write(days(A=[n * n + 1.0 for n in range(count)]), tmp_path / f"{count}.parquet")
        store = build(bars, lookback=1)
        run = {"store": store.path, "out": f"run{count}", "model": model, "epochs": 1}
        jobs.append(run)
        for source in (store.path, bars):
            jobs.append(
                {
                    "run": run["out"],
                    "source": source,
                    "out": f"s{len(jobs)}.parquet",
                    "model": model,
                }
            )
            wanted[jobs[-1]["out"]] = run["out"], source, count
    several(3, jobs, tmp_path)
    seen = (tmp_path / "seen").read_text()
    assert (len(seen), set(seen)) == (2 * (2 + 10 + 70), {"0", "1", "2"})
    for out, (run, source, count) in wanted.items():
        scores = pd.read_parquet(out)
        assert len(scores) == count
        pd.testing.assert_frame_equal(scores, barstore.predict(run, source, model=model))


def test_the_command_speaks_once(keyed_store, tmp_path):
    words = ["-m", "barstore", "train", keyed_store.path, "--out=run", "--model=linear", "--json"]
    assert json.loads(torchrun(2, *words, cwd=tmp_path).stdout)["ranks"] == 2
    assert torchrun(2, *words, cwd=tmp_path).stderr.count("error: run already exists") == 1
