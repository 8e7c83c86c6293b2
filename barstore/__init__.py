"""Minute bars of any size to a memory-mapped store of normalised training windows."""

from importlib import import_module
from typing import TYPE_CHECKING

from barstore.errors import BarstoreError, BarstoreWarning

__version__ = "0.1.0"
__all__ = [
    "Augment",
    "BarstoreError",
    "BarstoreWarning",
    "BlockSampler",
    "DaySampler",
    "OrderedSampler",
    "ShuffledSampler",
    "Store",
    "WeightedSampler",
    "WindowDataset",
    "WindowStream",
    "append",
    "audit",
    "balanced_weights",
    "build",
    "evaluate",
    "export",
    "loader",
    "open",
    "predict",
    "pull",
    "push",
    "recency_weights",
    "refit",
    "train_model",
    "verify",
    "walk_forward",
    "watch",
]

if TYPE_CHECKING:
    from barstore.pipeline.append.append import append
    from barstore.pipeline.audit.audit import audit
    from barstore.pipeline.builder.build import build
    from barstore.pipeline.refit import refit
    from barstore.push_pull import pull, push
    from barstore.store.reader import Store, open
    from barstore.store.verify import verify
    from barstore.train.artifacts.saved_run import export
    from barstore.train.dataset.walk_forward import walk_forward
    from barstore.train.dataset.window_dataset import WindowDataset
    from barstore.train.evaluation.evaluate import evaluate
    from barstore.train.loading.augment import Augment
    from barstore.train.loading.loader import loader
    from barstore.train.loading.stream import WindowStream
    from barstore.train.profiling.watch import watch
    from barstore.train.sampling.block_sampler import BlockSampler
    from barstore.train.sampling.samplers import (
        DaySampler,
        OrderedSampler,
        ShuffledSampler,
        WeightedSampler,
    )
    from barstore.train.sampling.weights import balanced_weights, recency_weights
    from barstore.train.scoring.predict import predict
    from barstore.train.training.train_model import train_model
else:
    # Loaded on first use, so that building never imports torch and training never DuckDB.
    _HOMES = {
        "Augment": "barstore.train.loading.augment",
        "BlockSampler": "barstore.train.sampling.block_sampler",
        "DaySampler": "barstore.train.sampling.samplers",
        "OrderedSampler": "barstore.train.sampling.samplers",
        "ShuffledSampler": "barstore.train.sampling.samplers",
        "Store": "barstore.store.reader",
        "WeightedSampler": "barstore.train.sampling.samplers",
        "WindowDataset": "barstore.train.dataset.window_dataset",
        "WindowStream": "barstore.train.loading.stream",
        "balanced_weights": "barstore.train.sampling.weights",
        "append": "barstore.pipeline.append.append",
        "audit": "barstore.pipeline.audit.audit",
        "refit": "barstore.pipeline.refit",
        "verify": "barstore.store.verify",
        "walk_forward": "barstore.train.dataset.walk_forward",
        "build": "barstore.pipeline.builder.build",
        "evaluate": "barstore.train.evaluation.evaluate",
        "export": "barstore.train.artifacts.saved_run",
        "loader": "barstore.train.loading.loader",
        "open": "barstore.store.reader",
        "predict": "barstore.train.scoring.predict",
        "push": "barstore.push_pull",
        "pull": "barstore.push_pull",
        "recency_weights": "barstore.train.sampling.weights",
        "train_model": "barstore.train.training.train_model",
        "watch": "barstore.train.profiling.watch",
    }

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'barstore' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)

    def __dir__():
        return [*__all__, "__version__"]
