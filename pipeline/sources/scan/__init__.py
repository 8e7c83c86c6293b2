"""Map the columns of tables, and scan them into batches of bars."""
