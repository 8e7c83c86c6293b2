"""The manifest, the index, and what their settings mean."""
