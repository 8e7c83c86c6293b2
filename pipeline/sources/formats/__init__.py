"""Read each file format as a `Table`."""
