"""Fit and refit the normalisation statistics."""
