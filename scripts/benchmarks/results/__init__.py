"""Turn the measurements into tables and a chart."""
