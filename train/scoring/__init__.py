"""Compute scores with a trained model."""
