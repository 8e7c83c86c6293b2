"""The operators that expressions may use, their other spellings, and advice on common mistakes."""

import ast
import difflib
from collections.abc import Iterable

MAX_BARS = 100_000
MAX_DAYS = 10_000

CLOCK = ("minute_of_day", "bar_of_day", "weekday")
ACROSS = ("cs_rank", "cs_zscore", "cs_mean", "cs_median", "cs_demean")
_OVER_SPAN = (
    "lag delta first count sum mean min max median var std skew kurt rank argmin argmax slope "
    "rsquare resid wma ema"
)
_OF_TWO = "add sub mul div power lt le gt ge eq ne and or minimum maximum"

PARAMETERS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("abs", "sign", "sqrt", "exp", "log", "log1p", "is_missing", "not"), ("x",)),
    **dict.fromkeys(_OF_TWO.split(), ("x", "y")),
    "clip": ("x", "low", "high"),
    "where": ("test", "a", "b"),
    "fill": ("x", "value"),
    **dict.fromkeys(_OVER_SPAN.split(), ("x", "SPAN")),
    "quantile": ("x", "SPAN", "q"),
    **dict.fromkeys(("corr", "cov"), ("x", "y", "SPAN")),
    **dict.fromkeys(ACROSS, ("x", "GROUP")),  # the group is optional
    "of": ("INSTRUMENT", "x"),
    "mask": ("x", "INSTRUMENT"),  # qlib's `of`
}

# qlib's names in lower case, where they are not those above.
QLIB_NAMES = {
    "ref": "lag", "med": "median", "idxmax": "argmax", "idxmin": "argmin", "resi": "resid",
    "greater": "maximum", "less": "minimum", "if": "where", "changeinstrument": "of",
}  # fmt: skip

SYMBOLS: dict[type[ast.AST], str] = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Pow: "power",
    ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne",
    ast.BitAnd: "and", ast.BitOr: "or", ast.Invert: "not",
}  # fmt: skip

LOOK_AHEAD = (
    "this would read a later bar, which is look-ahead: a feature may use only what was known at "
    "its own bar. Write lag(x, 1) for the bar before; later returns are the labels (--horizon)"
)

BRACKETS = "put each comparison in brackets, as in (close > open) & (volume > 0)"

# What people who know pandas or other factor libraries write first.
_OTHER_NAMES = {
    "shift": "lag", "delay": "lag", "diff": "delta", "avg": "mean", "ma": "mean", "sma": "mean",
    "stddev": "std", "stdev": "std", "correlation": "corr", "covariance": "cov", "ln": "log",
    "zscore": "cs_zscore", "indneutralize": "cs_demean", "decay_linear": "wma", "ewm": "ema",
    "fillna": "fill", "coalesce": "fill", "isna": "is_missing", "isnan": "is_missing",
}  # fmt: skip

_INSTEAD: dict[type[ast.AST], str] = {
    ast.BoolOp: "write & for 'and' and | for 'or', with each comparison in brackets",
    ast.Not: "write ~ for 'not', with the comparison in brackets",
    ast.BitXor: "write ** for a power",
    ast.IfExp: "write where(test, a, b) to choose between two values",
    ast.Subscript: "an expression has no indexing; write lag(x, N) for the value N bars earlier",
    ast.Attribute: "an expression has no methods or modules; write mean(close, 20) or log(close)",
}


def nearest(name: str, known: Iterable[str]) -> str | None:
    """Return the known name that is most like `name`, if any is like it."""
    by_lower = {candidate.lower(): candidate for candidate in known}
    longer = [known for known in by_lower if len(name) > 1 and known.startswith(name.lower())]
    similar = difflib.get_close_matches(name.lower(), longer or by_lower, 1, 0 if longer else 0.6)
    return by_lower[similar[0]] if similar else None


def unknown_operator(name: str) -> str:
    """Return the message for a call of something that is not an operator."""
    bare = name.lower().removeprefix("ts_").removeprefix("rolling_")
    if bare in CLOCK:
        return f"write {bare} without brackets"
    meant = _OTHER_NAMES.get(bare) or nearest(bare, [*PARAMETERS, *QLIB_NAMES])
    if not meant or bare == "mad":  # which qlib has, and is no misspelling
        return f"there is no operator {name!r}; docs/features.md lists the operators"
    return f"there is no operator {name!r}; did you mean {usage(QLIB_NAMES.get(meant, meant))}?"


def usage(operator: str) -> str:
    """Return how an operator is called, such as "mean(x, SPAN)"."""
    call = f"{operator}({', '.join(PARAMETERS[operator])})"
    return f"{operator}(x) or {call}" if operator in ACROSS else call


def not_allowed(node: ast.expr) -> str:
    """Return the message for Python syntax that is no part of an expression."""
    if isinstance(node, ast.Compare) and len(node.ops) > 1:
        return BRACKETS
    return (
        _INSTEAD.get(type(node))
        or _INSTEAD.get(type(getattr(node, "op", node)))
        or "an expression holds only numbers, names, + - * / **, comparisons, & | ~ and operators"
    )


def lacks_brackets(test: ast.Compare) -> bool:
    """Return whether a side of a comparison is an & or | without brackets, as in a > b & c."""
    return any(
        isinstance(getattr(side, "op", None), ast.BitAnd | ast.BitOr)
        and (side.col_offset == test.col_offset or side.end_col_offset == test.end_col_offset)
        for side in (test.left, *test.comparators)
    )


def looks_ahead(call: ast.Call) -> bool:
    """Return whether a call is another library's way to read a later bar, such as shift(-1)."""
    name = str(getattr(call.func, "attr", None) or getattr(call.func, "id", "")).lower()
    arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
    negative = any(isinstance(getattr(argument, "op", None), ast.USub) for argument in arguments)
    return name == "lead" or (negative and name in ("shift", "delay", "diff", "pct_change"))
