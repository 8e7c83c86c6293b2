"""The options of training, in groups.

The docstring of each option is its `--help` text. This module does not import torch, so that
`--help` starts quickly.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from barstore.errors import SettingsError
from barstore.options import Settings, flag, integer, number, one_of, option, switch, text
from barstore.store.format.label_kinds import Horizon, horizons
from barstore.train.settings import parsers
from barstore.train.settings.model_options import BUILT_IN, FITTED, ModelSpec
from barstore.train.settings.run_options import CACHES, SEED

TARGETS = one_of("scale", "zscore", "rank", "sign", "raw")
"""The parser for the ways in which a label becomes a target."""
_LIGHTGBM_LEARNING_RATE = 0.05


def _model_identity(model: str) -> tuple[bool, str]:
    """Return whether a `--model` is the user's own class, and its name without the module."""
    return ":" in model, model.rpartition(":")[2]


@dataclass(frozen=True, kw_only=True)
class DataSpec(Settings):
    """What a sample holds, how training batches are drawn, and how labels become targets."""

    window_norm: str | None = option(None, parsers.scaling_text, "METHODS")
    """Scale each window by its own bars: relative (prices over the decision bar's close) or zscore
    (each feature by the window's mean and deviation). Choose by feature as in zscore,pe=none or
    close=zscore. Default: only the store's normalisation."""
    context: dict[str, str] | None = option(None, parsers.named_stores, "NAME=STORE", repeated=True)
    """Add to each sample the latest window of the same instrument in another store, such as days
    beside minutes. Repeat the flag for more stores. Default: no other store."""
    with_age: int = option(5, integer(0), "DAYS")
    """Leave out a sample if its window of a --with store is more than this many trading days
    old."""
    batch_size: int = option(512, integer(1), "N")
    """Number of windows in a batch. When torchrun starts several processes, it applies to each.
    With --sampler days, a training batch is one date instead."""
    seed: int = option(0, SEED, "N")
    """Random seed for the initial weights, the order of the windows, dropout and augmentation."""
    seeds: int = option(1, integer(1, 1000), "N")
    """Number of models to train, with the seeds from --seed on. A score is the mean of theirs."""
    horizon: Horizon | tuple[Horizon, ...] | None = option(None, horizons, "N[,N...]")
    """Horizon of the label to train on, which the store must have. With a list, such as 1,5, the
    model has an output for each, and the first is its score. Default: the store's first horizon."""
    target: str = option("scale", TARGETS, "KIND")
    """What the model learns to predict: scale (the label, standardised with one mean and deviation
    for all dates), zscore (the label, standardised within its date), rank (its rank within its
    date), sign (1, 0 or -1) or raw (the label itself)."""
    clip_labels: tuple[float, ...] = option("1,99", parsers.percentiles, "LOW,HIGH|none")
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

    loss: str | Callable[..., Any] = option("mse", parsers.loss_or_function, "NAME")
    """Loss to minimise: mse (mean squared error), huber (Huber loss with delta 1), ic (minus the
    correlation of scores and targets on each date) or bce (binary cross-entropy, for --target
    sign)."""
    learning_rate: float = option(1e-3, number(0, 1e30), "RATE")
    """Peak learning rate of the Adam optimiser, or LightGBM's learning rate. Default: 0.001, or
    0.05 for LightGBM."""
    weight_decay: float = option(0.0, number(0, 1e6), "DECAY")
    """Weight decay as in AdamW: each step shrinks every parameter by this number times the
    learning rate."""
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

    def to_json(self) -> dict[str, Any]:
        """Return the options as JSON values. A loss function is recorded by its name."""
        if isinstance(self.loss, str):
            return super().to_json()
        name = getattr(self.loss, "__qualname__", type(self.loss).__qualname__)
        return super().to_json() | {"loss": f"custom:{name}"}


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
    """Compile the model with torch.compile for the training steps. On one GPU, a built-in model's
    steps are then also replayed as CUDA graphs."""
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
        if self.step.loss == "bce" and self.data.target != "sign":
            raise SettingsError("--loss bce predicts the sign of a label; add --target sign")
        losses = {"ridge": ["mse"], "lightgbm": ["mse", "huber", "bce"]}.get(self.model.model)
        if losses and self.step.loss not in losses:
            raise SettingsError(
                f"{self.model.model} cannot minimise this --loss; use {' or '.join(losses)}"
            )
        if self.model.model == "lightgbm" and isinstance(self.data.horizon, tuple):
            raise SettingsError("lightgbm has one output; train a run for each --horizon")
        if self.data.seed + self.data.seeds > 2**63:
            raise SettingsError(f"--seed {self.data.seed} is too large for --seeds; lower it")

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """Create the settings from the options in `values`."""
        if values.get("model") == "lightgbm" and values.get("learning_rate") is None:
            values = {**values, "learning_rate": _LIGHTGBM_LEARNING_RATE}
        groups: list[Any] = [group.pick(values) for group in GROUPS]
        return cls(*groups)

    @property
    def sampler(self) -> str:
        """The name of the sampler: the one given, or else the default for the loss."""
        return self.data.sampler or ("days" if self.step.loss == "ic" else "shuffled")

    @property
    def unused_flags(self) -> list[str]:
        """The flags that differ from their defaults, although a `FITTED` model ignores them."""
        if self.model.model not in FITTED:
            return []
        names = ["epochs", "max_steps", "patience", "compile", "sampler", "half_life"]
        names += [entry.name for group in (StepSpec, AugmentSpec) for entry in fields(group)]
        values, defaults = self.to_json(), self.of({}).to_json()
        unused = [name for name in names if name not in FITTED[self.model.model]]
        return [flag(name) for name in unused if values[name] != defaults[name]]

    def dataset_options(self) -> dict[str, Any]:
        """Return the options that are keywords of `WindowDataset`."""
        names = ("horizon", "window_norm", "context", "with_age")
        return {name: getattr(self.data, name) for name in names}

    def per_seed(self) -> list[Self]:
        """Return these settings once for each of the --seeds, with that seed."""
        seeds = range(self.data.seed, self.data.seed + self.data.seeds)
        return [replace(self, data=replace(self.data, seed=seed)) for seed in seeds]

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
        if values["loss"] not in parsers.LOSS_NAMES and "loss" not in given:
            raise SettingsError("the run trains with your own loss function; pass it as loss=")
        settings = cls.of(values | dict(given))
        if changes := settings.changes_since(values):
            name, (before, now) = next(iter(changes.items()))
            raise SettingsError(
                f"the checkpoint has {flag(name)} {before}, and now it is {now}; make them agree "
                "to resume, or start again with --overwrite"
            )
        return settings

    def changes_since(self, saved: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
        """Return the saved and the present value of each option that rules out resuming.

        An option that an older checkpoint lacks had its default. A --with store may have moved,
        so the checkpoint's digest of the data stands in for its path.
        """
        before = self.of({}).to_json() | dict(saved)
        may_change = {"context", *(entry.name for entry in fields(LoopSpec))}
        return {
            name: (before[name], value)
            for name, value in self.to_json().items()
            if name not in may_change and value != before[name]
        }
