"""Decide which columns of one schema hold the time, the instrument and each value."""

import shlex
from functools import cached_property

import pyarrow as pa

from barstore.errors import InputError
from barstore.formatting import listed
from barstore.pipeline.settings.format_options import FormatSpec
from barstore.pipeline.sources.parsing import column_names
from barstore.pipeline.sources.parsing.column_names import (
    CLOCK_NAMES,
    SPELLINGS,
    folded,
    folded_without_unit,
)
from barstore.pipeline.sources.parsing.detect_time_format import holds_times, role_of
from barstore.pipeline.sources.parsing.time_text import LOOKS_LIKE_TIME
from barstore.pipeline.sources.scan.suggest_columns import suggest_columns
from barstore.pipeline.sources.table import Table, is_number, is_text, without_advice

_TIME_ADVICE = "name the timestamps with --time-column"


class MissingFeatureError(InputError):
    """A table lacks a column that is needed as a feature or for the labels."""

    @property
    def problem(self) -> str:
        """The message without its advice, which suits only a build."""
        return without_advice(self)


class Header:
    """The column names of one schema after `--rename`, and the role of each column.

    `table` is any table with that schema. It supplies sample values, and its name for errors.
    A column whose name `--rename` gives to another one gets the name "", and is ignored.
    """

    def __init__(self, table: Table, spec: FormatSpec) -> None:
        self.table, self._spec = table, spec
        self.names: list[str] = list(table.schema.names)
        self.types: list[pa.DataType] = table.schema.types
        if table.headerless:
            first = ", ".join(str(table.first(n)) for n in range(len(self.names)))
            raise InputError(
                f"{table.name} has no header (it starts with {first[:100]}); name its "
                f"{len(self.names)} columns, after checking this guess: "
                f"--columns {suggest_columns(table)}"
            )
        pairs = [pair.rpartition("=") for pair in spec.rename or ()]
        new_names = {n: new.strip() for old, _, new in pairs for n in self.named(old.strip())}
        self.renamed = {old for old, _, _ in pairs if self.named(old.strip())}
        taken = set(map(folded, new_names.values()))
        kept = ["" if folded(name) in taken else name for name in self.names]
        self.names = [new_names.get(n, name) for n, name in enumerate(kept)]

    def named(self, name: str) -> list[int]:
        """Return the positions of the columns with exactly this name, or else a similar one."""
        exact = [n for n, other in enumerate(self.names) if other == name]
        return exact or [n for n, other in enumerate(self.names) if folded(other) == folded(name)]

    def lacks(self, what: str, advice: str) -> InputError:
        """Return an error that says which column is missing, and lists those that exist."""
        found = listed(filter(None, self.names))
        return InputError(f"{self.table.name} has no {what} (it has {found}); {advice}")

    @cached_property
    def time(self) -> tuple[int, ...]:
        """The position of the time column, or the positions of a date and a time of day."""
        if wanted := self._spec.time_column:
            parts = [wanted] if self.named(wanted) else wanted.split(",", 1)
            if lacking := [part for part in parts if not self.named(part.strip())]:
                raise self.lacks(f"column {lacking[0]!r}", _TIME_ADVICE)
            return tuple(self.named(part.strip())[0] for part in parts)
        names = list(enumerate(self.names))
        found = [n for n, name in names if folded_without_unit(name) in column_names.TIME_NAMES]
        clocks = [n for n, name in names if folded(name) in CLOCK_NAMES]
        found += [n for n in clocks if found and n not in found and self._role(n) == "clock"]
        found = found or [n for n, name in names if self._is_time_index(n, name)]
        if len(found) < 2:
            found += self._other_times(found)
        if not found:
            likely = [name for name in self.names if name and column_names.suggests_time(name)]
            likely = [name for name in likely if not column_names.is_index(name)] or likely
            if self._spec.time_format and len(likely) == 1:  # its values need that format
                return (self.names.index(likely[0]),)
            raise self.lacks("time column", " ".join([_TIME_ADVICE, *map(shlex.quote, likely[:1])]))
        if len(found) == 1:
            return (found[0],)
        plain = [n for n in found if folded(self.names[n]) in column_names.PLAIN_TIME_NAMES]
        roles = {n: self._role(n) for n in found}
        for candidates in (plain, found):
            if times := [n for n in candidates if roles[n] == "time"]:
                return (self._best(times),)
            dates, clocks = ([n for n in candidates if roles[n] == r] for r in ("date", "clock"))
            if dates and clocks:
                return self._best(dates), self._best(clocks)
        return (self._best(plain or found),)

    def _other_times(self, found: list[int]) -> list[int]:
        """Return the columns of unusual names that hold times, if the one `found` is not enough.

        A date is not enough if it is repeated for one instrument in the first rows.
        """
        table, names = self.table, dict(enumerate(self.names))
        codes = {n for n, name in names.items() if folded(name) in column_names.INSTRUMENT_NAMES}

        def may_be_time(n: int) -> bool:
            is_likely = column_names.suggests_time(names[n])
            if found and table.typed and not (is_likely or pa.types.is_temporal(self.types[n])):
                return False  # without reading the file
            if not holds_times(table, n, numbers=is_likely):
                return False
            is_count = self._role(n) == "clock" and str(table.first(n)).isdigit()
            return not is_count or folded(names[n]).endswith(("time", "hhmm", "hhmmss", "时间"))

        others = [n for n in names if table.rows and n not in {*found, *codes} and may_be_time(n)]
        if not (others and found) or (role := self._role(found[0])) in ("clock", "other"):
            return others
        texts = {n for n in names if is_text(self.types[n]) and n not in others}
        keys = {*found, *codes, *texts} if role == "date" else ()
        rows = [*zip(*(table.head(n).to_pylist() for n in keys), strict=True)]
        return others if len(set(rows)) < len(rows) else []

    def _is_time_index(self, position: int, name: str) -> bool:
        """Return whether a column is an unnamed pandas index that holds times."""
        if column_names.is_index(name) and is_text(self.types[position]):
            return bool(LOOKS_LIKE_TIME.fullmatch(self.table.first(position) or ""))
        return column_names.is_index(name) and pa.types.is_temporal(self.types[position])

    def _role(self, position: int) -> str:
        """Return "time", "date", "clock" (a time of day) or "other", from the first values."""
        kind, name = self.types[position], folded(self.names[position])
        if not (is_text(kind) or is_number(kind) or pa.types.is_temporal(kind)):
            return "other"
        role = role_of(self.table, position)
        if name in ("day", "minute", "t", "dt") and is_number(kind):  # these may be features
            is_clock = role == "clock" and name in CLOCK_NAMES
            return role if is_clock or len(str(self.table.first(position))) >= 8 else "other"
        if pa.types.is_timestamp(kind) and name not in ("time", "datetime"):
            times = self.table.head(position).drop_null().to_pylist()
            return (
                role if any(time.hour or time.minute or time.second for time in times) else "date"
            )
        return role

    def _best(self, found: list[int]) -> int:
        """Choose one of several time columns, or raise if two are equally good.

        Text and timestamps are preferred to epoch numbers, and any other name to `date`.
        """

        def rank(n: int) -> tuple[bool, bool, bool]:
            kind, not_date = self.types[n], folded(self.names[n]) != "date"
            return not is_number(kind), pa.types.is_timestamp(kind) and not_date, not_date

        best = [n for n in found if rank(n) == max(map(rank, found))]
        if len(best) > 1:
            both = " and ".join(repr(self.names[n]) for n in best)
            problem = f"{both} could each be the bar's time"
            flags = " or ".join(f"--time-column {shlex.quote(self.names[n])}" for n in best)
            raise InputError(f"{self.table.name}: {problem}; choose with {flags}")
        return best[0]

    @cached_property
    def instrument(self) -> int | None:
        """The position of the instrument column, or None if the instrument comes from elsewhere."""
        wanted = self._spec.instrument_column
        if self.table.instrument is not None or (self._spec.instrument_pattern and self.table.file):
            return None
        names = [wanted] if wanted else column_names.INSTRUMENT_NAMES
        found = [n for name in names for n in self.named(name)]
        if not found and not wanted:
            found = [n for n in range(len(self.names)) if self._is_instrument_index(n)]
        if not found:
            return None
        kind = self.types[found[0]]
        if self.table.typed and not is_text(kind) and not pa.types.is_integer(kind):
            raise InputError(
                f"{self.table.name}: column {self.names[found[0]]!r} has type {kind}, but "
                "instruments are text; convert it, or name another with --instrument-column"
            )
        return found[0]

    def _is_instrument_index(self, n: int) -> bool:
        """Return whether column `n` is the unnamed instrument of a (time, instrument) index."""
        kind = self.types[n]
        suits = is_text(kind) or (pa.types.is_integer(kind) and self.table.levels == 2)
        return self.names[n].startswith("__index_level_") and suits and n not in self.time

    @cached_property
    def _affix(self) -> tuple[str, str]:
        """The prefix and the suffix that the names of the prices share. Both may be empty."""
        plain = {*SPELLINGS["open"], *SPELLINGS["close"]} & {*map(folded_without_unit, self.names)}
        found = [] if plain else column_names.affixes(self.names)
        return found[0] if len(found) == 1 else ("", "")

    @property
    def affix_instrument(self) -> str | None:
        """The instrument in the names of the columns, such as AAPL in `AAPL.close`."""
        return column_names.instrument_in(*self._affix)

    @cached_property
    def positions(self) -> dict[str, int]:
        """The position of every column but the time and the instrument, by its feature name."""
        return self.values_but({*self.time, self.instrument})

    def values_but(self, keys: set[int | None]) -> dict[str, int]:
        """Return the position of every column not in `keys`, by its feature name.

        Prices and volumes get their standard names, such as `close` for `close_price`.
        """
        names = {n: name for n, name in enumerate(self.names) if name and n not in keys}
        prefix, suffix = self._affix
        for n, name in names.items():
            bare = name.removeprefix(prefix).removesuffix(suffix)
            names[n] = bare if bare and bare not in self.names else name
        spelled = {folded_without_unit(name): n for n, name in reversed(names.items())}
        spelled |= {folded(name): n for n, name in reversed(names.items())}
        spelled |= {name: n for n, name in names.items() if name in SPELLINGS}
        shorts = [s for s in column_names.SHORT_SPELLINGS if set(s.values()) <= set(spelled)]
        for standard, spellings in SPELLINGS.items():
            spellings += tuple(short[standard] for short in shorts if standard in short)
            if matches := [spelled[name] for name in spellings if name in spelled]:
                names[matches[0]] = standard
        positions = {name: n for n, name in names.items()}
        if repeated := [name for n, name in names.items() if positions[name] != n]:
            raise InputError(f"{self.table.name} has two columns named {repeated[0]!r}; rename one")
        return positions

    def standard_name(self, name: str) -> str:
        """Return the feature name of the column that a user calls `name`, or else `name`."""
        if name in self.positions:
            return name
        found = self.named(name)
        return next((standard for standard, n in self.positions.items() if [n] == found), name)

    def value_position(self, name: str) -> int:
        """Return the position of a value column. Raise if it is absent or cannot hold numbers."""
        if (position := self.positions.get(self.standard_name(name))) is None:
            advice = "choose among those with --features"
            if name == "close":
                advice = "name it as with --rename last=close"
            error = self.lacks(f"value column {name!r}", f"{advice}, or leave the file out")
            raise MissingFeatureError(str(error))
        kind = self.types[position]
        if not (is_number(kind) or is_text(kind) or kind in (pa.bool_(), pa.null())):
            advice = "" if name in SPELLINGS else ", or leave it out of --features"
            raise InputError(
                f"{self.table.name}: column {self.names[position]!r} has type {kind}, which is not "
                f"numeric; convert it{advice}"
            )
        return position
