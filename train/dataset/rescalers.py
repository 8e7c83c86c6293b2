"""Rescale gathered windows: by `--window-norm`, or to the statistics of a walk-forward fold.

Overlapping windows share their rows in the store, so these changes cannot be stored. They are made
to each batch. A rescaler holds numpy arrays, and a gatherer moves `coefficients` to its device.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from barstore.errors import SettingsError
from barstore.formatting import listed
from barstore.kernels import kernels
from barstore.options import names, parsed
from barstore.store.base.units import Ints
from barstore.store.format.feature_kinds import is_price
from barstore.store.format.manifest import Stats
from barstore.store.format.schema import StoredSettings
from barstore.store.stats.refit_stats import Renormaliser

_METHODS = ("relative", "zscore", "none")
_MAX_ZSCORE = 5.0
_standardise: Any = getattr(kernels, "standardise", None)  # there is no numpy version


@dataclass(frozen=True, eq=False)
class RelativePrices:
    """Turns the stored prices of each window into `price / close(decision) - 1`."""

    coefficients: NDArray[np.float64] | torch.Tensor
    """Three rows of one number per feature: is_price, mean and std. Other features have 0, 0, 1."""
    close_column: int
    close_mean: float
    close_std: float

    @classmethod
    def of(
        cls, prices: list[str], features: list[str], stats: Stats, log1p: list[str], where: object
    ) -> Self:
        """Return the rescaler for these prices. Raise if they cannot be recovered."""
        if "close" not in features:
            raise SettingsError(f"relative needs close, and {where} lacks it; add it to --features")
        close, is_changed = features.index("close"), np.isin(features, log1p)
        if stats.clip is not None:
            is_changed |= stats.clip < np.inf
        if changed := [n for n in np.array(features)[is_changed] if n in ("close", *prices)]:
            raise SettingsError(
                f"relative needs the original prices, but {where} has --log1p or --clip on "
                f"{listed(changed)}; build it with those flags on other features only"
            )
        chosen = np.isin(features, prices)
        rows = (chosen, np.where(chosen, stats.mean, 0), np.where(chosen, stats.std, 1))
        return cls(np.array(rows), close, float(stats.mean[close]), float(stats.std[close]))

    def rescale(self, windows: torch.Tensor, mask: torch.Tensor | None) -> None:
        """Change `windows` in place. The prices become 0 where the close is not positive."""
        chosen, mean, std = torch.as_tensor(self.coefficients)
        close = windows[:, -1:, self.close_column, None].double() * self.close_std + self.close_mean
        inverse = torch.where(close > 0, 1 / close, 0)
        scale = torch.where(chosen > 0, std * inverse, 1).float()
        shift = (chosen * (mean - close) * inverse).float()
        torch.addcmul(shift, windows, scale, out=windows)


@dataclass(frozen=True, eq=False)
class OtherStats:
    """Turns windows normalised by the store's statistics into windows normalised by others."""

    coefficients: NDArray[np.float32] | torch.Tensor
    """Four rows of one number per feature: the scale, the shift, and the value that stands for a
    missing one (`--missing mean`) before and after. The third is NaN where there is none."""
    has_missing: bool

    @classmethod
    def of(cls, change: Renormaliser, methods: list[str | None]) -> Self:
        """Return the rescaler that makes this `change`. `methods` are those of `--window-norm`.

        Features that have one need no statistics, and converting them would only round them again.
        """
        rows = np.array([change.scale, change.shift, change.old_fills, change.new_fills], "f4")
        for column, method in enumerate(methods):
            if method:
                new_fill = (change.new_fills - change.shift)[column] / change.scale[column]
                rows[:, column] = 1, 0, rows[2, column] if method == "zscore" else np.nan, new_fill
        return cls(rows, not np.isnan(rows[2]).all())

    def rescale(self, windows: torch.Tensor, mask: torch.Tensor | None) -> None:
        """Change `windows` in place."""
        scale, shift, old_missing, new_missing = torch.as_tensor(self.coefficients)
        is_missing = windows == old_missing if self.has_missing else None
        torch.addcmul(shift, windows, scale, out=windows)
        if is_missing is not None:
            torch.where(is_missing, new_missing, windows, out=windows)


