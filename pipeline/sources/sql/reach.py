"""Read from DuckDB's parse of a query how far back in time its rows look."""

import json
import math
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import duckdb

from barstore.formatting import counted, duration
from barstore.pipeline.sources.formats.duckdb_file import connect
from barstore.pipeline.sources.parsing.column_names import TIME_NAMES, TRADING_DAY_NAMES
from barstore.pipeline.sources.sql import parse_tree
from barstore.pipeline.sources.sql.parse_tree import Node, nodes_of
from barstore.store.base.units import SECOND

_DROPPING_KEYS = {"where_clause", "group_expressions", "having"}
_SHORT_PERIODS = {"day", "days", "hour", "hours", "minute", "minutes", "%y-%m-%d", "%y%m%d"}


class Step(NamedTuple):
    """How far one window function looks back: to the nearest of three limits."""

    rows: float = math.inf
    span: float = math.inf  # in microseconds
    same_day: bool = False

    def __str__(self) -> str:
        if self.rows < math.inf:
            return counted(int(self.rows), "bar")
        if self.span < math.inf:
            return duration(self.span / SECOND)
        return "the bars of the same day" if self.same_day else "all earlier bars"


Chain = tuple[Step, ...]
"""Window functions of which each reads the result of the one before. Their reaches add up."""


@dataclass(frozen=True)
class Reach:
    """How far back a query looks."""

    chains: frozenset[Chain]
    known: bool  # False if it may look further than the chains, as a self-join does
    drops_rows: bool  # whether a window function may have seen bars that are not in the result


class _UnknownError(Exception):
    """The parse does not show how far a window function looks."""


def reach_of(sql: str) -> Reach:
    """Return how far back the query looks."""
    nodes, columns = parse_tree.parse(sql), dict[str, set[Chain]]()
    definitions = {name: value for node in nodes for name, value in _named(node) if name}
    known, drops_rows, chains = not parse_tree.joins_rows(sql), False, set[Chain]()

    def chains_of(tree: Any) -> set[Chain]:
        """Return the chains that end in this part of the query, and note those of its columns."""
        nonlocal known, drops_rows
        if not isinstance(tree, dict):
            return set().union(*map(chains_of, tree)) if isinstance(tree, list) else set()
        if tree.get("class") == "COLUMN_REF":
            found = columns.get(tree["column_names"][-1].lower(), set())
        elif tree.get("class") == "STAR" and tree.get("columns"):
            found = set(chains)
        else:
            found = chains_of([tree.get("cte_map"), tree.get("from_table")])
            drops_rows |= bool(chains) and bool(tree.keys() & _DROPPING_KEYS)
            found |= chains_of([tree[key] for key in tree if key not in ("cte_map", "from_table")])
        drops_rows |= "qualify" in tree
        known &= not (chains and tree.keys() & {"column_name_alias", "aliases", "rename_list"})
        if tree.get("class") == "WINDOW":
            try:
                step = _step(tree, definitions)
                found = {(*chain, step) for chain in found or {()}} if 0 not in step[:2] else found
            except _UnknownError:
                known = False
        for name, value in _named(tree):
            columns[name] = columns.get(name, set()) | (
                found if value is tree else chains_of(value)
            )
        chains.update(found)
        return set(found)

    chains_of(nodes[0])
    return Reach(frozenset(chains), known, drops_rows)


def _named(node: Node) -> list[tuple[str, Node]]:
    """Return the columns that a node defines, with their expressions."""
    replaced = [(pair["key"].lower(), pair["value"]) for pair in node.get("replace_list", ())]
    return [(node["alias"].lower(), node)] if "class" in node and "alias" in node else replaced


def _step(window: Node, definitions: dict[str, Node]) -> Step:
    periods = [_period(key, definitions) for key in window.get("partitions", ())]
    if "bar" in periods or window["type"] == "WINDOW_LEAD":
        return Step(0)
    step = Step(same_day="day" in periods)
    try:
        if "other" in periods or periods.count("name") > 1 or window.get("ignore_nulls"):
            raise _UnknownError
        if window["type"] == "WINDOW_LAG":
            offsets = [argument["expression"] for argument in window["arguments"][1:2]]
            return step._replace(rows=max(_constant(offsets[0]), 0) if offsets else 1)
        if window["start"] == "UNBOUNDED_PRECEDING":
            return step
        if "PRECEDING" not in window["start"]:
            return Step(0)
        if window["start"].endswith("RANGE"):
            return step._replace(span=_constant(window["start_expr"], interval=True))
        return step._replace(rows=_constant(window["start_expr"]))
    except _UnknownError:
        if step.same_day:
            return step
        raise


def _period(key: Node, definitions: dict[str, Node]) -> str:
    """Return what the rows of a partition share: a "bar" time, a "day", a "name" or "other"."""
    if key["class"] == "COLUMN_REF":
        name = key["column_names"][-1].lower()
        if name in definitions:
            return _period(definitions[name], {n: d for n, d in definitions.items() if n != name})
        return "day" if name in TRADING_DAY_NAMES else "bar" if name in TIME_NAMES else "name"
    function = key.get("function_name", "").lower()
    texts = {node["text"].lower() for node in nodes_of(key) if node.get("kind") == "STRING"}
    truncates = function in ("date_trunc", "datetrunc", "strftime") and texts & _SHORT_PERIODS
    is_date = key.get("type_expr", {}).get("type_name", function).lower() == "date"
    return "day" if truncates or is_date else "other"


def _constant(expression: Node, *, interval: bool = False) -> int:
    """Let DuckDB compute a number, or an interval in microseconds, that does not read any data."""
    if any(node.get("class") in ("COLUMN_REF", "SUBQUERY") for node in nodes_of(expression)):
        raise _UnknownError
    if expression["class"] == "CONSTANT" and not interval and "text" in expression["literal"]:
        return round(float(expression["literal"]["text"]))
    statement = json.loads(json.dumps(parse_tree.parse("SELECT 0")[0]))
    statement["statements"][0]["node"]["select_list"] = [expression]
    with closing(connect(32 << 20)) as connection:
        try:
            connection.execute("SET enable_external_access = false")
            call = connection.execute("SELECT json_deserialize_sql(?)", [json.dumps(statement)])
            value = f"({call.fetchall()[0][0]})"
            number = f"epoch({value}::INTERVAL) * {SECOND}" if interval else value
            return int(connection.execute(f"SELECT ({number})::BIGINT").fetchall()[0][0])
        except (duckdb.Error, TypeError):
            raise _UnknownError from None
