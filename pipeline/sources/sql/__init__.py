"""Run the query of --sql over the sources."""
