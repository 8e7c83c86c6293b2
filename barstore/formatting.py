"""Format sizes, durations and lists for messages and summaries."""

from collections.abc import Iterable


def size(count: float) -> str:
    """Return a number of bytes in decimal units, such as "1.5 GB"."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.{0 if count >= 100 * scale else 1}f} {unit}"
    return f"{count:.0f} B"


def duration(seconds: float) -> str:
    """Return a time span in the largest unit that divides it exactly, such as "5 min"."""
    for unit, scale in (("d", 86_400), ("h", 3_600), ("min", 60)):
        if seconds % scale == 0:
            return f"{seconds / scale:g} {unit}"
    return f"{seconds:g} s"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """Return a count with its noun, such as "1 bar" or "1,200 bars"."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def listed(names: Iterable[object], limit: int = 20) -> str:
    """Join up to `limit` names with commas and count the rest. Return "none" for no names."""
    words = [str(name) for name in names]
    more = f" and {len(words) - limit:,} more" if len(words) > limit else ""
    return ", ".join(words[:limit]) + more if words else "none"


def first_line(error: Exception) -> str:
    """Return the first line of an error's message, or its type if it has no message."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0]
