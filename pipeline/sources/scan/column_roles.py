"""Which column of one schema is the time, the instrument and each value."""

from functools import cached_property

import pyarrow as pa

from barstore.errors import InputError
from barstore.formatting import listed
from barstore.pipeline.settings.format_options import FormatSpec
from barstore.pipeline.sources.parsing import column_names
from barstore.pipeline.sources.parsing.column_names import SPELLINGS, folded
from barstore.pipeline.sources.parsing.detect_time_format import role_of
from barstore.pipeline.sources.parsing.time_text import LOOKS_LIKE_TIME
from barstore.pipeline.sources.table import Table, is_number, is_text

_NAME_IT = "name the timestamps with --time-column"


class MissingFeatureError(InputError):
    @property
    def problem(self) -> str:
        """The message without its advice, which is for a build."""
        return str(self).rpartition("; ")[0]


class Header:
    """`table` is one that has the schema: it gives samples, and its name to errors."""

    def __init__(self, table: Table, spec: FormatSpec) -> None:
        self.table, self._spec = table, spec
        self.names: list[str] = list(table.schema.names)
        self.types: list[pa.DataType] = table.schema.types
        if table.headerless:
            first = ", ".join(str(table.first(n)) for n in range(len(self.names)))
            raise InputError(
                f"{table.name} has no header (it starts with {first[:100]}); name its "
                f"{len(self.names)} columns with --columns, such as time,open,high,low,close,volume"
            )
        pairs = [pair.rpartition("=") for pair in spec.rename or ()]
        moves = {n: new.strip() for old, _, new in pairs for n in self.named(old.strip())}
        self.renamed = {old for old, _, _ in pairs if self.named(old.strip())}
        taken = set(map(folded, moves.values()))
        self.names = [  # a column that gives up its name is passed over, like one without any
            moves.get(n, "" if folded(name) in taken else name) for n, name in enumerate(self.names)
        ]

    def named(self, name: str) -> list[int]:
        exact = [position for position, own in enumerate(self.names) if own == name]
        return exact or [n for n, own in enumerate(self.names) if folded(own) == folded(name)]

    def lacks(self, what: str, advice: str) -> InputError:
        found = listed(filter(None, self.names))
        return InputError(f"{self.table.name} has no {what} (it has {found}); {advice}")

    @cached_property
    def time(self) -> tuple[int, ...]:
        """One position; or two, of a date and a time of day."""
        if wanted := self._spec.time_column:
            parts = [wanted] if self.named(wanted) else wanted.split(",", 1)
            if lacking := [part for part in parts if not self.named(part.strip())]:
                raise self.lacks(f"column {lacking[0]!r}", _NAME_IT)
            return tuple(self.named(part.strip())[0] for part in parts)
        found = [
            n
            for n, name in enumerate(self.names)
            if column_names.spelling(name) in column_names.TIME_NAMES
        ]
        clocks = [
            n for n, name in enumerate(self.names) if folded(name) in column_names.CLOCK_NAMES
        ]
        found += [n for n in clocks if found and n not in found and self._role(n) == "clock"]
        found = found or [n for n, name in enumerate(self.names) if self._is_time_index(n, name)]
        if not found:
            raise self.lacks("time column", _NAME_IT)
        if len(found) == 1:
            return (found[0],)
        plain = [n for n in found if folded(self.names[n]) in column_names.PLAIN_TIME_NAMES]
        roles = {n: self._role(n) for n in found}
        for among in (plain, found):
            times, dates, clocks = (
                [n for n in among if roles[n] == own] for own in ("time", "date", "clock")
            )
            if times:
                return (self._best(times),)
            if dates and clocks:
                return self._best(dates), self._best(clocks)
        return (self._best(plain or found),)

    def _is_time_index(self, position: int, name: str) -> bool:
        kind = self.types[position]
        if not column_names.is_index(name) or not (is_text(kind) or pa.types.is_temporal(kind)):
            return False
        return not is_text(kind) or bool(
            LOOKS_LIKE_TIME.fullmatch(self.table.first(position) or "")
        )

    def _role(self, position: int) -> str:
        kind = self.types[position]
        if not (is_text(kind) or is_number(kind) or pa.types.is_temporal(kind)):
            return "other"
        if folded(self.names[position]) in ("day", "minute", "t", "dt") and is_number(kind):
            role = role_of(self.table, position)  # these may well be features
            is_clock = role == "clock" and folded(self.names[position]) in column_names.CLOCK_NAMES
            return role if is_clock or len(str(self.table.first(position))) >= 8 else "other"
        if pa.types.is_timestamp(kind) and folded(self.names[position]) not in ("time", "datetime"):
            head = self.table.head(position).drop_null()
            if all(not (own.hour or own.minute or own.second) for own in head.to_pylist()):
                return "date"
        return role_of(self.table, position)

    def _best(self, found: list[int]) -> int:
        """A clock that can be read as it stands beats an epoch, and anything beats `date`."""

        def rank(n: int) -> tuple[bool, bool, bool]:
            stamp, written = pa.types.is_timestamp(self.types[n]), not is_number(self.types[n])
            return (
                written,
                stamp and folded(self.names[n]) != "date",
                folded(self.names[n]) != "date",
            )

        best = [n for n in found if rank(n) == max(map(rank, found))]
        if len(best) > 1:
            both = " and ".join(repr(self.names[n]) for n in best)
            raise InputError(f"{self.table.name}: {both} could each be the bar's time; {_NAME_IT}")
        return best[0]

    @cached_property
    def instrument(self) -> int | None:
        wanted = self._spec.instrument_column
        if self.table.instrument is not None or (self._spec.instrument_pattern and self.table.file):
            return None
        found = [
            n
            for name in ([wanted] if wanted else column_names.INSTRUMENT_NAMES)
            for n in self.named(name)
        ]
        if not found and not wanted:  # the other level of a (time, instrument) index
            found = [
                n
                for n, name in enumerate(self.names)
                if name.startswith("__index_level_")
                and (
                    is_text(self.types[n])
                    or (pa.types.is_integer(self.types[n]) and self.table.levels == 2)
                )
                and n not in self.time
            ]
        if not found:
            return None
        kind = self.types[found[0]]
        if self.table.typed and not is_text(kind) and not pa.types.is_integer(kind):
            raise InputError(
                f"{self.table.name}: column {self.names[found[0]]!r} has type {kind}, but "
                "instruments are text; convert it, or name another with --instrument-column"
            )
        return found[0]

    @cached_property
    def positions(self) -> dict[str, int]:
        """The other columns, by the name that each has as a feature."""
        return self.values_but({*self.time, self.instrument})

    def values_but(self, keys: set[int | None]) -> dict[str, int]:
        found = {n: name for n, name in enumerate(self.names) if name and n not in keys}
        spelled = {column_names.spelling(name): n for n, name in reversed(found.items())}
        spelled |= {folded(name): n for n, name in reversed(found.items())}
        spelled |= {name: n for n, name in found.items() if name in SPELLINGS}
        shorts = [own for own in column_names.SHORT_SPELLINGS if set(own.values()) <= set(spelled)]
        for standard, spellings in SPELLINGS.items():
            spellings += tuple(own[standard] for own in shorts if standard in own)
            if places := [spelled[spelling] for spelling in spellings if spelling in spelled]:
                found[places[0]] = standard
        positions = {name: n for n, name in found.items()}
        if repeated := [name for n, name in found.items() if positions[name] != n]:
            raise InputError(f"{self.table.name} has two columns named {repeated[0]!r}; rename one")
        return positions

    def standard_name(self, name: str) -> str:
        if name in self.positions:
            return name
        found = self.named(name)
        return next((own for own, n in self.positions.items() if [n] == found), name)

    def value_position(self, name: str) -> int:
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
