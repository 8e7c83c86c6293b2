"""Making a model, ours or the user's, and calling any of them the same way."""

import importlib.util
import inspect
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import xxhash
from torch import nn

from barstore.errors import BarstoreError, BarstoreWarning, SettingsError
from barstore.train.models.builtin import MODELS
from barstore.train.runtime.devices import is_out_of_memory

Model = str | nn.Module | type[nn.Module]
"""As users give it: a built-in name, module:Class, a class, or an object."""

Tensors = dict[str, torch.Tensor]

_TORCH = str(Path(torch.__file__).parent)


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
        try:
            return kind(**given | dict(keywords))
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise self._failed(f"to be made with {given | dict(keywords)}", error) from error

    def prepare(self, device: torch.device, *, padded: bool) -> None:
        """Move to `device`, and try one batch, which also gives lazy layers their shapes."""
        self.device, self._padded = device, padded
        self.module.to(device).eval()
        if padded and not self._takes_mask:
            message = f"{self.name} has no `mask` argument, so it sees padding as zeros"
            warnings.warn(message, BarstoreWarning, stacklevel=2)
        x, _, *mask = self.blank_batch()
        with torch.no_grad():
            self(x, mask[0] if mask else None)

    def blank_batch(self) -> tuple[torch.Tensor, ...]:
        x = torch.zeros(2, *self._shape, device=self.device)
        return x, x[:, 0, 0], *([x[..., 0] == 0] if self._padded else [])

    def _failed(self, doing: str, error: Exception) -> Exception:
        """A user's model is input too. From Python, its own traceback is the cause."""
        frames = traceback.extract_tb(error.__traceback__)[1:]
        own = [frame for frame in frames if not frame.filename.startswith(_TORCH)]
        where = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
        reason = str(error).partition("\n")[0]
        return SettingsError(
            f"{self.name} fails {doing}{where} ({type(error).__name__}: {reason}); correct that"
        )

    def __call__(
        self,
        x: torch.Tensor,
        mask: torch.Tensor | None = None,
        forward: Callable[..., Any] | None = None,
    ) -> torch.Tensor:
        """`forward` stands in for the module, as its compiled form does."""
        keywords = {"mask": mask} if mask is not None and self._takes_mask else {}
        try:
            scores = (self.module if forward is None else forward)(x, **keywords)
        except Exception as error:
            if is_out_of_memory(error) or isinstance(error, BarstoreError):
                raise
            raise self._failed(f"on windows of {tuple(x.shape)}", error) from error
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
    is_file = module.endswith(".py")
    # A console script, unlike `python -m`, does not look in the working folder.
    folder = str(Path(module).absolute().parent if is_file else Path.cwd())
    sys.path.insert(0, folder)
    try:
        found: Any = _run_file(module) if is_file else importlib.import_module(module)
        for part in attribute.split("."):
            found = getattr(found, part)
    except Exception as error:
        raise SettingsError(
            f"cannot import --model {name}: {error}; give module:Class or path/file.py:Class"
        ) from error
    finally:
        sys.path.remove(folder)
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise SettingsError(f"--model {name} is not a subclass of torch.nn.Module; name one")
    return found


def _run_file(file: str) -> ModuleType:
    """Under a name of its own, since another folder may have a model.py too."""
    name = f"barstore_model_{xxhash.xxh3_64_hexdigest(os.fsencode(Path(file).absolute()))}"
    spec: Any = importlib.util.spec_from_file_location(name, file)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
