"""Types of the keywords for training, loading and scoring. See `barstore.keywords`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict

from barstore import keywords as kw

NamedStores = Mapping[str, Any] | Sequence[str] | None
"""Stores or their paths by name, or texts such as "daily=PATH"."""


class BatchOptions(TypedDict, total=False):
    """Keywords that training, scoring and tuning share."""

    batch_size: kw.Integer
    device: kw.Text


class TrainOptions(BatchOptions, total=False):
    """Keywords of `barstore.train_model`: the flags of `barstore train`, with underscores.

    `model` is missing because it is a parameter of its own, which also takes an `nn.Module`.
    """

    epochs: kw.Integer
    max_steps: kw.Integer
    patience: kw.Integer
    gpu_memory_fraction: kw.Number
    cache: kw.Text
    compile: kw.Switch
    checkpoint_seconds: kw.Number
    tensorboard: kw.Switch
    window_norm: kw.Text
    context: NamedStores
    with_age: kw.Integer
    seed: kw.Integer
    seeds: kw.Integer
    horizon: kw.Integer | Sequence[int | str]
    target: kw.Text
    clip_labels: kw.Numbers
    sampler: kw.Text
    half_life: kw.Number
    width: kw.Integer
    layers: kw.Integer
    heads: kw.Integer
    feed_forward: kw.Integer
    dropout: kw.Number
    penalty: kw.Number
    trees: kw.Integer
    leaves: kw.Integer
    model_args: kw.Text | Mapping[str, Any]
    loss: kw.Text | Callable[..., Any]
    learning_rate: kw.Number
    weight_decay: kw.Number
    schedule: kw.Text
    warmup_steps: kw.Integer
    clip_grad: kw.Number
    accumulate: kw.Integer
    precision: kw.Text
    mixup: kw.Number
    scale: kw.Number
    jitter: kw.Number
    time_mask: kw.Number
    feature_mask: kw.Number
    ramp: kw.Integer


class PredictOptions(BatchOptions, kw.ReadOptions, total=False):
    """Keywords of `barstore.predict`: the flags of `barstore predict`, with underscores."""

    weights: kw.Text
    context: NamedStores


class TuneOptions(BatchOptions, total=False):
    """The flags of `barstore tune`, with underscores."""

    step_ms: kw.Number
    seconds: kw.Number


class LoaderOptions(TypedDict, total=False):
    """Keywords of `barstore.loader` that change its speed and never its batches."""

    threads: kw.Integer
    prefetch: kw.Integer
    cache: kw.Text
    pin_memory: kw.Switch


class SamplerOptions(TypedDict, total=False):
    """Keywords that every sampler takes."""

    seed: kw.Integer
    rank: kw.Integer
    world_size: kw.Integer
    drop_last: kw.Switch
