"""Create a built-in model or the user's own, and call either through one interface."""

import importlib.util
import inspect
import math
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Mapping
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import xxhash
from torch import nn

from barstore.errors import BarstoreError, BarstoreWarning, SettingsError
from barstore.store.format.schema import StoredSettings
from barstore.train.dataset.batch import MAIN, Batch, Windows
from barstore.train.models.builtin import MODELS, Joined
from barstore.train.models.flat import Flat
from barstore.train.runtime.devices import is_out_of_memory

Model = str | nn.Module | type[nn.Module]
"""A model as the user gives it: a built-in name, "module:Class", a class or an instance."""

Tensors = dict[str, torch.Tensor]

_TORCH_FOLDER = str(Path(torch.__file__).parent)


def model_name(model: Model) -> str:
    """Return the name that a run records for `model`: a built-in name, or "module:Class"."""
    if isinstance(model, str):
        return model
    cls = model if isinstance(model, type) else type(model)
    if not issubclass(cls, nn.Module):
        raise SettingsError(f"model must be a name or a torch.nn.Module, not a {cls.__name__}")
    return f"{cls.__module__}:{cls.__qualname__}"


class Network:
    """A `torch.nn.Module`, wrapped so that it maps a `Batch` to float32 outputs.

    A user's model is input like any other, so an exception in it becomes a `SettingsError`.
    The original exception is kept as the cause.
    """

    def __init__(
        self,
        model: Model,
        keywords: Mapping[str, Any],
        settings: StoredSettings,
        contexts: Mapping[str, StoredSettings] | None = None,
        outputs: int = 1,
    ) -> None:
        """Create the module for the windows of a store with `settings`, unless it is an instance.

        `keywords` are passed to the constructor of its class. `contexts` are the settings of the
        other stores in a sample. Their order does not matter. `outputs` is the number of horizons.
        """
        self.name, self._contexts = model_name(model), dict(sorted((contexts or {}).items()))
        inputs = {MAIN: settings} | self._contexts
        self._shapes = {name: (each.lookback, len(each.features)) for name, each in inputs.items()}
        self._output_shape = (outputs,) if outputs > 1 else ()
        self.is_built_in = self.name in MODELS
        if isinstance(model, str):
            model = MODELS.get(model) or _import_class(model)
        self.module = model if isinstance(model, nn.Module) else self._create(model, keywords)
        self._takes_mask = "mask" in inspect.signature(self.module.forward).parameters

    def _create(self, cls: type[nn.Module], keywords: Mapping[str, Any]) -> nn.Module:
        """Return a module of the class `cls`, or for several inputs, one that joins several."""
        shapes = self._shapes
        if not self.is_built_in or not self._contexts:
            return self._construct(cls, keywords, shapes[MAIN])
        if issubclass(cls, Flat):
            return self._construct(cls, keywords, (1, sum(map(math.prod, shapes.values()))))
        models = {name: self._construct(cls, keywords, shape) for name, shape in shapes.items()}
        return Joined(models, keywords["width"], math.prod(self._output_shape))

    def _construct(
        self, cls: type[nn.Module], keywords: Mapping[str, Any], shape: tuple[int, int]
    ) -> nn.Module:
        """Call `cls` with `keywords`, and with those sizes of its input that it accepts."""
        # nn.Module.__init__ declares *args and **kwargs, but rejects every argument.
        signature = inspect.signature(cls if cls.__init__ is not nn.Module.__init__ else lambda: 0)
        sizes: dict[str, Any] = dict(zip(("lookback", "features"), shape, strict=True))
        sizes |= {"shapes": dict(self._shapes)} if self._contexts else {}
        sizes |= {"outputs": self._output_shape[0]} if self._output_shape else {}
        arguments = {name: size for name, size in sizes.items() if name in signature.parameters}
        arguments |= keywords
        try:
            signature.bind(**arguments)
        except TypeError as error:
            raise SettingsError(
                f"cannot make {self.name}: {error}; barstore passes `lookback` and `features` if "
                "the constructor names them, so give every other argument with --model-args"
            ) from None
        try:
            return cls(**arguments)
        except Exception as error:
            if is_out_of_memory(error) or isinstance(error, BarstoreError):
                raise
            raise self._model_error(f"to be made with {arguments}", error) from error

    def prepare(self, device: torch.device, *, padded: bool) -> None:
        """Move the module to `device`, and run it on one batch of zeros.

        This finds a wrong shape early, and gives lazy layers their shapes. `padded` says whether
        the main store's windows will have a mask.
        """
        self.device = device
        self._padded = {name: each.layout.padded for name, each in self._contexts.items()}
        self._padded[MAIN] = padded
        self.module.to(device).eval()
        if any(self._padded.values()) and not self._takes_mask:
            message = f"{self.name} has no `mask` argument, so it sees padding as zeros"
            warnings.warn(message, BarstoreWarning, stacklevel=2)
        with torch.no_grad():
            self(self.zero_batch())

    def zero_batch(self) -> Batch:
        """Return a batch of two windows of zeros, on the module's device."""
        inputs = {}
        for name, shape in self._shapes.items():
            x = torch.zeros(2, *shape, device=self.device)
            inputs[name] = Windows(x, x[..., 0] == 0 if self._padded[name] else None)
        return Batch.of(inputs, torch.zeros(2, *self._output_shape, device=self.device))

    def _model_error(self, action: str, error: Exception) -> SettingsError:
        """Describe an exception in the model, with the last line outside torch that it passed."""
        frames = traceback.extract_tb(error.__traceback__)[1:]
        frames = [frame for frame in frames if not frame.filename.startswith(_TORCH_FOLDER)]
        where = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
        reason = f"{type(error).__name__}: " + str(error).partition("\n")[0]
        return SettingsError(f"{self.name} fails {action}{where} ({reason}); correct the model")

    def __call__(self, batch: Batch, forward: Callable[..., Any] | None = None) -> torch.Tensor:
        """Return the module's outputs for `batch`, with shape (windows,) or (windows, horizons).

        `forward` is called in place of the module: its compiled or distributed form.
        """
        x, (windows, mask) = batch.x, batch.model_input()
        keywords = {"mask": mask} if mask is not None and self._takes_mask else {}
        try:
            outputs = (self.module if forward is None else forward)(windows, **keywords)
        except Exception as error:
            if is_out_of_memory(error) or isinstance(error, BarstoreError):
                raise
            found: Any = {name: tuple(each.x.shape) for name, each in batch.inputs().items()}
            found = found if batch.contexts else found[MAIN]
            raise self._model_error(f"on windows of {found}", error) from error
        shape = (len(x), *self._output_shape)
        shapes = [shape, (*shape, 1)] + [shape[1:]] * (len(x) == 1)  # the last is from squeeze()
        if not isinstance(outputs, torch.Tensor) or outputs.shape not in shapes:
            found = tuple(outputs.shape) if isinstance(outputs, torch.Tensor) else type(outputs)
            each = f" and horizon, as {shape}" if self._output_shape else ""
            raise SettingsError(
                f"{self.name} returns {found} for {len(x)} windows; return one score per "
                f"window{each}"
            )
        return outputs.reshape(shape).float()

    def weights(self) -> Tensors:
        """Return the state dict, copied to the CPU.

        The copies are needed because safetensors saves neither views nor tied tensors.
        """
        state = self.module.state_dict()
        for name, value in state.items():
            if not torch.is_tensor(value):
                raise SettingsError(f"{name} in the state dict of {self.name} must be a tensor")
        return {name: value.to("cpu", copy=True).contiguous() for name, value in state.items()}

    def load_weights(self, weights: Tensors) -> None:
        """Load a state dict. Raise `SettingsError` if its names or shapes do not match."""
        try:
            self.module.load_state_dict(weights)
        except RuntimeError as error:
            raise SettingsError(
                f"the run's weights do not fit {self.name}: {str(error).splitlines()[1].strip()}; "
                "give the same model as in training"
            ) from None


def _import_class(name: str) -> type[nn.Module]:
    """Import the model class that "module:Class" or "path/file.py:Class" names."""
    location, _, class_name = name.rpartition(":")
    is_file = location.endswith(".py")
    # The `barstore` command, unlike `python -m`, does not search the working folder.
    folder = str(Path(location).absolute().parent if is_file else Path.cwd())
    sys.path.insert(0, folder)
    try:
        module = _import_file(location) if is_file else importlib.import_module(location)
        cls = attrgetter(class_name)(module)
    except Exception as error:
        raise SettingsError(
            f"cannot import --model {name}: {error}; give module:Class or path/file.py:Class"
        ) from error
    finally:
        sys.path.remove(folder)
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        raise SettingsError(f"--model {name} is not a subclass of torch.nn.Module; name one")
    return cls


def _import_file(file: str) -> ModuleType:
    """Import a file under a name made from its path, since two folders may each have a model.py."""
    name = f"barstore_model_{xxhash.xxh3_64_hexdigest(os.fsencode(Path(file).absolute()))}"
    spec: Any = importlib.util.spec_from_file_location(name, file)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
