"""Translate syntax trees into nodes of the graph, and refuse whatever is not an operator."""

import ast
import sys
from collections.abc import Collection

from barstore.errors import SettingsError
from barstore.formatting import listed
from barstore.pipeline.features.expressions import operators
from barstore.pipeline.features.expressions.graph import Graph, Node, SpanUnit
from barstore.pipeline.features.expressions.operators import ACROSS, CLOCK, PARAMETERS, SYMBOLS
from barstore.pipeline.features.expressions.syntax import ExpressionText, one_line

_TRADED = ("volume", "vol", "amount", "turnover", "money")


class Translator:
    """Adds named expressions to one graph. Each may use the names of those before it."""

    def __init__(
        self, columns: Collection[str], groups: Collection[str], all_names: Collection[str]
    ) -> None:
        self.graph = Graph()
        self.named: dict[str, int] = {}
        self._columns, self._groups, self._all_names = columns, groups, all_names
        self.notes: dict[int, str] = {}
        """What to tell the user if a node is evaluated."""
        self.warnings: dict[int, str] = {}
        self.intraday_warnings: dict[int, str] = {}

    def define(self, name: str, text: str) -> None:
        """Add one expression."""
        if name in (*self._columns, *self._groups, *CLOCK, "date", "instrument"):
            raise SettingsError(
                f"--derive {name}: {name!r} is already a column; give the feature another name"
            )
        self._text = ExpressionText(name, one_line(text))
        self.named[name] = self._value(self._text.parse())

    def _apply(self, operator: str, *inputs: int) -> int:
        """Add an operator that takes no span, in terms of those that the engine has."""
        match operator:
            case "gt" | "ge":
                operator, inputs = operator.replace("g", "l"), inputs[::-1]
            case "not":
                operator, inputs = "eq", (*inputs, self._constant(0))
            case "clip":
                operator, inputs = "minimum", (self._apply("maximum", *inputs[:2]), inputs[2])
        return self.graph.add(Node(operator, inputs))

    def _constant(self, value: float) -> int:
        return self.graph.add(Node("constant", number=value + 0.0))

    def _value(self, tree: ast.expr) -> int:
        if (value := _number(tree)) is not None:
            if abs(value) > sys.float_info.max:
                raise self._text.fault(tree, "this number is too large")
            return self._constant(value)
        match tree:
            case ast.Name():
                return self._name(self._text.written(tree), tree)
            case ast.UnaryOp(ast.UAdd(), operand):
                return self._value(operand)
            case ast.UnaryOp(ast.USub(), operand):
                return self._apply("sub", self._constant(0), self._value(operand))
            case ast.UnaryOp(ast.Invert(), operand):
                return self._apply("not", self._value(operand))
            case ast.BinOp(x, op, y) | ast.Compare(x, [op], [y]) if type(op) in SYMBOLS:
                number = self._apply(SYMBOLS[type(op)], self._value(x), self._value(y))
                if isinstance(tree, ast.Compare) and operators.lacks_brackets(tree):
                    self.warnings[number] = (
                        f"--derive {self._text.name}: in {self._text.written(tree)}, & and | apply "
                        f"before the comparison; {operators.BRACKETS}"
                    )
                return number
            case ast.Call() if operators.looks_ahead(tree):
                raise self._text.fault(tree, operators.LOOK_AHEAD)
            case ast.Call(ast.Name()):
                return self._call(tree)
            case ast.Call(ast.Attribute() as method):
                raise self._text.fault(method, operators.not_allowed(method))
            case ast.Constant(str()):
                raise self._text.fault(tree, "text is not a value; write a column without quotes")
        raise self._text.fault(tree, operators.not_allowed(tree))

    def _name(self, written: str, tree: ast.expr, *, as_group: bool = False) -> int:
        name, known = written.removeprefix("$"), [*self._columns, *self._groups, *self.named]
        if name != written and name not in known:
            name = next((other for other in known if other.lower() == name.lower()), name)
        if name in CLOCK and name == written:
            number = self._apply(name)
            if name in self._columns:
                self.notes[number] = f"{name} is the clock's; write ${name} for the column"
            return number
        if name in self.named:
            return self.named[name]
        if name in self._groups and not as_group:
            problem = f"{name!r} holds text, so it can only be a group, as in cs_rank(x, {name})"
        elif name in known:
            return self.graph.add(Node("column", name=name))
        elif written.lower() == "$vwap":
            return self._vwap(tree)
        elif name in self._all_names:
            problem = f"{name!r} is not defined yet; an expression may use only earlier names"
        elif similar := operators.nearest(name, [*known, *CLOCK]):
            problem = f"there is no column or earlier name {name!r}; did you mean {similar!r}?"
        else:
            problem = f"there is no column or earlier name {name!r}; there are {listed(known)}"
        raise self._text.fault(tree, problem)

    def _vwap(self, tree: ast.expr) -> int:
        if "_vwap" in self.named:
            return self.named["_vwap"]
        high, low, close = (self._name(name, tree) for name in ("$high", "$low", "$close"))
        total = self._apply("add", self._apply("add", high, low), close)
        number = self._apply("div", total, self._constant(3))
        self.notes[number] = (
            "there is no column vwap, so $vwap is (high + low + close) / 3; "
            "to use another price, first derive it as _vwap"
        )
        return number

    def _call(self, call: ast.Call) -> int:
        written = self._text.written(call.func)
        operator = operators.QLIB_NAMES.get(written.lower(), written.lower())
        if operator not in PARAMETERS:
            raise self._text.fault(call.func, operators.unknown_operator(written))
        given = self._arguments(operator, call)
        if "SPAN" in PARAMETERS[operator]:
            return self._over_span(operator, given, written)
        if "INSTRUMENT" in given:
            match given["INSTRUMENT"]:
                case ast.Constant(str(name)):
                    return self.graph.add(Node("of", (self._value(given["x"]),), name=name))
                case other:
                    raise self._text.fault(other, 'name the instrument in quotes: of("SPY", close)')
        if operator not in ACROSS:
            return self._apply(operator, *map(self._value, given.values()))
        x, sections = self._value(given["x"]), self._apply("sections")
        if isinstance(group := given.get("GROUP"), ast.Name):
            codes = self._name(self._text.written(group), group, as_group=True)
            sections = self._apply("sections", sections, codes)
        elif group:
            raise self._text.fault(group, "a group is the name of a column, without quotes")
        return self._apply(operator, x, sections)

    def _arguments(self, operator: str, call: ast.Call) -> dict[str, ast.expr]:
        """Return the arguments by parameter. A span of days is under "days", not "SPAN"."""
        wanted, named = list(PARAMETERS[operator]), {}
        advice = f"write {operators.usage(operator)}"
        if "SPAN" in wanted:
            advice += ', where SPAN is a number of bars, days=N or "today"'
        for keyword in call.keywords:
            parameter = {"days": "SPAN", "q": "q"}.get(keyword.arg or "")
            if parameter not in wanted:
                raise self._text.fault(keyword, f"{operator} takes no such keyword; {advice}")
            wanted.remove(parameter)
            named[str(keyword.arg)] = keyword.value
        if len(call.args) != len(wanted) and not (operator in ACROSS and len(call.args) == 1):
            if operator == "rank" and len(call.args) == 1:
                advice += "; the rank among instruments is cs_rank(x)"
            raise self._text.fault(call, f"wrong number of arguments; {advice}")
        return dict(zip(wanted, call.args, strict=False)) | named

    def _over_span(self, operator: str, given: dict[str, ast.expr], written: str) -> int:
        inputs = tuple(self._value(given[name]) for name in "xy" if name in given)
        unit, span = self._span(operator, given, written)
        q = _number(given["q"]) if "q" in given else 0
        if q is None or not 0 <= q <= 1:
            raise self._text.fault(given["q"], "q must be a number from 0 to 1")
        if operator == "delta":
            return self._apply("sub", *inputs, self.graph.add(Node("lag", inputs, unit, span)))
        if operator == "ema" and span == 1:
            return inputs[0]
        number = self.graph.add(Node(operator, inputs, unit, span, q + 0.0))
        x = self.graph.nodes[inputs[0]]
        traded = x.operator == "column" and x.name.lower() in _TRADED
        if traded and unit == "days" and operator in ("sum", "mean"):
            self.intraday_warnings[number] = (
                f"--derive {self._text.name}: {operator}({x.name}, days={span}) takes only the "
                "last bar of each day; for whole days write "
                f'{operator}(sum({x.name}, "today"), days={span})'
            )
        return number

    def _span(
        self, operator: str, given: dict[str, ast.expr], written: str
    ) -> tuple[SpanUnit, int]:
        unit: SpanUnit = "days" if "days" in given else "bars"
        tree = given.get("days") or given["SPAN"]
        span, limit = _number(tree), operators.MAX_DAYS if unit == "days" else operators.MAX_BARS
        # qlib's Ref(x, 0) is the first value ever, so only lag and delta may take 0.
        least = 0 if unit == "bars" and written.lower() in ("lag", "delta") else 1
        if unit == "bars" and isinstance(tree, ast.Constant) and tree.value == "today":
            if operator not in ("lag", "delta", "ema"):
                return "today", 0
            problem = f'{operator} takes a number of bars or days=N, not "today"'
            problem += (
                "" if operator == "ema" else '; the first value of the day is first(x, "today")'
            )
        elif isinstance(span, int) and least <= span <= limit:
            return unit, span
        elif span is not None and span > limit:
            problem = f"the longest span is {limit:,} {unit}"
        else:
            problem = 'a span is a whole number of bars from 1, days=N or "today"'
            if span is not None and span < 0:
                problem = operators.LOOK_AHEAD
            if operator in ("min", "max"):
                problem += f"; to compare two values, write {operator}imum(x, y)"
        raise self._text.fault(tree, problem)


def _number(tree: ast.expr) -> float | None:
    """Return the value of a number with or without a minus sign, or None for anything else."""
    match tree:
        case ast.Constant(int(value) | float(value)) if not isinstance(value, bool):
            return value
        case ast.UnaryOp(ast.USub(), operand) if (number := _number(operand)) is not None:
            return -number
    return None
