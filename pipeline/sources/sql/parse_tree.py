"""Answer questions about a query's text from DuckDB's own parse of it."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from functools import lru_cache
from typing import Any

from barstore.pipeline.sources.formats.duckdb_file import connect

Node = dict[str, Any]

_COLUMN_KEYS = ("column_names", "using_columns", "exclude_list", "column", "key", "groups", "text")
"""The keys under which a node may name a column. `text` is a string, as in COLUMNS('money')."""
_ACROSS_ROWS_KEYS = ("group_expressions", "having", "qualify", "distinct_on_targets", "aggregates")


def nodes_of(tree: Any) -> Iterator[Node]:
    """Yield every object in parsed JSON, at any depth."""
    if isinstance(tree, dict):
        yield tree
        tree = list(tree.values())
    for child in tree if isinstance(tree, list) else ():
        yield from nodes_of(child)


@lru_cache(maxsize=8)
def parse(sql: str) -> list[Node]:
    """Return every object in DuckDB's parse of the query. The first holds all the others."""
    with closing(connect(32 << 20)) as connection:
        serialise = "SELECT json_serialize_sql(?, skip_empty := true, skip_null := true)"
        [(tree,)] = connection.execute(serialise, [sql]).fetchall()
    return list(nodes_of(json.loads(tree)))


def _texts(nodes: list[Node], *keys: str) -> list[str]:
    """Return the strings that these nodes have under `keys`, alone or in a list."""
    values = (node[key] for node in nodes for key in keys if key in node)
    lists = (value if isinstance(value, list) else [value] for value in values)
    return [text for texts in lists for text in texts if isinstance(text, str)]


def names_used(sql: str) -> set[str]:
    """Return, in lower case, the names by which the query may refer to a column."""
    return {name.lower() for name in _texts(parse(sql), *_COLUMN_KEYS)}


def names_defined(sql: str) -> set[str]:
    """Return, in lower case, the names that the query gives to expressions and renamed columns."""
    nodes = parse(sql)
    aliases = _texts([node for node in nodes if "class" in node], "alias")
    renamed = _texts([pair for node in nodes for pair in node.get("rename_list", ())], "value")
    return {name.lower() for name in aliases + renamed}


def names_computed(sql: str) -> frozenset[str]:
    """Return `names_defined`, and the columns that the query changes with REPLACE."""
    replaced = _texts([pair for node in parse(sql) for pair in node.get("replace_list", ())], "key")
    return frozenset(names_defined(sql)).union(map(str.lower, replaced))


def tables_named(sql: str) -> list[str]:
    """Return each table that the query reads, and each string that it gives to a table function.

    Both may be paths, as in FROM 'a.parquet' and read_parquet('a.parquet').
    """
    return _tables(parse(sql))


def _tables(nodes: list[Node]) -> list[str]:
    calls = [*nodes_of([node for node in nodes if node.get("type") == "TABLE_FUNCTION"])]
    strings = _texts([node for node in calls if node.get("kind") == "STRING"], "text")
    return _texts(nodes, "table_name") + strings


def combines_rows(sql: str) -> bool:
    """Return whether the query may compute one row from several: by a window, groups or a join."""
    nodes = parse(sql)
    return (
        any(key in node for node in nodes for key in _ACROSS_ROWS_KEYS)
        or bool({"WINDOW", "FORCE_AGGREGATES"} & {*_texts(nodes, "class", "aggregate_handling")})
        or joins_rows(sql)
    )


def joins_rows(sql: str) -> bool:
    """Return whether the query may join a row with any other row of its table.

    It may if it reads a table or a WITH step twice, looks back in `bars` with an ASOF join, or
    unnests a list of many rows.
    """
    nodes = parse(sql)
    reads = Counter(name.lower() for name in _tables(nodes) if "." not in name)
    asof = [*nodes_of([node["right"] for node in nodes if node.get("ref_type") == "ASOF"])]
    functions = {name.lower() for name in _texts(nodes, "function_name")}
    return (
        max(reads.values(), default=0) > 1
        or "bars" in map(str.lower, _tables(asof))
        or ("unnest" in functions and not functions.isdisjoint(("list", "array_agg")))
    )
