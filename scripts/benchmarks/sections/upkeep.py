"""The upkeep section: time resuming, Dask, appending and verifying against a plain build."""

import shutil
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import barstore
from benchmarks.peers.agreement import MISMATCH
from benchmarks.plan import Figures, Plan, Size, build_command
from benchmarks.process import Command, Failure, killed, measure

RESUMED = "build again, after a kill at 80%"
ON_DASK = "build on two running Dask workers"
APPEND = "append one day"
_BARSTORE = [sys.executable, "-m", "barstore"]

Turn = tuple[str, tuple[float, float]]


def upkeep(plan: Plan) -> Figures:
    long = Size(plan.full.instruments, 10 * plan.full.days)
    contests = [(plan.full, _other_builds(plan)), (long, _later_work(plan, long))]
    return {"markets": [{"size": size, "rows": _medians(turns)} for size, turns in contests]}


def _other_builds(plan: Plan) -> Iterator[Turn]:
    from distributed import LocalCluster

    out = plan.scratch / "store"
    command, fingerprints = build_command(plan.market(plan.full), out), set()

    def built(more: Command) -> tuple[float, float]:
        figures = measure([*command, *more])
        fingerprints.add(barstore.open(out).fingerprint)
        shutil.rmtree(out)
        if len(fingerprints) > 1:
            raise Failure(f"{MISMATCH}: two builds of one market differ")
        return figures

    local = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    for _ in range(plan.rounds):
        yield "build", (plain := built([]))
        while not killed(command, 0.8 * plain[0]) or out.exists():  # it finished before the kill
            shutil.rmtree(out)
            plain = built([])
        yield RESUMED, built([])
        yield "build with --scheduler local:2, start-up included", built(["--scheduler", "local:2"])
        with LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster:
            on_cluster = ["--scheduler", cluster.scheduler_address]
            built(on_cluster)  # the workers import barstore
            yield ON_DASK, built(on_cluster)


def _later_work(plan: Plan, size: Size) -> Iterator[Turn]:
    market = plan.market(Size(size.instruments, size.days + plan.rounds), plan.scratch)
    store, evenings = plan.scratch / "long", sorted(market.iterdir())[size.days :]
    new_days: list[Path] = [day.rename(plan.scratch / day.name) for day in evenings]
    yield "build", measure(build_command(market, store))
    for day in new_days:
        yield APPEND, measure([*_BARSTORE, "append", store, day])
    yield "verify", measure([*_BARSTORE, "verify", store])


def _medians(turns: Iterator[Turn]) -> Figures:
    found: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for name, (seconds, peak_mib) in turns:
        print(f"  {name}: {seconds:.1f} s", flush=True)
        found[name].append((round(seconds, 3), round(peak_mib)))
    return {
        name: {
            "seconds": statistics.median(seconds for seconds, _ in timings),
            "turns": [seconds for seconds, _ in timings],
            "peak_mib": max(peak for _, peak in timings),
        }
        for name, timings in found.items()
    }
