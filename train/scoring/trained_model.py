"""A trained model, ready to score."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import islice
from typing import Any, Self

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray

from barstore.errors import InputError, SettingsError
from barstore.store.format.manifest import WINDOW_SETTINGS
from barstore.store.reader import Store
from barstore.train.artifacts.saved_run import SavedRun
from barstore.train.dataset.collate import Batch
from barstore.train.dataset.window_dataset import WindowDataset
from barstore.train.loading.loader import Loader, loader
from barstore.train.models.adapter import Model, Network
from barstore.train.models.builtin import MODELS, Transformer
from barstore.train.models.targets import Target
from barstore.train.runtime.devices import without_tf32
from barstore.train.runtime.distributed import Ranks
from barstore.train.sampling.samplers import OrderedSampler
from barstore.train.sampling.sharding import Turns

BATCHES_AT_ONCE = 16  # fetching scores makes a GPU finish its queue


@dataclass(frozen=True, eq=False)
class TrainedModel:
    network: Network
    target: Target

    @classmethod
    def load(cls, saved: SavedRun, model: Model | None) -> Self:
        """Nothing that the run names is imported: a user's model comes only from `model`."""
        record = saved.body["model"]
        if record["kind"] not in (*MODELS, "custom"):
            raise InputError(
                f"the run holds a model of the kind {record['kind']!r}; upgrade barstore"
            )
        if record["kind"] == "custom" and model is None:
            raise SettingsError(
                f"the run was trained with your own model, {record['name']}, which is imported "
                "only if you name it; add --model module:Class"
            )
        if record["kind"] != "custom" and model not in (None, record["kind"]):
            raise SettingsError(f"the run holds barstore's own {record['kind']}; drop --model")
        with torch.random.fork_rng(devices=[]):  # the caller's generator stays as it is
            model = record["kind"] if model is None else model
            network = Network(model, record["settings"], saved.body["store"]["settings"])
        if isinstance(network.module, Transformer) and saved.body["format_version"] == 1:
            network.module.shortcut = False  # so that its scores keep every bit
        network.load(safetensors.torch.load(saved.weights))
        return cls(network, Target(**saved.body["target"]))

    def scores(self, batches: Iterable[Batch]) -> Iterator[NDArray[np.float32]]:
        """Of tuples `(x, labels, *mask)` on the model's device, always in float32."""
        self.network.module.eval()
        remaining, on_cuda = iter(batches), self.network.device.type == "cuda"
        while True:
            with torch.inference_mode(), without_tf32() if on_cuda else nullcontext():
                some = islice(remaining, BATCHES_AT_ONCE)
                outputs = [self.network(x, *mask) for x, _, *mask in some]
            if not outputs:
                return
            yield (torch.cat(outputs) * self.target.std + self.target.mean).cpu().numpy()

    def all_scores(self, turns: Iterable[Batch], ranks: Ranks) -> Iterator[NDArray[np.float32]]:
        """Every rank's, in order. `turns` are this one's, of BATCHES_AT_ONCE each."""
        own = self.scores(turns)
        while pieces := [some for some in ranks.gather(next(own, None)) if some is not None]:
            yield from pieces


def scoring_loader(dataset: WindowDataset, batch_size: int, ranks: Ranks, **feed: Any) -> Loader:
    """For `Run.all_scores`. The batches are one process's, so the scores are too."""
    sampler = Turns(OrderedSampler(dataset, batch_size), ranks, BATCHES_AT_ONCE)
    return loader(dataset, sampler=sampler, **feed)


def check_fits(saved: SavedRun, store: Store) -> None:
    """The same numbers must mean the same in `store` as they did in training."""
    trained_on = saved.body["store"]
    ours = {name: trained_on["settings"][name] for name in WINDOW_SETTINGS} | trained_on["stats"]
    plain: dict[str, Any] = dict.fromkeys(("fill", "spread", "clip"))
    theirs = store.manifest.settings | plain | store.manifest.stats
    for name, value in (ours | plain | ours).items():
        if theirs[name] != value:
            what = name if name in WINDOW_SETTINGS else f"statistics ({name})"
            raise InputError(
                f"{store.path} differs from the run in its {what}: it has {theirs[name]}, and the "
                f"run was trained on {value}; score the bars themselves, or build with "
                f"--stats-from the training store and --lookback {ours['lookback']}"
            )
