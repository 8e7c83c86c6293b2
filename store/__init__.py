"""The store format. Needs numpy and pyarrow; never DuckDB or torch."""
