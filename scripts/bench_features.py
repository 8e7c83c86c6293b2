#!/usr/bin/env python3
"""Time derived features beside polars, pyqlib and KunQuant, and as the span and the days grow.

    bench_features.py mixed|alpha158|days|spans FOLDER [--instruments N] [--days N] [--python PEERS]

mixed     30 rolling and cross-sectional features on minute bars, beside polars (1,200 x 60 days)
alpha158  daily bars, beside pyqlib and KunQuant (800 x 2,500 days)
days      the mixed features with ten times the days, for the memory (1,200 x 60 and 600 days)
spans     the engine alone: the time for a value at each span, and for a block of one bar each

Bars are generated in FOLDER on first use. Each tool's time includes starting Python, reading and
writing. PEERS is a Python with the other tools. Exits with 1 if a target is missed. Needs Linux.
"""

import argparse
import shutil
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

import barstore
import make_market
from barstore.pipeline.features.expressions.engine import Engine, EngineBlock
from barstore.pipeline.features.expressions.program import compile_program
from benchmarks.peers import features as peers
from benchmarks.process import Command, Failure, measure

MIXED = [f"--derive={name}={text}" for name, text in peers.MIXED.items()]
MEMORY_BYTES = 512e6


def minute_bars(folder: Path, instruments: int, days: int) -> Path:
    if not (path := folder / f"minutes-{instruments}x{days}").exists():
        make_market.write(make_market.market(instruments, days, 0, False), path, "day")
    return path


def daily_bars(folder: Path, instruments: int, days: int) -> Path:
    """Write daily bars with a few suspensions. They are float32, so all tools get equal values."""
    if not (path := folder / f"daily-{instruments}x{days}.parquet").exists():
        rng, n = np.random.default_rng(0), instruments * days
        close = 20 * np.exp(rng.normal(0, 0.02, (days, instruments)).cumsum(0)).ravel()
        open_, wick = close * np.exp(rng.normal(0, 0.01, n)), 1 + rng.exponential(0.005, (2, n))
        high, low = np.maximum(open_, close) * wick[0], np.minimum(open_, close) / wick[1]
        values = [open_, high, low, close, rng.lognormal(13, 1, n).round(), (high + low) / 2]
        frame = pd.DataFrame(dict(zip(peers.PRICES, values, strict=True)), dtype="float32").assign(
            date=pd.bdate_range("2014-01-01", periods=days).repeat(instruments),
            instrument=np.tile([f"SZ{number:06}" for number in range(instruments)], days),
        )
        frame[rng.random(n) > 0.001].to_parquet(path, index=False)
    return path


def timed(name: str, command: Command, repeats: int) -> tuple[float, float]:
    """Print and return the median seconds and the peak bytes, which are NaN if the tool fails."""
    try:
        times, held = zip(*(measure(command) for _ in range(repeats)), strict=True)
    except Failure as failure:
        print(f"{name:44}{failure}")
        return np.nan, np.nan
    print(
        f"{name:44}{statistics.median(times):8.2f} s {max(held) * 2**20 / 1e6:7.0f} MB", flush=True
    )
    return statistics.median(times), max(held) * 2**20


def built(name: str, bars: Path, args: argparse.Namespace, *flags: str) -> tuple[float, float]:
    command = [sys.executable, "-m", "barstore", "build", bars, "--out", args.folder / "store"]
    result = timed(f"barstore build, {name}", [*command, "--overwrite", *flags], args.repeats)
    shutil.rmtree(args.folder / "store", ignore_errors=True)
    return result


def peer(args: argparse.Namespace, tool: str, bars: Path, out: str = "peer.parquet") -> Command:
    # -P keeps the other files of that folder from hiding the tools' own imports.
    return [args.python, "-P", peers.__file__, tool, bars, args.folder / out]


def check_agreement(args: argparse.Namespace, tool: str, given: Path, bars: Path, derive) -> None:
    """Compare the values of a small market where the peer's spans hold the same bars as ours."""
    measure(peer(args, tool, given))
    theirs = pd.read_parquet(args.folder / "peer.parquet").set_index(["instrument", "date"])
    ours = barstore.features(bars, derive=derive).to_pandas().astype({"instrument": str})
    ours = ours.set_index(["instrument", "date"])
    traded = pd.Series(theirs.index.isin(ours.index), theirs.index).groupby("instrument")
    span = 61 if tool == "qlib" else max(peers.SPANS) + 1
    theirs = theirs[traded.transform(lambda days: days.rolling(span).sum() == span)]
    assert len(theirs) and list(theirs) == list(ours)
    np.testing.assert_allclose(ours.loc[theirs.index], theirs, rtol=1e-4, atol=1e-4)
    print(f"{theirs.size:,} values agree with {tool}")


