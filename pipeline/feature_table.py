"""`barstore.features`: the values of joined and derived features, without a store."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Unpack, overload

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from barstore.atomic_write import nearest_folder, staged_file
from barstore.errors import OutputError, SettingsError
from barstore.options import StrPath, parsed, path
from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.bars.rewrite import bar_ranges
from barstore.pipeline.builder.plan import BuildPlan, plan_build
from barstore.pipeline.builder.resume import temporary_workspace
from barstore.pipeline.builder.stages import add_features, read_clean_bars
from barstore.pipeline.settings.build_options import BuildSettings
from barstore.pipeline.settings.keywords import FeatureOptions
from barstore.pipeline.sources.open_sources import Source
from barstore.store.base.arrow_numpy import from_numpy, from_texts
from barstore.store.base.sorted_arrays import ranges
from barstore.store.base.units import Floats
from barstore.store.time.clock import day_number

_KEYS = {"date": pa.timestamp("us"), "instrument": pa.string()}


@overload
def features(
    source: Source,
    out: None = ...,
    *,
    config: StrPath | None = ...,
    overwrite: bool = ...,
    **options: Unpack[FeatureOptions],
) -> pa.Table: ...
@overload
def features(
    source: Source,
    out: StrPath,
    *,
    config: StrPath | None = ...,
    overwrite: bool = ...,
    **options: Unpack[FeatureOptions],
) -> Path: ...
def features(
    source: Source,
    out: StrPath | None = None,
    *,
    config: StrPath | None = None,
    overwrite: bool = False,
    **options: Unpack[FeatureOptions],
) -> pa.Table | Path:
    """Return the features of each bar as an Arrow table, or write them to the Parquet file `out`.

    The keywords are those of `barstore.build`, such as `derive={"step": "delta(close, 1)"}`. The
    columns are `date` (the bar's local time), `instrument` and the features, and the rows are
    ordered by instrument and time. Values are float64, before any filling, log1p or normalising,
    and null where they are missing. With `window_of="decisions"`, only decision bars have a row,
    and with `where`, only the bars at which it is true. A table must fit in memory, whereas a
    file is written within `memory`.
    """
    settings = BuildSettings.of(options, config)
    if settings.window.at and not settings.window.window_of:
        raise SettingsError(
            'at= chooses decision bars; add window_of="decisions" to get only those'
        )
    target: Path | None = None if out is None else parsed("out", out, path)
    if target and target.suffix.lower() != ".parquet":
        raise OutputError(f"{target} must end in .parquet")
    if target and target.exists() and not overwrite:
        raise OutputError(f"{target} exists; choose another path, or give overwrite=True")
    scratch = nearest_folder(target) if target else Path(tempfile.gettempdir())
    with plan_build(source, settings, scratch) as plan, temporary_workspace(plan, scratch) as space:
        market = read_clean_bars(replace(plan, needs_labels=False), space)
        if taken := _KEYS.keys() & set(names := market.window.features or ()):
            raise SettingsError(f"the table has its own column {min(taken)}; rename that feature")
        every = None if market.window.window_of else 1
        window = replace(market.window, missing="drop", every=every)  # which fills nothing
        market = replace(market, settings=replace(market.settings, window=window))
        schema = pa.schema(_KEYS | dict.fromkeys(names, pa.float64()))
        batches = _batches(plan, add_features(plan, space, market), schema)
        if target:
            with staged_file(target) as partial, pq.ParquetWriter(partial, schema) as writer:
                for batch in batches:
                    writer.write_batch(batch)
        result = target or pa.Table.from_batches(batches, schema)
    plan.diagnostics.issue_warnings()
    return result


def _batches(plan: BuildPlan, market: MarketData, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    """Yield the rows from --start on, of the members of --universe, that --where chooses."""
    bars, start, names = market.window_bars, market.settings.read.start, market.bars.instruments
    held = market.rows.features if market.rows else market.columns.values
    columns, texts = [held.index(name) for name in market.window.features or ()], from_texts(names)
    ids = plan.universe.ids(names) if plan.universe else None
    for instruments, first, counts in bar_ranges(bars, plan.budget.chunk_rows // 2):
        rows, owner = bars.take(ranges(first, counts)), np.repeat(instruments, counts)
        days = bars.days.of_local(local := bars.days.clock.local(rows.times()))
        wanted = days >= (day_number(start) if start else days.min())
        if plan.universe and ids is not None:
            wanted &= plan.universe.holds(ids[owner], days)
        if market.rows and market.window.where:
            wanted &= ~market.rows.rejected(rows)
        if len(kept := np.flatnonzero(wanted)):
            keys = (
                from_numpy(local[kept], _KEYS["date"]),
                texts.take(from_numpy(owner[kept], pa.int64())),
            )
            values = map(_with_nulls, rows.subset(kept).columns(columns))
            yield pa.RecordBatch.from_arrays([*keys, *values], schema=schema)


def _with_nulls(values: Floats) -> pa.Array:
    valid = np.packbits(~np.isnan(values), bitorder="little")
    return pa.Array.from_buffers(pa.float64(), len(values), [*map(pa.py_buffer, (valid, values))])
