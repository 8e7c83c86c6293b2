"""Load the model of a saved run, and score batches with it."""

from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Self

import safetensors.torch
import torch

from barstore.errors import InputError, SettingsError
from barstore.train.artifacts.saved_run import SavedRun
from barstore.train.dataset.batch import Batch
from barstore.train.models.adapter import Model, Network
from barstore.train.models.builtin import MODELS, Transformer
from barstore.train.models.targets import Target
from barstore.train.runtime.devices import without_tf32
from barstore.train.scoring.batch_scorer import Scores


@dataclass(frozen=True, eq=False)
class TrainedModel:
    """A `BatchScorer` made of one network and the target that it was trained on."""

    network: Network
    target: Target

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
                "only if you name it; add --model module:Class"
            )
        if kind != "custom" and model not in (None, kind):
            raise SettingsError(f"the run holds the built-in model {kind}; leave out --model")
        model, contexts = kind if model is None else model, saved.context_settings
        with torch.random.fork_rng(devices=[]):  # leave the caller's random state unchanged
            network = Network(model, record["settings"], saved.store_settings, contexts)
        if isinstance(network.module, Transformer) and saved.manifest["format_version"] == 1:
            network.module.shortcut = False  # keep the exact rounding of that format's scores
        network.load_weights(safetensors.torch.load(saved.weights))
        network.prepare(device, padded=padded)
        return cls(network, Target(**saved.manifest["target"]))

    def score(self, batches: Iterable[Batch]) -> Scores:
        """Return the scores of batches on the model's device, computed in full float32."""
        self.network.module.eval()
        on_cuda = self.network.device.type == "cuda"
        with torch.inference_mode(), without_tf32() if on_cuda else nullcontext():
            outputs = torch.cat([self.network(batch) for batch in batches])
        return (outputs * self.target.std + self.target.mean).cpu().numpy()
