"""Keep the scanned bars in temporary files."""
