"""The settings of feeding, scoring and evaluating. No torch here, so that --help stays quick."""

from dataclasses import dataclass
from pathlib import Path

from barstore.errors import SettingsError
from barstore.options import Keywords, Settings, integer, number, one_of, option, path, switch, text

SEED = integer(0, 2**63 - 1)
CACHES = one_of("auto", "device", "ram", "none")


@dataclass(frozen=True, kw_only=True)
class BatchSpec(Settings):
    batch_size: int = option(512, integer(1), "N", "Windows in a batch.")
    device: str = option("auto", text, "DEVICE", "cpu, cuda, cuda:N, or auto: CUDA if present.")


@dataclass(frozen=True, kw_only=True)
class SamplerSpec(Keywords):
    seed: int = option(0, SEED, "N", "Seed of the order, the same on every rank.")
    rank: int = option(0, integer(0), "N", "Whose share of each epoch this is.")
    world_size: int = option(1, integer(1), "N", "Ranks that share each epoch.")
    drop_last: bool = option(False, switch, "", "Leave out a last step that is not full.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rank >= self.world_size:
            raise SettingsError(
                f"rank {self.rank} is not among the {self.world_size} of world_size; give both"
            )


@dataclass(frozen=True, kw_only=True)
class LoaderSpec(Keywords):
    """These change how soon batches arrive, never what they hold."""

    threads: int | None = option(None, integer(0, 256), "N", "Default: the cores, up to 4.")
    prefetch: int | None = option(None, integer(1, 4096), "N", "Default: two more than threads.")
    cache: str = option("auto", CACHES, "PLACE", "Of the rows.")
    pin_memory: bool = option(True, switch, "", "Copy to a GPU from pinned buffers.")


@dataclass(frozen=True, kw_only=True)
class TuneSpec(BatchSpec):
    step_ms: float | None = option(
        None, number(0, 60_000), "MS", "Your model's time for a step. Default: train's own model."
    )
    seconds: float = option(60, number(1, 86_400), "N", "Time for all the trials.")


@dataclass(frozen=True, kw_only=True)
class PredictSpec(BatchSpec):
    weights: str = option(
        "best", one_of("best", "last"), "WHICH", "Those of the best epoch, or of the last."
    )


@dataclass(frozen=True, kw_only=True)
class EvaluateSpec(Settings):
    split: str | None = option(
        None,
        one_of("train", "valid", "test", "purged", "all"),
        "NAME",
        "train, valid, test or all. Default: the first of valid, test and train with scores.",
    )
    horizon: int | None = option(
        None, integer(1), "N", "Of the label. Default: the run's, or the store's first."
    )
    days_per_year: float = option(252, number(1, 366), "N", "Trading days, for the Sharpe ratio.")
    report: Path | None = option(None, path, "FILE.html", "Also write a page with charts.")
    run: Path | None = option(
        None, path, "RUN", "For the page's learning curve, if the scores do not carry it."
    )
