"""`barstore.watch`: measure how long a user's own loop waits for batches, and give advice."""

import sys
import time
from array import array
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

import numpy as np
from torch.utils.data import DataLoader
from tqdm import tqdm

from barstore.errors import SettingsError
from barstore.formatting import counted, size
from barstore.machine import cores, pages_read_from_disk
from barstore.options import integer, parsed
from barstore.train.loading.loader import Loader
from barstore.train.profiling.gpu_meter import GpuMeter
from barstore.train.sampling.block_sampler import BlockSampler

T = TypeVar("T")

LONG_WAIT_MS = 10
LARGE_WAIT_FRACTION = 0.1
LOW_GPU_USE = 0.9


class Watch(Generic[T]):
    """Yields a loader's batches and times them.

    `wait_ms` and `step_ms` hold one time per batch of the latest pass: how long the loop waited for
    the batch, and how long the loop's body took. Other attributes, such as `state_dict`, are
    the loader's.
    """

    def __init__(self, loader: Iterable[T], every: int | None, quiet: bool) -> None:
        self._loader, self._every, self._quiet = loader, every, quiet
        self._reset()

    def _reset(self) -> None:
        self.wait_ms, self.step_ms = array("d"), array("d")
        self._gpu, self._pages_before = GpuMeter(), pages_read_from_disk()

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[T]:
        self._reset()
        asked = time.perf_counter()
        try:
            for batch in self._loader:
                arrived = time.perf_counter()
                self.wait_ms.append(1000 * (arrived - asked))
                try:
                    yield batch
                finally:
                    self.step_ms.append(1000 * (time.perf_counter() - arrived))
                self._gpu.read(batch)
                if self._every and len(self.step_ms) % self._every == 0:
                    self._print_report()
                asked = time.perf_counter()
        finally:
            if self.step_ms and not (self._every and len(self.step_ms) % self._every == 0):
                self._print_report()

    def report(self) -> dict[str, Any]:
        """Return the timings and the advice for the latest pass, up to its current batch.

        The first batch includes starting the loader, so it is left out of the means.
        """
        count = len(self.step_ms)
        if not count:
            raise SettingsError("no batch has been watched yet; loop over the watched loader first")
        after_first = slice(1 if count > 1 else 0, count)
        waits, steps = np.array(self.wait_ms[after_first]), np.array(self.step_ms[after_first])
        report = {
            "batches": count,
            "first_batch_ms": self.wait_ms[0],
            "wait_ms": float(waits.mean()),
            "longest_wait_ms": float(waits.max()),
            "step_ms": float(steps.mean()),
            "wait_share": float(waits.sum() / ((waits + steps).sum() or 1)),
            **self._gpu.facts(),
        }
        return report | {"advice": list(self._advice(report))}

    def _advice(self, report: dict[str, Any]) -> Iterator[str]:
        loader, waits_much = self._loader, report["wait_share"] > LARGE_WAIT_FRACTION
        if waits_much or report["wait_ms"] > LONG_WAIT_MS:
            from_disk = pages_read_from_disk() - self._pages_before > report["batches"]
            yield from _loading_advice(loader, from_disk)
        if report["gpu_use"] is not None and report["gpu_use"] < LOW_GPU_USE and not waits_much:
            yield (
                "the GPU idles though batches arrive in time: try a larger batch or torch.compile, "
                "and keep .item(), .cpu() and printing out of the step"
            )
        restarts = isinstance(loader, DataLoader) and not loader.persistent_workers
        if restarts and loader.num_workers and report["first_batch_ms"] > 1000:  # type: ignore[attr-defined]
            yield "workers start again every epoch: pass persistent_workers=True"
        if self._gpu.problem:
            yield f"GPU use is not shown: {self._gpu.problem}"

    def _print_report(self) -> None:
        if self._quiet:
            return
        report = self.report()
        line = (
            f"barstore.watch: {counted(report['batches'], 'batch', 'batches')}, the first after "
            f"{report['first_batch_ms']:,.0f} ms; mean wait for data {report['wait_ms']:.2f} ms "
            f"({report['wait_share']:.1%} of the time), mean step {report['step_ms']:,.2f} ms"
        )
        if report["gpu_use"] is not None:
            line += f"; GPU {report['gpu_use']:.0%} busy, {size(report['gpu_memory_bytes'])} in use"
        tqdm.write("\n  ".join([line, *report["advice"]]), sys.stderr)


def _loading_advice(loader: object, from_disk: bool) -> Iterator[str]:
    """Yield what to try when a loop waits too long for the batches of `loader`."""
    sampler = getattr(loader, "batch_sampler", None) or getattr(loader, "sampler", None)
    if from_disk and isinstance(sampler, BlockSampler):
        yield "the disk is the limit: move the store to a faster one"
    elif from_disk:
        yield (
            "batches are read from disk: if that lasts beyond the first epoch, the data does not "
            "fit in memory; shuffle with barstore.BlockSampler"
        )
    elif not isinstance(loader, Loader):
        yield "the loop waits for data: try barstore.loader(dataset), which loads batches ahead"
        if isinstance(loader, DataLoader) and loader.num_workers < cores():
            workers = f"num_workers={min(cores(), max(2 * loader.num_workers, 2))}"
            yield f"with this DataLoader, try {workers}, and avoid work per sample in collate_fn"
    elif loader.augment and loader.device.type == "cpu":
        yield "the wait includes augmentation, which is slow on the CPU; jitter is the slowest"
    else:
        tries = [f"threads={min(cores(), 2 * loader.threads or 2)}"] * (loader.threads < cores())
        tries += ["cache='device'"] * (loader.gatherer.device != loader.device)
        tries.append(f"prefetch={2 * loader.prefetch}")
        yield f"the loop waits for data: try {' or '.join(tries)}; `barstore tune` measures them"


def watch(loader: Iterable[T], *, every: int | None = None, quiet: bool = False) -> Watch[T]:
    """Wrap any loader to time its batches, with advice on what to try if the loop waits for them.

    A report is printed to standard error after each pass, and also after every `every` batches.
    With `quiet`, nothing is printed; call `report()` on the result instead.
    """
    if not isinstance(loader, Iterable):
        raise SettingsError(f"barstore.watch takes a loader, not a {type(loader).__name__}")
    return Watch(loader, None if every is None else parsed("every", every, integer(1)), quiet)
