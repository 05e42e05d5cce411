"""Exports that go column by column, and make no Python object of a result."""
