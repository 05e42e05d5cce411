"""Compares two jobs row by row, and says whether they differ by more than chance."""
