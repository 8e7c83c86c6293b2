"""Select windows from a store, and gather them into batches."""
