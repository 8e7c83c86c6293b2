"""Compare scores with labels, without torch."""
