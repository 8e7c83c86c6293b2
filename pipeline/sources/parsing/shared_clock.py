"""Choose the clock, local or of one zone, on which the times of all tables are read."""

from barstore.errors import InputError
from barstore.pipeline.sources.parsing.time_columns import TimeFormat
from barstore.pipeline.sources.table import Table
from barstore.store.time.clock import AS_WRITTEN, Clock, is_zone

_UTC_ALIASES = dict.fromkeys(("+00:00", "-00:00", "Etc/UTC", "utc"), "UTC")


def choose_clock(formats: dict[TimeFormat, Table], tz: str | None) -> Clock:
    """Return the clock that all tables share. `formats` maps each format to a table that has it.

    `tz` is the value of --tz. Raise InputError if it is not given and the tables' zones differ.
    """
    if tz and not is_zone(tz):
        raise InputError(f"--tz {tz!r} is not a known zone; use a name such as Asia/Shanghai")
    zones = {_UTC_ALIASES.get(form.zone or "", form.zone): table for form, table in formats.items()}
    local = zones.pop(None, None)
    if not zones:
        return Clock(None)
    if tz:
        return Clock(tz)
    in_text = (f.kind in ("text", "pattern", "clock") or f.clock_digits for f in formats)
    if not local and all(in_text) and not any(form.zone_suffix for form in formats):
        return Clock(AS_WRITTEN)
    (zone, table), *others = zones.items()
    advice = "name the exchange's zone with --tz"
    if others:
        other_zone, other = others[0]
        raise InputError(f"{table.name} is in {zone} and {other.name} in {other_zone}; {advice}")
    if local and zone == "UTC":
        raise InputError(f"{table.name} is in UTC and {local.name} in local time; {advice}")
    if not is_zone(str(zone)):
        raise InputError(f"{table.name} is in the unknown zone {zone!r}; {advice}")
    return Clock(zone, adopted=True)
