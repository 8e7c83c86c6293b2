"""The store format on disk, and how to read it. Nothing here imports DuckDB or torch."""
