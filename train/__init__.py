"""From a store to a run and its scores. Imports barstore.store; never DuckDB."""
