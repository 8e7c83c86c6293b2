"""The feed section: shuffled windows per second, warm and cold, with and without workers."""

import gc
import statistics
import sys
from contextlib import ExitStack, closing
from itertools import product
from typing import Any

from benchmarks.peers.agreement import check
from benchmarks.plan import CORES, Figures, Plan
from benchmarks.process import Failure, Server
from benchmarks.sections.build import FRAMEWORKS

OURS = ["barstore.loader", "DataLoader over WindowDataset"]
PEERS = [
    "per-sample Dataset", "tensordict", "HDF5", "LMDB", "Hugging Face datasets", "litdata",
    *FRAMEWORKS,
]  # fmt: skip
CASES = ["warm", "warm, workers", "cold", "cold, workers"]
WORKERS = min(CORES, 4)  # as many as barstore.loader has threads
_SETUP_SECONDS, _TURN_SECONDS = 180, 60


def feed(plan: Plan) -> Figures:
    from benchmarks.peers.feed_methods import write_plain

    store, plain = plan.store(plan.full), plan.scratch / "plain"
    write_plain(store, plain)
    sources = dict.fromkeys(OURS, store) | dict.fromkeys(FRAMEWORKS, plan.market(plan.small))
    rows: dict[str, Figures] = {name: {} for name in [*OURS, *PEERS, "memcpy"]}
    servers: dict[str, Server] = {}

    def ask(name: str, case: str, argument: Any, timeout_seconds: float) -> Any:
        job, _, workers = case.partition(", ")
        request = {"job": job, "argument": argument, "batch_size": plan.batch_size}
        return servers[name].ask(request | {"workers": WORKERS if workers else 0}, timeout_seconds)

    def give_up(name: str, problem: Failure) -> None:
        rows[name] = {"problem": str(problem)}
        servers.pop(name).close()
        print(f"  {name}: {problem}", flush=True)

    with ExitStack() as stack:
        for name in rows:
            folder, sample = plan.scratch / name.replace(" ", "-"), plan.scratch / "sample.f32"
            log = stack.enter_context(folder.with_suffix(".log").open("a+", errors="replace"))
            command = [
                sys.executable,
                "-m",
                "benchmarks.sections.feeder",
                name,
                sources.get(name, plain),
            ]
            servers[name] = stack.enter_context(closing(Server([*command, folder], log)))
            expected = plan.store(plan.small) if name in FRAMEWORKS else store
            try:
                for case in ["sample"] if name == "memcpy" else ["sample", "sample, workers"]:
                    ask(name, case, str(sample), _SETUP_SECONDS)
                    check(sample, expected, complete=False)
                print(f"  {name}: gives barstore's windows", flush=True)
            except Failure as problem:
                give_up(name, problem)
        gc.collect()  # a store still mapped here could not be evicted
        # Cold turns come last, since they leave the cache in small pages, which map slowly.
        for cases, _ in product([CASES[:2], CASES[2:]], range(plan.rounds)):
            for name, case in product(list(servers), cases):
                if name in servers and _applies(name, case):
                    try:
                        rate = ask(name, case, plan.seconds, _TURN_SECONDS)
                        rows[name].setdefault(case, []).append(round(rate))
                        print(f"  {name}, {case}: {rate:,.0f} windows/s", flush=True)
                    except Failure as problem:
                        give_up(name, problem)
    return {
        "size": plan.full,
        "small": plan.small,
        "batch_size": plan.batch_size,
        "workers": WORKERS,
        "rounds": plan.rounds,
        "rows": {name: row if "problem" in row else _summary(row) for name, row in rows.items()},
    }


def best_warm(name: str, row: Figures) -> float:
    """Return the warm rate: with default settings for barstore.loader, and the best for others."""
    if name == "barstore.loader":
        return row["warm, workers"]
    return max(row["warm"], row.get("warm, workers", 0))


def _applies(name: str, case: str) -> bool:
    return not (name in FRAMEWORKS and "cold" in case) and not (name == "memcpy" and "," in case)


def _summary(turns: dict[str, list[int]]) -> Figures:
    return {case: statistics.median(rates) for case, rates in turns.items()} | {"turns": turns}