@dataclass(frozen=True, eq=False)
class ZScores:
    """Standardises some features by the mean and population deviation of each window's bars."""

    coefficients: NDArray[np.bool_] | torch.Tensor
    """Whether each feature is standardised."""

    @staticmethod
    def has_kernel(rows: torch.Tensor) -> bool:
        """Return whether `copy` can read these rows."""
        return _standardise is not None and rows.is_cpu

    def copy(
        self, rows: torch.Tensor, starts: Ints, mask: torch.Tensor | None, out: torch.Tensor
    ) -> None:
        """Write the standardised windows that begin at the rows `starts` to `out`."""
        bars = np.full(len(out), out.shape[1]) if mask is None else mask.numpy().sum(1, np.int64)
        chosen = np.asarray(self.coefficients)
        _standardise(rows.numpy(), starts, bars, chosen, _MAX_ZSCORE, out.numpy())

    def rescale(self, windows: torch.Tensor, mask: torch.Tensor | None) -> None:
        """Change `windows` in place. Distances from the last bar make a constant exactly 0."""
        if self.has_kernel(windows):
            self.copy(windows, np.arange(len(windows)) * windows.shape[1], mask, windows)
            return
        weights = torch.ones_like(windows[:1, :, :1]) if mask is None else mask[..., None]
        values = (windows.double() - windows[:, -1:]).mul_(weights)
        count = weights.sum(1, keepdim=True)
        values.sub_(values.sum(1, keepdim=True) / count).mul_(weights)
        deviation = (values.square().sum(1, keepdim=True) / count).sqrt()
        values.div_(deviation.where(deviation > 0, 1)).clamp_(-_MAX_ZSCORE, _MAX_ZSCORE)
        torch.where(torch.as_tensor(self.coefficients), values.float(), windows, out=windows)


Rescaler = RelativePrices | OtherStats | ZScores


def window_methods(setting: object, features: Mapping[str, list[str]]) -> dict[str, dict[str, str]]:
    """Return each input's features that `--window-norm` scales, with their methods.

    `features` has the features of each input. `relative` without a name applies to the prices.
    """
    items: tuple[str, ...] = () if setting is None else parsed("--window-norm", setting, names)
    given = {item.rpartition("=")[0].strip(): item.rpartition("=")[2].strip() for item in items}
    known = [*dict.fromkeys(name for each in features.values() for name in each)]
    if wrong := [method for method in given.values() if method not in _METHODS]:
        raise SettingsError(
            f"--window-norm has no method {wrong[0]!r}; choose from {listed(_METHODS)}, as in "
            "zscore or zscore,volume=none"
        )
    if wrong := [name for name in given if name and name not in known]:
        raise SettingsError(
            f"--window-norm names no feature {wrong[0]!r}; choose from {listed(known)}"
        )
    default = given.get("", "none")
    if default == "relative" and not any(map(is_price, known)):
        raise SettingsError("relative needs close, and the store lacks it; add it to --features")

    def method_of(name: str) -> str:
        return given.get(name, "none" if default == "relative" and not is_price(name) else default)

    return {
        input_name: {name: method_of(name) for name in each if method_of(name) != "none"}
        for input_name, each in features.items()
    }


def rescalers_of(
    methods: Mapping[str, str],
    settings: StoredSettings,
    stored: Stats,
    stats: Stats | None = None,
    where: object = "the store",
) -> tuple[Rescaler, ...]:
    """Return what turns an input's stored windows into those of its `methods` and of `stats`."""
    features, rescalers = settings.features, list[Rescaler]()
    if prices := [name for name in methods if methods[name] == "relative"]:
        rescalers.append(RelativePrices.of(prices, features, stored, settings.log1p, where))
    if stats is not None:
        change = Renormaliser.between(stored, stats, settings.missing == "mean")
        rescalers.append(OtherStats.of(change, [*map(methods.get, features)]))
    if "zscore" in methods.values():
        rescalers.append(ZScores(np.array([methods.get(name) == "zscore" for name in features])))
    return tuple(rescalers)


def on_device(rescalers: Iterable[Rescaler], device: torch.device) -> list[Rescaler]:
    """Return copies of the rescalers for windows on `device`."""
    return [
        replace(each, coefficients=torch.as_tensor(each.coefficients, device=device))
        for each in rescalers
    ]


def rescale(x: torch.Tensor, mask: torch.Tensor | None, rescalers: Sequence[Rescaler]) -> None:
    """Apply rescalers of the same device to a contiguous batch, in place. Padding stays 0."""
    mask = mask.to(x.device, non_blocking=True) if mask is not None and rescalers else None
    for rescaler in rescalers:
        rescaler.rescale(x, mask)
    if mask is not None:
        x.mul_(mask[..., None])
