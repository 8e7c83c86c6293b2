"""The sizes of a benchmark run, and the markets that it reads."""

import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.process import Command, measure
from make_market import FEATURES, LOG1P

LOOKBACK = 240
CORES = len(os.sched_getaffinity(0))

Figures = dict[str, Any]
"""Results as stored in docs/performance.json. A row that failed has only a `problem`."""


class Size(NamedTuple):
    """The size of a synthetic market."""

    instruments: int
    days: int

    def __str__(self) -> str:
        return f"{self.instruments:,} \N{MULTIPLICATION SIGN} {self.days}"


FULL, SMALL, GROWTH = Size(1200, 60), Size(100, 30), Size(300, 30)


@dataclass(frozen=True, kw_only=True, slots=True)
class Plan:
    """The folders and sizes of one section's run."""

    data: Path
    """Where markets are kept."""
    scratch: Path
    """Emptied after each section."""
    rounds: int = 3
    device: str = "cuda"
    full: Size = FULL
    small: Size = SMALL
    """For qlib and pytorch-forecasting, which index every bar in memory."""
    growth: Size = GROWTH
    seconds: float = 1.0
    """The length of one timing in the feed section."""
    batch_size: int = 512

    def market(self, size: Size, folder: Path | None = None) -> Path:
        path = (folder or self.data) / f"market-{size.instruments}x{size.days}"
        if not path.exists():
            partial = self.scratch / "market"  # an interrupted market must not be reused
            sizes = ["--instruments", size.instruments, "--days", size.days]
            measure([sys.executable, "-m", "make_market", partial, *sizes])
            shutil.move(partial, path)
        return path

    def store(self, size: Size) -> Path:
        path = self.scratch / f"store-{size.instruments}x{size.days}"
        if not path.exists():
            measure(build_command(self.market(size), path))
        return path


def build_command(market: Path, out: Path, lookback: int = LOOKBACK) -> Command:
    """Return the command that builds the benchmark store."""
    return [
        sys.executable, "-m", "barstore", "build", market, "--out", out, "--lookback", lookback,
        "--features", ",".join(FEATURES), "--log1p", ",".join(LOG1P), "--memory", "512MB",
    ]  # fmt: skip
