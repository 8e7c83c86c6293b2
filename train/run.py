"""A run: trained weights, and everything needed to score with them. docs/format.md has its keys."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.torch
import torch
import xxhash
from numpy.typing import NDArray

from barstore import __version__
from barstore.errors import InputError
from barstore.publish import Artifact
from barstore.store.manifest import WINDOW_SETTINGS
from barstore.store.reader import Store
from barstore.train.dataset import WindowDataset
from barstore.train.models import Transformer, TransformerSpec
from barstore.train.targets import Target

WEIGHTS = "weights.safetensors"
RUN = Artifact(noun="run", version=1, files=(WEIGHTS,), command="train")


@dataclass(frozen=True, kw_only=True, eq=False)
class Run:
    spec: TransformerSpec
    model: torch.nn.Module
    target: Target
    store: dict[str, Any]  # the fingerprint, settings and statistics of the one it was trained on

    @classmethod
    def untrained(cls, spec: TransformerSpec, target: Target, store: dict[str, Any]) -> Self:
        settings = store["settings"]
        model = Transformer(spec, lookback=settings["lookback"], features=len(settings["features"]))
        return cls(spec=spec, model=model, target=target, store=store)

    def save(self, folder: Path, training: dict[str, Any]) -> None:
        weights = safetensors.torch.save({k: v.cpu() for k, v in self.model.state_dict().items()})
        (folder / WEIGHTS).write_bytes(weights)
        body = {
            "versions": {
                "barstore": __version__,
                "torch": str(torch.__version__),
                "numpy": np.__version__,
            },
            "model": {"kind": "transformer", "settings": asdict(self.spec)},
            "target": asdict(self.target),
            "store": self.store,
            "training": training,
            "weights_xxh3_128": xxhash.xxh3_128_hexdigest(weights),
        }
        RUN.write_manifest(folder, body)

    @classmethod
    def load(cls, folder: Path) -> Self:
        body = RUN.read_manifest(folder)
        try:
            weights = (folder / WEIGHTS).read_bytes()
        except OSError as error:
            raise RUN.damaged(folder, f"{WEIGHTS} is unreadable ({error.strerror})") from None
        if xxhash.xxh3_128_hexdigest(weights) != body["weights_xxh3_128"]:
            raise RUN.damaged(folder, f"{WEIGHTS} does not match its checksum")
        spec, target = TransformerSpec(**body["model"]["settings"]), Target(**body["target"])
        with torch.device("meta"):  # no random weights, so the caller's generator is untouched
            run = cls.untrained(spec, target, body["store"])
        run.model.load_state_dict(safetensors.torch.load(weights), assign=True)
        return run

    def check_fits(self, store: Store) -> None:
        """The same numbers must mean the same in `store` as they did in training."""
        ours = {name: self.store["settings"][name] for name in WINDOW_SETTINGS}
        ours |= self.store["stats"]
        theirs = store.manifest.settings | store.manifest.stats
        for name, value in ours.items():
            if theirs[name] != value:
                what = name if name in WINDOW_SETTINGS else f"statistics ({name})"
                raise InputError(
                    f"{store.path} differs from the run in its {what}: it has {theirs[name]}, and "
                    f"the run was trained on {value}; build it with --stats-from the training "
                    f"store and --lookback {ours['lookback']}"
                )

    def score(
        self, windows: WindowDataset, items: NDArray[np.intp], batch_size: int
    ) -> NDArray[np.float32]:
        """The expected return of each of these windows."""
        device = next(self.model.parameters()).device
        scores = np.empty(len(items), np.float32)
        self.model.eval()
        with torch.inference_mode():
            for first in range(0, len(items), batch_size):
                batch = slice(first, first + batch_size)
                x, _, *mask = (values.to(device) for values in windows[items[batch]])
                outputs = self.model(x, *mask)
                scores[batch] = self.target.as_return(outputs).cpu().numpy()
        return scores
