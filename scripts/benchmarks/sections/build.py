"""The build and growth sections: time each tool as a process, in turns on one market."""

import shutil
import statistics
import sys
from pathlib import Path

from benchmarks.peers.agreement import check
from benchmarks.plan import LOOKBACK, Figures, Plan, Size, build_command
from benchmarks.process import Command, Failure, measure

SHORT, EVERY = "barstore, lookback 64", "barstore, --every 1"
BASELINES = ["pandas", "polars", "floor"]
FRAMEWORKS = ["qlib", "pytorch-forecasting"]
GROWING = ["barstore", "pandas", "polars"]
_TIMEOUT_SECONDS = 300
_SECONDS_A_ROUND = 15  # a peer that has used this much per round skips the remaining rounds


def build(plan: Plan) -> Figures:
    contests = [
        (plan.full, ["barstore", SHORT, EVERY, *BASELINES]),
        (plan.small, ["barstore", *FRAMEWORKS]),
    ]
    return {
        "markets": [
            {"size": size, "rows": compare(names, plan.market(size), plan.scratch, plan.rounds)}
            for size, names in contests
        ]
    }


def growth(plan: Plan) -> Figures:
    instruments, days = plan.growth
    markets = []
    for wider, longer in [(1, 1), (1, 3), (1, 10), (3, 1), (10, 1)]:
        size = Size(instruments * wider, days * longer)
        market = plan.market(size, plan.scratch)
        markets.append({"size": size, "rows": compare(GROWING, market, plan.scratch, rounds=1)})
        shutil.rmtree(market)
    return {"markets": markets}


def compare(names: list[str], market: Path, scratch: Path, rounds: int) -> Figures:
    """Time each tool. barstore must come first, since the others are checked against its store."""
    turns: dict[str, list[Figures]] = {name: [] for name in names}
    problems, store, folder = {}, scratch / "expected", scratch / "turn"
    for _ in range(rounds):
        for name, timings in turns.items():
            spent = sum(turn["seconds"] for turn in timings)
            if name in problems or (spent > _SECONDS_A_ROUND * rounds and "barstore" not in name):
                continue
            folder.mkdir()
            try:
                timings.append(_turn(name, market, folder / "out"))
                if len(timings) == 1 and name == "barstore":
                    (folder / "out").rename(store)
                elif len(timings) == 1 and name not in (SHORT, EVERY, "floor"):
                    check(folder / "out", store, complete=True)
                print(f"  {market.name}, {name}: {timings[-1]['seconds']:.1f} s", flush=True)
            except Failure as problem:
                if name == "barstore":
                    raise
                problems[name] = {"problem": str(problem)}
                print(f"  {market.name}, {name}: {problem}", flush=True)
            shutil.rmtree(folder)
    shutil.rmtree(store)
    return {name: problems.get(name) or _summary(timings) for name, timings in turns.items()}


def _command(name: str, market: Path, out: Path) -> Command:
    if name == EVERY:
        return [*build_command(market, out), "--every", 1]
    if name in ("barstore", SHORT):
        return build_command(market, out, 64 if name == SHORT else LOOKBACK)
    module = "benchmarks.peers.frameworks" if name in FRAMEWORKS else "benchmarks.peers.baselines"
    return [sys.executable, "-m", module, name, market, out, LOOKBACK]


def _turn(name: str, market: Path, out: Path) -> Figures:
    seconds, peak_mib = measure(_command(name, market, out), _TIMEOUT_SECONDS)
    if name in FRAMEWORKS:
        seconds, disk_bytes = seconds - float(Path(f"{out}.untimed").read_text()), 0
    else:
        disk_bytes = sum(file.stat().st_size for file in out.parent.rglob("*") if file.is_file())
    return {"seconds": seconds, "peak_mib": peak_mib, "disk_mib": disk_bytes / 2**20}


def _summary(turns: list[Figures]) -> Figures:
    seconds = [round(turn["seconds"], 3) for turn in turns]
    return {
        "seconds": statistics.median(seconds),
        "turns": seconds,
        "peak_mib": round(max(turn["peak_mib"] for turn in turns)),
        "disk_mib": round(turns[0]["disk_mib"]),
    }
