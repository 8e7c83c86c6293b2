"""The ways in which a column can hold time, and reading each as a bar's time."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from barstore.errors import InputError
from barstore.pipeline.clock import DAY, EARLIEST, LATEST, SECOND, Clock, Ints, is_zone
from barstore.pipeline.sources import SourceFile
from barstore.store.arrow import to_numpy

_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
# 1990 to 2040: narrow enough that 20240301, 202403010930 and the like fit no unit.
_EPOCH_SECONDS = range(631_152_000, 2_208_988_800)
_OFFSET = re.compile(r":\d\d(?:\.\d+)?(Z|([+-]\d\d):?(\d\d)?)$")


@dataclass(frozen=True)
class TimeFormat:
    kind: Literal["native", "text", "epoch"]
    zone: str | None = None
    """None for local time."""
    unit: str = "us"
    """Of an epoch."""
    suffix: str = ""
    """The offset that every text must end in, when no --tz says how offsets change."""

    def read(self, column: pa.Array, clock: Clock) -> Ints:
        """Raises ValueError, with advice, for what is not a time."""
        if self.kind == "text":
            column = self._parse(column)
        if pa.types.is_date32(column.type):
            ticks, per_second = to_numpy(column, np.int32) * np.int64(DAY // SECOND), 1
        else:
            ticks = to_numpy(column, np.int64)
            per_second = _PER_SECOND[self.unit if self.kind == "epoch" else column.type.unit]
        for tick in (int(ticks.min()), int(ticks.max())):
            if self.kind == "epoch" and tick // per_second not in _EPOCH_SECONDS:
                raise ValueError(f"{tick} is not a time in epoch {self.unit}; use one unit")
            if not EARLIEST <= tick * SECOND // per_second <= LATEST or abs(tick) >= 2**63 - 1:
                raise ValueError("a time lies outside the years 1 to 9999; remove that row")
        if per_second != SECOND:
            ticks = ticks // 1000 if per_second > SECOND else ticks * (SECOND // per_second)
        try:
            return ticks if self.zone else clock.times(ticks, strict=True)
        except pa.ArrowInvalid as error:
            raise ValueError(f"{error}; give this file's timestamps a zone") from None

    def _parse(self, column: pa.Array) -> pa.Array:
        if self.suffix and not pc.all(pc.ends_with(column, self.suffix)).as_py():
            raise ValueError(
                f"the offset is not always {self.suffix}; name the exchange's zone with --tz"
            )
        zone = "UTC" if self.zone else None
        with suppress(pa.ArrowInvalid):
            return column.cast(pa.timestamp("us", zone))
        try:
            return column.cast(pa.timestamp("ns", zone))  # more digits, in fewer years
        except pa.ArrowInvalid as error:
            reason = str(error).split(" as a scalar")[0]
            raise ValueError(f"{reason}; write every time like 2024-03-01 09:31:00") from None


def is_text(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return bool(kind in (pa.string(), pa.large_string(), pa.string_view()))


def time_format(file: SourceFile, position: int, tz: str | None) -> TimeFormat:
    name, kind = file.schema[position].name, file.schema[position].type
    if pa.types.is_timestamp(kind):
        return TimeFormat("native", kind.tz)
    if pa.types.is_date(kind):
        return TimeFormat("native")
    advice = "name the timestamps with --time-column, or convert the column"
    if not is_text(kind) and not pa.types.is_integer(kind):
        raise InputError(f"{file.path}: column {name!r} has type {kind}, not a time; {advice}")
    first = _first_value(file, name)
    if isinstance(first, int):
        for unit, per_second in _PER_SECOND.items():
            if first // per_second in _EPOCH_SECONDS:
                return TimeFormat("epoch", "UTC", unit)
        raise InputError(
            f"{file.path}: column {name!r} holds {first}, which is not an epoch time; {advice}"
        )
    if offset := _OFFSET.search(first):
        zone = f"{offset[2]}:{offset[3] or '00'}" if offset[2] else "UTC"
        return TimeFormat("text", zone, suffix="" if tz else offset[1])
    return TimeFormat("text")


def _first_value(file: SourceFile, name: str) -> int | str:
    try:
        with pq.ParquetFile(file.path, pre_buffer=False, buffer_size=1 << 16) as parquet:
            value = next(parquet.iter_batches(1, columns=[name], use_threads=False))[0][0].as_py()
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{file.path} is damaged ({error}); fetch it again") from None
    if not isinstance(value, int | str):
        raise InputError(f"{file.path}, row 1: column {name!r} is empty; fill or remove that row")
    return value


def choose_clock(formats: dict[TimeFormat, SourceFile], tz: str | None, notes: list[str]) -> Clock:
    """One clock for all files. `formats` holds an example of each."""
    if tz and not is_zone(tz):
        raise InputError(f"--tz {tz!r} is not a known zone; use a name such as Asia/Shanghai")
    zones = {_same_utc(form.zone): file for form, file in formats.items()}
    local = zones.pop(None, None)
    notes += sorted({f"times are read as epoch {f.unit}" for f in formats if f.kind == "epoch"})
    if not zones:
        return Clock(None)
    if tz:
        return Clock(tz)
    (zone, file), *others = zones.items()
    advice = "name the exchange's zone with --tz"
    if others:
        other_zone, other = others[0]
        raise InputError(f"{file.path} is in {zone} and {other.path} in {other_zone}; {advice}")
    if local and zone == "UTC":
        raise InputError(f"{file.path} is in UTC and {local.path} in local time; {advice}")
    if not is_zone(str(zone)):
        raise InputError(f"{file.path} is in the unknown zone {zone!r}; {advice}")
    notes.append(f"days and times follow {zone}, as the timestamps do; --tz sets another zone")
    return Clock(zone)


def _same_utc(zone: str | None) -> str | None:
    return "UTC" if zone in ("+00:00", "-00:00", "Etc/UTC", "utc") else zone
