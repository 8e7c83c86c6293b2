"""`inspect --window`: trace one window of a store back to its bars."""

import datetime as dt
from dataclasses import replace
from typing import Any

import numpy as np

from barstore.errors import BarstoreError, InputError, SettingsError
from barstore.formatting import listed
from barstore.pipeline.audit.findings import source_values
from barstore.pipeline.audit.rebuild import Rebuilder
from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.builder.stages import add_features, read_clean_bars
from barstore.pipeline.sources.open_sources import Source
from barstore.pipeline.windows.chunks import Chunk, LoadedChunk
from barstore.pipeline.windows.labels.kinds import labeller_class
from barstore.pipeline.windows.labels.labeller import Decisions
from barstore.pipeline.windows.window_set import WithheldLabels
from barstore.store.base.sorted_arrays import search
from barstore.store.base.units import Floats
from barstore.store.format.index import SPLITS
from barstore.store.reader import Store
from barstore.store.time.clock import day_number, day_text

Facts = dict[str, Any]


def trace_window(store: Store, name: str, source: Source = None) -> Facts:
    """Describe the window INSTRUMENT@TIME, with the JSON keys that docs/reference.md lists.

    A store has neither the times of a window's bars, nor which values were filled, nor the prices
    of a label. These come from the sources, and are None if those cannot be read.
    """
    number, entries = _find(store, name), store.entries
    bars = store.lookback if entries.bars is None else int(entries.bars[number])
    values = source_values(store, store.windows([number])[0, -bars:])
    no_trade = dict.fromkeys(("entry_time", "entry_price", "exit_time", "exit_price"))
    labels = _as_json(np.array([store.labels(horizon)[number] for horizon in store.horizons]))
    facts: Facts = {
        "store": str(store.path),
        "window": number,
        "instrument": store.instruments[entries.instrument[number]],
        "time": str(entries.time[number].item()),
        "date": day_text(entries.date[number]),
        "split": SPLITS[entries.split[number]],
        "features": store.features,
        "padding": store.lookback - bars,
        "values": values.tolist(),
        "times": None,
        "filled": None,
        "labels": [
            {"horizon": horizon, "label": label, **no_trade}
            for horizon, label in zip(store.horizons, labels, strict=True)
        ],
        "warnings": [],
    }
    try:
        facts |= _from_sources(Rebuilder(store, source, {}, None), facts, values)
    except BarstoreError as error:
        facts["warnings"].append(
            "bar times, filled values and label prices need the store's bars, which --source "
            f"names; these values are computed back from the store instead. The reason: {error}"
        )
    return facts


def _find(store: Store, name: str) -> int:
    """Return the number of a window. A date without a time means the day's last window."""
    instrument, _, text = name.rpartition("@")
    try:
        moment = dt.datetime.fromisoformat(text.strip())
    except ValueError:
        moment = None
    if not instrument or moment is None or moment.tzinfo:
        raise SettingsError(
            "--window must be an instrument, @ and a trading day or a local time, such as "
            f"'{store.instruments[store.entries.instrument[-1]]}@{store.entries.time[-1].item()}',"
            f" not {name!r}"
        )
    if instrument not in store.instruments:
        raise SettingsError(
            f"{store.path} has no window of {instrument!r}; it has {listed(store.instruments, 5)}"
        )
    store.check_entries()
    numbers = np.flatnonzero(store.entries.instrument == store.instruments.index(instrument))
    times, wanted = store.entries.time[numbers], np.datetime64(moment, "us")
    if len(text.strip()) <= len("2024-03-01"):
        found = numbers[store.entries.date[numbers] == day_number(moment.date())]
    else:
        found = numbers[times == wanted]
    if not len(found):
        at = int(times.searchsorted(wanted))
        nearest = " and ".join(str(time) for time in times[max(at - 1, 0) : at + 1].tolist())
        raise SettingsError(f"{instrument} has no window at {text}; the nearest: {nearest}")
    return int(found[-1])


def _from_sources(rebuilder: Rebuilder, facts: Facts, stored: Floats) -> Facts:
    """Read the instrument's bars again, without filling them, and return what they add."""
    store, changes = rebuilder.store, {"instruments": [facts["instrument"]]}
    with rebuilder.planned(None, changes, needs_labels=True) as (plan, workspace):
        market = read_clean_bars(plan, workspace)
        unfilled = replace(market.settings, window=replace(market.window, missing="drop"))
        market = add_features(plan, workspace, replace(market, settings=unfilled))
        rows, clock = market.window_bars, market.columns.clock
        owner = np.flatnonzero(np.array(rows.instruments) == facts["instrument"])
        local = int(store.entries.time[facts["window"]].astype(np.int64))
        first, stops = rows.first[owner], rows.stops[owner]
        after = search(lambda at: clock.local(rows.times(at)), first, stops, local + 1)
        if not len(owner) or (count := int(after[0] - first[0])) < len(stored):
            raise InputError("the sources no longer have the bars of this window")
        chunk = Chunk(range(owner[0], owner[0] + 1), len(stored), count - len(stored), margin=1)
        loaded = LoadedChunk(market, chunk)
        values = loaded.rows.columns(loaded.features).T[loaded.inner]
        times = [clock.text(time) for time in loaded.times[loaded.inner].tolist()]
        filled = np.isnan(values)
        if times[-1] != facts["time"] or not _agree(store, values, facts["window"]):
            raise InputError("the sources no longer give the values of this window")
        labels = facts["labels"]
        if not store.settings.labels:
            labels = _with_trades(market, loaded, labels)
    values = np.where(filled, stored, values)
    return {"values": values.tolist(), "times": times, "filled": filled.tolist(), "labels": labels}


def _agree(store: Store, values: Floats, number: int) -> bool:
    """Return whether the known `values`, once normalised, are those of a stored window."""
    is_log1p, stats = np.isin(store.features, store.settings.log1p), store.stats
    values = np.where(is_log1p, np.sign(values) * np.log1p(abs(values)), values)
    limits = np.inf if stats.clip is None else stats.clip
    expected = np.clip((values - stats.mean) / stats.std, -limits, limits)
    same = np.isclose(store.windows([number])[0, -len(values) :], expected, 1e-3, 1e-3)
    return bool((same | np.isnan(values)).all())


def _with_trades(market: MarketData, loaded: LoadedChunk, labels: list[Facts]) -> list[Facts]:
    """Add the entry and the exit to each known label of the last inner row of `loaded`."""
    row, bars = np.array([loaded.inner.stop - 1]), market.bars
    slots = bars.days.deadlines(market.window.at or ()).ravel().searchsorted(loaded.times[row])
    owner, never = np.array([loaded.instruments.start]), np.full(len(bars.counts), 2**62)
    decision = Decisions(loaded, row, owner, slots, never, WithheldLabels())
    labeller, clock = labeller_class(market.window)(market), market.columns.clock
    if not (entry := labeller.entries(decision)):
        return labels
    price, result = float(entry[0][0]), []
    for label, (found, exits) in zip(labels, labeller.each_horizon(decision), strict=True):
        if label["label"] is not None and not np.isclose(found[0], label["label"], 1e-9, 1e-12):
            raise InputError("the sources no longer give the label of this window")
        trade = {
            "entry_time": clock.text(int(entry[1][0])),
            "entry_price": price,
            "exit_time": clock.text(int(exits[0])),
            "exit_price": float(f"{price * (1 + found[0]):.12g}"),
        }
        result.append(label if label["label"] is None else label | trade)
    return result


def _as_json(values: Floats) -> list[float | None]:
    return [None if np.isnan(value) else value for value in values.tolist()]
