"""The settings of training and scoring. No torch here, so that --help stays quick."""

import datetime as dt
from dataclasses import dataclass

from barstore.errors import SettingsError
from barstore.settings import (
    Keywords,
    Settings,
    check_days,
    day,
    number,
    one_of,
    option,
    switch,
    text,
    whole,
)

_SEED = whole(0, 2**63 - 1)


@dataclass(frozen=True, kw_only=True)
class BatchSpec(Settings):
    batch_size: int = option(512, whole(1), "N", "Windows in a batch.")
    device: str = option("auto", text, "DEVICE", "cpu, cuda, cuda:N, or auto: CUDA if present.")


@dataclass(frozen=True, kw_only=True)
class SamplerSpec(Keywords):
    seed: int = option(0, _SEED, "N", "Seed of the order, the same on every rank.")
    rank: int = option(0, whole(0), "N", "Whose share of each epoch this is.")
    world_size: int = option(1, whole(1), "N", "Ranks that share each epoch.")
    drop_last: bool = option(False, switch, "", "Leave out a last step that is not full.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rank >= self.world_size:
            raise SettingsError(
                f"rank {self.rank} is not among the {self.world_size} of world_size; give both"
            )


@dataclass(frozen=True, kw_only=True)
class FeedSpec(Keywords):
    """These change how soon batches arrive, never what they hold."""

    threads: int | None = option(None, whole(0, 256), "N", "Default: the cores, up to 4.")
    prefetch: int | None = option(None, whole(1, 4096), "N", "Default: two more than threads.")
    cache: str = option("auto", one_of("auto", "device", "ram", "none"), "PLACE", "Of the rows.")
    pin_memory: bool = option(True, switch, "", "Copy to a GPU from pinned buffers.")


@dataclass(frozen=True, kw_only=True)
class TrainSpec(BatchSpec):
    seed: int = option(0, _SEED, "N", "Seed of everything that is random.")
    epochs: int = option(5, whole(1), "N", "Passes over the train split.")


@dataclass(frozen=True, kw_only=True)
class TuneSpec(BatchSpec):
    step_ms: float | None = option(
        None, number(0, 60_000), "MS", "Your model's time for a step. Default: train's own model."
    )
    seconds: float = option(60, number(1, 86_400), "N", "Time for all the trials.")


@dataclass(frozen=True, kw_only=True)
class PredictSpec(BatchSpec):
    start: dt.date | None = option(None, day, "DAY", "First day to score.")
    end: dt.date | None = option(None, day, "DAY", "Last day to score.")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_days(self.start, self.end)
