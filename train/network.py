"""Making a model, ours or the user's, and calling any of them the same way."""

import importlib
import inspect
import sys
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from barstore.errors import BarstoreWarning, SettingsError
from barstore.train.models import MODELS

Model = str | nn.Module | type[nn.Module]
"""As users give it: a built-in name, module:Class, a class, or an object."""

Tensors = dict[str, torch.Tensor]


def model_name(model: Model) -> str:
    if isinstance(model, str):
        return model
    kind = model if isinstance(model, type) else type(model)
    if not issubclass(kind, nn.Module):
        raise SettingsError(f"model must be a name or a torch.nn.Module, not a {kind.__name__}")
    return f"{kind.__module__}:{kind.__qualname__}"


class Network:
    def __init__(self, model: Model, keywords: Mapping[str, Any], store: Mapping[str, Any]) -> None:
        """`store` holds a store's settings."""
        self.name, self._shape = model_name(model), (store["lookback"], len(store["features"]))
        if isinstance(model, str):
            model = MODELS.get(model) or _imported(model)
        self.module = model if isinstance(model, nn.Module) else self._made(model, keywords)
        self._takes_mask = "mask" in inspect.signature(self.module.forward).parameters

    def _made(self, kind: type[nn.Module], keywords: Mapping[str, Any]) -> nn.Module:
        # nn.Module's own __init__ claims to take anything, and takes nothing.
        signature = inspect.signature(
            kind if kind.__init__ is not nn.Module.__init__ else lambda: 0
        )
        known = dict(zip(("lookback", "features"), self._shape, strict=True))
        given = {name: value for name, value in known.items() if name in signature.parameters}
        try:
            signature.bind(**given | dict(keywords))
        except TypeError as error:
            raise SettingsError(
                f"cannot make {self.name}: {error}; it is given `lookback` and `features` if it "
                "names them, and the rest from --model-args"
            ) from None
        return kind(**given | dict(keywords))

    def prepare(self, device: torch.device, *, padded: bool) -> None:
        """Move to `device`, and try one batch, which also gives lazy layers their shapes."""
        self.module.to(device).eval()
        if padded and not self._takes_mask:
            message = f"{self.name} has no `mask` argument, so it sees padding as zeros"
            warnings.warn(message, BarstoreWarning, stacklevel=2)
        x = torch.zeros(2, *self._shape, device=device)
        try:
            with torch.no_grad():
                self(x, x[..., 0] == 0 if padded else None)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError, ValueError) as error:
            raise SettingsError(
                f"{self.name} fails on windows of {tuple(x.shape)}: {str(error).splitlines()[0]}; "
                "make its forward take (batch, lookback, features)"
            ) from error

    def __call__(
        self,
        x: torch.Tensor,
        mask: torch.Tensor | None = None,
        forward: Callable[..., Any] | None = None,
    ) -> torch.Tensor:
        """`forward` stands in for the module, as its compiled form does."""
        keywords = {"mask": mask} if mask is not None and self._takes_mask else {}
        scores = (self.module if forward is None else forward)(x, **keywords)
        shapes = [(len(x),), (len(x), 1), *[()] * (len(x) == 1)]  # a bare squeeze() of one window
        if not isinstance(scores, torch.Tensor) or scores.shape not in shapes:
            found = tuple(scores.shape) if isinstance(scores, torch.Tensor) else type(scores)
            raise SettingsError(
                f"{self.name} returns {found} for {len(x)} windows; return one score for each"
            )
        return scores.reshape(-1).float()

    def weights(self) -> Tensors:
        """Copies, since safetensors takes neither views nor tied tensors."""
        state = self.module.state_dict()
        if others := [name for name, value in state.items() if not torch.is_tensor(value)]:
            raise SettingsError(f"{self.name} keeps {others[0]}, which is no tensor; make it one")
        return {name: value.to("cpu", copy=True).contiguous() for name, value in state.items()}

    def load(self, weights: Tensors) -> None:
        try:
            self.module.load_state_dict(weights)
        except RuntimeError as error:
            raise SettingsError(
                f"the run's weights do not fit {self.name}: {str(error).splitlines()[1].strip()}; "
                "give the model as it was in training"
            ) from None


def _imported(name: str) -> type[nn.Module]:
    module, _, attribute = name.rpartition(":")
    folder = Path.cwd()  # a console script, unlike `python -m`, does not look there
    if module.endswith(".py"):
        folder, module = Path(module).absolute().parent, Path(module).stem
    sys.path.insert(0, str(folder))
    try:
        found: Any = importlib.import_module(module)
        for part in attribute.split("."):
            found = getattr(found, part)
    except (ImportError, AttributeError, SyntaxError, TypeError, ValueError) as error:
        raise SettingsError(
            f"cannot import --model {name}: {error}; give module:Class or path/file.py:Class"
        ) from None
    finally:
        sys.path.remove(str(folder))
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise SettingsError(f"--model {name} is not a subclass of torch.nn.Module; name one")
    return found
