"""Writes a job's results to files and SQL tables."""
