"""`barstore.save_run` and `barstore.load_model`: from a torch module to a run, and back."""

from collections.abc import Mapping
from contextlib import ExitStack
from itertools import chain
from typing import Any

import safetensors.torch
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from barstore.errors import SettingsError
from barstore.options import StrPath, parsed, path
from barstore.staging import lock_in_place
from barstore.train.artifacts.saved_run import read_run
from barstore.train.dataset.batch import Input
from barstore.train.dataset.targets import Target
from barstore.train.dataset.window_dataset import DatasetOrSubset
from barstore.train.models.adapter import Model, model_name
from barstore.train.scoring.trained_model import TrainedModel
from barstore.train.settings.model_options import ModelSpec
from barstore.train.settings.run_options import PredictSpec
from barstore.train.training.run_folder import RunFolder
from barstore.train.training.splits import Splits
from barstore.train.training.train_run import TrainResult, network_for, run_manifest


def save_run(
    model: nn.Module,
    dataset: DatasetOrSubset | tuple[DatasetOrSubset, DatasetOrSubset | None],
    out: StrPath,
    *,
    model_args: Mapping[str, Any] | None = None,
    overwrite: bool = False,
) -> TrainResult:
    """Save a model that you trained yourself as a run, whose scores are the model's outputs.

    `dataset` is the one that it was trained on. The run records how that made its samples, and
    `predict` makes them in the same way. If you chose the epoch on other windows, give the pair
    `(train, valid)`, so that `evaluate` knows of those days. `model_args` are the keywords of the
    model's constructor, which `predict` needs if it gets the class and not an instance.
    """
    if not isinstance(model, nn.Module):
        raise SettingsError(f"model must be the trained torch.nn.Module, not {model!r}")
    splits, model = Splits.of_datasets(dataset), _unwrapped(model)
    record = ModelSpec.pick({"model": model_name(model), "model_args": model_args}).to_manifest()
    device = next(chain(model.parameters(), model.buffers()), torch.empty(0)).device
    modes = [(part, part.training) for part in model.modules()]
    try:
        weights = network_for(splits.train, model, {}, device).weights()
    finally:
        for part, mode in modes:
            part.training = mode
    training = {"settings": splits.options, **splits.summary()}
    targets = [Target(method="raw")] * len(splits.train.horizons)
    manifest = run_manifest(
        splits.train, record, targets, training | {"history": [], "stopped_by": "own loop"}
    )
    with ExitStack() as stack:
        lock_in_place(folder := parsed("out", out, path), stack)
        RunFolder.publish_weights(folder, manifest, safetensors.torch.save(weights), overwrite)
    return TrainResult(run=str(folder.absolute()), **training)


def _unwrapped(model: nn.Module) -> nn.Module:
    """Return the module inside torch's wrappers, which change the names of its weights."""
    while (
        isinstance(model, DistributedDataParallel | nn.DataParallel)
        or "_orig_mod" in model._modules
    ):
        model = model._modules.get("_orig_mod") or model.get_submodule("module")
    return model


def load_model(run: StrPath, model: Model | None = None, *, weights: str = "best") -> nn.Module:
    """Return a run's module with its weights, on the CPU and in evaluation mode.

    It takes the `x`, and the `mask` if there is one, of a Dataset like the one it was trained on.
    If the run holds your own model, pass its class or an instance as `model`. Of several seeds, the
    result gives their mean output; of a walk-forward, that of the latest period. With --target
    scale, a score is the output times the `std`, plus the `mean`, of the manifest's `target`.
    """
    models = read_run(run, PredictSpec(weights=weights).weights).periods[-1].models
    padded = models[0].store_settings.layout.padded
    loaded = TrainedModel.load_all(models, model, torch.device("cpu"), padded)
    modules = [each.network.module for each in loaded]
    return modules[0] if len(modules) == 1 else MeanOfSeeds(modules).eval()


class MeanOfSeeds(nn.ModuleList):
    """The modules of several seeds. Its output is the mean of theirs."""

    def forward(self, x: Input, mask: Input | None = None) -> torch.Tensor:
        """Call each module with the same input."""
        outputs = [module(x) if mask is None else module(x, mask=mask) for module in self]
        return torch.stack(outputs).mean(0)
