"""Makes a table mirror its source, computing only the rows that are new or changed."""
