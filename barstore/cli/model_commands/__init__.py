"""The commands that train, use or evaluate a model."""
