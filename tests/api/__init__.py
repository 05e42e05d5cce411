"""A package, so that the server that these tests share stops when they end."""
