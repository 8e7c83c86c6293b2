"""Compute labels, with one class for each kind of label."""
