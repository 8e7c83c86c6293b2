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
    from barstore.copies import pull, push
    from barstore.pipeline.append.append import append
    from barstore.pipeline.audit.audit import audit
    from barstore.pipeline.builder.build import build
    from barstore.pipeline.refit import refit
    from barstore.store.reader import Store, open
    from barstore.store.verify import verify
    from barstore.train.augment import Augment
    from barstore.train.blocks import BlockSampler
    from barstore.train.dataset import WindowDataset
    from barstore.train.evaluate import evaluate
    from barstore.train.folds import walk_forward
    from barstore.train.loader import loader
    from barstore.train.predict import predict
    from barstore.train.run_files import export
    from barstore.train.samplers import DaySampler, OrderedSampler, ShuffledSampler, WeightedSampler
    from barstore.train.stream import WindowStream
    from barstore.train.trainer import train_model
    from barstore.train.watch import watch
    from barstore.train.weights import balanced_weights, recency_weights
else:
    # Loaded on first use, so that building never imports torch and training never DuckDB.
    _HOMES = {
        "Augment": "barstore.train.augment",
        "BlockSampler": "barstore.train.blocks",
        "DaySampler": "barstore.train.samplers",
        "OrderedSampler": "barstore.train.samplers",
        "ShuffledSampler": "barstore.train.samplers",
        "Store": "barstore.store.reader",
        "WeightedSampler": "barstore.train.samplers",
        "WindowDataset": "barstore.train.dataset",
        "WindowStream": "barstore.train.stream",
        "balanced_weights": "barstore.train.weights",
        "append": "barstore.pipeline.append.append",
        "audit": "barstore.pipeline.audit.audit",
        "refit": "barstore.pipeline.refit",
        "verify": "barstore.store.verify",
        "walk_forward": "barstore.train.folds",
        "build": "barstore.pipeline.builder.build",
        "evaluate": "barstore.train.evaluate",
        "export": "barstore.train.run_files",
        "loader": "barstore.train.loader",
        "open": "barstore.store.reader",
        "predict": "barstore.train.predict",
        "push": "barstore.copies",
        "pull": "barstore.copies",
        "recency_weights": "barstore.train.weights",
        "train_model": "barstore.train.trainer",
        "watch": "barstore.train.watch",
    }

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'barstore' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)

    def __dir__():
        return [*__all__, "__version__"]
