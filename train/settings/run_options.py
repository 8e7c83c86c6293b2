"""The options of samplers, the loader, `tune` and `predict`.

The docstring of each option is its `--help` text. This module does not import torch, so that
`--help` starts quickly.
"""

from dataclasses import dataclass

from barstore.errors import SettingsError
from barstore.options import (
    KeywordSettings,
    Settings,
    integer,
    number,
    one_of,
    option,
    switch,
    text,
)
from barstore.train.settings import parsers

SEED = integer(0, 2**63 - 1)
"""The parser for random seeds."""
CACHES = one_of("auto", "device", "ram", "none")
"""The parser for the places where a loader can cache the store's rows."""


@dataclass(frozen=True, kw_only=True)
class BatchSpec(Settings):
    """The batch size and the device, which `tune` and `predict` share."""

    batch_size: int = option(512, integer(1), "N")
    """Number of windows in a batch."""
    device: str = option("auto", text, "DEVICE")
    """Device that runs the model: cpu, cuda, cuda:N (GPU number N) or auto (a CUDA GPU if there is
    one, or else the CPU)."""


@dataclass(frozen=True, kw_only=True)
class SamplerSpec(KeywordSettings):
    """The options that every sampler takes."""

    seed: int = option(0, SEED)
    """Random seed of the order of the windows. Give every rank the same seed."""
    rank: int = option(0, integer(0))
    """Number of this process, from 0. Each rank gets its own part of every epoch."""
    world_size: int = option(1, integer(1))
    """Number of ranks among which each epoch is divided."""
    drop_last: bool = option(False, switch)
    """Leave out the last step of an epoch if its batches are not full."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rank >= self.world_size:
            raise SettingsError(
                f"rank {self.rank} is not among the {self.world_size} of world_size; ranks count "
                "from 0, so give a world_size above the rank"
            )


@dataclass(frozen=True, kw_only=True)
class LoaderSpec(KeywordSettings):
    """The options of a loader. They change how soon batches arrive, never what they hold."""

    threads: int | None = option(None, integer(0, 256))
    """Number of background threads that gather batches, or 0. Default: one per core, up to 4."""
    prefetch: int | None = option(None, integer(1, 4096))
    """Number of batches to prepare in advance. Default: two more than `threads`."""
    cache: str = option("auto", CACHES)
    """Where to cache the store's rows: auto, device, ram or none."""
    pin_memory: bool = option(True, switch)
    """Whether batches go to a GPU through pinned (page-locked) buffers."""


@dataclass(frozen=True, kw_only=True)
class TuneSpec(BatchSpec):
    """The options of `barstore tune`."""

    step_ms: float | None = option(None, number(0, 60_000), "MS")
    """Time that one training step of your model takes, in milliseconds. The trials sleep this long
    for each batch. Default: run real steps of the default model of barstore train."""
    seconds: float = option(60, number(1, 86_400), "SECONDS")
    """Total time for all trials, in seconds. Trials that do not fit are skipped."""


@dataclass(frozen=True, kw_only=True)
class PredictSpec(BatchSpec):
    """The options of `predict` that concern the model. The others say how raw bars are read."""

    weights: str = option("best", one_of("best", "last"), "best|last")
    """Which weights of the run to use: best (from the epoch with the best validation result) or
    last (from the last epoch). Without a valid split they are the same."""
    context: dict[str, str] | None = option(None, parsers.named_stores, "NAME=STORE", repeated=True)
    """Store for a context of the run, or with raw bars, other raw bars for it. Default: the store
    that the run was trained with, or the same raw bars."""
