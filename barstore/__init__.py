"""Minute bars of any size to a memory-mapped store of normalised training windows."""

from importlib import import_module
from typing import TYPE_CHECKING

from barstore.errors import BarstoreError, BarstoreWarning

__version__ = "0.1.0"
__all__ = [
    "BarstoreError",
    "BarstoreWarning",
    "Store",
    "WindowDataset",
    "build",
    "loader",
    "open",
    "predict",
]

if TYPE_CHECKING:
    from barstore.pipeline.build import build
    from barstore.store.reader import Store, open
    from barstore.train.dataset import WindowDataset
    from barstore.train.loader import loader
    from barstore.train.predict import predict
else:
    # Loaded on first use, so that building never imports torch and training never DuckDB.
    _HOMES = {
        "Store": "barstore.store.reader",
        "WindowDataset": "barstore.train.dataset",
        "build": "barstore.pipeline.build",
        "loader": "barstore.train.loader",
        "open": "barstore.store.reader",
        "predict": "barstore.train.predict",
    }

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'barstore' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)

    def __dir__():
        return [*__all__, "__version__"]
