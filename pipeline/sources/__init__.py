"""Turn any input into batches of times, instruments and values."""
