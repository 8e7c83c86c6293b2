"""Parse column names, numbers and timestamps as vendors write them."""
