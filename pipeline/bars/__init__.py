"""Turn batches into sorted, unique bars in market time."""
