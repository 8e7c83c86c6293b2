"""The `Batch` type, and its conversion to and from the tuples and dicts that users get."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

MAIN = "main"
"""The name of the dataset's own store among the inputs of a sample that has contexts."""

Input = torch.Tensor | dict[str, torch.Tensor]
"""`x` or `mask` as users get it: a tensor, or with contexts a tensor for each input's name."""
Fields = dict[str, Any]
"""The values under the keys of `as_dict=True`: x, labels, mask, index, day and instrument."""
UserBatch = Sequence[Any] | Mapping[str, Any]
"""A batch in one of the documented forms: `(x, y)`, `(x, y, mask)` or a dict of `Fields`."""


class Windows(NamedTuple):
    """The windows that one store gives to a batch. The fields are as in `Batch`."""

    x: torch.Tensor
    mask: torch.Tensor | None = None


class Batch(NamedTuple):
    """A batch as the code in train/ passes it around. Users get `for_user()` instead."""

    x: torch.Tensor
    """The windows of the main store: (windows, lookback, features)."""
    target: torch.Tensor
    """Each window's label, or the training target that was made from it: (windows,).

    With several horizons its shape is (windows, horizons), and a missing label is NaN.
    """
    mask: torch.Tensor | None = None
    """True on bars and false on padding: (windows, lookback). None unless the store is padded."""
    extras: Fields | None = None
    """The other keys of a batch that the user gets as a dict. None if the user gets a tuple."""
    contexts: dict[str, Windows] | None = None
    """The windows of the other stores in each sample, by name. None if there is no other."""

    @classmethod
    def of(
        cls, inputs: Mapping[str, Windows], target: torch.Tensor, extras: Fields | None = None
    ) -> "Batch":
        """Return the Batch of `inputs`, one of which is named "main"."""
        contexts = dict(inputs)
        x, mask = contexts.pop(MAIN)
        return cls(x, target, mask, extras, contexts or None)

    @classmethod
    def from_user(cls, batch: UserBatch) -> "Batch":
        """Return the Batch that holds the tensors of a documented tuple or dict."""
        extras = None
        if isinstance(batch, Mapping):
            extras = dict(batch)
            batch = extras.pop("x"), extras.pop("labels"), extras.pop("mask", None)
        x, target, mask = batch[0], batch[1], batch[2] if len(batch) > 2 else None
        if not isinstance(x, Mapping):
            return cls(x, target, mask, extras)
        return cls.of(
            {name: Windows(x[name], (mask or {}).get(name)) for name in x}, target, extras
        )

    def inputs(self) -> dict[str, Windows]:
        """Return the windows of every store by name, the main store's first."""
        return {MAIN: Windows(self.x, self.mask), **(self.contexts or {})}

    def model_input(self) -> tuple[Input, Input | None]:
        """Return `x` and `mask` as users get them. A dict of masks has only the padded inputs."""
        if self.contexts is None:
            return self.x, self.mask
        inputs = self.inputs().items()
        masks = {name: mask for name, (_, mask) in inputs if mask is not None}
        return {name: x for name, (x, _) in inputs}, masks or None

    def for_user(self) -> tuple[Any, ...] | Fields:
        """Return the documented form: a dict if there are `extras`, and otherwise a tuple."""
        return tuple(self.fields().values()) if self.extras is None else self.fields()

    def fields(self) -> Fields:
        """Return every value under its documented key, in the documented order."""
        x, mask = self.model_input()
        masks = {} if mask is None else {"mask": mask}
        return {"x": x, "labels": self.target, **masks, **(self.extras or {})}

    def tensors(self) -> list[torch.Tensor]:
        """Return every tensor of the batch, in a fixed order."""
        inputs = [part for each in self.inputs().values() for part in each if part is not None]
        return [*inputs, self.target, *(self.extras or {}).values()]

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Batch":
        """Return a Batch in which `change` has been applied to every tensor."""
        inputs = {
            name: Windows(change(x), None if mask is None else change(mask))
            for name, (x, mask) in self.inputs().items()
        }
        extras = self.extras and {name: change(values) for name, values in self.extras.items()}
        return Batch.of(inputs, change(self.target), extras)

    def to(self, device: torch.device, *, non_blocking: bool = False) -> "Batch":
        """Return this batch on `device`."""
        return self.map(lambda values: values.to(device, non_blocking=non_blocking))
