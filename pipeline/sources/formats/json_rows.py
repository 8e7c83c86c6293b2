"""Find the table in a JSON file: records, JSON Lines, any layout of pandas, or an API's reply."""

import json
import re
from collections.abc import Iterator
from typing import Any

from barstore.errors import InputError
from barstore.pipeline.sources.parsing.column_names import (
    INSTRUMENT_NAMES,
    TIME_NAMES,
    folded,
    folded_without_unit,
)
from barstore.pipeline.sources.parsing.time_text import LOOKS_LIKE_TIME
from barstore.pipeline.sources.table import NotBarsError

JSON_START = re.compile(rb'(\xef\xbb\xbf)?\s*(\[\s*[\[{\]]|\{\s*["}])')
"""The first bytes of a JSON file that may hold a table."""

_CODE_OR_DATE = re.compile(r"[^a-z]+|\S*\d{3}\S*")  # and not a word such as "results"
_SUCCESS = re.compile(r"(?i)0+|200(000)?|ok|success")  # a reply's "code" is often its status

Record = dict[Any, Any]
"""One row. The keys are the names of its columns, or their positions if they have no names."""


def json_rows(data: bytes, name: str) -> Iterator[list[Any]]:
    """Yield the header, which is empty if the columns have no names, and then each row."""
    try:
        records = _records(_parse(data))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid JSON ({error}); fetch it again") from None
    if not records:
        raise NotBarsError(f"{name} does not hold one table; save it as a list of records")
    columns = list(dict.fromkeys(key for record in records for key in record))
    yield [column for column in columns if isinstance(column, str)]
    yield from ([record.get(column) for column in columns] for record in records)


def _parse(data: bytes) -> Any:
    """Return the one value in a file, or a list of its values if it has several, as on lines."""
    text, decoder = data.decode(json.detect_encoding(data)), json.JSONDecoder()
    values, position, filled = [], 0, re.compile(r"\S")
    while start := filled.search(text, position):
        value, position = decoder.raw_decode(text, start.start())
        values.append(value)
    return values[0] if len(values) == 1 else values


def _records(value: Any) -> list[Record]:
    """Return the rows of the table that `value` is or contains, or none if that is not clear."""
    if isinstance(value, dict):
        return _with_context(_records_of_object(value), value)
    if not isinstance(value, list):
        return []
    records = []
    for item in value:
        if isinstance(item, list) and not any(isinstance(cell, dict | list) for cell in item):
            records.append(dict(enumerate(item)))
        elif (
            isinstance(item, dict)
            and not _holds_rows(item)
            and set(map(type, item.values())) != {list}
        ):
            records.append(_flattened(item))
        elif rows := _records(item):  # one of several replies
            records += rows
        elif item not in ([], None):
            return []
    return records


def _with_context(records: list[Record], reply: Record) -> list[Record]:
    """Add what an API's reply says around its rows: the instrument, and a list of their times."""
    meta = [item for key, item in reply.items() if _is_meta(key) and isinstance(item, dict)]
    named = {
        folded_without_unit(key): item
        for part in (*meta, reply)
        for key, item in part.items()
        if _names_instrument(key, item) and not (key == "code" and _SUCCESS.fullmatch(item))
    }
    for key, times in reply.items():
        is_column = isinstance(times, list) and len(times) == len(records) and _is_flat(times)
        if is_column and folded(key) in TIME_NAMES:
            records = [{key: time} | record for time, record in zip(times, records, strict=True)]
    if not named or (records and any(_names_instrument(*pair) for pair in records[0].items())):
        return records
    return [named | record for record in records]


def _records_of_object(value: Record) -> list[Record]:
    parts = {key: item for key, item in value.items() if isinstance(item, dict | list) and item}
    names, rows = (
        parts.get(a) or parts.get(b) for a, b in (("columns", "fields"), ("data", "items"))
    )
    if isinstance(names, list) and isinstance(rows, list) and isinstance(rows[0], list):
        index = parts.get("index") or [None] * len(rows)  # pandas' "split"
        pairs = zip(index, rows, strict=True)
        return [{"": key, **dict(zip(map(str, names), row, strict=True))} for key, row in pairs]
    if not parts:
        return [value]  # a file of one line
    if not _holds_rows(value) or all(map(_is_flat, parts.values())):
        if all(map(_is_label, parts)):  # pandas' "index"
            return [
                {"": key, **_flattened(row)} for key, row in parts.items() if isinstance(row, dict)
            ]
        return _transposed(parts)
    tables = {key: _records(item) for key, item in parts.items() if _is_table(item)}
    tables = {key: rows for key, rows in tables.items() if rows and not _is_meta(key)}
    if all(map(_CODE_OR_DATE.fullmatch, tables)):
        key_name = "date" if all(map(LOOKS_LIKE_TIME.fullmatch, tables)) else "instrument"
        return [_with_key(row, key_name, key) for key, rows in tables.items() for row in rows]
    return next(iter(tables.values())) if len(tables) == 1 else []


def _transposed(columns: Record) -> list[Record]:
    """Return the rows of columns that are lists of one length, or objects by the row's label."""
    rows: dict[Any, Record] = {}
    for name, column in columns.items():
        for label, cell in column.items() if isinstance(column, dict) else enumerate(column):
            rows.setdefault(label, {"": label})[name] = cell
    is_ragged = len({len(column) for column in columns.values() if isinstance(column, list)}) > 1
    is_table = all(isinstance(label, int) or _is_label(label) for label in rows)
    return list(rows.values()) if is_table and not is_ragged else []


def _with_key(row: Record, name: str, key: str) -> Record:
    """Add the key under which a row was found, unless the row has no header or says it itself."""
    if name == "instrument" and any(_names_instrument(*pair) for pair in row.items()):
        return row
    return {name: key} | row


def _flattened(record: Record) -> Record:
    """Turn nested objects into columns, such as "bid.close"."""
    if dict not in map(type, record.values()):
        return record
    flat: Record = {}
    for key, item in record.items():
        inner = _flattened(item) if isinstance(item, dict) else None
        flat |= {key: item} if inner is None else {f"{key}.{k}": v for k, v in inner.items()}
    return flat


def _names_instrument(key: Any, item: Any) -> bool:
    return isinstance(item, str) and folded_without_unit(str(key)) in INSTRUMENT_NAMES


def _is_meta(key: str) -> bool:
    return folded(key) in ("meta", "metadata", "schema")


def _is_label(key: str) -> bool:
    """Return whether an object's key labels a row: it is a number or a time."""
    return key.isdigit() or bool(LOOKS_LIKE_TIME.fullmatch(key))


def _is_flat(item: Any) -> bool:
    cells = item.values() if isinstance(item, dict) else item
    return not any(isinstance(cell, dict | list) for cell in cells)


def _is_table(item: Any) -> bool:
    """Return whether a list or an object has lists or objects in it."""
    return isinstance(item, dict | list) and not _is_flat(item)


def _holds_rows(value: Record) -> bool:
    return any(map(_is_table, value.values()))
