"""Add new bars to a store."""
