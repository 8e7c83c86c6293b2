"""`barstore tune`: find the quickest loader for a store on this machine, and what limits it."""

import time
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from barstore.errors import SettingsError
from barstore.machine import cores
from barstore.store.reader import Store
from barstore.train.dataset.shared_memory import shared_memory_problem
from barstore.train.dataset.window_dataset import WindowDataset
from barstore.train.loading.loader import Loader, default_threads
from barstore.train.profiling.timing import Candidate, Step, time_calls, time_loader, training_step
from barstore.train.runtime.devices import choose_device
from barstore.train.settings.run_options import TuneSpec

_MIN_SPEEDUP = 1.1  # a smaller gain may be noise, and is not worth changing a setting for
_TIME_SLICES = 60  # a trial takes one such part of --seconds, or three if it includes the step
_COPY_BYTES_PER_SECOND = 5e8  # a cautious guess, to tell whether a cache can be filled in time
_FIRST_STEP_WINDOWS = 2


class Tuner:
    """Searches for the quickest loader, changing one setting at a time from the best so far.

    Each candidate is timed alone. The best are then timed with a training step. With `--step-ms`
    the step is a sleep, which leaves the cores free as a step on a GPU does.
    """

    def __init__(self, store: Store, spec: TuneSpec) -> None:
        self._spec, self._device = spec, choose_device(spec.device)
        self._dataset = WindowDataset(store, "all", labelled=False)
        self._batch_size = min(spec.batch_size, len(self._dataset))
        if (step_ms := spec.step_ms) is None:
            self._step: Step = training_step(self._dataset, self._device)
        else:
            self._step = lambda batch: time.sleep(step_ms / 1000)
        self._slice_seconds = spec.seconds / _TIME_SLICES
        self._deadline = time.perf_counter() + spec.seconds
        self._trials: dict[str, dict[str, Any]] = {}  # by the candidate's code
        self._gathers_on_device: set[str] = set()  # the candidates that need no transfer
        self._notes: list[str] = []
        self._progress = tqdm(desc="tune", unit=" trials", disable=None, leave=False)

    def run(self) -> dict[str, Any]:
        """Run the trials, and return the keys of `barstore tune --json`.

        Up to half of the time is reserved for the trials with a step. The default loader is kept
        if loading takes so little of the time that any gain would be the step's noise.
        """
        with self._progress:
            default = Candidate(batch_size=self._batch_size)
            # This loader keeps its device cache alive, so that the trials need not fill one each.
            self._cache_holder = default.make(self._dataset, self._device)
            costs = self._stage_seconds(default)
            step_seconds = costs["compute"]
            reserved = min(3 * (3 * self._slice_seconds + 3 * step_seconds), self._seconds_left / 2)
            self._deadline -= reserved
            best_loader, best_stock = self._search_loader(default), self._search_stock()
            self._deadline += reserved
            best = self._best_with_step([default, best_loader, best_stock], step_seconds)
            wait_share = self._trial(default)["wait_share"] or 0
            if max(wait_share, costs["data"] / (step_seconds or 1e-9)) < _MIN_SPEEDUP - 1:
                best = default
            sizes = (self._batch_size // 2, self._batch_size * 2)
            resized = [replace(best, batch_size=n) for n in sizes if 0 < n <= len(self._dataset)]
            self._best_alone(resized or [best])
            if self._spec.step_ms is None:  # a fixed step would always favour the largest batch
                best = self._best_with_step([best, *resized], step_seconds)
        if best_loader.code() in self._gathers_on_device:
            costs |= {"data": self._batch_size / self._trial(best_loader)["alone"], "transfer": 0.0}
        if any(trial["skipped"] == "no time left" for trial in self._trials.values()):
            self._notes.append("some trials did not fit in the time; raise --seconds")
        if best.batch_size != self._batch_size:
            self._notes.append("another batch size also changes what the model learns")
        return {
            "store": str(self._dataset.store.path),
            "device": str(self._device),
            "batch_size": self._batch_size,
            "trials": list(self._trials.values()),
            "batch_ms": {name: 1000 * seconds for name, seconds in costs.items()},
            "limit": max(costs, key=lambda name: costs[name]),
            "best": best.code(self._spec.device),
            "notes": self._notes,
        }

    @property
    def _seconds_left(self) -> float:
        return self._deadline - time.perf_counter()

    def _stage_seconds(self, default: Candidate) -> dict[str, float]:
        """Return the seconds to gather one batch on the CPU, to transfer it, and to train on it."""
        cpu, device = torch.device("cpu"), self._device
        on_cpu = default.make(self._dataset, cpu)
        for _ in range(2):  # the first run maps the pages, for all the trials
            timing = time_loader(on_cpu, len(self._dataset), cpu, None, self._slice_seconds)
        data, transfer = self._batch_size / timing.windows_per_second, 0.0
        if device.type != "cpu":
            x = self._dataset.gather(np.arange(self._batch_size)).x
            x = x.pin_memory() if device.type == "cuda" else x
            transfer = time_calls(lambda: x.to(device), device, self._slice_seconds)
        return {"data": data, "transfer": transfer, "compute": self._step_seconds()}

    def _step_seconds(self) -> float:
        """Return the seconds that a training step on one batch takes.

        One full step could take longer than all the time there is. So the batch starts small and
        grows while time allows, and the last measurement is scaled up.
        """
        if self._spec.step_ms is not None:
            return self._spec.step_ms / 1000
        size = min(_FIRST_STEP_WINDOWS, self._batch_size)
        while True:
            step = partial(self._step, self._dataset.gather(np.arange(size)).to(self._device))
            try:
                step()
                seconds = time_calls(step, self._device, self._slice_seconds)
            except torch.OutOfMemoryError:
                raise SettingsError(
                    f"a step on {size:,} windows does not fit on {self._device}; lower --batch-size"
                ) from None
            larger = min(8 * size, self._batch_size)
            if size == self._batch_size or 2 * seconds * larger / size > self._seconds_left / 4:
                break
            size = larger
        if size < self._batch_size:
            self._notes.append(f"the step's time is scaled up from a batch of {size:,} windows")
        return seconds * self._batch_size / size

    def _search_loader(self, best: Candidate) -> Candidate:
        """Return the quickest `barstore.loader`. The default is timed even if no time is left."""
        self._run_trial(best, "alone", seconds_needed=-np.inf)
        counts = [n for n in (0, 1, 2, 4, 8, 16) if n <= cores() and n != default_threads()]
        best = self._best_alone([best, *(best.having(threads=n) for n in counts)])
        if threads := best.keywords.get("threads", default_threads()):
            best = self._best_alone([best, *(best.having(prefetch=n * threads) for n in (1, 8))])
        on_cuda = self._device.type == "cuda"
        caches = ("none", "ram", "device") if on_cuda else ("ram",)
        unpinned = [best.having(cache="none", pin_memory=False)] if on_cuda else []
        return self._best_alone([best, *(best.having(cache=cache) for cache in caches), *unpinned])

    def _search_stock(self) -> Candidate:
        """Return the quickest of torch's DataLoaders."""
        plain = Candidate(batch_size=self._batch_size, stock=True)
        pinned = [plain.having(pin_memory=True)] if self._device.type == "cuda" else []
        plain = self._best_alone([plain, *pinned])
        counts = [n for n in (2, 4, 8) if n <= max(cores(), 2)]
        best = self._best_alone(
            plain.having(num_workers=n, persistent_workers=True) for n in counts
        )
        best = self._best_alone([best, best.having(persistent_workers=False)])
        return self._best_alone([plain, self._best_alone([best, best.having(prefetch_factor=4)])])

    def _best_alone(self, candidates: Iterable[Candidate]) -> Candidate:
        """Return the first candidate, unless another is clearly quicker without a step."""
        speeds = []
        for candidate in candidates:
            if not (trial := self._trial(candidate))["alone"] and not trial["skipped"]:
                self._run_trial(candidate, "alone", self._slice_seconds)
            speeds.append((candidate, trial["alone"] or 0.0))
        return _clear_winner(speeds)

    def _best_with_step(self, candidates: list[Candidate], step_seconds: float) -> Candidate:
        """Return the first candidate, unless it was timed with a step and another is quicker."""
        speeds = []
        for candidate in candidates:
            if (trial := self._trial(candidate))["alone"] and not trial["with_step"]:
                two_steps = 2 * step_seconds * candidate.batch_size / self._batch_size
                self._run_trial(candidate, "with_step", 3 * self._slice_seconds + two_steps)
            speeds.append((candidate, trial["with_step"] or 0.0))
        return _clear_winner(speeds) if speeds[0][1] else candidates[0]

    def _trial(self, candidate: Candidate) -> dict[str, Any]:
        """Return the candidate's entry in the JSON key `trials`, adding an empty one if needed."""
        empty = {
            "loader": "DataLoader" if candidate.stock else "barstore.loader",
            "settings": {"batch_size": candidate.batch_size, **candidate.keywords},
            **dict.fromkeys(("alone", "with_step", "wait_share", "skipped")),
        }
        return self._trials.setdefault(candidate.code(), empty)

    def _run_trial(self, candidate: Candidate, key: str, seconds_needed: float) -> None:
        """Record a candidate's speed under `key` ("alone" or "with_step"), or why it is skipped."""
        trial, dataset, keywords = self._trial(candidate), self._dataset, candidate.keywords
        if keywords.get("cache") in ("ram", "device"):
            seconds_needed += dataset.store.rows.nbytes / _COPY_BYTES_PER_SECOND
        batch_bytes = candidate.batch_size * dataset.store.rows[: dataset.lookback].nbytes
        in_flight = keywords.get("num_workers", 0) * keywords.get("prefetch_factor", 2)
        trial["skipped"] = shared_memory_problem(batch_bytes, in_flight) if in_flight else None
        if seconds_needed > self._seconds_left:
            trial["skipped"] = "no time left"
        if trial["skipped"]:
            return
        step = self._step if key == "with_step" else None
        seconds = self._slice_seconds * (1 if step is None else 3)
        try:
            batches = candidate.make(dataset, self._device)
            timing = time_loader(batches, len(dataset), self._device, step, seconds)
        except (SettingsError, torch.OutOfMemoryError):
            trial["skipped"] = "does not fit in memory"
            return
        if isinstance(batches, Loader) and batches.gatherer.device == self._device:
            self._gathers_on_device.add(candidate.code())
        trial[key] = timing.windows_per_second
        trial["wait_share"] = None if step is None else timing.wait_share
        self._progress.update()


def _clear_winner(speeds: list[tuple[Candidate, float]]) -> Candidate:
    """Return the quickest candidate if it clearly beats the first, and otherwise the first."""
    quickest, speed = max(speeds, key=lambda pair: pair[1])
    return quickest if speed > _MIN_SPEEDUP * speeds[0][1] else speeds[0][0]
