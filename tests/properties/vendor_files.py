"""Write bars in the way that a mix of options describes."""

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq

from properties.random_market import DAY, MINUTE, VALUES


def write_bars(mix, bars, folder):
    """Write the bars into a new folder, and return the source to give to barstore.

    Any two rows have the same order in each folder that holds both, as --duplicates needs.
    """
    if mix.row_order != "time":
        bars = bars.sort_values(
            "rank" if mix.row_order == "random" else "instrument", kind="stable"
        )
    columns = _time_columns(mix, bars)
    if not mix.instrument_pattern:
        columns[mix.instrument_column or "symbol"] = pa.array(bars["instrument"], pa.string())
    for name in VALUES:
        values = bars[name].to_numpy()
        if mix.na_values == "-999":
            values = np.where(np.isnan(values), -999, values)
        columns["px" if mix.rename and name == "close" else name] = values
    table = pa.table(columns)
    if mix.container == "frame":
        return table.to_pandas()
    folder.mkdir()
    if mix.container == "duckdb":
        with duckdb.connect(path := folder / "market.duckdb") as database:
            database.from_arrow(table).create(mix.table)
            database.execute("CREATE TABLE bars AS SELECT 1 AS decoy")
        return path
    keys = np.zeros(len(bars), int)
    if mix.instrument_pattern or mix.file_for_each == "instrument":
        keys = bars["instrument"].to_numpy()
    elif mix.file_for_each == "week":
        keys = bars["day"].to_numpy("M8[W]").astype(int)
    for key in set(keys) or ["none"]:
        _write_file(mix, table.filter(keys == key), folder / f"of_{key}_part.{mix.container}")
    return folder


def write_side_table(table, path):
    """Write a table of labels or members, without the column `day`, and return the path."""
    table = table.drop(columns="day", errors="ignore")
    if path.suffix == ".csv":
        table.to_csv(path, index=False)
    else:
        table.to_parquet(path, index=False)
    return path


def _time_columns(mix, bars):
    name = mix.time_column or ("time" if mix.seed % 3 or mix.columns else "bar_timestamp")
    instants = bars["instant"].to_numpy("M8[us]")
    if mix.times == "epoch":
        return {name: instants.astype(f"M8[{mix.time_format or 'ms'}]").astype(np.int64)}
    local = mix.market.local(instants)
    if mix.times == "zoned" and mix.is_text:
        hours = (local - instants) // (60 * MINUTE)
        texts = zip(np.datetime_as_string(local, "s").tolist(), hours.tolist(), strict=True)
        return {name: pa.array([f"{text}{hour:+03}:00" for text, hour in texts], pa.string())}
    if mix.times == "zoned":
        return {name: pa.array(instants).cast(pa.timestamp("us", mix.market.zone))}
    if mix.trading_dates:
        local = bars["day"].to_numpy("M8[us]") + (local - local.astype("M8[D]"))
    if mix.time_format == "excel":
        return {name: (local - np.datetime64("1899-12-30")) / DAY}
    if name == "d,t":
        patterns = {"d": "%Y-%m-%d", "t": "%H:%M"}
    elif mix.time_format or mix.is_text:
        patterns = {name: mix.time_format or "%Y-%m-%d %H:%M:%S"}
    else:
        return {name: local}
    texts = {key: pd.DatetimeIndex(local).strftime(form) for key, form in patterns.items()}
    if mix.seed % 2 and not mix.time_format:  # without padding, as in 2024-3-4 9:5:0
        texts = {
            key: text.str.replace(r"\b0(\d)", r"\1", regex=True) for key, text in texts.items()
        }
    return {key: pa.array(text, pa.string()) for key, text in texts.items()}


def _write_file(mix, table, path):
    if mix.container == "parquet":
        pq.write_table(table, path, 256, use_deprecated_int96_timestamps=bool(mix.int96))
    elif mix.container == "arrow":
        pyarrow.feather.write_feather(table, path)
    else:
        separator = {None: ",", "tab": "\t"}.get(mix.separator, mix.separator)
        rows = zip(*(_cells(mix, column) for column in table.columns), strict=True)
        lines = [*([] if mix.columns else [table.column_names]), *rows]
        text = "".join(separator.join(line) + "\n" for line in lines)
        path.write_text(text, mix.encoding or "utf-8")


def _cells(mix, column):
    cells = list(map(str, column.to_pylist()))
    if not pa.types.is_floating(column.type):
        return cells
    mark, missing = "," if mix.decimal == "comma" else ".", mix.na_values or ""
    return [missing if cell == "nan" else cell.replace(".", mark) for cell in cells]
