"""The built-in models that read a sample as one row of numbers: linear, ridge and LightGBM."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from barstore.errors import InputError, SettingsError
from barstore.formatting import size
from barstore.machine import available_memory
from barstore.train.dataset.batch import MAIN, Batch, Input

_VALUES_AT_ONCE = 1 << 21
_VALUES_THAT_CHOOSE_BINS = 1 << 23
_OBJECTIVES = {"mse": "regression", "huber": "huber", "bce": "cross_entropy"}
_LIGHTGBM_DEFAULTS = {
    "feature_fraction": 0.7,  # this also makes the seeds differ
    "alpha": 1.0,  # the delta of the Huber loss
    "deterministic": True,
    "force_col_wise": True,  # the other layout doubles the memory
    "verbosity": -1,
}


def as_rows(windows: Input) -> torch.Tensor:
    """Return each sample as one row: the main store's bars, then each context's, sorted by name."""
    if isinstance(windows, torch.Tensor):
        return windows.flatten(1)
    names = [MAIN, *sorted(windows.keys() - {MAIN})]
    return torch.cat([windows[name].flatten(1) for name in names], 1)


class Flat(nn.Module):
    """The base of models that read `as_rows`. They need no mask, because padding is zeros."""

    def __init__(self, *, lookback: int, features: int) -> None:
        super().__init__()
        self.columns = lookback * features

    @property
    def rows_at_once(self) -> int:
        """The number of samples in a batch for fitting."""
        return max(_VALUES_AT_ONCE // self.columns, 1)


class Linear(Flat):
    """A linear model with one weight for each feature of each bar."""

    def __init__(self, *, lookback: int, features: int, outputs: int = 1) -> None:
        super().__init__(lookback=lookback, features=features)
        self.head = nn.Linear(self.columns, outputs)
        nn.init.zeros_(self.head.bias)
        nn.init.normal_(self.head.weight, std=0.01 / self.columns**0.5)

    def forward(self, windows: Input, mask: Input | None = None) -> torch.Tensor:
        """Return one output per window."""
        return torch.squeeze(self.head(as_rows(windows)), -1)


class Ridge(Linear):
    """A linear model that is fitted in closed form. Its intercept has no penalty."""

    def __init__(self, *, lookback: int, features: int, penalty: float, outputs: int = 1) -> None:
        super().__init__(lookback=lookback, features=features, outputs=outputs)
        self._penalty = penalty

    def fit(self, batches: Iterable[Batch], output: int) -> float:
        """Fit one `output` in one pass over `batches`, and return its mean squared error.

        Only sums are kept. They are float64, because neighbouring bars are almost equal.
        """
        width = self.columns + 1  # the last column is the target
        if (needed := 4 * 8 * width**2) > available_memory():
            raise SettingsError(
                f"ridge needs {size(needed)} of memory for the {self.columns:,} values of a "
                "sample; use fewer features, a shorter lookback or --model linear"
            )
        products = self.head.weight.new_zeros(width, width, dtype=torch.float64)
        sums, count = torch.zeros_like(products[0]), 0
        for batch in batches:
            target = batch.target.reshape(len(batch.x), -1)[:, output]
            rows = torch.column_stack([as_rows(batch.model_input()[0]), target])
            rows = (rows[~target.isnan()] if batch.target.ndim > 1 else rows).double()
            products.addmm_(rows.T, rows)
            sums, count = sums + rows.sum(0), count + len(rows)
        means = sums / count
        covariance = products.div_(count).addr_(means, means, alpha=-1)
        among_inputs, with_target = covariance[:-1, :-1], covariance[:-1, -1]
        among_inputs.diagonal().add_(self._penalty)
        factor, failed = torch.linalg.cholesky_ex(among_inputs)
        if failed or (factor.diagonal().square() < 1e-12 * among_inputs.diagonal()).any():
            raise InputError("some inputs of ridge are constant or repeat others; raise --penalty")
        weights = torch.cholesky_solve(with_target[:, None], factor)[:, 0]
        self.head.weight.data[output] = weights
        self.head.bias.data[output] = means[-1] - weights @ means[:-1]
        return float(covariance[-1, -1] - weights @ (with_target + self._penalty * weights))


class LightGBM(Flat):
    """Gradient-boosted trees. The state dict holds the bytes of LightGBM's text model."""

    text: torch.Tensor

    def __init__(
        self,
        *,
        lookback: int,
        features: int,
        trees: int,
        leaves: int,
        model_args: Mapping[str, Any] | None,
    ) -> None:
        super().__init__(lookback=lookback, features=features)
        _import_lightgbm()
        self.trees, self._parameters_given = trees, {"num_leaves": leaves, **(model_args or {})}
        self._booster: Any = None
        self.register_buffer("text", torch.zeros(0, dtype=torch.uint8))

    def _load_from_state_dict(self, state: Any, prefix: str, *arguments: Any) -> None:
        """Take a text of any length, and let LightGBM parse it."""
        self.text = state[f"{prefix}text"].to(self.text.device)
        text = self.text.cpu().numpy().tobytes().decode()
        self._booster = _import_lightgbm().Booster(model_str=text)

    def forward(self, windows: Input, mask: Input | None = None) -> torch.Tensor:
        """Return one output per window, or zeros before the trees are fitted."""
        rows = as_rows(windows)
        if self._booster is None:
            return rows.new_zeros(len(rows))
        threads = torch.get_num_threads()
        outputs = self._booster.predict(rows.cpu().numpy(), raw_score=True, num_threads=threads)
        return torch.from_numpy(outputs).to(rows)

    def fit(
        self,
        gather: Callable[[slice], Batch],
        targets: NDArray[np.float32],
        stages: int,
        *,
        loss: str,
        learning_rate: float,
        seed: int,
    ) -> Iterator[float]:
        """Add the trees in equal `stages`. After each, update the model and yield its loss.

        `gather` returns some of the samples. LightGBM keeps about one byte of each value.
        """
        lightgbm = _import_lightgbm()
        defaults = _LIGHTGBM_DEFAULTS | {
            "objective": _OBJECTIVES[loss],
            "learning_rate": learning_rate,
            "min_data_in_leaf": min(len(targets) // 20 + 1, 100),  # LightGBM's 20 would fit noise
            "seed": seed % 2**31,
            "num_threads": torch.get_num_threads(),
            "bin_construct_sample_cnt": min(
                _VALUES_THAT_CHOOSE_BINS // self.columns + 999, 200_000
            ),
        }
        parameters = defaults | _by_main_name(self._parameters_given)
        lightgbm.Sequence.register(_BatchRows)
        rows = _BatchRows(gather, len(targets), self.rows_at_once)
        labels = (targets + 1) / 2 if loss == "bce" else targets
        try:
            booster = lightgbm.Booster(
                parameters, lightgbm.Dataset(rows, labels, params=parameters)
            )
            for stage in np.array_split(range(self.trees), stages):
                for _ in stage:
                    booster.update()
                text = bytearray(booster.model_to_string().encode())
                self.load_state_dict({"text": torch.frombuffer(text, dtype=torch.uint8)})
                yield float(booster.eval_train()[0][2])
        except lightgbm.basic.LightGBMError as error:
            reason = str(error).partition("\n")[0]
            raise SettingsError(f"LightGBM failed ({reason}); check --model-args") from None


class _BatchRows:
    """The samples as a `lightgbm.Sequence`, so that they are never all in memory as floats."""

    def __init__(self, gather: Callable[[slice], Batch], count: int, batch_size: int) -> None:
        self._gather, self._count, self.batch_size = gather, count, batch_size
        self._block_number, self._block = -1, np.empty((0, 0), np.float32)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, items: int | slice) -> NDArray[np.floating]:
        """Return a block of rows, or one row. LightGBM asks for single rows in rising order."""
        if isinstance(items, slice):
            return as_rows(self._gather(items).model_input()[0]).numpy()
        number, row = divmod(int(items), self.batch_size)
        if number != self._block_number:
            block = self[number * self.batch_size : (number + 1) * self.batch_size]
            self._block_number, self._block = number, block.astype(np.float32, copy=False)
        return np.array(self._block[row], np.float64)


def _by_main_name(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Return LightGBM's parameters without aliases. Raise for one that it would pass over."""
    aliases = _import_lightgbm().basic._ConfigAliases._get_all_param_aliases()
    main_names = {alias: name for name, others in aliases.items() for alias in others}
    flags = {"num_iterations": "--trees", "early_stopping_round": "--patience", "seed": "--seed"}
    flags |= {"metric": "--loss"}
    for name in parameters:
        if name not in main_names:
            raise SettingsError(f"LightGBM has no parameter {name!r}; correct --model-args")
        if main_names[name] in flags:
            raise SettingsError(f"give {flags[main_names[name]]}, not {name} in --model-args")
    return {main_names[name]: value for name, value in parameters.items()}


def _import_lightgbm() -> ModuleType:
    try:
        import lightgbm
    except (ImportError, OSError) as error:
        raise SettingsError(
            f"the model lightgbm needs the lightgbm package ({error}); install barstore's "
            "lightgbm extra"
        ) from None
    return lightgbm
