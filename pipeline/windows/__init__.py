"""Find decision bars, and compute labels, statistics and normalised rows."""
