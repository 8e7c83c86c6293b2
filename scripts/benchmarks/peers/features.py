"""Compute the features of bench_features.py with another tool.

    features.py polars|qlib|qlib-prepare|kunquant BARS OUT

This file imports nothing of barstore, so it can run in an environment of its own.
"""

import os
import sys
from pathlib import Path

CORES = len(os.sched_getaffinity(0))
SPANS = (5, 20, 60, 120, 240)
MIXED = {"_step": "close / lag(close, 1) - 1"} | {
    f"{name}{span}": text
    for span in SPANS
    for name, text in {
        "mean": f"mean(close, {span}) / close",
        "std": f"std(_step, {span})",
        "max": f"max(high, {span}) / close",
        "cov": f"cov(_step, volume, {span})",
        "rank": f"cs_rank(close / lag(close, {span}))",
        "zscore": f"cs_zscore(mean(volume, {span}))",
    }.items()
}
PRICES = ["open", "high", "low", "close", "volume", "vwap"]


def with_polars(bars: Path, out: Path) -> None:
    """Write MIXED as float32."""
    import polars as pl

    close, high, volume, step = map(pl.col, ("close", "high", "volume", "_step"))
    own, across = {}, {}
    for span in SPANS:
        own |= {
            f"mean{span}": close.rolling_mean(span) / close,
            f"std{span}": step.rolling_std(span),
            f"max{span}": high.rolling_max(span) / close,
            f"cov{span}": pl.rolling_cov(step, volume, window_size=span),
            f"rank{span}": close / close.shift(span),
            f"zscore{span}": volume.rolling_mean(span),
        }
        ranked, scaled = pl.col(f"rank{span}"), pl.col(f"zscore{span}")
        across[f"rank{span}"] = ranked.rank() / ranked.count()
        across[f"zscore{span}"] = (scaled - scaled.mean()) / scaled.std()
    (
        pl.scan_parquet(bars)
        .select("date", "instrument", close, high, volume.cast(pl.Float64))
        .sort("instrument", "date")
        .with_columns(_step=(close / close.shift(1) - 1).over("instrument"))
        .with_columns(**{name: value.over("instrument") for name, value in own.items()})
        .with_columns(**{name: value.over("date") for name, value in across.items()})
        .select("date", "instrument", pl.col(list(own)).cast(pl.Float32))
        .collect()
        .write_parquet(out, compression="uncompressed")
    )


def prepare_for_qlib(bars: Path, out: Path) -> None:
    """Write daily bars in qlib's own format, where a suspended day is a row of NaN."""
    import numpy as np
    import pandas as pd

    frame = pd.read_parquet(bars)
    frame["date"] = frame["date"].dt.normalize()
    calendar, listings = pd.DatetimeIndex(np.unique(frame["date"])), []
    for name, rows in frame.groupby("instrument", observed=True):
        first, last = calendar.searchsorted([rows["date"].min(), rows["date"].max()])
        rows = rows.set_index("date").reindex(calendar[first : last + 1])
        listings.append(f"{name}\t{calendar[first]:%F}\t{calendar[last]:%F}")
        (folder := out / "features" / name.lower()).mkdir(parents=True, exist_ok=True)
        for column in PRICES:
            np.append(first, rows[column]).astype("<f4").tofile(folder / f"{column}.day.bin")
    for path, lines in {
        out / "instruments" / "all.txt": listings,
        out / "calendars" / "day.txt": calendar.strftime("%F"),
    }.items():
        path.parent.mkdir(exist_ok=True)
        path.write_text("\n".join(lines))


def with_qlib(prepared: Path, out: Path) -> None:
    """Write qlib's own Alpha158, computed on all cores."""
    import qlib
    from qlib.contrib.data.loader import Alpha158DL
    from qlib.data import D

    qlib.init(provider_uri=str(prepared), kernels=CORES)
    formulas, names = Alpha158DL.get_feature_config()
    frame = D.features(D.instruments("all"), formulas).set_axis(names, axis=1)
    frame.rename_axis(["instrument", "date"]).reset_index().to_parquet(out, compression=None)


def with_kunquant(bars: Path, out: Path) -> None:
    """Write KunQuant's own Alpha158. Its compiled library is kept beside `out` for later runs."""
    import numpy as np
    import pandas as pd
    from KunQuant.Driver import KunCompilerConfig
    from KunQuant.jit import cfake
    from KunQuant.Op import Builder, Input, Output
    from KunQuant.predefined.Alpha158 import AllData
    from KunQuant.runner import KunRunner
    from KunQuant.Stage import Function

    folder = out.parent / "kunquant"
    if not any(folder.rglob("*.so")):
        with (builder := Builder()):
            given = {name: Input(name) for name in PRICES}
            data = AllData(**given)
            data.vwap = given["vwap"]
            price = {
                "windows": [0],
                "feature": [(n, given[n]) for n in ("open", "high", "low", "vwap")],
            }
            for value, name in zip(
                *data.build({"kbar": {}, "price": price, "rolling": {}}), strict=True
            ):
                Output(value, name)
        layout = KunCompilerConfig(input_layout="TS", output_layout="TS")
        folder.mkdir(exist_ok=True)
        functions = [("alpha158", Function(builder.ops), layout)]
        cfake.compileit(functions, "alpha158", cfake.CppCompilerConfig(), str(folder), True, False)
    library = KunRunner.Library.load(str(next(folder.rglob("*.so"))))
    wide = pd.read_parquet(bars).pivot(index="date", columns="instrument", values=PRICES)
    inputs = {name: np.ascontiguousarray(wide[name], np.float32) for name in PRICES}
    threads = KunRunner.createMultiThreadExecutor(CORES)
    values = KunRunner.runGraph(threads, library.getModule("alpha158"), inputs, 0, len(wide))
    index = pd.MultiIndex.from_product([wide.index, wide["close"].columns])
    frame = pd.DataFrame({name: array.ravel() for name, array in values.items()}, index)
    frame.reset_index().to_parquet(out, compression=None)


if __name__ == "__main__":
    tools = {"polars": with_polars, "qlib": with_qlib, "qlib-prepare": prepare_for_qlib}
    tools["kunquant"] = with_kunquant
    tools[sys.argv[1]](Path(sys.argv[2]), Path(sys.argv[3]))
