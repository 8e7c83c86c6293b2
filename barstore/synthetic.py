"""Generate a small synthetic market in which one column predicts the next day's return."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

BARS_A_DAY = 16
_MINUTES = np.r_[585:691:15, 795:901:15].astype("m8[m]")  # 09:45 to 11:30, 13:15 to 15:00


def write_market(folder: Path, *, instruments: int, days: int, seed: int) -> list[str]:
    """Create `folder`, write one Parquet file of bars per trading day, and return the dates.

    Each instrument has a hidden buying pressure each day, which moves its price on the next day.
    The `imbalance` of each bar is that pressure plus strong noise.
    """
    folder.mkdir()
    rng = np.random.default_rng(seed)
    shape = (instruments, BARS_A_DAY)
    names = np.repeat([f"SYN{number:03d}" for number in range(instruments)], BARS_A_DAY)
    calendar = np.busday_offset(np.datetime64("2024-01-02"), np.arange(days))
    price, pressure = rng.lognormal(3, 0.3, (instruments, 1)), np.zeros((instruments, 1))
    for day in calendar:
        steps = 0.01 * pressure / BARS_A_DAY + rng.normal(0, 0.003, shape)
        close = price * np.exp(steps.cumsum(axis=1))
        open_ = np.hstack([price, close[:, :-1]])
        price, pressure = close[:, -1:], rng.normal(size=(instruments, 1))
        prices = {
            "open": open_,
            "high": np.maximum(open_, close) * (1 + rng.exponential(5e-4, shape)),
            "low": np.minimum(open_, close) * (1 - rng.exponential(5e-4, shape)),
            "close": close,
        }
        bars = {
            "date": np.tile((day + _MINUTES).astype("M8[us]"), instruments),
            "instrument": names,
            **{name: values.round(2).ravel() for name, values in prices.items()},
            "volume": rng.lognormal(10, 1, shape).astype(np.int64).ravel(),
            "imbalance": np.tanh(0.15 * pressure + rng.normal(0, 0.3, shape)).round(3).ravel(),
        }
        pq.write_table(pa.table(bars), folder / f"{day}.parquet")
    return [str(day) for day in calendar]
