"""One optimiser step: the losses, the learning rate schedule, and the state kept between steps."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, cast

import torch
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from barstore.errors import SettingsError
from barstore.train.dataset.batch import Batch
from barstore.train.models.adapter import Network, Tensors
from barstore.train.runtime.distributed import SINGLE_RANK, Ranks
from barstore.train.settings.training_options import BUILT_IN, StepSpec

_AUTOCAST_TYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


def negative_ic(outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Return minus the Pearson correlation of one date's outputs and targets.

    A date with one window, or with equal targets, has a loss of 0 and no gradient.
    """
    outputs, targets = outputs - outputs.mean(), targets - targets.mean()
    variance_product = outputs.square().mean() * targets.square().mean()
    return -(outputs * targets).mean() / (variance_product + 1e-24).sqrt()


LOSSES: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "mse": functional.mse_loss,
    "huber": functional.huber_loss,
    "ic": negative_ic,
}
"""The loss functions, by their name in --loss."""


def learning_rate_at(spec: StepSpec, step: int, total_steps: int) -> float:
    """Return the learning rate for `step`, counted from 0: a linear warm-up, then --schedule."""
    if step < spec.warmup_steps:
        return spec.learning_rate * (step + 1) / spec.warmup_steps
    done = (step - spec.warmup_steps) / max(total_steps - spec.warmup_steps, 1)
    factors = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return spec.learning_rate * factors[spec.schedule]


def _compile(module: torch.nn.Module) -> Callable[..., Any]:
    """Return `torch.compile(module)`, wrapped so that a compiler failure is a `SettingsError`."""
    from torch._dynamo.exc import TorchDynamoException

    compiled = torch.compile(module)

    def forward(x: torch.Tensor, **keywords: torch.Tensor) -> Any:
        try:
            return compiled(x, **keywords)
        except TorchDynamoException as error:
            reason = str(error).splitlines()[0][:200]
            raise SettingsError(f"torch.compile failed ({reason}); use --no-compile") from error

    return forward


class TrainStep:
    """A network with its Adam optimiser and gradient scaler, on one of the ranks."""

    def __init__(
        self,
        network: Network,
        spec: StepSpec,
        device: torch.device,
        *,
        compile: bool = False,
        ranks: Ranks = SINGLE_RANK,
    ) -> None:
        self.network, self.ranks, self._spec, self._device = network, ranks, spec, device
        module, self._no_sync = network.module, cast(Any, nullcontext)
        self._parameters = [tensor for tensor in module.parameters() if tensor.requires_grad]
        if not self._parameters:
            raise SettingsError(f"{network.name} has no parameter to train; give it one")
        self._optimiser = torch.optim.Adam(self._parameters, spec.learning_rate)
        self._scaler = torch.amp.GradScaler(device.type, enabled=spec.precision == "fp16")
        if ranks.size > 1:
            module = DistributedDataParallel(
                module,
                broadcast_buffers=False,  # with True, a rank that has an extra batch would hang
                find_unused_parameters=network.name not in BUILT_IN,
            )
            self._no_sync = module.no_sync
        self._forward = _compile(module) if compile else module

    def step(
        self, batches: Sequence[Batch], learning_rate: float, windows: int = 0
    ) -> torch.Tensor:
        """Update the weights once, as if the batches of all ranks were a single batch.

        `windows` is the size of that batch; by default, the number of windows in `batches`. A rank
        with no batch uses a dummy of weight 0, because all ranks must exchange gradients.

        Return this rank's part of the loss. It stays on the device, since reading it would wait
        for the GPU.
        """
        spec, windows = self._spec, windows or sum(len(batch.x) for batch in batches)
        autocast_type = _AUTOCAST_TYPES[spec.precision]
        self._optimiser.zero_grad()
        losses = []
        for number, batch in enumerate(batches or [self.network.zero_batch()], 1):
            with self._no_sync() if number < len(batches) else nullcontext():
                with torch.autocast(self._device.type, autocast_type, autocast_type is not None):
                    outputs = self.network(batch, self._forward)
                weight = len(batch.x) / windows if batches else 0
                loss = LOSSES[spec.loss](outputs, batch.target) * weight
                # DistributedDataParallel averages the ranks' gradients, but their sum is needed.
                rank_loss = loss * self.ranks.size if self.ranks.size > 1 else loss
                torch.autograd.backward(self._scaler.scale(rank_loss))
            losses.append(loss.detach())
        if spec.clip_grad is not None:
            self._scaler.unscale_(self._optimiser)
            torch.nn.utils.clip_grad_norm_(self._parameters, spec.clip_grad)
        self._optimiser.param_groups[0]["lr"] = learning_rate
        self._scaler.step(self._optimiser)
        self._scaler.update()
        return torch.stack(losses).sum()

    def weights_are_finite(self) -> bool:
        """Return whether no trained parameter holds NaN or infinity."""
        return all(tensor.isfinite().all() for tensor in self._parameters)

    def broadcast_buffers(self) -> None:
        """Copy rank 0's buffers, such as running means, to every rank. Rank 0's are saved."""
        for buffer in self.network.module.buffers() if self.ranks.size > 1 else ():
            buffer.copy_(self.ranks.on_rank_zero(buffer.cpu))

    def state(self) -> dict[str, Tensors]:
        """Return the state of the model, the optimiser, the scaler and all random generators.

        Every rank must call this. Rank 0's generators are "cpu" and "cuda", rank 1's are "cpu1"
        and "cuda1", and so on.
        """
        generators = {"cpu": torch.get_rng_state()}
        if self._device.type == "cuda":
            generators["cuda"] = torch.cuda.get_rng_state(self._device)
        return {
            "model": self.network.weights(),
            "optimiser": {
                f"{parameter_number}.{name}": value.cpu().contiguous()
                for parameter_number, moments in self._optimiser.state_dict()["state"].items()
                for name, value in moments.items()
            },
            "scaler": {
                name: torch.tensor(value, dtype=torch.float64 if type(value) is float else None)
                for name, value in self._scaler.state_dict().items()
            },
            "random": {
                f"{name}{rank or ''}": state
                for rank, rank_generators in enumerate(self.ranks.gather(generators))
                for name, state in rank_generators.items()
            },
        }

    def load_state(self, state: dict[str, Tensors]) -> None:
        """Restore what `state()` returned. A generator that was not saved is left unchanged."""
        self.network.load_weights(state["model"])
        moments: dict[int, Tensors] = defaultdict(dict)
        for key, value in state["optimiser"].items():
            parameter_number, _, name = key.partition(".")
            moments[int(parameter_number)][name] = value
        self._optimiser.load_state_dict(self._optimiser.state_dict() | {"state": moments})
        self._scaler.load_state_dict({key: value.item() for key, value in state["scaler"].items()})
        generators, suffix = state["random"], self.ranks.rank or ""
        if f"cpu{suffix}" in generators:
            torch.set_rng_state(generators[f"cpu{suffix}"])
        if self._device.type == "cuda" and f"cuda{suffix}" in generators:
            torch.cuda.set_rng_state(generators[f"cuda{suffix}"], self._device)
