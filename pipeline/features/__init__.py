"""Turn the columns of bars into features."""
