"""The options of training, in groups.

The docstring of each option is its `--help` text. This module does not import torch, so that
`--help` starts quickly.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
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
"""The names of the built-in models, each with the options that it takes."""


def _json_object(value: Any) -> dict[str, Any]:
    """Parse a JSON object, or a dict that can be written as one."""
    with suppress(TypeError, ValueError):
        result = json.loads(value if isinstance(value, str) else json.dumps(value))
        if isinstance(result, dict):
            return result
    raise ValueError('a JSON object such as {"hidden": 32}')


def _model_identity(model: str) -> tuple[bool, str]:
    """Return whether a `--model` is the user's own class, and its name without the module."""
    return ":" in model, model.rpartition(":")[2]


def _percentiles(value: Any) -> tuple[float, ...]:
    """Parse a lower and an upper percentile. The word "none" gives an empty tuple."""
    if items(value) in ([], ["none"]):
        return ()
    with suppress(ValueError):
        low, high = map(number(0, 100), items(value))
        if low < high:
            return low, high
    raise ValueError("two rising percentiles such as 1,99, or none")


@dataclass(frozen=True, kw_only=True)
class ModelSpec(Settings):
    """Which network is trained, and its size."""

    model: str = option("transformer", text, "NAME")
    """Model to train: transformer, gru, linear, or your own torch module as module:Class or
    path/file.py:Class."""
    width: int = option(64, integer(1), "N")
    """Size of the hidden state (transformer and GRU only)."""
    layers: int = option(2, integer(1), "N")
    """Number of layers (transformer and GRU only)."""
    heads: int = option(4, integer(1), "N")
    """Number of attention heads (transformer only). It must divide --width."""
    feed_forward: int = option(128, integer(1), "N")
    """Size of the hidden layer of each feed-forward block (transformer only)."""
    dropout: float = option(0.0, number(0, 0.99), "PROBABILITY")
    """Dropout probability (transformer and GRU only)."""
    model_args: dict[str, Any] | None = option(None, _json_object, "JSON")
    """Keyword arguments for the constructor of your own --model class, as a JSON object such as
    '{"hidden": 32}'. Default: no extra arguments."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.model not in BUILT_IN and ":" not in self.model:
            raise SettingsError(
                f"--model must be {', '.join(BUILT_IN)} or module:Class, not {self.model!r}"
            )
        allowed = ("model", *BUILT_IN.get(self.model, ["model_args"]))
        for entry in fields(self):
            if entry.name not in allowed and getattr(self, entry.name) != entry.default:
                raise SettingsError(f"{flag(entry.name)} is no setting of {self.model}; drop it")
        if self.model == "transformer" and self.width % self.heads:
            raise SettingsError(f"--width {self.width} must be a multiple of --heads {self.heads}")

    def to_manifest(self) -> dict[str, Any]:
        """Return the description of the model that a run's manifest records."""
        if self.model not in BUILT_IN:
            return {"kind": "custom", "name": self.model, "settings": self.model_args or {}}
        settings = {name: getattr(self, name) for name in BUILT_IN[self.model]}
        return {"kind": self.model, "settings": settings}


@dataclass(frozen=True, kw_only=True)
class DataSpec(Settings):
    """How training batches are drawn, and how labels become training targets."""

    batch_size: int = option(512, integer(1), "N")
    """Number of windows in a batch. When torchrun starts several processes, it applies to each.
    With --sampler days, a training batch is one date instead."""
    seed: int = option(0, SEED, "N")
    """Random seed for the initial weights, the order of the windows, dropout and augmentation."""
    horizon: int | None = option(None, integer(1), "N")
    """Horizon of the label to train on. It must be one that the store was built with. Default: the
    store's first horizon."""
    target: str = option("scale", one_of("scale", "zscore", "rank", "raw"), "KIND")
    """What the model learns to predict: scale (the label, standardised with one mean and deviation
    for all dates), zscore (the label, standardised within its date), rank (its rank within its
    date) or raw (the label itself)."""
    clip_labels: tuple[float, ...] = option("1,99", _percentiles, "LOW,HIGH|none")
    """Clip the training labels to these two percentiles (0 to 100) of the train split's labels. The
    word none turns clipping off."""
    sampler: str | None = option(
        None, one_of("shuffled", "ordered", "days", "blocks", "recency", "balanced"), "NAME"
    )
    """How windows are drawn into batches: shuffled (in random order), ordered (in order of time),
    days (one date per batch), blocks (shuffled in groups of neighbouring windows, for stores larger
    than memory), recency (recent windows more often) or balanced (half with a positive label, half
    without). Default: shuffled, or days with --loss ic."""
    half_life: float = option(250, number(0.01, 1e6), "DAYS")
    """With --sampler recency, a window that is this many trading days older is drawn half as
    often."""


@dataclass(frozen=True, kw_only=True)
class AugmentSpec(Settings):
    """Random changes to the training batches. An amount of 0 turns that change off."""

    mixup: float = option(0.0, number(0, 100), "ALPHA")
    """Augmentation: blend each window and its label with another of the batch, with a weight drawn
    from Beta(ALPHA, ALPHA). 0 turns it off."""
    scale: float = option(0.0, number(0, 10), "STD")
    """Augmentation: multiply each feature of each window by exp(STD * z), where z is standard
    normal noise. 0 turns it off."""
    jitter: float = option(0.0, number(0, 10), "STD")
    """Augmentation: add Gaussian noise with this standard deviation to each normalised value. 0
    turns it off."""
    time_mask: float = option(0.0, number(0, 1), "FRACTION")
    """Augmentation: set a random range of bars in each window to zero. It covers up to this
    fraction of the window (0 to 1). 0 turns it off."""
    feature_mask: float = option(0.0, number(0, 1), "PROBABILITY")
    """Augmentation: set each feature of each window to zero with this probability. 0 turns it
    off."""
    ramp: int = option(5, integer(1), "EPOCHS")
    """The epoch in which augmentation reaches its full strength. It grows linearly until then; 1
    means full strength from the start."""


