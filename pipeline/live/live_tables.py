"""The side tables and the universe of a live input, and their replacement by newer ones."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from barstore.pipeline.features.feature_plan import open_side_tables
from barstore.pipeline.live.instrument_arrays import Arrays
from barstore.pipeline.settings.build_options import BuildSettings
from barstore.pipeline.settings.join_options import JoinSpec
from barstore.pipeline.sources.side_tables.joined import JoinedTable
from barstore.pipeline.sources.side_tables.open_joined import SideSource, open_side_table
from barstore.pipeline.sources.side_tables.read_joined import SideReading, read_side_tables
from barstore.pipeline.sources.side_tables.universe import Universe
from barstore.store.base.flat_files import unnamed_scratch
from barstore.store.time.clock import Clock


def read_tables(
    sources: Sequence[SideSource], settings: BuildSettings, clock: Clock
) -> list[JoinedTable]:
    """Read opened side tables into temporary files, which last as long as the result."""
    with ExitStack() as files:
        scratch = partial(unnamed_scratch, None, open_files=files)
        reading = SideReading(scratch, clock, settings.market.tz, settings.read.duplicates)
        return read_side_tables(sources, reading).tables


@dataclass(frozen=True, eq=False)
class LiveTables:
    """The tables of --join, in the order of the settings, and the --universe."""

    joined: list[JoinedTable]
    universe: Universe | None

    def with_table(self, newer: JoinSpec, settings: BuildSettings, clock: Clock) -> Self:
        """Replace each table whose columns `newer` has. Return this object if there is none."""
        has, joined = open_side_table(newer, settings.file_format).columns, list(self.joined)
        for n, spec in enumerate(settings.market.join or ()):
            prefix = f"{spec.prefix}_" if spec.prefix and not newer.prefix else ""
            if {*joined[n].columns} <= {prefix + name for name in has}:
                both = replace(settings, market=replace(settings.market, join=(spec, newer)))
                [joined[n]] = read_tables(open_side_tables(both), settings, clock)
        return self if joined == self.joined else replace(self, joined=joined)

    def with_universe(self, path: Path, settings: BuildSettings, clock: Clock) -> Self:
        """Replace the universe."""
        zone = settings.market.tz or clock.zone
        return replace(self, universe=Universe.read(path, settings.file_format.time_format, zone))

    def saved(self) -> tuple[dict[str, Any], Arrays]:
        """Return the fields of each table as JSON, apart from their arrays."""
        tables = {f"join{n}": table for n, table in enumerate(self.joined)}
        record, arrays = dict[str, Any](), Arrays()
        for key, table in [*tables.items(), ("universe", self.universe)]:
            for entry in fields(table) if table else ():
                if isinstance(value := getattr(table, entry.name), np.ndarray):
                    arrays[f"{key}.{entry.name}"] = value
                else:
                    record.setdefault(key, {})[entry.name] = value
        return record, arrays

    @classmethod
    def restored(cls, record: dict[str, Any], arrays: Arrays) -> Self:
        """Return the tables from what `saved` gave."""
        found = {key: dict(values) for key, values in record.items()}
        for name, array in arrays.items():
            key, _, attribute = name.partition(".")
            found[key][attribute] = array
        universe = found.pop("universe", None)
        tables = [JoinedTable(**each) for each in found.values()]
        joined = [replace(table, columns=tuple(table.columns)) for table in tables]
        return cls(joined, Universe(**universe) if universe else None)
