"""A store's manifest and index, and the meaning of its settings."""
