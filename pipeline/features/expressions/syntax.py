"""Parse the text of one expression into a syntax tree, and point at faults in that text."""

import ast
import re
import unicodedata
import warnings
from dataclasses import dataclass

from barstore.errors import SettingsError

MAX_LENGTH = 4_000
MAX_DEPTH = 100
_SHOWN = 60  # characters on each side of a fault
_QUOTED = r"""("[^"\n]*"|'[^'\n]*')"""
# qlib's If, And, Or and Not are Python keywords when they are in lower case.
_KEYWORD_CALL = r"((?:^|[-+*/(,<>=&|~]) *)(if|and|or|not)(?= *\()"


def one_line(text: str) -> str:
    """Return an expression without its comments, on one line."""
    text = re.sub(_QUOTED + r"|#[^\r\n]*", lambda found: found[1] or "", text)
    return " ".join(line.strip() for line in text.replace("\t", " ").splitlines()).strip()


@dataclass(frozen=True)
class ExpressionText:
    """A named expression on one line."""

    name: str
    text: str

    def parse(self) -> ast.expr:
        """Return the syntax tree, in which each node has its position in the text."""
        if not self.text:
            raise SettingsError(f"--derive {self.name}: the expression is empty")
        if len(self.text) > MAX_LENGTH:
            raise SettingsError(
                f"--derive {self.name}: the expression has {len(self.text):,} characters, and the "
                f"limit is {MAX_LENGTH:,}; give its parts names that start with _"
            )
        if odd := next((c for c in self.text if not c.isprintable()), None):
            at = self.text.index(odd)
            raise self._fault_at(at, at + 1, f"remove the invisible character U+{ord(odd):04X}")
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(self._as_python(), mode="eval").body
        except SyntaxError as error:
            if "too many nested" in error.msg:
                raise self._too_deep() from None
            at = (error.offset or len(self.text) + 1) - 1
            hint = "; write == to compare" if self.text[at : at + 1] == "=" else ""
            raise self._fault_at(at, at + 1, error.msg + hint) from None
        except (RecursionError, MemoryError):
            raise self._too_deep() from None
        level: list[ast.AST] = [tree]
        for _ in range(MAX_DEPTH + 1):
            level = [child for node in level for child in ast.iter_child_nodes(node)]
        if level:
            raise self._too_deep()
        return tree

    def written(self, node: ast.expr | ast.keyword) -> str:
        """Return a node's text as the user wrote it."""
        return self.text.encode()[node.col_offset : node.end_col_offset].decode()

    def fault(self, node: ast.expr | ast.keyword, problem: str) -> SettingsError:
        """Return an error that shows the expression with carets under a node."""
        start = len(self.text.encode()[: node.col_offset].decode())
        return self._fault_at(start, start + len(self.written(node)), problem)

    def _as_python(self) -> str:
        """Return the text with qlib's spellings made valid Python, each in its old position."""
        text = re.sub(_QUOTED + r"|(?<![\w$])\$(?=\w)", lambda found: found[1] or "_", self.text)
        return re.sub(
            f"{_QUOTED}|{_KEYWORD_CALL}",
            lambda found: found[1] or found[2] + found[3].title(),
            text,
        )

    def _too_deep(self) -> SettingsError:
        return SettingsError(
            f"--derive {self.name}: the expression is nested over {MAX_DEPTH} levels deep, which "
            "is the limit; give its parts names that start with _"
        )

    def _fault_at(self, start: int, stop: int, problem: str) -> SettingsError:
        stop = min(stop, start + _SHOWN)
        before, marked, after = self.text[:start], self.text[start:stop], self.text[stop:]
        before = before if len(before) <= _SHOWN else "..." + before[-_SHOWN:]
        after = after if len(after) <= _SHOWN else after[:_SHOWN] + "..."
        line = "".join(c if c.isprintable() else "?" for c in before + marked + after)
        carets = " " * _width(before) + "^" * max(_width(marked), 1)
        return SettingsError(f"--derive {self.name}: {problem}\n    {line}\n    {carets}")


def _width(text: str) -> int:
    """Return the columns that text takes in a terminal, where Chinese characters take two."""
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text)
