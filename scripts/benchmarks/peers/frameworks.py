"""Build a dataset of each day's last window from Parquet, with qlib or pytorch-forecasting.

    python -m benchmarks.peers.frameworks qlib|pytorch-forecasting MARKET OUT_FILE LOOKBACK

Both normalise over all bars, which matches barstore only when a window is a complete day.
They keep their data in memory. OUT_FILE is written only for the check, and the seconds that this
takes go to OUT_FILE.untimed.
"""

import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from make_market import FEATURES, LOG1P, MINUTES


def read_bars(market: Path) -> pd.DataFrame:
    bars = pd.read_parquet(market)
    bars[LOG1P] = np.log1p(bars[LOG1P])
    return bars.astype(dict.fromkeys(FEATURES, "float32"))


class Qlib:
    """A qlib dataset. A static loader avoids converting the files, and drop_raw avoids a copy."""

    def __init__(self, market: Path, lookback: int) -> None:
        from qlib.data.dataset import TSDatasetH
        from qlib.data.dataset.handler import DataHandlerLP
        from qlib.data.dataset.loader import StaticDataLoader
        from qlib.data.dataset.processor import ZScoreNorm

        bars = read_bars(market).rename(columns={"date": "datetime"})
        span = bars["datetime"].min(), bars["datetime"].max()
        bars["closing"] = bars["datetime"] - bars["datetime"].dt.normalize() == MINUTES[-1]
        bars = bars.set_index(["datetime", "instrument"]).sort_index()
        groups = {"feature": bars[FEATURES], "filter": bars[["closing"]]}
        handler = DataHandlerLP(
            data_loader=StaticDataLoader(pd.concat(groups, axis=1)),
            infer_processors=[ZScoreNorm(*span, fields_group="feature")],
            drop_raw=True,
        )
        del bars, groups
        windows = TSDatasetH(lookback, "filter", handler=handler, segments={"train": span})
        self.dataset = windows.prepare("train", col_set="feature", dtype=np.float32)

    def windows(self, items: list[int]) -> np.ndarray:
        return self.dataset[items]


class Forecasting:
    """A TimeSeriesDataSet. The decoder's one bar ends each window, so the last day has one too."""

    def __init__(self, market: Path, lookback: int) -> None:
        from pytorch_forecasting import TimeSeriesDataSet

        bars = read_bars(market)
        bars["bar"] = bars.groupby("instrument").cumcount()
        every_bar = TimeSeriesDataSet(
            bars.drop(columns="date").assign(label=np.float32(0)),
            time_idx="bar",
            target="label",
            group_ids=["instrument"],
            max_encoder_length=lookback - 1,
            max_prediction_length=1,
            time_varying_unknown_reals=FEATURES,
            target_normalizer=None,
        )
        self.dataset = every_bar.filter(
            lambda index: (index["time_idx_last"] + 1) % len(MINUTES) == 0, copy=False
        )

    def windows(self, items: list[int]) -> np.ndarray:
        return np.stack([self.dataset[item][0]["x_cont"] for item in items])


FRAMEWORKS: dict[str, Any] = {"qlib": Qlib, "pytorch-forecasting": Forecasting}

if __name__ == "__main__":
    name, folder, target, length = sys.argv[1:]
    built = FRAMEWORKS[name](Path(folder), int(length))
    ready, numbers = time.perf_counter(), list(range(len(built.dataset)))
    with Path(target).open("wb") as file:
        for first in range(0, len(numbers), 128):
            file.write(np.ascontiguousarray(built.windows(numbers[first : first + 128]), "float32"))
    Path(f"{target}.untimed").write_text(str(time.perf_counter() - ready))
