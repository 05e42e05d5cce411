"""Grades answers against the gold, and counts them into a job's metrics."""
