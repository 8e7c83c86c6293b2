"""Collect the named expressions that `--derive` gives as text, in files or as `alpha158`."""

import codecs
import keyword
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from barstore.errors import SettingsError
from barstore.pipeline.features.expressions.alpha158 import ALPHA158
from barstore.pipeline.features.expressions.syntax import one_line

MAX_DEFINITIONS = 2_000
MAX_FILE_BYTES = 2_000_000


def read_definitions(items: Iterable[str] | Mapping[str, str]) -> dict[str, str]:
    """Return the expressions by name, in order.

    `items` maps names to expressions, or lists `NAME=EXPRESSION`, `@FILE` and `alpha158`.
    """
    pairs: Iterable[tuple[str, str]]
    if isinstance(items, Mapping):
        pairs = items.items()
    else:
        pairs = (
            pair for item in ([items] if isinstance(items, str) else items) for pair in _read(item)
        )
    definitions: dict[str, str] = {}
    for pair in pairs:
        for name, text in ALPHA158.items() if pair == ("alpha158", "alpha158") else [pair]:
            _check(name, text)
            if name in definitions:
                raise SettingsError(
                    f"--derive defines {name!r} twice; give one of them another name"
                )
            if len(definitions) == MAX_DEFINITIONS:
                raise SettingsError(f"--derive takes at most {MAX_DEFINITIONS:,} expressions")
            definitions[name] = one_line(text)
    return definitions


def columns_named(definitions: Mapping[str, str]) -> set[str]:
    """Return every name that the expressions may use as a column, and some that they do not."""
    words = {word for text in definitions.values() for word in re.findall(r"\$?\w+", text)}
    names = {word.lstrip("$") for word in words} | {w[1:].lower() for w in words if w[0] == "$"}
    return names | {"high", "low", "close"} if "vwap" in names else names


def _check(name: object, text: object) -> None:
    if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name):
        raise SettingsError(
            f"--derive cannot name a feature {str(name)[:60]!r}: use letters, digits and _, "
            "with no digit first, and no Python keyword such as 'return'"
        )
    if not isinstance(text, str):
        raise SettingsError(
            f"--derive {name}: the expression must be text such as 'close / open', "
            f"not {type(text).__name__}"
        )


def _read(item: object) -> Iterator[tuple[str, str]]:
    """Yield the name and the expression of one item, or of each line of its file."""
    if not isinstance(item, str):
        raise SettingsError(f"--derive takes text such as 'gain = close / open', not {item!r:.60}")
    if not item.startswith("@"):
        yield _split(item, "--derive")
        return
    path = Path(item[1:]).expanduser()
    for number, line in enumerate(_text_of(path).splitlines(), 1):
        if line.strip() and not line.lstrip().startswith("#"):
            yield _split(line, f"{path}, line {number},")


def _split(item: str, place: str) -> tuple[str, str]:
    if one_line(item).lower() == "alpha158":
        return "alpha158", "alpha158"
    if not (found := re.fullmatch(r"([^=<>!(]*)=(?!=)(.*)", item, re.DOTALL)):
        raise SettingsError(
            f"{place} has {item.strip()[:80]!r}, which is not NAME=EXPRESSION, as in "
            "'gain = close / open'; --derive also takes @FILE and alpha158"
        )
    return found[1].strip(), found[2]


def _text_of(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise SettingsError(f"--derive @{path}: the file has over {MAX_FILE_BYTES:,} bytes")
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        # Comments may be in any encoding. A bad byte in an expression is refused with it.
        return data.decode("utf-16" if wide else "utf-8-sig", "replace")
    except OSError as error:
        raise SettingsError(f"--derive @{path}: cannot read the file ({error.strerror})") from None
