"""Run barstore and its peers in turns on the same data, and write docs/performance.md."""

import argparse
import json
import os
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from benchmarks.peers.agreement import MISMATCH
from benchmarks.plan import Figures, Plan, Size
from benchmarks.process import Failure
from benchmarks.results.report import publish
from benchmarks.results.tables import TABLES
from benchmarks.results.targets import targets
from benchmarks.sections.build import build, growth
from benchmarks.sections.feed import feed
from benchmarks.sections.gpu import gpu
from benchmarks.sections.upkeep import upkeep

SCRIPTS = Path(__file__).resolve().parents[1]
SECTIONS = {"build": build, "feed": feed, "growth": growth, "upkeep": upkeep, "gpu": gpu}
QUICK = {
    "full": Size(40, 6),
    "small": Size(10, 5),
    "growth": Size(4, 2),
    "seconds": 0.05,
    "batch_size": 16,
}
OFFLINE = {
    "DO_NOT_TRACK": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}
CACHES = [
    "DATA_OPTIMIZER_CACHE_FOLDER",
    "DATA_OPTIMIZER_DATA_CACHE_FOLDER",
    "HF_HOME",
    "LITDATA_CACHE_DIR",
]


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help=f"{', '.join(SECTIONS)}; all by default")
    add("--data", type=Path, metavar="FOLDER", help="keep markets here, and reuse them")
    add("--quick", action="store_true", help="use tiny sizes, as a smoke test; writes no docs")
    add("--rounds", type=int, help="timings of each tool: 3, or 1 with --quick")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="for gpu; cpu writes no docs")
    args = parser.parse_args()
    if unknown := [name for name in args.sections if name not in SECTIONS]:
        parser.error(f"there is no section {unknown[0]!r}; choose from {', '.join(SECTIONS)}")
    if args.rounds is not None and args.rounds < 1:
        parser.error(f"--rounds must be at least 1, not {args.rounds}")
    return args


def run(section: str, args: argparse.Namespace, data: Path) -> Figures | None:
    with tempfile.TemporaryDirectory(prefix="scratch-", dir=data) as scratch:
        os.environ.update({name: f"{scratch}/{name.lower()}" for name in CACHES})
        rounds = args.rounds or (1 if args.quick else 3)
        plan = Plan(data=data, scratch=Path(scratch), rounds=rounds, device=args.device)
        return SECTIONS[section](replace(plan, **QUICK) if args.quick else plan)


def main() -> None:
    args, results, problems = arguments(), {}, []
    os.environ.update(OFFLINE, PYTHONPATH=str(SCRIPTS))
    # Not /tmp, which is memory on many systems: a cold read cannot be measured there.
    with tempfile.TemporaryDirectory(prefix="barstore-bench-", dir="/var/tmp") as temporary:
        data = (args.data or Path(temporary)).resolve()
        data.mkdir(parents=True, exist_ok=True)
        for section in dict.fromkeys(args.sections or SECTIONS):
            print(f"{section}:", flush=True)
            started = time.perf_counter()
            try:
                figures = run(section, args, data)
            except Failure as problem:
                problems.append(f"The {section} section did not finish; {problem}")
                continue
            if figures is None:
                continue
            results[section] = figures
            if not args.quick and not (section == "gpu" and args.device == "cpu"):
                publish(section, figures, SCRIPTS.parent / "docs")
            seconds = time.perf_counter() - started
            print(f"\n{TABLES[section](figures)}\n\nThat took {seconds:.0f} s.\n")
            if MISMATCH in json.dumps(figures):
                problems.append(f"{MISMATCH} in {section}: a peer's windows are not barstore's.")
    if results and not args.quick:
        print(targets(results))
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
