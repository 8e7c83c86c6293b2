"""barstore.watch: where the time of a user's own loop goes."""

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
Report = dict[str, Any]

LONG_WAIT_MS = 10
LARGE_WAIT_SHARE = 0.1
LOW_GPU_USE = 0.9


class Watch(Generic[T]):
    """Yields its loader's batches. Other attributes, such as `state_dict`, are the loader's."""

    def __init__(self, loader: Iterable[T], every: int | None, quiet: bool) -> None:
        self._loader, self._every, self._quiet = loader, every, quiet
        self._begin()

    def _begin(self) -> None:
        self.wait_ms, self.step_ms = array("d"), array("d")  # for each batch of the latest pass
        self._gpu, self._pages = GpuMeter(), pages_read_from_disk()

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[T]:
        self._begin()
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
                    self._say()
                asked = time.perf_counter()
        finally:
            if self.step_ms and not (self._every and len(self.step_ms) % self._every == 0):
                self._say()

    def report(self) -> Report:
        """The latest pass so far. The first batch, which starts the loader, stands apart."""
        count = len(self.step_ms)
        if not count:
            raise SettingsError("no batch has been watched yet; loop over the watched loader first")
        steady = slice(1 if count > 1 else 0, count)
        waits, steps = np.array(self.wait_ms[steady]), np.array(self.step_ms[steady])
        facts = {
            "batches": count,
            "first_batch_ms": self.wait_ms[0],
            "wait_ms": float(waits.mean()),
            "longest_wait_ms": float(waits.max()),
            "step_ms": float(steps.mean()),
            "wait_share": float(waits.sum() / ((waits + steps).sum() or 1)),
            **self._gpu.facts(),
        }
        return facts | {"advice": list(self._advice(facts))}

    def _advice(self, facts: Report) -> Iterator[str]:
        loader, starved = self._loader, facts["wait_share"] > LARGE_WAIT_SHARE
        if starved or facts["wait_ms"] > LONG_WAIT_MS:
            from_disk = pages_read_from_disk() - self._pages > facts["batches"]
            yield from _feeding_advice(loader, from_disk)
        if facts["gpu_use"] is not None and facts["gpu_use"] < LOW_GPU_USE and not starved:
            yield (
                "the GPU idles though batches arrive in time: try a larger batch or torch.compile, "
                "and keep .item(), .cpu() and printing out of the step"
            )
        restarts = isinstance(loader, DataLoader) and not loader.persistent_workers
        if restarts and loader.num_workers and facts["first_batch_ms"] > 1000:  # type: ignore[attr-defined]
            yield "workers start again every epoch: pass persistent_workers=True"
        if self._gpu.problem:
            yield f"GPU use is not shown: {self._gpu.problem}"

    def _say(self) -> None:
        if self._quiet:
            return
        facts = self.report()
        line = (
            f"barstore.watch: {counted(facts['batches'], 'batch', 'batches')}, the first after "
            f"{facts['first_batch_ms']:,.0f} ms; each waited {facts['wait_ms']:.2f} ms "
            f"({facts['wait_share']:.1%} of the time) and stepped {facts['step_ms']:,.2f} ms"
        )
        if facts["gpu_use"] is not None:
            line += f"; GPU {facts['gpu_use']:.0%} busy, {size(facts['gpu_memory_bytes'])} in use"
        tqdm.write("\n  ".join([line, *facts["advice"]]), sys.stderr)


def _feeding_advice(loader: object, from_disk: bool) -> Iterator[str]:
    sampler = getattr(loader, "batch_sampler", None) or getattr(loader, "sampler", None)
    if from_disk and isinstance(sampler, BlockSampler):
        yield "the disk is the limit: move the store to a faster one"
    elif from_disk:
        yield (
            "batches are read from disk: if that lasts beyond the first epoch, the data does not "
            "fit in memory; shuffle with barstore.BlockSampler"
        )
    elif not isinstance(loader, Loader):
        yield "the loop waits for data: barstore.loader(dataset) gathers ahead, on threads"
        if isinstance(loader, DataLoader):
            more = f"num_workers={min(cores(), max(2 * loader.num_workers, 2))}"
            if loader.num_workers < cores():
                yield f"with this DataLoader, try {more}, and no work per sample in collate_fn"
    elif loader.augment and loader.device.type == "cpu":
        yield "the wait includes augmentation, which is slow on the CPU, and jitter most of all"
    else:
        tries = [f"threads={min(cores(), 2 * loader.threads or 2)}"] * (loader.threads < cores())
        tries += ["cache='device'"] * (loader.rows.device != loader.device)
        tries.append(f"prefetch={2 * loader.prefetch}")
        yield f"the loop waits for data: try {' or '.join(tries)}; `barstore tune` measures them"


def watch(loader: Iterable[T], *, every: int | None = None, quiet: bool = False) -> Watch[T]:
    """Time each batch of any loader, and say on standard error what to try if it is the limit.

    It reports after each pass, and also `every` so many batches; if `quiet`, only by `report()`.
    """
    if not isinstance(loader, Iterable):
        raise SettingsError(f"barstore.watch takes a loader, not a {type(loader).__name__}")
    return Watch(loader, None if every is None else parsed("every", every, integer(1)), quiet)
