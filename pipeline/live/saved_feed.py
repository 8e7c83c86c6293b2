"""Convert a feed to JSON and plain arrays, and back."""

from typing import Any

import numpy as np

from barstore.pipeline.bars.rewrite import BarBlock
from barstore.pipeline.builder.stored_settings import replay
from barstore.pipeline.features.expressions.definitions import read_definitions
from barstore.pipeline.features.expressions.program import compile_program
from barstore.pipeline.features.feature_plan import WHERE
from barstore.pipeline.live.feed import Feed, Recipe
from barstore.pipeline.live.instrument_arrays import Arrays
from barstore.pipeline.live.live_tables import LiveTables
from barstore.pipeline.live.market_clock import MarketClock
from barstore.pipeline.live.recent_windows import LiveRows
from barstore.pipeline.sources.parsing.utc_offsets import UtcOffsets
from barstore.store.format.manifest import Stats
from barstore.store.tail import BarInterval
from barstore.store.time.clock import Clock
from barstore.store.time.trading_days import DayRule

_PLAIN = ("is_context", "bar_seconds")
_NAMES = ("values", "members", "needed")
_TIMES = ("latest", "now", "open_from")


def save_feed(feed: Feed) -> tuple[dict[str, Any], dict[str, Arrays]]:
    """Return the JSON record of a feed, and its arrays in groups. They are not copies."""
    recipe, market, pending, rule = feed.recipe, feed.market, feed.pending, feed.market.rule
    tables, table_arrays = feed.tables.saved()
    record = {
        "settings": recipe.settings.to_json(),
        "stats": recipe.stats.to_json(),
        "outputs": recipe.program and recipe.program.outputs,
        **{name: getattr(recipe, name) for name in _PLAIN + _NAMES},
        **{name: getattr(market, name) for name in _TIMES},
        "instruments": feed.instruments,
        "interval": market.interval,
        "clock": [market.clock.zone, market.clock.changes, market.clock.adopted],
        "rule": [
            rule.start,
            bool(rule.closed),
            None if rule.known is None else rule.known.tolist(),
        ],
        "day_codes": sorted(market.day_codes),
        "dates": sorted(market.dates),
        "offsets": list(feed.offsets.seen.items()),
        "tables": tables,
    }
    values = np.array(pending.values)
    return record, {
        "tables": table_arrays,
        "features": dict(feed.maker.state()),
        "seen": feed.seen.arrays(),
        "ring": feed.ring.arrays(),
        "rows": feed.rows.arrays(),
        "pending": {"owner": pending.owner, "times": pending.times, "values": values},
    }


def load_feed(record: dict[str, Any], arrays: dict[str, Arrays]) -> Feed:
    """Return the feed that `save_feed` described."""
    settings, _ = replay(record["settings"], {})
    tables, program = LiveTables.restored(record["tables"], arrays.get("tables", {})), None
    if record["outputs"]:
        groups = [name for table in tables.joined for name in table.groups]
        joined = [name for table in tables.joined for name in table.columns if name not in groups]
        definitions = read_definitions(settings.window.derive) if settings.window.derive else {}
        definitions |= {WHERE: settings.window.where} if settings.window.where else {}
        program = compile_program(definitions, record["values"] + joined, groups, record["outputs"])
    fields: dict[str, Any] = {name: record[name] and tuple(record[name]) for name in _NAMES}
    fields |= {name: record[name] for name in _PLAIN}
    recipe = Recipe(settings=settings, program=program, stats=Stats.of(record["stats"]), **fields)
    (zone, changes, adopted), (start, closed, known) = record["clock"], record["rule"]
    market = MarketClock(
        settings=settings,
        interval=record["interval"] and BarInterval(*record["interval"]),
        clock=Clock(zone, tuple(map(tuple, changes)), adopted),
        rule=DayRule(start, closed, known and np.array(known)),
        day_codes=frozenset(record["day_codes"]),
        dates=frozenset(record["dates"]),
        **{name: record[name] for name in _TIMES},
    )
    offsets = UtcOffsets({tuple(key): tuple(period) for key, period in record["offsets"]})
    feed = Feed(recipe, record["instruments"], market, tables, offsets, arrays["features"])
    feed.seen.restore(arrays["seen"])
    feed.ring.restore(arrays["ring"])
    pending, feed.rows = arrays["pending"], LiveRows(**arrays["rows"])
    feed.pending = BarBlock(pending["owner"], pending["times"], list(pending["values"]))
    return feed
