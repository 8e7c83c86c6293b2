"""The commands that make, change, check or copy a store."""
