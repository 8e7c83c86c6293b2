"""One step of training, and the state that steps carry."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, cast

import torch
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from barstore.errors import SettingsError
from barstore.train.dataset.collate import Batch
from barstore.train.models.adapter import Network, Tensors
from barstore.train.runtime.distributed import ALONE, Ranks
from barstore.train.settings.training_options import BUILT_IN, StepSpec

_TYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


def negative_ic(scores: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Of one day's batch. A day of one window, or of equal labels, gives 0 and no gradient."""
    scores, targets = scores - scores.mean(), targets - targets.mean()
    spread = scores.square().mean() * targets.square().mean()
    return -(scores * targets).mean() / (spread + 1e-24).sqrt()


LOSSES: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "mse": functional.mse_loss,
    "huber": functional.huber_loss,
    "ic": negative_ic,
}


def learning_rate(spec: StepSpec, step: int, steps: int) -> float:
    """For step number `step` of `steps`, counted from 0."""
    if step < spec.warmup_steps:
        return spec.learning_rate * (step + 1) / spec.warmup_steps
    done = (step - spec.warmup_steps) / max(steps - spec.warmup_steps, 1)
    shares = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return spec.learning_rate * shares[spec.schedule]


def _compiled(module: torch.nn.Module) -> Callable[..., Any]:
    from torch._dynamo.exc import TorchDynamoException

    forward = torch.compile(module)

    def explained(*args: Any, **keywords: Any) -> Any:
        try:
            return forward(*args, **keywords)
        except TorchDynamoException as error:
            reason = str(error).splitlines()[0][:200]
            raise SettingsError(f"torch.compile failed ({reason}); use --no-compile") from error

    return explained


class TrainStep:
    def __init__(
        self,
        network: Network,
        spec: StepSpec,
        device: torch.device,
        *,
        compile: bool = False,
        ranks: Ranks = ALONE,
    ) -> None:
        self.network, self.ranks, self._spec, self._device = network, ranks, spec, device
        self._parameters = [own for own in network.module.parameters() if own.requires_grad]
        if not self._parameters:
            raise SettingsError(f"{network.name} has no parameter to train; give it one")
        self._optimiser = torch.optim.Adam(self._parameters, spec.learning_rate)
        self._scaler = torch.amp.GradScaler(device.type, enabled=spec.precision == "fp16")
        module, self._without_sync = network.module, cast(Any, nullcontext)
        if ranks.size > 1:
            module = DistributedDataParallel(
                module,
                broadcast_buffers=False,  # or a rank with a batch more than the others would wait
                find_unused_parameters=network.name not in BUILT_IN,
            )
            self._without_sync = module.no_sync
        self._forward = _compiled(module) if compile else module

    def step(self, batches: Sequence[Batch], rate: float, windows: int = 0) -> torch.Tensor:
        """As on one batch of all the `windows` that the ranks have between them.

        Returns this rank's part of the loss, on its device, since reading it stalls.
        """
        spec, windows = self._spec, windows or sum(len(batch[0]) for batch in batches)
        self._optimiser.zero_grad()
        losses = []
        # A rank without a batch still takes part in the exchange of gradients.
        for number, (x, targets, *mask) in enumerate(batches or [self.network.blank_batch()], 1):
            with self._without_sync() if number < len(batches) else nullcontext():
                with torch.autocast(
                    self._device.type, _TYPES[spec.precision], spec.precision != "fp32"
                ):
                    scores = self.network(x, mask[0] if mask else None, self._forward)
                loss = LOSSES[spec.loss](scores, targets) * (len(x) / windows if batches else 0)
                summed = loss * self.ranks.size if self.ranks.size > 1 else loss  # DDP averages
                torch.autograd.backward(self._scaler.scale(summed))
            losses.append(loss.detach())
        if spec.clip_grad is not None:
            self._scaler.unscale_(self._optimiser)
            torch.nn.utils.clip_grad_norm_(self._parameters, spec.clip_grad)
        self._optimiser.param_groups[0]["lr"] = rate
        self._scaler.step(self._optimiser)
        self._scaler.update()
        return torch.stack(losses).sum()

    def is_finite(self) -> bool:
        return all(own.isfinite().all() for own in self._parameters)

    def share_buffers(self) -> None:
        """Such as running means: all ranks take the leader's, which are those that are saved."""
        for buffer in self.network.module.buffers() if self.ranks.size > 1 else ():
            buffer.copy_(self.ranks.on_rank_zero(buffer.cpu))

    def state(self) -> dict[str, Tensors]:
        moments = self._optimiser.state_dict()["state"]
        random = {"cpu": torch.get_rng_state()}
        if self._device.type == "cuda":
            random["cuda"] = torch.cuda.get_rng_state(self._device)
        return {
            "model": self.network.weights(),
            "optimiser": {
                f"{place}.{name}": value.cpu().contiguous()
                for place, own in moments.items()
                for name, value in own.items()
            },
            "scaler": {
                name: torch.tensor(value, dtype=torch.float64 if type(value) is float else None)
                for name, value in self._scaler.state_dict().items()
            },
            "random": {
                f"{name}{rank or ''}": state
                for rank, own in enumerate(self.ranks.gather(random))
                for name, state in own.items()
            },
        }

    def load_state(self, state: dict[str, Tensors]) -> None:
        self.network.load(state["model"])
        moments: dict[int, Tensors] = defaultdict(dict)
        for key, value in state["optimiser"].items():
            place, _, name = key.partition(".")
            moments[int(place)][name] = value
        self._optimiser.load_state_dict(self._optimiser.state_dict() | {"state": moments})
        self._scaler.load_state_dict({name: own.item() for name, own in state["scaler"].items()})
        cpu, cuda = (
            state["random"].get(f"{own}{self.ranks.rank or ''}") for own in ("cpu", "cuda")
        )
        if cpu is not None:
            torch.set_rng_state(cpu)
        if self._device.type == "cuda" and cuda is not None:
            torch.cuda.set_rng_state(cuda, self._device)
