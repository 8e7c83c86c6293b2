"""barstore tune: the quickest way to feed a store on this machine, and what the limit then is."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from barstore.errors import SettingsError
from barstore.machine import cores
from barstore.store.reader import Store
from barstore.train.dataset.collate import Batch
from barstore.train.dataset.shared_memory import shared_memory_problem
from barstore.train.dataset.window_dataset import WindowDataset
from barstore.train.loading.loader import Loader, default_threads
from barstore.train.profiling.timing import (
    Feed,
    sleeping_step,
    time_calls,
    time_feed,
    training_step,
)
from barstore.train.runtime.devices import choose_device
from barstore.train.settings.run_options import TuneSpec

Row = dict[str, Any]

_CLEAR_GAIN = 1.1  # a smaller one may be noise, and is not worth a setting
_TRIALS = 60  # the budget is cut into this many slices, of which a trial with a step takes three
_COPY_BYTES_PER_SECOND = 5e8  # a cautious guess, to tell whether a cache can be filled in time
_PROBE_WINDOWS = 2


class Tuner:
    """Changes one setting at a time from the best so far: first alone, then under the step."""

    def __init__(self, store: Store, spec: TuneSpec) -> None:
        self._spec, self._device = spec, choose_device(spec.device)
        self._dataset = WindowDataset(store, "all", labelled=False)
        self._size = min(spec.batch_size, len(self._dataset))
        if spec.step_ms is None:
            self._step = training_step(self._dataset, self._device)
        else:
            self._step = sleeping_step(spec.step_ms)
        self._slice, self._end = spec.seconds / _TRIALS, time.perf_counter() + spec.seconds
        self._rows: dict[str, Row] = {}
        self._without_copy: set[str] = set()  # the feeds that gather on the device itself
        self._notes: list[str] = []
        self._progress = tqdm(desc="tune", unit=" trials", disable=None, leave=False)

    def run(self) -> dict[str, Any]:
        with self._progress:
            default = Feed(batch_size=self._size)
            # Held, so that the trials share its device cache instead of each filling one.
            self._held = default.make(self._dataset, self._device)
            costs = self._costs(default)
            step_seconds = costs["compute"]
            # What the trials with a step need is set aside, though never more than half.
            reserved = min(3 * (3 * self._slice + 3 * step_seconds), self._left / 2)
            self._end -= reserved
            ours = self._sweep_loader(default)
            stock = self._sweep_stock()
            self._end += reserved
            best = self._best_with_step([default, ours, stock], step_seconds)
            feeding = max(
                self._row(default)["wait_share"] or 0, costs["data"] / (step_seconds or 1e-9)
            )
            if feeding < _CLEAR_GAIN - 1:
                best = default  # no feed can gain more than that, so the rest is the step's noise
            resized = [replace(best, batch_size=size) for size in self._other_sizes()]
            self._best(resized or [best])
            if self._spec.step_ms is None:  # a fixed step would always favour the largest batch
                best = self._best_with_step([best, *resized], step_seconds)
        if ours.line("auto") in self._without_copy:
            costs |= {"data": self._size / self._row(ours)["alone"], "transfer": 0.0}
        return {
            "store": str(self._dataset.store.path),
            "device": str(self._device),
            "batch_size": self._size,
            "trials": list(self._rows.values()),
            "batch_ms": {name: 1000 * seconds for name, seconds in costs.items()},
            "limit": max(costs, key=lambda name: costs[name]),
            "best": best.line(self._spec.device),
            "notes": self._notes + self._remarks(best),
        }

    @property
    def _left(self) -> float:
        return self._end - time.perf_counter()

    def _batch(self, size: int) -> Batch:
        return self._dataset.gather(np.arange(size))

    def _costs(self, default: Feed) -> dict[str, float]:
        """Seconds a batch takes to gather on the host, to copy, and to step on, each alone."""
        cpu, device, windows = torch.device("cpu"), self._device, len(self._dataset)
        on_host = default.make(self._dataset, cpu)
        time_feed(on_host, windows, cpu, None, self._slice)  # maps the pages, for all the trials
        data = self._size / time_feed(on_host, windows, cpu, None, self._slice).windows_per_second
        transfer = 0.0
        if device.type != "cpu":
            x = self._batch(self._size).x
            x = x.pin_memory() if device.type == "cuda" else x
            transfer = time_calls(lambda: x.to(device), device, self._slice)
        return {"data": data, "transfer": transfer, "compute": self._step_seconds()}

    def _step_seconds(self) -> float:
        if self._spec.step_ms is not None:
            return self._spec.step_ms / 1000
        size = min(_PROBE_WINDOWS, self._size)
        while True:  # grown in stages, since one step of the whole batch may outlast the budget
            batch = self._batch(size).to(self._device)
            try:
                self._step(batch)
                seconds = time_calls(lambda: self._step(batch), self._device, self._slice)  # noqa: B023
            except torch.OutOfMemoryError:
                raise SettingsError(
                    f"a step on {size:,} windows does not fit on {self._device}; lower --batch-size"
                ) from None
            larger = min(8 * size, self._size)
            if size == self._size or 2 * seconds * larger / size > self._left / 4:
                break
            size = larger
        if size < self._size:
            self._notes.append(f"the step's time is scaled up from a batch of {size:,} windows")
        return seconds * self._size / size

    def _sweep_loader(self, best: Feed) -> Feed:
        self._alone(best, needs=-np.inf)
        counts = [n for n in (0, 1, 2, 4, 8, 16) if n <= cores() and n != default_threads()]
        best = self._best([best, *(best.having(threads=n) for n in counts)])
        if threads := best.keywords.get("threads", default_threads()):
            best = self._best([best, *(best.having(prefetch=n * threads) for n in (1, 8))])
        on_cuda = self._device.type == "cuda"
        caches = ("none", "ram", "device") if on_cuda else ("ram",)
        unpinned = [best.having(cache="none", pin_memory=False)] if on_cuda else []
        return self._best([best, *(best.having(cache=cache) for cache in caches), *unpinned])

    def _sweep_stock(self) -> Feed:
        plain = Feed(batch_size=self._size, stock=True)
        if self._device.type == "cuda":
            plain = self._best([plain, plain.having(pin_memory=True)])
        counts = [n for n in (2, 4, 8) if n <= max(cores(), 2)]
        self._alone(plain)
        busy = self._best(plain.having(num_workers=n, persistent_workers=True) for n in counts)
        busy = self._best([busy, busy.having(persistent_workers=False)])
        return self._best([plain, self._best([busy, busy.having(prefetch_factor=4)])])

    def _other_sizes(self) -> Iterator[int]:
        for size in (self._size // 2, self._size * 2):
            if 0 < size <= len(self._dataset):
                yield size

    def _best(self, feeds: Iterable[Feed]) -> Feed:
        """The first, unless another is clearly quicker alone."""
        rates = [(feed, self._alone(feed)) for feed in feeds]
        return _clear_winner(rates)

    def _best_with_step(self, feeds: list[Feed], step_seconds: float) -> Feed:
        for feed in feeds:
            if self._row(feed)["alone"] and not self._row(feed)["with_step"]:
                steps = 2 * step_seconds * feed.batch_size / self._size
                self._try(feed, "with_step", 3 * self._slice + steps)
        rates = [(feed, self._row(feed)["with_step"] or 0.0) for feed in feeds]
        return _clear_winner(rates) if rates[0][1] else feeds[0]

    def _row(self, feed: Feed) -> Row:
        blank = {
            "loader": "DataLoader" if feed.stock else "barstore.loader",
            "settings": {"batch_size": feed.batch_size, **feed.keywords},
            **dict.fromkeys(("alone", "with_step", "wait_share", "skipped")),
        }
        return self._rows.setdefault(feed.line("auto"), blank)

    def _alone(self, feed: Feed, needs: float = 0) -> float:
        row = self._row(feed)
        if not row["alone"] and not row["skipped"]:
            self._try(feed, "alone", needs + self._slice)
        return float(row["alone"] or 0)

    def _try(self, feed: Feed, column: str, needs: float) -> None:
        row, dataset, stepped = self._row(feed), self._dataset, column == "with_step"
        if feed.keywords.get("cache") in ("ram", "device"):
            needs += dataset.store.rows.nbytes / _COPY_BYTES_PER_SECOND
        batch_bytes = feed.batch_size * dataset[0][0].nbytes
        depth = feed.keywords.get("num_workers", 0) * feed.keywords.get("prefetch_factor", 2)
        row["skipped"] = shared_memory_problem(batch_bytes, depth) if depth else None
        if needs > self._left:
            row["skipped"] = "no time left"
        if row["skipped"]:
            return
        try:
            batches = feed.make(dataset, self._device)
            step, seconds = (self._step, 3 * self._slice) if stepped else (None, self._slice)
            timing = time_feed(batches, len(dataset), self._device, step, seconds)
        except (SettingsError, torch.OutOfMemoryError):
            row["skipped"] = "does not fit in memory"
            return
        if isinstance(batches, Loader) and batches.rows.device == self._device:
            self._without_copy.add(feed.line("auto"))
        row[column] = timing.windows_per_second
        row["wait_share"] = timing.wait_share if stepped else None
        self._progress.update()

    def _remarks(self, best: Feed) -> list[str]:
        remarks = []
        if any(row["skipped"] == "no time left" for row in self._rows.values()):
            remarks.append("some trials did not fit in the time; raise --seconds")
        if best.batch_size != self._size:
            remarks.append("another batch size also changes what the model learns")
        return remarks


def _clear_winner(rates: list[tuple[Feed, float]]) -> Feed:
    feed, rate = max(rates, key=lambda pair: pair[1])
    return feed if rate > _CLEAR_GAIN * rates[0][1] else rates[0][0]
