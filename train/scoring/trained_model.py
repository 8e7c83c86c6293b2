"""Load the model of a saved run, and score batches with it."""

import copy
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Self

import numpy as np
import safetensors.torch
import torch

from barstore.errors import InputError, SettingsError
from barstore.train.artifacts.saved_run import SavedRun
from barstore.train.dataset.batch import Batch
from barstore.train.dataset.targets import Target
from barstore.train.models.adapter import Model, Network
from barstore.train.models.builtin import MODELS, Transformer
from barstore.train.runtime.devices import without_tf32
from barstore.train.scoring.batch_scorer import Scores


@dataclass(frozen=True, eq=False)
class TrainedModel:
    """A `BatchScorer` made of one network and the targets that it was trained on."""

    network: Network
    targets: list[Target]
    """One for each horizon."""

    @classmethod
    def load(cls, saved: SavedRun, model: Model | None, device: torch.device, padded: bool) -> Self:
        """Create the run's model on `device`, with the saved weights. `padded` describes the input.

        A run may come from anyone, so no name in it is ever imported. The user must pass their
        own model as `model`.
        """
        record = saved.manifest["model"]
        if (kind := record["kind"]) not in (*MODELS, "custom"):
            raise InputError(f"the run holds a model of the kind {kind!r}; upgrade barstore")
        if kind == "custom" and model is None:
            raise SettingsError(
                f"the run was trained with your own model, {record['name']}, which is imported "
                "only if you name it; add --model module:Class, or in Python, model="
            )
        if kind != "custom" and model not in (None, kind):
            raise SettingsError(f"the run holds the built-in model {kind}; leave out --model")
        model, contexts = kind if model is None else model, saved.context_settings
        records = saved.manifest["target"]
        targets = [Target(**each) for each in ([records] if isinstance(records, dict) else records)]
        with torch.random.fork_rng(devices=[]):  # leave the caller's random state unchanged
            network = Network(
                model, record["settings"], saved.model_settings, contexts, len(targets)
            )
        if isinstance(network.module, Transformer) and saved.manifest["format_version"] == 1:
            network.module.shortcut = False  # keep the exact rounding of that format's scores
        network.load_weights(safetensors.torch.load(saved.weights))
        network.prepare(device, padded=padded)
        return cls(network, targets)

    @classmethod
    def load_all(
        cls, runs: list[SavedRun], model: Model | None, device: torch.device, padded: bool
    ) -> list[Self]:
        """Load several runs of one model. An instance is copied, since it holds one's weights."""
        copies = isinstance(model, torch.nn.Module) and len(runs) > 1
        return [
            cls.load(saved, copy.deepcopy(model) if copies else model, device, padded)
            for saved in runs
        ]

    def score(self, batches: Iterable[Batch]) -> Scores:
        """Return the scores of batches on the model's device, computed in full float32."""
        self.network.module.eval()
        on_cuda = self.network.device.type == "cuda"
        with torch.inference_mode(), without_tf32() if on_cuda else nullcontext():
            outputs = torch.cat([self.network(batch) for batch in batches])
        std, mean = np.array([(each.std, each.mean) for each in self.targets], np.float32).T
        return np.asarray(outputs.cpu().numpy() * std + mean)
