"""Read tables that are not bars: universes, labels and scores."""
