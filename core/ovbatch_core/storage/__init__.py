"""The folder or bucket that holds the jobs' inputs and results."""
