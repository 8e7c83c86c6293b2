"""Time zones and trading days."""