@dataclass(frozen=True, kw_only=True)
class StepSpec(Settings):
    """The loss and the optimiser: what one training step does."""

    loss: str = option("mse", one_of("mse", "huber", "ic"), "NAME")
    """Loss to minimise: mse (mean squared error), huber (Huber loss with delta 1) or ic (minus the
    correlation of scores and targets on each date)."""
    learning_rate: float = option(1e-3, number(0, 1e30), "RATE")
    """Peak learning rate of the Adam optimiser."""
    schedule: str = option("constant", one_of("constant", "cosine", "linear"), "NAME")
    """How the learning rate changes after the warm-up: constant, or cosine or linear, which both
    fall to 0 at the end of training."""
    warmup_steps: int = option(0, integer(0), "STEPS")
    """Number of optimiser steps at the start over which the learning rate rises linearly to its
    peak."""
    clip_grad: float | None = option(None, number(1e-9, 1e30), "NORM")
    """Clip the gradient norm to this value. Default: no clipping."""
    accumulate: int = option(1, integer(1), "BATCHES")
    """Number of batches whose gradients are accumulated for one optimiser step."""
    precision: str = option("fp32", one_of("fp32", "bf16", "fp16"), "TYPE")
    """Floating-point precision of the training steps: fp32, or mixed precision with bf16 or fp16.
    Validation always uses fp32."""


@dataclass(frozen=True, kw_only=True)
class LoopSpec(Settings):
    """How long and where training runs. Only these options may change when a run is resumed."""

    epochs: int = option(5, integer(1), "N")
    """Number of passes over the train split."""
    max_steps: int | None = option(None, integer(1, 2**62), "STEPS")
    """Stop after this many optimiser steps in total. Default: no limit."""
    patience: int | None = option(None, integer(1), "EPOCHS")
    """Stop after this many epochs in a row without a better validation rank IC (or validation
    loss, if there is no IC). Default: no early stopping."""
    device: str = option("auto", text, "DEVICE")
    """Device to train on: cpu, cuda, cuda:N (GPU number N) or auto (a CUDA GPU if there is one, or
    else the CPU)."""
    gpu_memory_fraction: float | None = option(None, number(1e-6, 1), "FRACTION")
    """Largest fraction of the GPU's memory that this process may use, up to 1. Default: no
    limit."""
    cache: str = option("auto", CACHES, "PLACE")
    """Where to cache the store's normalised bars: device (a copy on the training device), ram (a
    copy in main memory), none (read the memory-mapped file) or auto (on the GPU if they take at
    most a quarter of its free memory, or else none)."""
    compile: bool = option(False, switch)
    """Compile the model with torch.compile for the training steps."""
    checkpoint_seconds: float = option(60, number(0, 1e9), "SECONDS")
    """Number of seconds between checkpoints. One is also saved at the end of each epoch."""
    tensorboard: bool = option(False, switch)
    """Also write the metrics for TensorBoard, to the folder RUN/tensorboard."""


GROUPS = (LoopSpec, DataSpec, ModelSpec, StepSpec, AugmentSpec)
"""The groups of `train`, in the order of the fields of `TrainSettings`."""


@dataclass(frozen=True)
class TrainSettings:
    """All options of training, parsed and checked against each other."""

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
        """Create the settings from the options in `values`."""
        groups: list[Any] = [group.pick(values) for group in GROUPS]
        return cls(*groups)

    @property
    def sampler(self) -> str:
        """The name of the sampler: the one given, or else the default for the loss."""
        return self.data.sampler or ("days" if self.step.loss == "ic" else "shuffled")

    def to_json(self) -> dict[str, Any]:
        """Return all options as one flat dict of JSON values."""
        groups = vars(self).values()
        return {name: value for group in groups for name, value in group.to_json().items()}

    @classmethod
    def resumed(cls, saved: Mapping[str, Any], given: Mapping[str, Any]) -> Self:
        """Return a checkpoint's `saved` settings, updated with the loop options now `given`.

        Raise SettingsError if any other option that is given differs from the checkpoint's.
        """
        values = dict(saved)
        if _model_identity(given.get("model", "")) == _model_identity(values["model"]):
            values["model"] = given["model"]  # the same class, perhaps imported by another path
        if values["model"] not in BUILT_IN and "model" not in given:
            raise SettingsError(
                f"the run trains your own model, which is imported only if you name it; add "
                f"--model {values['model']}"
            )
        settings = cls.of(values | dict(given))
        may_change = {entry.name for entry in fields(LoopSpec)}
        for name, value in settings.to_json().items():
            if name not in may_change and value != values.get(name, value):
                raise SettingsError(
                    f"the checkpoint has {flag(name)} {saved[name]}, and now it is {value}; make "
                    "them agree to resume, or start again with --overwrite"
                )
        return settings
