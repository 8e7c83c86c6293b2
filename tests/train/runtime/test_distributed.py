"""Train and score on real ranks, which torchrun starts on this machine's CPU."""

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

# Importing torch takes seconds, so torchrun does it once and then forks the ranks.
FORKING_TORCHRUN = """
import torch._dynamo, torch.distributed.run, barstore
barstore.train_model, barstore.predict
torch.distributed.run.main()
"""
COMMAND_TWICE = """
from contextlib import suppress
from barstore.cli.app import main
from barstore.train.runtime.distributed import join_ranks
with join_ranks(True):
    with suppress(SystemExit):
        main()
    main()
"""
RUN_JOBS = """
import json, sys
from barstore import train_model
from barstore.cli.model_commands.predict import score_to_file
from barstore.train.runtime.distributed import join_ranks
from pathlib import Path
with join_ranks(True):
    for job in json.loads(sys.argv[1]):
        if "store" in job:
            train_model(**job, distributed=True)
        else:
            out = Path(job["out"])
            score_to_file(job["run"], job["source"], out, job["model"], {"batch_size": 1})
"""
COUNTING_MODEL = """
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


def torchrun(ranks, *words, cwd, launcher=("-m", "torch.distributed.run")):
    launch = [*launcher, f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    env = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    env |= {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, *launch, *map(str, words)]
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=240)


def run_on_ranks(ranks, program, *words, cwd):
    (script := cwd / "program.py").write_text(program)
    words = ["--start-method=fork", "--run-path", script, *words]
    return torchrun(ranks, *words, cwd=cwd, launcher=("-c", FORKING_TORCHRUN))


def run_jobs(ranks, jobs, cwd):
    done = run_on_ranks(ranks, RUN_JOBS, json.dumps(jobs, default=str), cwd=cwd)
    assert done.returncode == 0, done.stderr


def last_weights(run):
    return load_file(Path(run, "last.safetensors"))


def test_two_ranks_equal_one_at_twice_the_batch_size_and_resume(keyed_store, train, tmp_path):
    count = len(barstore.WindowDataset(keyed_store))
    odd = next(size for size in range(8, count) if count % (2 * size) == 1 or size == count - 1)
    base = {"store": keyed_store.path, "model": "gru", "width": 8, "epochs": 2, "device": "cpu"}
    cases = {  # settings for two ranks, and for one rank that should learn the same
        "plain": ({"batch_size": 16}, {"batch_size": 32}),
        "odd": ({"batch_size": odd, "accumulate": 2}, {"batch_size": 2 * odd, "accumulate": 2}),
        "days": ({"loss": "ic"}, {"loss": "ic", "accumulate": 2}),
    }
    noisy = base | {"batch_size": 16, "dropout": 0.3, "jitter": 0.1}
    jobs = [base | on_two | {"out": name} for name, (on_two, _) in cases.items()]
    jobs += [noisy | {"out": "straight"}, noisy | {"out": "cut", "max_steps": 5}]
    joined = base | {"seeds": 2, "context": {"same": keyed_store.path}, "max_steps": 3}
    jobs.append(joined | {"out": "seeds", "batch_size": 16})
    run_jobs(2, [*jobs, {"store": keyed_store.path, "out": "cut", "resume": True}], tmp_path)
    two, one = tmp_path / "seeds/seed-1", Path(train(**joined, batch_size=32), "seed-1")
    torch.testing.assert_close(last_weights(two), last_weights(one), atol=1e-4, rtol=1e-3)
    for name, (_, on_one) in cases.items():
        alone = train(**base | on_one)
        history = json.loads((tmp_path / name / "manifest.json").read_text())["training"]["history"]
        pd.testing.assert_frame_equal(
            pd.DataFrame(history), pd.DataFrame(alone["history"]), atol=2e-3
        )
        two, one = last_weights(tmp_path / name), last_weights(alone)
        if name == "days":  # IC does not depend on the last bias, so Adam follows rounding errors
            two, one = ({k: v for k, v in each.items() if v.ndim > 1} for each in (two, one))
        torch.testing.assert_close(two, one, atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(
        last_weights(tmp_path / "cut"), last_weights(tmp_path / "straight"), atol=0, rtol=0
    )


def test_three_ranks_score_each_window_once_however_few(build, train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "counting.py").write_text(COUNTING_MODEL)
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
    run_jobs(3, jobs, tmp_path)
    seen = (tmp_path / "seen").read_text()
    assert (len(seen), set(seen)) == (2 * (2 + 10 + 70), {"0", "1", "2"})
    for out, (run, source, count) in wanted.items():
        scores = pd.read_parquet(out)
        assert len(scores) == count
        pd.testing.assert_frame_equal(scores, barstore.predict(run, source, model=model))


def test_only_one_rank_prints_the_result_or_the_error(keyed_store, tmp_path):
    words = ["train", keyed_store.path, "--out=run", "--model=linear", "--epochs=1", "--json"]
    done = run_on_ranks(2, COMMAND_TWICE, *words, cwd=tmp_path)
    assert json.loads(done.stdout)["ranks"] == 2
    assert done.stderr.count("error: run already exists") == 1


@pytest.mark.exhaustive
def test_only_one_rank_prints_when_torchrun_starts_new_processes(keyed_store, tmp_path):
    words = ["-m", "barstore", "train", keyed_store.path, "--out=run", "--model=linear", "--json"]
    assert json.loads(torchrun(2, *words, cwd=tmp_path).stdout)["ranks"] == 2
    assert torchrun(2, *words, cwd=tmp_path).stderr.count("error: run already exists") == 1
