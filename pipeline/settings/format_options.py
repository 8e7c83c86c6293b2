"""The options that describe the source files, for when detection is not enough."""

from dataclasses import dataclass

from barstore.options import Settings, names, one_of, option, text
from barstore.pipeline.settings import parsers

TIME_UNITS = ("s", "ms", "us", "ns")


@dataclass(frozen=True, kw_only=True)
class FormatSpec(Settings):
    """How the source files are written. Whatever is not given here is detected."""

    time_column: str | None = option(None, text, "NAME|DATE,TIME", role="window")
    """Name of the column that holds each bar's time, or the names of a date column and a
    time-of-day column. Default: found by a usual name, such as date or time, or by its values."""
    instrument_column: str | None = option(None, text, "NAME", role="window")
    """Name of the column that holds each bar's instrument. Default: a column or key=value folder
    with a usual name, such as symbol or code; if there is none, the file's path gives the
    instrument."""
    instrument_pattern: str | None = option(
        None, parsers.instrument_pattern, "REGEX", role="window"
    )
    """Take the instrument from each file's path with this regular expression. Its one group must
    match the instrument, as in '([A-Z]+)_1m'. Default: no pattern."""
    columns: tuple[str, ...] | None = option(None, names, "A,B", role="window")
    """Names of all columns, in order, for text files that have no usable header line. Default:
    the names in the header."""
    rename: tuple[str, ...] | None = option(None, parsers.renames, "OLD=NEW,...", role="window")
    """Rename columns as they are read, such as last=close. Default: only well-known names are
    converted, such as vol to volume."""
    time_format: str | None = option(None, parsers.time_format, "FORMAT", role="window")
    """Format of the times: a strptime pattern such as '%d/%m/%Y %H:%M', the unit of an epoch
    number or of a time since midnight (s, ms, us or ns), or excel for a spreadsheet's day numbers.
    Default: detected."""
    int96: str | None = option(None, one_of("utc", "local"), "utc|local", role="window")
    """What the INT96 timestamps of a Parquet file mean: utc, as Spark and Hive write them, or local
    (the exchange's time), as Impala does. Default: what the file's Arrow schema says, or else
    utc."""
    encoding: str | None = option(None, parsers.encoding, "NAME", role="window")
    """Character encoding of text files, such as cp1252. Default: UTF-8, UTF-16 or GBK, as
    detected."""
    separator: str | None = option(None, parsers.separator, "CHARACTER", role="window")
    """Character between the cells of text files, such as ';', or the word tab or space. Default:
    detected."""
    decimal: str | None = option(None, parsers.decimal_mark, "point|comma", role="window")
    """Decimal mark of the numbers in text files: point for 1.5, comma for 1,5. Default:
    detected."""
    na_values: tuple[str, ...] | None = option(None, parsers.na_values, "A,B", role="window")
    """Extra words or numbers that mean a missing value, such as -999. Default: only blank cells
    and the usual words, such as NA, NaN and null."""
    table: str | None = option(None, text, "NAME", role="window")
    """Name of the table to read from a DuckDB file, or of the sheet to read from a workbook.
    Default: the only table, or else the table named bars; every sheet that has prices."""
    sql: str | None = option(None, parsers.query, "QUERY|@FILE", role="window")
    """Read the result of this DuckDB SELECT query instead of the sources. The query sees the
    sources as a view named bars. @FILE reads the query from a file. Default: no query."""
