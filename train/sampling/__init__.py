"""Choose the order of the windows."""
