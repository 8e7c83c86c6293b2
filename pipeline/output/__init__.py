"""Write the files of a store."""
