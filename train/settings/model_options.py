"""The options that choose a model and its size. The docstring of each is its `--help` text."""

from dataclasses import dataclass, fields
from typing import Any

from barstore.errors import SettingsError
from barstore.options import Settings, flag, integer, number, option, text
from barstore.train.settings import parsers

BUILT_IN = {
    "transformer": ("width", "layers", "heads", "feed_forward", "dropout"),
    "gru": ("width", "layers", "dropout"),
    "mlp": ("width", "layers", "dropout"),
    "linear": (),
    "ridge": ("penalty",),
    "lightgbm": ("trees", "leaves", "model_args"),
}
"""The names of the built-in models, each with the options that it takes."""


FITTED = {
    "ridge": (),
    "lightgbm": ("epochs", "patience", "loss", "learning_rate"),
}
"""The models that take no optimiser steps, each with the options of steps that it still uses."""


@dataclass(frozen=True, kw_only=True)
class ModelSpec(Settings):
    """Which model is trained, and its size."""

    model: str = option("transformer", text, "NAME")
    """Model to train: transformer, gru, mlp, linear, ridge, lightgbm, or your own torch module as
    module:Class or path/file.py:Class."""
    width: int = option(64, integer(1), "N")
    """Size of the hidden state (transformer, GRU and MLP only)."""
    layers: int = option(2, integer(1), "N")
    """Number of layers (transformer, GRU and MLP only)."""
    heads: int = option(4, integer(1), "N")
    """Number of attention heads (transformer only). It must divide --width."""
    feed_forward: int = option(128, integer(1), "N")
    """Size of the hidden layer of each feed-forward block (transformer only)."""
    dropout: float = option(0.0, number(0, 0.99), "PROBABILITY")
    """Dropout probability (transformer, GRU and MLP only)."""
    penalty: float = option(0.01, number(0, 1e12), "LAMBDA")
    """Ridge regression minimises the mean squared error plus this number times the sum of its
    squared weights (ridge only)."""
    trees: int = option(200, integer(1), "N")
    """Number of trees (LightGBM only). Each epoch adds an equal share of them."""
    leaves: int = option(31, integer(2, 131_072), "N")
    """Largest number of leaves in a tree (LightGBM only)."""
    model_args: dict[str, Any] | None = option(None, parsers.json_object, "JSON")
    """Keyword arguments for the constructor of your own --model class, or more parameters for
    LightGBM, as a JSON object such as '{"hidden": 32}'. Default: no extra arguments."""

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
