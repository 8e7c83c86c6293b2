"""One optimiser step: the losses, the learning rate schedule, and the state kept between steps."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, cast

import torch
from torch.nn import RNNBase, functional
from torch.nn.parallel import DistributedDataParallel

from barstore.errors import SettingsError
from barstore.train.dataset.batch import Batch, Input, Windows
from barstore.train.models.adapter import Network, Tensors
from barstore.train.runtime.distributed import SINGLE_RANK, Ranks
from barstore.train.settings.training_options import StepSpec

Loss = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""A function from a batch's outputs and targets to their mean loss."""

_AUTOCAST_TYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


def negative_ic(outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Return minus the Pearson correlation of one date's outputs and targets.

    A date with one window, or with equal targets, has a loss of 0 and no gradient.
    """
    outputs, targets = outputs - outputs.mean(), targets - targets.mean()
    variance_product = outputs.square().mean() * targets.square().mean()
    return -(outputs * targets).mean() / (variance_product + 1e-24).sqrt()


def cross_entropy_of_signs(
    outputs: torch.Tensor, signs: torch.Tensor, reduction: str = "mean"
) -> torch.Tensor:
    """Return the binary cross-entropy of log-odds. A sign of 0 counts as half up and half down."""
    return functional.binary_cross_entropy_with_logits(
        outputs, (signs + 1) / 2, reduction=reduction
    )


_ELEMENTWISE: dict[str, Callable[..., torch.Tensor]] = {
    "mse": functional.mse_loss,
    "huber": functional.huber_loss,
    "bce": cross_entropy_of_signs,
}
LOSSES: dict[str, Loss] = {**_ELEMENTWISE, "ic": negative_ic}
"""The loss functions, by their name in --loss."""


def loss_function(loss: str | Loss) -> Loss:
    """Return the loss of this name, or the user's function, for one horizon or for several.

    The function gets one horizon's known targets at a time, and a missing target adds no loss.
    """
    function = LOSSES[loss] if isinstance(loss, str) else loss

    def of_batch(outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        if targets.ndim == 1:
            return _checked(function(outputs, targets))
        if isinstance(loss, str) and loss in _ELEMENTWISE:  # a selection would wait for a GPU
            each = _ELEMENTWISE[loss](outputs, targets.nan_to_num(), reduction="none")
            return each.masked_fill(targets.isnan(), 0).mean()
        total = 0 * outputs.sum()
        for output, target, known in zip(outputs.T, targets.T, ~targets.T.isnan(), strict=True):
            if len(target := target[known]):
                total = total + _checked(function(output[known], target)) * len(target)
        return total / targets.numel()

    return of_batch


def _checked(loss: Any) -> torch.Tensor:
    if not torch.is_tensor(loss) or loss.numel() != 1:
        found = f"shape {tuple(loss.shape)}" if torch.is_tensor(loss) else repr(loss)
        raise SettingsError(f"the loss returns {found}; return the batch's mean as a tensor")
    return loss.reshape(())


def learning_rate_at(spec: StepSpec, step: int, total_steps: int) -> float:
    """Return the learning rate for `step`, counted from 0: a linear warm-up, then --schedule."""
    if step < spec.warmup_steps:
        return spec.learning_rate * (step + 1) / spec.warmup_steps
    done = (step - spec.warmup_steps) / max(total_steps - spec.warmup_steps, 1)
    factors = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return spec.learning_rate * factors[spec.schedule]


def _filled(batch: Batch, size: int) -> Batch:
    """Return the batch with windows of zeros added to its inputs, until they hold `size`."""
    if (extra := size - len(batch.x)) <= 0:
        return batch
    inputs = {
        name: Windows(
            functional.pad(x, (0, 0, 0, 0, 0, extra)),
            None if mask is None else functional.pad(mask, (0, 0, 0, extra), value=True),
        )
        for name, (x, mask) in batch.inputs().items()
    }
    return Batch.of(inputs, batch.target)


def _compile(module: torch.nn.Module, *, as_graphs: bool) -> Callable[..., Any]:
    """Return `torch.compile(module)`, wrapped so that a compiler failure is a `SettingsError`."""
    from torch._dynamo.exc import TorchDynamoException

    compiled = torch.compile(module, mode="reduce-overhead") if as_graphs else torch.compile(module)

    def forward(x: Input, **mask: Input) -> Any:
        try:
            return compiled(x, **mask)
        except TorchDynamoException as error:
            reason = str(error).splitlines()[0][:200]
            raise SettingsError(f"torch.compile failed ({reason}); use --no-compile") from error

    return forward


class TrainStep:
    """A network with its AdamW optimiser and gradient scaler, on one of the ranks.

    With one horizon, a step never waits for a GPU. There, a built-in model's batches are filled up
    to the `largest_batch`, so that cuDNN plans for one shape and a CUDA graph can be replayed. The
    user's model gets its batches as they are, because it may compare their windows with each other.
    """

    def __init__(
        self,
        network: Network,
        spec: StepSpec,
        device: torch.device,
        *,
        compile: bool = False,
        largest_batch: int = 0,
        ranks: Ranks = SINGLE_RANK,
    ) -> None:
        self.network, self.ranks, self._spec, self._device = network, ranks, spec, device
        module, self._no_sync = network.module, cast(Any, nullcontext)
        self._parameters = [tensor for tensor in module.parameters() if tensor.requires_grad]
        if not self._parameters:
            raise SettingsError(f"{network.name} has no parameter to train; give it one")
        on_gpu, self._loss = device.type == "cuda", loss_function(spec.loss)
        self._fill_to = largest_batch if on_gpu and network.is_built_in else 0
        # The fused kernel rounds differently, and on the CPU it would change a seed's weights.
        fused = on_gpu and all(tensor.is_floating_point() for tensor in self._parameters)
        self._optimiser = torch.optim.Adam(
            self._parameters,
            spec.learning_rate,
            weight_decay=spec.weight_decay,
            decoupled_weight_decay=True,
            fused=fused or None,
        )
        # Autocast runs cuDNN's recurrent layers in fp16, also when it is asked for bf16.
        has_cudnn_rnn = on_gpu and any(isinstance(each, RNNBase) for each in module.modules())
        uses_fp16 = spec.precision == "fp16" or (spec.precision == "bf16" and has_cudnn_rnn)
        self._scaler = torch.amp.GradScaler(device.type, enabled=uses_fp16)
        if ranks.size > 1:
            with warnings.catch_warnings():  # older torch lacks the newer name of this keyword
                warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
                module = DistributedDataParallel(
                    module,
                    broadcast_buffers=False,  # with True, a rank that has an extra batch would hang
                    find_unused_parameters=not network.is_built_in,
                )
            self._no_sync = module.no_sync
        # A graph reuses the memory of its gradients, so they cannot be accumulated.
        as_graphs = bool(self._fill_to) and spec.accumulate == ranks.size == 1
        self._forward = _compile(module, as_graphs=as_graphs) if compile else module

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
                    outputs = self.network(_filled(batch, self._fill_to), self._forward)
                weight = len(batch.x) / windows if batches else 0
                loss = self._loss(outputs[: len(batch.x)], batch.target) * weight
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
        return bool(torch.stack([tensor.isfinite().all() for tensor in self._parameters]).all())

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
        if scaler := {key: value.item() for key, value in state["scaler"].items()}:
            self._scaler.load_state_dict(scaler)
        generators, suffix = state["random"], self.ranks.rank or ""
        if f"cpu{suffix}" in generators:
            torch.set_rng_state(generators[f"cpu{suffix}"])
        if self._device.type == "cuda" and f"cuda{suffix}" in generators:
            torch.cuda.set_rng_state(generators[f"cuda{suffix}"], self._device)
