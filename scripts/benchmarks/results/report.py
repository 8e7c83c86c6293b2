"""Write a section's figures to docs/performance.json, .md and .svg."""

import json
import re
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import psutil

from benchmarks.plan import CORES, Figures
from benchmarks.results.chart import draw
from benchmarks.results.tables import TABLES
from benchmarks.results.targets import targets

_PACKAGES = [
    "barstore", "datasets", "duckdb", "h5py", "litdata", "lmdb", "numpy", "pandas", "polars",
    "pyarrow", "pyqlib", "pytorch-forecasting", "tensordict", "torch",
]  # fmt: skip


def environment() -> Figures:
    """Describe the machine and package versions, which may differ between sections."""
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = f"{psutil.virtual_memory().total / 2**30:.0f} GiB of memory"
    versions = {}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    machine = f"{CORES} cores ({model[1] if model else 'of an unknown model'}) with {memory}"
    return {"machine": machine, "versions": versions}


def publish(section: str, figures: Figures, docs: Path) -> None:
    raw, page = docs / "performance.json", docs / "performance.md"
    results = json.loads(raw.read_text()) if raw.exists() else {}
    results[section] = figures = figures | environment()
    raw.write_text(json.dumps(dict(sorted(results.items())), indent=1) + "\n")
    blocks = {
        section: f"{TABLES[section](figures)}\n\nMeasured on {figures['machine']}.",
        "targets": targets(results),
    }
    text = page.read_text(encoding="utf-8")
    for name, block in blocks.items():
        before, opening, rest = text.partition(f"<!-- bench:{name} -->")
        _, closing, after = rest.partition(f"<!-- /bench:{name} -->")
        if not closing:
            raise SystemExit(f"{page} lacks the bench:{name} markers; the figures are in {raw}")
        text = f"{before}{opening}\n{block}\n{closing}{after}"
    page.write_text(text, encoding="utf-8")
    draw(results, docs / "performance.svg")
