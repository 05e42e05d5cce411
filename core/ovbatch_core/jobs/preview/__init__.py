"""A look at a job before it runs, while it runs and as it ends, that does not read all of its results."""