def mixed(args: argparse.Namespace) -> bool:
    small = minute_bars(args.folder, 10, 3)
    check_agreement(args, "polars", small, small, peers.MIXED)
    bars = minute_bars(args.folder, args.instruments or 1200, args.days or 60)
    built("the last 64 bars of each day", bars, args, *MIXED, "--memory=512MB")
    seconds, peak = built("every bar", bars, args, *MIXED, "--memory=512MB", "--lookback=240")
    ratio = timed("polars", peer(args, "polars", bars), args.repeats)[0] / seconds
    print(f"with every bar stored, barstore is {ratio:.1f} times as fast as polars")
    return ratio >= 3 and peak <= MEMORY_BYTES


def alpha158(args: argparse.Namespace) -> bool:
    small = daily_bars(args.folder, 8, 200)
    bars = daily_bars(args.folder, args.instruments or 800, args.days or 2500)
    for path in (small, bars):
        measure(peer(args, "qlib-prepare", path, f"qlib-{path.stem}"))
    check_agreement(args, "qlib", args.folder / f"qlib-{small.stem}", small, "alpha158")
    seconds, _ = built("alpha158", bars, args, "--derive=alpha158", "--lookback=1")
    timed("KunQuant, compiling", peer(args, "kunquant", small), 1)
    timed("KunQuant, already compiled", peer(args, "kunquant", bars), args.repeats)
    ratio = timed("pyqlib", peer(args, "qlib", args.folder / f"qlib-{bars.stem}"), 1)[0] / seconds
    print(f"barstore is {ratio:.1f} times as fast as pyqlib")
    return ratio >= 20


def days(args: argparse.Namespace) -> bool:
    peaks = []
    for count in (args.days or 60, 10 * (args.days or 60)):
        bars = minute_bars(args.folder, args.instruments or 1200, count)
        peaks.append(built(f"{count} days", bars, args, *MIXED, "--memory=512MB")[1])
    return all(peak <= MEMORY_BYTES for peak in peaks)


def block_seconds(derive: dict[str, str], instruments: int, sizes: list[int]) -> list[float]:
    """Return the engine's time on one thread for each of these blocks of bars per instrument."""
    rng, program = np.random.default_rng(0), compile_program(derive, peers.PRICES)
    engine, seconds = Engine(program, [f"{n:06}" for n in range(instruments)]), []
    for stop, size in zip(np.cumsum(sizes), sizes, strict=True):
        times = np.tile(np.arange(stop - size, stop), instruments)
        columns = {name: rng.lognormal(size=len(times)) for name in program.columns}
        block = EngineBlock(np.arange(instruments).repeat(size), times, times // 240, columns)
        started = time.perf_counter()
        engine.advance(block)
        seconds.append(time.perf_counter() - started)
    return seconds


def spans(args: argparse.Namespace) -> bool:
    instruments, lengths, flat = args.instruments or 200, (5, 60, 240, 2400, 24000), True
    print(f"{'ns a value, at span':20}" + "".join(f"{span:9,}" for span in lengths))
    for name in ("mean", "std", "max", "corr", "slope", "ema", "rank", "median"):
        each = []
        for span in lengths:
            text = f"{name}(close, {'volume, ' * (name == 'corr')}{span})"
            seconds = block_seconds({"x": text}, instruments, [1000] * (args.days or 200))
            each.append(1e6 * statistics.mean(seconds[len(seconds) // 2 :]) / instruments)
        print(f"{name:20}" + "".join(f"{ns:9.1f}" for ns in each), flush=True)
        flat &= name in ("rank", "median") or max(each) < 3 * each[0]
    live = block_seconds(peers.MIXED, 25 * instruments, [60] * 5 + [1] * 240)[5:]
    print(
        f"one bar of {25 * instruments:,} instruments, 30 features: median "
        f"{1e3 * statistics.median(live):.1f} ms, slowest {1e3 * max(live):.1f} ms"
    )
    return flat


def main() -> bool:
    parts = {part.__name__: part for part in (mixed, alpha158, days, spans)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=parts)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--instruments", type=int)
    parser.add_argument("--days", type=int, help="for spans, the blocks of 1,000 bars")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--python", default=sys.executable)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    return parts[args.part](args)


if __name__ == "__main__":
    sys.exit(not main())
