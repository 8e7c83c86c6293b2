"""How well scores rank the labels that follow them."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray


def information_coefficients(
    dates: NDArray[Any], scores: NDArray[Any], labels: NDArray[Any]
) -> dict[str, float | None]:
    """Pearson's and Spearman's correlation within each date, averaged over the dates.

    A date on which either side is constant has none. If no date has one, the result is None.
    """
    pairs = pd.DataFrame({"score": scores, "label": labels}, index=dates, dtype="float64").dropna()
    return {
        "ic": _mean_correlation(pairs),
        "rank_ic": _mean_correlation(pairs.groupby(level=0).rank()),
    }


def _mean_correlation(pairs: pd.DataFrame) -> float | None:
    by_date = pairs.groupby(level=0)
    varies = (by_date.max() > by_date.min()).all(axis=1)
    if not varies.any():
        return None
    centred = pairs - by_date.transform("mean")
    products = centred.prod(axis=1).groupby(level=0).sum()[varies]
    squares = (centred**2).groupby(level=0).sum()[varies]
    return float((products / np.sqrt(squares.prod(axis=1))).mean())
