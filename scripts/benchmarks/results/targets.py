"""Compare the results with the project's targets. Each ratio comes from one section's run."""

from collections.abc import Callable
from operator import ge, gt, le

from benchmarks.plan import Figures
from benchmarks.results.tables import TIMES, table
from benchmarks.sections import gpu, upkeep
from benchmarks.sections.build import EVERY, SHORT
from benchmarks.sections.feed import OURS, PEERS, best_warm


def targets(results: Figures) -> str:
    def seconds(name: str) -> float:
        return results["build"]["markets"][0]["rows"][name]["seconds"]

    def slower(name: str, than: str = "barstore") -> Callable[[], float]:
        return lambda: seconds(name) / seconds(than)

    def lead(*names: str) -> Callable[[], float]:
        def over_the_best() -> float:
            rows = results["feed"]["rows"]
            ran = [name for name in names if "problem" not in rows[name]] or names
            ours = best_warm("barstore.loader", rows["barstore.loader"])
            return ours / max(best_warm(name, rows[name]) for name in ran)

        return over_the_best

    def with_workers() -> float:
        ours, peer = (results["feed"]["rows"][name] for name in (OURS[1], PEERS[0]))
        return ours["warm, workers"] / peer["warm, workers"]

    def of_a_build(market: int, name: str) -> Callable[[], float]:
        def fraction() -> float:
            rows = results["upkeep"]["markets"][market]["rows"]
            return rows[name]["seconds"] / rows["build"]["seconds"]

        return fraction

    def of_the_limit() -> float:
        rows = results["gpu"]["rows"]
        return rows[gpu.OURS]["steps"] / rows[gpu.LIMIT]["steps"]

    wanted = [
        ("Build: speed against pandas", slower("pandas"), ge, 6),
        ("Build: speed against polars", slower("polars"), ge, 1.5),
        ("Build: time against the floor", slower("barstore", "floor"), le, 1.4),
        ("Build at lookback 64: time against lookback 240", slower(SHORT), le, 1),
        ("Build with `--every 1`: time against a window a day", slower(EVERY), le, 1.3),
        ("Build after a kill at 80%: time against a build", of_a_build(0, upkeep.RESUMED), le, 0.5),
        ("Build on two Dask workers: time against a build", of_a_build(0, upkeep.ON_DASK), le, 2),
        ("Append of a day to 600: time against their build", of_a_build(1, upkeep.APPEND), le, 0.1),
        ("Loader: speed against the per-sample Dataset", lead("per-sample Dataset"), ge, 15),
        ("Loader: speed against tensordict", lead("tensordict"), ge, 1.5),
        ("Loader: speed against memcpy", lead("memcpy"), ge, 1),
        ("Loader: speed against the quickest peer that ran", lead(*PEERS), gt, 1),
        ("DataLoader with workers: speed against the per-sample Dataset's", with_workers, ge, 4),
        ("GPU: steps a second against the limit", of_the_limit, ge, 0.95),
    ]
    rows = []
    for name, measured, meets, bound in wanted:
        try:
            value = measured()
            cells = [f"{value:.2f}{TIMES}", "met" if meets(value, bound) else "**missed**"]
        except KeyError:  # a section that has not run, or a row with a problem
            cells = ["", "not measured"]
        words = {ge: "at least", gt: "above", le: "at most"}[meets]
        rows.append([name, f"{words} {bound}{TIMES}", *cells])
    return table(["Target", "Wanted", "Measured", "Result"], rows)
