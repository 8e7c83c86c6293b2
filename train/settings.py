"""The settings of training and scoring. No torch here, so that --help stays quick."""

import datetime as dt
from dataclasses import dataclass

from barstore.settings import Settings, check_days, day, option, text, whole


@dataclass(frozen=True, kw_only=True)
class BatchSpec(Settings):
    batch_size: int = option(512, whole(1), "N", "Windows in a batch.")
    device: str = option("auto", text, "DEVICE", "cpu, cuda, cuda:N, or auto: CUDA if present.")


@dataclass(frozen=True, kw_only=True)
class LoaderSpec(BatchSpec):
    seed: int = option(0, whole(0, 2**63 - 1), "N", "Seed of everything that is random.")


@dataclass(frozen=True, kw_only=True)
class TrainSpec(LoaderSpec):
    epochs: int = option(5, whole(1), "N", "Passes over the train split.")


@dataclass(frozen=True, kw_only=True)
class PredictSpec(BatchSpec):
    start: dt.date | None = option(None, day, "DAY", "First day to score.")
    end: dt.date | None = option(None, day, "DAY", "Last day to score.")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_days(self.start, self.end)
