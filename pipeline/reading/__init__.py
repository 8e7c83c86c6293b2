"""From bars as they are delivered to batches of times, instruments and numbers."""
