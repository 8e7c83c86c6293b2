"""Time training steps with each loader in turn. The gpu section runs this as a process.

python -m benchmarks.sections.stepper STORE PLAIN OUT_JSON DEVICE BATCH_SIZE SECONDS ROUNDS
"""

import json
import statistics
import sys
import time
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import barstore
from barstore.train.dataset.batch import Batch
from barstore.train.profiling.gpu_meter import GpuMeter
from barstore.train.profiling.timing import Step, training_step
from benchmarks.peers.feed_methods import LoadSettings, PerSample
from benchmarks.plan import CORES, Figures
from benchmarks.sections.gpu import LIMIT, OURS, PEER

_WARM_UP_STEPS = 3


def endless(batches: Iterable, device: torch.device) -> Iterator[list[torch.Tensor]]:
    while True:
        for batch in batches:
            yield [part.to(device, non_blocking=True) for part in batch]


def timed(batches: Iterable, step: Step, device: torch.device, seconds: float) -> Figures:
    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    stream = endless(batches, device)
    for batch in islice(stream, _WARM_UP_STEPS):
        step(Batch.from_user(batch))
    started, meter, sizes = now(), GpuMeter(), []
    for batch in stream:
        step(Batch.from_user(batch))
        meter.read(batch)
        sizes.append(len(batch[0]))
        if time.perf_counter() - started > seconds:
            break
    steps = sum(sizes) / max(sizes)  # an epoch's short last batch is not a full step
    return {"steps": steps / (now() - started), "gpu_use": meter.facts()["gpu_use"]}


def compare(
    store: Path,
    plain: Path,
    out: Path,
    device: torch.device,
    size: int,
    seconds: float,
    rounds: int,
) -> Figures:
    def per_sample(workers: int) -> DataLoader:
        keywords = LoadSettings(plain, size, workers).keywords | {
            "pin_memory": device.type == "cuda"
        }
        return DataLoader(PerSample(plain), size, shuffle=True, **keywords)

    dataset = barstore.WindowDataset(store)
    step, ours = (
        training_step(dataset, device),
        barstore.loader(dataset, size, shuffle=True, device=device),
    )
    resident = [[part.clone() for part in next(iter(ours))]]
    timed(resident, step, device, seconds / 3)
    choices = [workers for workers in (0, 1, 2, 4, 8, 16) if workers <= CORES]
    best = max(choices, key=lambda count: timed(per_sample(count), step, device, seconds)["steps"])
    feeds = {PEER: per_sample(best), OURS: ours, LIMIT: resident}
    for name, batches in feeds.items():
        next(endless(batches, device))[0].cpu().numpy().tofile(out.with_name(f"{name}.f32"))
    turns = [
        {name: timed(batches, step, device, seconds) for name, batches in feeds.items()}
        for _ in range(rounds)
    ]
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU",
        "workers": best,
        "rows": {name: _summary([turn[name] for turn in turns]) for name in feeds},
    }


def _summary(turns: list[Figures]) -> Figures:
    steps = [round(turn["steps"], 3) for turn in turns]
    uses = [turn["gpu_use"] for turn in turns if turn["gpu_use"] is not None]
    use = round(statistics.median(uses), 3) if uses else None
    return {"steps": statistics.median(steps), "turns": steps, "gpu_use": use}


if __name__ == "__main__":
    paths = [Path(word) for word in sys.argv[1:4]]
    name, batch_size, length, count = sys.argv[4:]
    figures = compare(*paths, torch.device(name), int(batch_size), float(length), int(count))
    paths[2].write_text(json.dumps(figures))
