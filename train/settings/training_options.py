"""The settings of training. No torch here, so that --help stays quick."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from barstore.errors import SettingsError
from barstore.options import Settings, flag, integer, items, number, one_of, option, switch, text
from barstore.train.settings.run_options import CACHES, SEED

BUILT_IN = {
    "transformer": ("width", "layers", "heads", "feed_forward", "dropout"),
    "gru": ("width", "layers", "dropout"),
    "linear": (),
}
"""The models, and the settings that each takes."""


def _keywords(value: Any) -> dict[str, Any]:
    try:
        found = json.loads(value if isinstance(value, str) else json.dumps(value))
    except (TypeError, ValueError):
        found = None
    if not isinstance(found, dict):
        raise ValueError('a JSON object such as {"hidden": 32}')
    return found


def _class_name(model: str) -> tuple[bool, str]:
    return ":" in model, model.rpartition(":")[2]


def _percentiles(value: Any) -> tuple[float, ...]:
    if items(value) in ([], ["none"]):
        return ()
    try:
        low, high = map(number(0, 100), items(value))
    except ValueError:
        low = high = 0
    if low >= high:
        raise ValueError("two rising percentiles such as 1,99, or none")
    return low, high


@dataclass(frozen=True, kw_only=True)
class ModelSpec(Settings):
    model: str = option(
        "transformer", text, "NAME", "transformer, gru, linear, or your own module:Class."
    )
    width: int = option(64, integer(1), "N", "Of the transformer or the GRU.")
    layers: int = option(2, integer(1), "N", "Of the transformer or the GRU.")
    heads: int = option(4, integer(1), "N", "Of the transformer.")
    feed_forward: int = option(128, integer(1), "N", "Of the transformer.")
    dropout: float = option(0.0, number(0, 0.99), "CHANCE", "Of the transformer or the GRU.")
    model_args: dict[str, Any] | None = option(None, _keywords, "JSON", "Keywords for your class.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.model not in BUILT_IN and ":" not in self.model:
            raise SettingsError(
                f"--model must be {', '.join(BUILT_IN)} or module:Class, not {self.model!r}"
            )
        taken = ("model", *BUILT_IN.get(self.model, ["model_args"]))
        for entry in fields(self):
            if entry.name not in taken and getattr(self, entry.name) != entry.default:
                raise SettingsError(f"{flag(entry.name)} is no setting of {self.model}; drop it")
        if self.model == "transformer" and self.width % self.heads:
            raise SettingsError(f"--width {self.width} must be a multiple of --heads {self.heads}")

    def to_manifest(self) -> dict[str, Any]:
        if self.model not in BUILT_IN:
            return {"kind": "custom", "name": self.model, "settings": self.model_args or {}}
        settings = {name: getattr(self, name) for name in BUILT_IN[self.model]}
        return {"kind": self.model, "settings": settings}


@dataclass(frozen=True, kw_only=True)
class DataSpec(Settings):
    batch_size: int = option(512, integer(1), "N", "Windows in a batch.")
    seed: int = option(0, SEED, "N", "Seed of everything that is random.")
    horizon: int | None = option(None, integer(1), "N", "Of the label. Default: the store's first.")
    target: str = option(
        "scale",
        one_of("scale", "zscore", "rank", "raw"),
        "HOW",
        "The label scaled over the train split, as each day's zscore or rank, or raw.",
    )
    clip_labels: tuple[float, ...] = option(
        "1,99", _percentiles, "LOW,HIGH|none", "Percentiles of the train split to clip labels at."
    )
    sampler: str | None = option(
        None,
        one_of("shuffled", "ordered", "days", "blocks", "recency", "balanced"),
        "NAME",
        "shuffled, ordered, days, blocks (for stores larger than memory), recency or balanced. "
        "Default: shuffled; days for --loss ic.",
    )
    half_life: float = option(250, number(0.01, 1e6), "DAYS", "Of --sampler recency.")


@dataclass(frozen=True, kw_only=True)
class AugmentSpec(Settings):
    mixup: float = option(
        0.0, number(0, 100), "ALPHA", "Blend pairs by a Beta(alpha, alpha) share."
    )
    scale: float = option(0.0, number(0, 10), "STD", "Of a random factor per window and feature.")
    jitter: float = option(0.0, number(0, 10), "STD", "Of the noise added to each cell.")
    time_mask: float = option(0.0, number(0, 1), "SHARE", "The longest stretch of bars zeroed.")
    feature_mask: float = option(0.0, number(0, 1), "CHANCE", "Of zeroing a window's feature.")
    ramp: int = option(5, integer(1), "EPOCHS", "Over which augmentation grows to full strength.")


@dataclass(frozen=True, kw_only=True)
class StepSpec(Settings):
    loss: str = option(
        "mse", one_of("mse", "huber", "ic"), "NAME", "mse, huber, or ic: minus each day's IC."
    )
    learning_rate: float = option(1e-3, number(0, 1e30), "RATE", "Adam's, at its peak.")
    schedule: str = option(
        "constant",
        one_of("constant", "cosine", "linear"),
        "NAME",
        "constant, or cosine or linear down to 0.",
    )
    warmup_steps: int = option(0, integer(0), "N", "Over which the rate first rises.")
    clip_grad: float | None = option(None, number(1e-9, 1e30), "NORM", "The gradient's largest.")
    accumulate: int = option(1, integer(1), "N", "Batches in a step.")
    precision: str = option(
        "fp32", one_of("fp32", "bf16", "fp16"), "TYPE", "fp32, or mixed with bf16 or fp16."
    )


@dataclass(frozen=True, kw_only=True)
class LoopSpec(Settings):
    """The only ones that may change on resuming."""

    epochs: int = option(5, integer(1), "N", "Passes over the train split.")
    max_steps: int | None = option(None, integer(1, 2**62), "N", "Stop after this many steps.")
    patience: int | None = option(
        None, integer(1), "N", "Stop after this many epochs without a better validation."
    )
    device: str = option("auto", text, "DEVICE", "cpu, cuda, cuda:N, or auto: CUDA if present.")
    gpu_memory_fraction: float | None = option(
        None, number(1e-6, 1), "SHARE", "The most of the GPU's memory to take."
    )
    cache: str = option("auto", CACHES, "PLACE", "Of the rows: auto, device, ram or none.")
    compile: bool = option(False, switch, "", "Train through torch.compile.")
    checkpoint_seconds: float = option(
        60, number(0, 1e9), "N", "Between checkpoints, beside those of each epoch."
    )
    tensorboard: bool = option(False, switch, "", "Also write metrics to RUN/tensorboard.")


GROUPS = (LoopSpec, DataSpec, ModelSpec, StepSpec, AugmentSpec)


@dataclass(frozen=True)
class TrainSettings:
    loop: LoopSpec
    data: DataSpec
    model: ModelSpec
    step: StepSpec
    augment: AugmentSpec

    def __post_init__(self) -> None:
        if self.step.loss == "ic" and self.sampler != "days":
            raise SettingsError("--loss ic needs whole days in a batch; drop --sampler")

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        return cls(
            LoopSpec.pick(values),
            DataSpec.pick(values),
            ModelSpec.pick(values),
            StepSpec.pick(values),
            AugmentSpec.pick(values),
        )

    @property
    def sampler(self) -> str:
        return self.data.sampler or ("days" if self.step.loss == "ic" else "shuffled")

    def to_json(self) -> dict[str, Any]:
        return {
            name: value for group in vars(self).values() for name, value in group.to_json().items()
        }

    @classmethod
    def resumed(cls, saved: Mapping[str, Any], given: Mapping[str, Any]) -> Self:
        """The checkpoint's settings, with those of the loop as now given."""
        values = dict(saved)
        if _class_name(given.get("model", "")) == _class_name(values["model"]):
            values["model"] = given["model"]  # the same class, perhaps by another path
        if values["model"] not in BUILT_IN and "model" not in given:
            raise SettingsError(
                f"the run trains your own model, which is imported only if you name it; add "
                f"--model {values['model']}"
            )
        recipe = cls.of(values | dict(given))
        free = {entry.name for entry in fields(LoopSpec)}
        for name, value in recipe.to_json().items():
            if name not in free and value != values.get(name, value):
                raise SettingsError(
                    f"the checkpoint has {flag(name)} {saved[name]}, and now it is {value}; make "
                    "them agree to resume, or start again with --overwrite"
                )
        return recipe
